"""Stand-ins for the batched environments of Isaac Lab and ManiSkill, which step and reset as those do.

Each environment counts up from 0, then from 100 and so on, in tensors that it reuses. Environment i
ends after i + 2 steps: the first one terminates, and the others are truncated.
"""

from types import SimpleNamespace

import gymnasium as gym
import torch
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from tests.integrations.gymnasium_support import AutoresetMode

ENVS = 3


class Counters(gym.Env):
    num_envs = ENVS
    single_observation_space = gym.spaces.Dict(policy=gym.spaces.Box(0, 999, (1,)))
    single_action_space = gym.spaces.Box(-9, 9, (1,))
    observation_space = batch_space(single_observation_space, ENVS)
    action_space = batch_space(single_action_space, ENVS)

    def __init__(self, device="cpu"):
        self.device, self.is_closed = device, False
        self.count = torch.full((ENVS, 1), -100.0, device=device)
        self.reward = torch.zeros(ENVS, device=device)
        self.terminated, self.truncated = torch.zeros((2, ENVS), dtype=torch.bool, device=device)

    def advance(self, action):
        self.count += 1
        self.reward[:] = action[:, 0]
        action.clamp_(-1, 1)
        place = torch.arange(ENVS, device=self.device)
        ended = self.count[:, 0] % 100 >= place + 2
        self.terminated[:], self.truncated[:] = ended & (place == 0), ended & (place > 0)
        return ended

    def restart(self, mask):
        self.count[:] = torch.where(mask[:, None], self.count // 100 * 100 + 100, self.count)

    def may_have_any(self, mask):
        return self.device == "meta" or mask.any()

    def close(self):
        self.is_closed = True


class Direct(Counters):
    """`compute_final_obs` is None before 3.0. Its space lacks "camera", as Isaac Lab's may lack "critic"."""

    is_vector_env = True

    def __init__(self, device="cpu", compute_final_obs=None, copies=True):
        super().__init__(device)
        self.cfg, self.extras, self.copies = SimpleNamespace(observation_noise_model=None), {}, copies
        if compute_final_obs is not None:
            self.cfg.compute_final_obs = compute_final_obs

    def _get_observations(self):
        count = self.count.clone() if self.copies else self.count
        return {"policy": count, "camera": (count % 100).to(torch.uint8)}

    def observe(self):
        return self._get_observations()

    def _reset_idx(self, mask):
        self.restart(mask)

    def reset(self, seed=None, options=None):
        self._reset_idx(torch.ones(ENVS, dtype=torch.bool, device=self.device))
        self.obs_buf = self.observe()
        return self.obs_buf, self.extras

    def step(self, action):
        if self.may_have_any(ended := self.advance(action)):
            if getattr(self.cfg, "compute_final_obs", False):
                self.extras["final_obs"] = self.observe()  # And there it stays.
            self._reset_idx(ended)
        self.obs_buf = self.observe()
        return self.obs_buf, self.reward, self.terminated, self.truncated, self.extras


class ManagerBased(Direct):
    _get_observations = None

    def __init__(self, *args, history_length=0, has_update_history=True, **options):
        super().__init__(*args, **options)
        self.observation_manager = SimpleNamespace(
            active_terms={"policy": ["count"]},
            _group_obs_term_cfgs={"policy": [SimpleNamespace(history_length=history_length)]},
            compute=(lambda update_history=False: self.observe()) if has_update_history else self.observe,
        )

    def observe(self):
        return Direct._get_observations(self)


class ManiSkillBase(Counters):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012  Any vector wrapper leaves it here.
    reconfiguration_freq = elapsed_steps = 0

    def reset(self, seed=None, options=None):
        mask = torch.zeros(ENVS, dtype=torch.bool, device=self.device)
        mask[(options or {}).get("env_idx", slice(None))] = True
        self.restart(mask)
        return {"policy": self.count, "extra": {}}, {"reconfigure": False, "success": torch.zeros_like(mask)}

    def step(self, action):
        self.advance(action)
        info = {"success": self.terminated.clone()}
        return {"policy": self.count, "extra": {}}, self.reward, self.terminated, self.truncated, info


class ManiSkillVector(VectorEnv):
    closed, viewer = False, None  # Gymnasium 0.29's base class sets them in its `__init__`.

    def __init__(self, env, auto_reset=True):
        self._env, self.auto_reset, self.num_envs, self.metadata = env, auto_reset, ENVS, env.metadata
        for name in ("observation_space", "action_space", "single_observation_space", "single_action_space"):
            setattr(self, name, getattr(env, name))

    @property
    def unwrapped(self):
        return self._env

    def reset(self, *, seed=None, options=None):
        return self._env.reset(seed, options)

    def step(self, actions):
        obs, reward, terminated, truncated, info = self._env.step(actions)
        if self.auto_reset and self._env.may_have_any(ended := terminated | truncated):
            final = {"final_observation": obs | {"policy": obs["policy"].clone()}, "final_info": info}
            obs, info = self.reset(options={"env_idx": ended})
            info |= final | {"_final_observation": ended, "_final_info": ended}
        return obs, reward, terminated, truncated, info
