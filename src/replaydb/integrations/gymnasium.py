"""Gymnasium wrappers that record every step into a buffer.

Both store `obs`, `action`, `reward`, `next_obs`, `terminated` and `truncated`. Dict spaces nest, and a Tuple
becomes a dict with the keys "0", "1" and so on. Closing a wrapper leaves its buffer open. In a buffer
that has other names, such as an imported one, they write under its roles.
"""

import warnings
from collections.abc import Sequence
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import NDArray

import replaydb as rdb
from replaydb._extras import require

require("gymnasium", "gymnasium")

import gymnasium as gym  # noqa: E402
from gymnasium.envs.registration import EnvSpec  # noqa: E402
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper  # noqa: E402

from replaydb.integrations._naming import Naming  # noqa: E402
from replaydb.integrations._spaces import encode, put, take, to_numpy  # noqa: E402

__all__ = ["Record", "RecordVector"]

_RESET_NEEDED = "Call reset() on the recording wrapper before step(): it has not seen an observation yet."


class Record(gym.Wrapper[Any, Any, Any, Any]):
    """Adds each step of `env` to `buf`, in the given stream and partition. A reset ends the episode."""

    def __init__(
        self, env: gym.Env[Any, Any], buf: rdb.Buffer, *, stream: int | str = 0, partition: int | str = 0
    ) -> None:
        if isinstance(env, VectorEnv):
            raise TypeError("Record takes a single environment. Use RecordVector for a vector environment.")
        super().__init__(env)
        self.buffer = buf
        self._stream, self._partition = stream, partition
        self._autoresets = _has_autoreset_wrapper(env)
        self._naming = Naming(buf)
        self._obs: Any = None
        self._ended, self._begins = False, True

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """Leaves this wrapper out, so that the environment can be made again without the buffer."""
        return self.env.spec

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        if not self._ended:
            self.buffer.end_episode(self._stream, self._partition)
        self._obs, self._ended = encode(self.observation_space, obs), False
        self._begins = True
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._obs is None:
            raise gym.error.ResetNeeded(_RESET_NEEDED)
        taken = encode(self.action_space, action)  # Before the step, which may clip it in place.
        result = self.env.step(action)
        next_obs, reward, terminated, truncated, info = result

        was_reset = self._ended and self._autoresets
        obs, self._obs = self._obs, encode(self.observation_space, next_obs)
        self._ended = bool(terminated or truncated)
        if not was_reset:
            row = {
                "obs": obs,
                "action": taken,
                "reward": _reward(reward),
                "next_obs": self._obs,
                "terminated": bool(terminated),
                "truncated": bool(truncated),
            }
            if self._naming.is_standard():
                self.buffer.add(row, stream=self._stream, partition=self._partition)
            else:
                self._naming.add(row, self._begins, info, self._stream, self._partition)
            self._begins = self._ended
        return result


