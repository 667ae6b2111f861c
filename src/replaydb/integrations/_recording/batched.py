"""Recognises the kinds of vector environment, some of which are a `gymnasium.Env` that steps a batch."""

from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from replaydb.integrations._recording.gymnasium_versions import HAS_AUTORESET_MODES, is_vector
from replaydb.integrations._recording.isaac import IsaacResets, is_isaac_lab
from replaydb.integrations._recording.resets import (
    AtariResets,
    ManiSkillResets,
    OlderResets,
    Resets,
    declared_mode,
)

_OF_A_BATCH = ("num_envs", "single_observation_space", "single_action_space")


def is_batched(env: Any) -> bool:
    return isinstance(env, gym.Env) and all(_has_wrapper_attr(env, name) for name in _OF_A_BATCH)


def _has_wrapper_attr(env: gym.Env[Any, Any], name: str) -> bool:
    """Gymnasium 0.29 has no such method."""
    try:
        env.get_wrapper_attr(name)
    except AttributeError:
        return False
    return True


def resets_of(envs: Any, final_obs: str) -> Resets:
    base = envs.unwrapped
    if final_obs not in ("info", "compute", "repeat"):
        raise ValueError(f'final_obs is "info", "compute" or "repeat", not {final_obs!r}.')
    if is_isaac_lab(base):
        return IsaacResets(base, final_obs)
    if final_obs == "compute":
        raise ValueError(f'final_obs="compute" is for Isaac Lab\'s environments, and {base} is not one.')
    if hasattr(base, "reconfiguration_freq") and hasattr(base, "elapsed_steps"):
        return ManiSkillResets(envs)
    if is_vector(envs) and not HAS_AUTORESET_MODES and "autoreset_mode" not in getattr(envs, "metadata", {}):
        return OlderResets(envs, needs_final_obs=final_obs == "info")
    kind = AtariResets if is_vector(base) and hasattr(base, "ale") else Resets
    return kind(declared_mode(envs))


class AsVector(VectorEnv):
    """Lets a vector wrapper take a batched `gymnasium.Env`."""

    def __init__(self, env: gym.Env[Any, Any], resets: Resets) -> None:
        self.env, self.closed, self.viewer = env, False, None  # Gymnasium 0.29's `close` reads the last two.
        for name in (*_OF_A_BATCH, "observation_space", "action_space", "spec", "render_mode"):
            setattr(self, name, env.get_wrapper_attr(name))
        self.metadata = {**env.metadata, "autoreset_mode": resets.mode}

    def __repr__(self) -> str:
        return str(self.env)

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()
