"""Gymnasium wrappers that record every step into a buffer.

Both store `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. Dict spaces nest, and a Tuple
becomes a dict with the keys "0", "1" and so on. Closing a wrapper leaves its buffer open. In a buffer
that has other names, such as an imported one, they write under its roles.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsFloat

import numpy as np
from numpy.typing import NDArray

from replaydb._extras import require

require("gymnasium", "gymnasium")

import gymnasium as gym  # noqa: E402
from gymnasium.envs.registration import EnvSpec  # noqa: E402
from gymnasium.vector import VectorEnv  # noqa: E402

from replaydb.integrations._recording.batched import AsVector, is_batched, resets_of  # noqa: E402
from replaydb.integrations._recording.gymnasium_versions import (  # noqa: E402
    AutoresetMode,
    VectorWrapper,
    is_vector,
)
from replaydb.integrations._recording.host import HostWriter, plain_floats  # noqa: E402
from replaydb.integrations._recording.naming import Naming  # noqa: E402
from replaydb.integrations._recording.resets import wrappers_mode  # noqa: E402
from replaydb.integrations._recording.spaces import encode, mapped, put, to_numpy  # noqa: E402
from replaydb.integrations._recording.targets import Target, device_writer  # noqa: E402

if TYPE_CHECKING:
    from replaydb.integrations._recording.device import DeviceWriter

__all__ = ["Record", "RecordVector"]

_RESET_NEEDED = "Call reset() on the recording wrapper before step(): it has not seen an observation yet."


class Record(gym.Wrapper[Any, Any, Any, Any]):
    """A Gymnasium wrapper that adds every step to a buffer.

    It stores `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. A reset ends the episode.
    Closing the wrapper leaves the buffer open. See docs/integrations.md#gymnasium.

    Args:
        env: The environment, with any wrappers whose effect should be stored.
        buf: A `Buffer`, a `Connection`, a `ShardedBuffer` or a torch `DeviceBuffer`.
        stream: Give each environment that shares a partition its own.
        partition: The partition that the rows go to.

    Examples:
        >>> import gymnasium as gym
        >>> from replaydb.integrations.gymnasium import Record
        >>> buf = rdb.Buffer(1000)
        >>> env = Record(gym.make("CartPole-v1"), buf)
        >>> obs, info = env.reset(seed=0)
        >>> result = env.step(0)
        >>> buf.sample(8)["next_obs"].shape
        (8, 4)
    """

    def __init__(
        self, env: gym.Env[Any, Any], buf: Target, *, stream: int | str = 0, partition: int | str = 0
    ) -> None:
        if is_vector(env) or (is_batched(env) and _steps_a_batch(env)):
            raise TypeError("Record takes a single environment. Use RecordVector for a vector environment.")
        super().__init__(env)
        self.buffer: Any = buf
        self._stream, self._partition = stream, partition
        self._mode = wrappers_mode(env)
        spaces = {"obs": env.observation_space, "action": env.action_space}
        self._device = device_writer(buf, 1, (stream, partition) != (0, 0), spaces.values())
        self._naming = Naming(buf, spaces)
        self._obs: Any = None
        self._ended, self._begins = False, True

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """Leaves this wrapper out, so that the environment can be made again without the buffer."""
        return self.env.spec

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets the environment with `seed` and `options`. An episode that was running ends there."""
        obs, info = self.env.reset(seed=seed, options=options)
        if not self._ended:
            self.buffer.end_episode(*(() if self._device else (self._stream, self._partition)))
        self._obs, self._ended = encode(self.observation_space, obs), False
        self._begins = True
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Takes `action` in the environment, stores the step, and returns what the environment did."""
        if self._obs is None:
            raise gym.error.ResetNeeded(_RESET_NEEDED)
        taken = encode(self.action_space, action)  # Before the step, which may clip it in place.
        result = self.env.step(action)
        next_obs, reward, terminated, truncated, info = result

        was_reset = self._ended and self._mode is AutoresetMode.NEXT_STEP
        obs, self._obs = self._obs, encode(self.observation_space, next_obs)
        self._ended = bool(terminated or truncated)
        if not was_reset:
            following = self._obs
            if self._mode is AutoresetMode.SAME_STEP and "final_observation" in info:
                following, info = (
                    encode(self.observation_space, info["final_observation"]),
                    info["final_info"],
                )
            row = {
                "obs": obs,
                "action": taken,
                "reward": plain_floats(reward),
                "next_obs": following,
                "terminated": bool(terminated),
                "truncated": bool(truncated),
            }
            if self._device:
                self._device.add_only_row(row)
            elif self._naming.is_standard():
                self.buffer.add(row, stream=self._stream, partition=self._partition)
            else:
                self._naming.add(row, self._begins, info, self._stream, self._partition)
            self._begins = self._ended
        return result


def _steps_a_batch(env: gym.Env[Any, Any]) -> bool:
    return bool(env.action_space != env.get_wrapper_attr("single_action_space"))


class RecordVector(VectorWrapper):
    """A wrapper for vector environments that adds every real step, with its true next observation.

    The fields are those of `Record`. A step that only resets an environment is not stored.

    Args:
        envs: A vector environment in any autoreset mode, or a batched one of Isaac Lab or ManiSkill.
        buf: As for `Record`. With a torch `DeviceBuffer`, tensors stay on their device.
        stream: A name for each environment, by default 0, 1, 2 and so on.
        partition: One name for all, or one for each.
        final_obs: The `next_obs` of a step that also resets. `"info"` is the one that the environment gives.
            `"compute"` has Isaac Lab compute observations once more before each reset. `"repeat"` is the
            step's own `obs`, for an environment that cannot give the true one. See
            docs/integrations.md#isaac-lab-and-maniskill.

    Examples:
        >>> import gymnasium as gym
        >>> from replaydb.integrations.gymnasium import RecordVector
        >>> buf = rdb.Buffer(1000)
        >>> envs = RecordVector(gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 4), buf)
        >>> obs, info = envs.reset(seed=0)
        >>> result = envs.step(envs.action_space.sample())
        >>> len(buf)
        4
    """

    def __init__(
        self,
        envs: VectorEnv | gym.Env[Any, Any],
        buf: Target,
        *,
        stream: Sequence[int | str] | NDArray[Any] | None = None,
        partition: int | str | Sequence[int | str] | NDArray[Any] = 0,
        final_obs: Literal["info", "compute", "repeat"] = "info",
    ) -> None:
        if not (is_vector(envs) or is_batched(envs)):
            raise TypeError(
                f"RecordVector takes a gymnasium.vector.VectorEnv or a batched environment, not "
                f"{type(envs).__name__}. Use Record for a single environment."
            )
        self._resets, self._repeats = resets_of(envs, final_obs), final_obs == "repeat"
        given: Any = envs
        super().__init__(given if is_vector(envs) else AsVector(given, self._resets))
        count = self.num_envs
        if is_vector(envs.unwrapped) and getattr(envs.unwrapped, "batch_size", count) != count:
            raise ValueError(
                "RecordVector needs every environment in every step: set batch_size to num_envs."
            )
        self.buffer: Any = buf
        self._obs_space = self.single_observation_space if self._resets.trusts_space else None
        spaces = {"obs": self._obs_space, "action": self.single_action_space}
        are_named = stream is not None or not (isinstance(partition, int) and partition == 0)
        self._writer: HostWriter | DeviceWriter = device_writer(
            buf, count, are_named, spaces.values()
        ) or HostWriter(buf, Naming(buf, spaces), count, stream, partition)
        self._obs: Any = None
        self._ended: Any = np.zeros(count, bool)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Resets the environments with `seed` and `options`. The episodes of those that are reset end."""
        chosen = self._resets.chosen_by(options or {})  # Before the reset, which may take it out of them.
        obs, info = self.env.reset(seed=seed, options=options)
        self._resets.note_reset(info)
        were_reset: Any = self._writer.mask_of(chosen)
        self._writer.end_episodes(were_reset)
        self._obs, self._ended = self._copied(obs), self._writer.without(self._ended, were_reset)
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Takes `actions` in the environments, stores their steps, and returns what the environments did."""
        if self._obs is None:
            raise gym.error.ResetNeeded(_RESET_NEEDED)
        writer, mode = self._writer, self._resets.mode
        taken = encode(self.single_action_space, actions, self.num_envs, writer.copied)
        result = self._resets.step(self.env, actions)
        returned_obs, reward, terminated, truncated, info = result

        terminated, truncated = writer.flags(terminated), writer.flags(truncated)
        obs, self._obs = self._obs, self._copied(returned_obs)
        had_ended, self._ended = self._ended, terminated | truncated
        next_obs, only_reset, also_reset = self._obs, None, None
        if mode is AutoresetMode.NEXT_STEP:
            only_reset = self._resets.were_reset(had_ended, info)
        elif mode is AutoresetMode.SAME_STEP:
            also_reset = self._resets.were_reset(self._ended, info)
            next_obs = self._before_reset(also_reset, obs, returned_obs, info)
        rows = {
            "obs": obs,
            "action": taken,
            "reward": writer.rewards(reward),
            "next_obs": next_obs,
            "terminated": terminated,
            "truncated": truncated,
        }
        writer.add(rows, only_reset, info, also_reset)
        return result

    def _copied(self, obs: Any) -> Any:
        """Environments overwrite their arrays."""
        return encode(self._obs_space, obs, self.num_envs, self._writer.copied)

    def _before_reset(self, were_reset: Any, obs: Any, returned_obs: Any, info: Any) -> Any:
        """The observations that the step from `obs` led to."""
        if isinstance(were_reset, np.ndarray) and not were_reset.any():
            return self._obs
        if self._repeats:
            final = obs
        elif (given := self._resets.final_obs(returned_obs, info)) is None:
            self._writer.require_none(were_reset, self._resets.no_final_obs)
            return self._obs
        elif isinstance(given, list):
            return self._with_each(given, were_reset)
        else:
            final = self._copied(given)
            _check_alike(final, self._obs)
        return mapped(lambda own, last: self._writer.where(were_reset, last, own), self._obs, final)

    def _with_each(self, finals: list[Any], were_reset: Any) -> Any:
        next_obs = mapped(lambda own: own.clone() if hasattr(own, "clone") else own.copy(), self._obs)
        for i in np.flatnonzero(to_numpy(were_reset)).tolist():
            if finals[i] is None:
                raise ValueError(self._resets.no_final_obs)
            put(next_obs, i, encode(self._obs_space, finals[i], None, self._writer.copied))
        return next_obs


def _check_alike(final: Any, obs: Any) -> None:
    found, expected = (mapped(lambda own: tuple(getattr(own, "shape", ())), each) for each in (final, obs))
    if found != expected:
        raise ValueError(
            f"The final observations have the shapes {found}, but the others {expected}. Put RecordVector "
            "inside the wrapper that changes them."
        )
