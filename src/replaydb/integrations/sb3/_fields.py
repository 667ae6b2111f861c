"""The fields that hold Stable-Baselines3's transitions, with the stock buffer's shapes and dtypes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape

import replaydb as rdb

_SMALLEST_IMAGE_BYTES = 1024
# Four grey frames, or three or four in colour. Other stacks take longer to weave than to copy whole.
_QUICK_CHANNELS_LAST = (4, 9, 12)


class Layout:
    """Declares the fields for a pair of spaces, and shapes transitions into rows of them."""

    def __init__(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        self._is_dict = isinstance(observation_space, spaces.Dict)
        members = observation_space.spaces if isinstance(observation_space, spaces.Dict) else None
        self._obs = {
            key: _observation_field(space) for key, space in (members or {"": observation_space}).items()
        }
        dtype = np.float32 if action_space.dtype == np.float64 else action_space.dtype
        self._action = rdb.Field(shape=(get_action_dim(action_space),), dtype=dtype)

    def declarations(self, overrides: Mapping[str, rdb.Field]) -> dict[str, rdb.Field]:
        """An override replaces what was guessed for that field, or for every member of a Dict."""
        return {**self._guessed(overrides), "action": self._action, **overrides}

    def quick_fields(self, overrides: Mapping[str, rdb.Field]) -> set[str]:
        """Those that nobody asked to compress, and so must not sample more slowly for it."""
        return {prefix + name for name in self._guessed(overrides) for prefix in ("", "next_")}

    def _guessed(self, overrides: Mapping[str, rdb.Field]) -> dict[str, rdb.Field]:
        guessed = {f"obs/{key}" if self._is_dict else "obs": field for key, field in self._obs.items()}
        return {name: field for name, field in guessed.items() if not {name, "obs"} & overrides.keys()}

    def no_rows(self, name: str, n_envs: int) -> Any:
        """What a field of `rows` looks like over no steps."""
        if name in ("obs", "next_obs"):
            arrays = {key: _no_rows(field, n_envs) for key, field in self._obs.items()}
            return arrays if self._is_dict else arrays[""]
        if name == "action":
            return _no_rows(self._action, n_envs)
        return np.zeros((0, n_envs), np.float32 if name == "reward" else bool)

    def rows(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, timeout: Any
    ) -> dict[str, Any]:
        """Each argument holds the same number of transitions, on one or more leading axes."""
        done, timeout = np.asarray(done, bool).ravel(), np.asarray(timeout, bool).ravel()
        if len(timeout) != len(done):
            raise ValueError(
                f"infos needs one dict for each of {len(done)} environments, not {len(timeout)}."
            )
        truncated = done & timeout
        leading = done.shape
        return {
            "obs": self._observations(obs, leading),
            "action": _column("action", self._action, action, leading),
            "reward": np.asarray(reward, np.float32).ravel(),
            "next_obs": self._observations(next_obs, leading),
            "terminated": done ^ truncated,
            "truncated": truncated,
        }

    def row(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, timeout: Any
    ) -> dict[str, Any]:
        """One environment's transition, without the cost of arrays for its scalars."""
        ended = bool(np.asarray(done).item())
        truncated = ended and bool(timeout)
        return {
            "obs": self._observations(obs, ()),
            "action": _column("action", self._action, action, ()),
            "reward": float(np.asarray(reward).item()),
            "next_obs": self._observations(next_obs, ()),
            "terminated": ended and not truncated,
            "truncated": truncated,
        }

    def _observations(self, obs: Any, leading: tuple[int, ...]) -> Any:
        if self._is_dict:
            return {key: _column(f"obs/{key}", field, obs[key], leading) for key, field in self._obs.items()}
        return _column("obs", self._obs[""], obs, leading)


def _no_rows(field: Any, n_envs: int) -> NDArray[Any]:
    return np.zeros((0, n_envs, *field.shape), field.dtype)


def _column(name: str, field: Any, values: Any, leading: tuple[int, ...]) -> NDArray[Any]:
    array = np.asarray(values, field.dtype)
    try:
        return array.reshape(leading + field.shape)
    except ValueError:
        raise rdb.SchemaError(
            f"{name!r} has shape {array.shape}, but its space asks for {leading + field.shape}. "
            "Give the buffer the spaces of the environment that fills it."
        ) from None


def _observation_field(space: Space[Any]) -> rdb.Field:
    shape = get_obs_shape(space)
    if not isinstance(shape, tuple):
        raise TypeError("Stable-Baselines3 does not support a Dict space inside a Dict space. Flatten it.")
    field = rdb.Field(shape=shape, dtype=space.dtype)
    if space.dtype != np.uint8 or len(shape) < 2 or np.prod(shape, dtype=np.int64) < _SMALLEST_IMAGE_BYTES:
        return field
    field = dataclasses.replace(field, compress=True)
    if len(shape) == 2:
        return field
    # A wrong guess at the stack never changes a row: frames are shared only when equal.
    axis = 2 if len(shape) == 3 and shape[2] < shape[0] else 0
    is_colour_stack = len(shape) == 3 and shape[axis] >= 9 and shape[axis] % 3 == 0
    if axis == 2 and shape[2] not in _QUICK_CHANNELS_LAST:
        return field
    return dataclasses.replace(
        field, stack_axis=axis, stack_size=shape[axis] // 3 if is_colour_stack else None
    )