class RecordVector(VectorWrapper):
    """Adds each step of the vector environment `envs` to `buf`, in any autoreset mode.

    Only real transitions are stored, each with its true next observation. `stream` names each environment's
    stream, by default 0, 1, 2... `partition` is one name for all, or one for each.
    """

    def __init__(
        self,
        envs: VectorEnv,
        buf: rdb.Buffer,
        *,
        stream: Sequence[int | str] | NDArray[Any] | None = None,
        partition: int | str | Sequence[int | str] | NDArray[Any] = 0,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(
                f"RecordVector takes a gymnasium.vector.VectorEnv, not {type(envs).__name__}. "
                "Use Record for a single environment."
            )
        super().__init__(envs)
        count = envs.num_envs
        if getattr(envs.unwrapped, "batch_size", count) != count:
            raise ValueError(
                "RecordVector needs every environment in every step: set batch_size to num_envs."
            )
        self.buffer = buf
        self._mode = _autoreset_mode(envs)
        self._streams = _one_each("stream", range(count) if stream is None else stream, count)
        self._partitions = _one_each("partition", partition, count)
        if len(set(zip(self._streams, self._partitions, strict=True))) < count:
            raise ValueError(
                "Two environments would write one stream. Give each its own name in stream=[...]."
            )
        self._obs: Any = None
        self._naming = Naming(buf)
        self._ended, self._begins = np.zeros(count, bool), np.ones(count, bool)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        mask = (options or {}).get("reset_mask")  # Before the reset, which removes it from the options.
        obs, info = self.env.reset(seed=seed, options=options)
        was_reset = np.ones(self.num_envs, bool) if mask is None else to_numpy(mask)
        for i in np.flatnonzero(was_reset & ~self._ended):
            self.buffer.end_episode(self._streams.item(i), self._partitions.item(i))
        self._obs = encode(self.single_observation_space, obs, self.num_envs)
        self._ended &= ~was_reset
        self._begins |= was_reset
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._obs is None:
            raise gym.error.ResetNeeded(_RESET_NEEDED)
        taken = encode(self.single_action_space, actions, self.num_envs)
        result = self.env.step(actions)
        returned_obs, reward, terminated, truncated, info = result

        terminated, truncated = to_numpy(terminated).astype(bool), to_numpy(truncated).astype(bool)
        obs, self._obs = self._obs, encode(self.single_observation_space, returned_obs, self.num_envs)
        had_ended, self._ended = self._ended, terminated | truncated
        rows = {
            "obs": obs,
            "action": taken,
            "reward": _reward(reward),
            "next_obs": self._next_obs(info),
            "terminated": terminated,
            "truncated": truncated,
        }
        if not self._naming.is_standard():
            self._add_each(rows, info, had_ended & (self._mode is AutoresetMode.NEXT_STEP))
        elif self._mode is not AutoresetMode.NEXT_STEP or not had_ended.any():
            self.buffer.extend(rows, stream=self._streams, partition=self._partitions)
        elif not had_ended.all():
            real = np.flatnonzero(~had_ended)  # For the others, this step was their reset.
            self.buffer.extend(take(rows, real), stream=self._streams[real], partition=self._partitions[real])
        return result

    def _add_each(self, rows: Any, info: Any, were_reset: NDArray[np.bool_]) -> None:
        for i in np.flatnonzero(~were_reset).tolist():
            own = _info_of(info, i)
            if self._mode is AutoresetMode.SAME_STEP and self._ended[i]:
                own = own.get("final_info", {})
            self._naming.add(
                _row_of(rows, i), self._begins[i], own, self._streams.item(i), self._partitions.item(i)
            )
            self._begins[i] = self._ended[i]

    def _next_obs(self, info: Any) -> Any:
        """The observations that the step led to. With same-step autoreset, final ones come in `info`."""
        if self._mode is not AutoresetMode.SAME_STEP or not self._ended.any():
            return self._obs
        next_obs = take(self._obs, np.arange(self.num_envs))
        for i in np.flatnonzero(self._ended).tolist():
            try:
                final = info[i]["final_obs"] if isinstance(info, list) else info["final_obs"][i]
            except KeyError:
                raise ValueError(
                    'An episode ended under same-step autoreset, but info has no "final_obs", so its last '
                    "step cannot be recorded. Put RecordVector inside the wrapper that drops it."
                ) from None
            put(next_obs, i, encode(self.single_observation_space, final))
        return next_obs


def _row_of(rows: Any, i: int) -> Any:
    return {key: _row_of(own, i) for key, own in rows.items()} if isinstance(rows, dict) else rows[i]


def _info_of(info: Any, i: int) -> dict[str, Any]:
    """One environment's. Beside each key, `_key` says which environments have it."""
    if isinstance(info, list):
        return dict(info[i])
    return {
        key: _info_of(own, i) if isinstance(own, dict) else info[key][i]
        for key, own in info.items()
        if not str(key).startswith("_") and np.iterable(own) and (f"_{key}" not in info or info[f"_{key}"][i])
    }


def _reward(reward: Any) -> Any:
    """As Python floats, which a buffer stores as float32 unless its `reward` is declared otherwise."""
    return to_numpy(reward).astype(np.float64).tolist()


def _has_autoreset_wrapper(env: gym.Env[Any, Any]) -> bool:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.Autoreset):
            return True
        env = env.env
    return False


def _autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    mode = envs.metadata.get("autoreset_mode")
    if envs.metadata is envs.unwrapped.metadata:
        # Some environments keep their metadata on the class, where a later instance overwrites the mode.
        mode = getattr(envs.unwrapped, "autoreset_mode", mode)
    if mode is None:
        warnings.warn(
            f'{envs} has no metadata["autoreset_mode"]; assuming next-step autoreset.', stacklevel=3
        )
        return AutoresetMode.NEXT_STEP
    return AutoresetMode(mode)


def _one_each(argument: str, names: Any, count: int) -> NDArray[Any]:
    """An array of `count` stream or partition names: integers if they all are, else objects."""
    each = [names] * count if isinstance(names, int | str | np.integer) else list(names)
    if len(each) != count:
        raise ValueError(f"{argument} has {len(each)} names, but there are {count} environments.")
    each = [name.item() if isinstance(name, np.generic) else name for name in each]
    return np.array(each, np.int64 if all(isinstance(name, int) for name in each) else object)
