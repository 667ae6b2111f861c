"""Turns the members of Gymnasium spaces into the nested dicts of arrays that a buffer stores."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


def encode(space: Space[Any], value: Any, count: int | None = None) -> Any:
    """Copies one member of `space`, or a vector environment's batch of `count` members.

    A Tuple becomes a dict with the keys "0", "1" and so on, since its members may differ in shape.
    """
    if isinstance(space, spaces.Dict):
        return {str(key): encode(member, value[key], count) for key, member in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return {str(i): encode(member, value[i], count) for i, member in enumerate(space.spaces)}
    if isinstance(space, _ARRAY_SPACES):
        return _array(space, value, () if count is None else (count,))
    return copy.deepcopy(value if count is None else list(value))


def take(batch: Any, indices: NDArray[np.intp]) -> Any:
    """Copies the given environments out of an encoded batch."""
    if isinstance(batch, dict):
        return {key: take(member, indices) for key, member in batch.items()}
    return [batch[i] for i in indices] if isinstance(batch, list) else batch[indices]


def put(batch: Any, index: int, value: Any) -> None:
    """Replaces one environment's part of an encoded batch."""
    if isinstance(batch, dict):
        for key, member in batch.items():
            put(member, index, value[key])
    else:
        batch[index] = value


def to_numpy(value: Any) -> NDArray[Any]:
    """Also takes a tensor that is on a GPU or needs gradients."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _array(space: Space[Any], value: Any, leading: Sequence[int]) -> NDArray[Any]:
    """Copies `value` with the space's dtype and shape, where that changes nothing but a float's precision.

    Otherwise the first row would fix the field's dtype: an action of `[0]` would rule out `[0.5]`.
    """
    array = to_numpy(value)
    with np.errstate(invalid="ignore"):
        cast = array.astype(space.dtype)
    if cast.dtype != array.dtype and cast.dtype.kind != "f" and not np.array_equal(cast, array):
        cast = array.copy()
    shape = (*leading, *(space.shape or ()))
    if cast.shape != shape and cast.squeeze().shape == tuple(length for length in shape if length != 1):
        return cast.reshape(shape)
    return cast
