"""Turns the members of Gymnasium spaces into the nested dicts of arrays that a buffer stores."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from replaydb._values import as_array, equal_numbers, from_tensor
from replaydb._wide_ints import wide_array
from replaydb.integrations._recording.gymnasium_versions import ONE_OF
from replaydb.schema import Field, Path

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)

CopyArray = Callable[[Any, Any], Any]  # Takes a value, and its space's dtype or None.


def to_numpy(value: Any) -> NDArray[Any]:
    """Also takes a tensor that is on a GPU or needs gradients."""
    return from_tensor(value) if hasattr(value, "detach") else wide_array(value)


def copy_array(value: Any, dtype: Any) -> NDArray[Any]:
    """A copy with that dtype, where that changes nothing but a float's precision.

    Otherwise the first row would fix the field's dtype: an action of `[0]` would rule out `[0.5]`.
    """
    if dtype is None:
        return as_array(value, "obs").copy()
    array = to_numpy(value)
    with np.errstate(invalid="ignore"):
        cast = array.astype(dtype)
    if cast.dtype != array.dtype and cast.dtype.kind != "f" and not equal_numbers(cast, array).all():
        return array.copy()
    return cast


def encode(
    space: Space[Any] | None, value: Any, count: int | None = None, copied: CopyArray = copy_array
) -> Any:
    """Copies one member of `space`, or a vector environment's batch of `count` members.

    A Tuple becomes a dict with the keys "0", "1" and so on, since its members may differ in shape. With no
    space, the value's own nesting and dtypes count.
    """
    if (members := _members(space, value)) is not None:
        return {str(key): encode(member, value[key], count, copied) for key, member in members.items()}
    if space is None:
        return _shaped(copied(value, None), None, count)
    if isinstance(space, _ARRAY_SPACES):
        return _shaped(copied(value, space.dtype), space.shape, count)
    return copy.deepcopy(value if count is None else list(value))


def _members(space: Space[Any] | None, value: Any = None) -> Mapping[Any, Space[Any] | None] | None:
    if isinstance(space, spaces.Dict):
        return space.spaces
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    if space is None and isinstance(value, Mapping | tuple):
        return dict.fromkeys(value if isinstance(value, Mapping) else range(len(value)))
    return None


def _shaped(array: Any, own: tuple[int, ...] | None, count: int | None) -> Any:
    """With the space's shape, if only axes of length 1 differ."""
    found, shape = tuple(array.shape), (*(() if count is None else (count,)), *(own or ()))
    if own is not None and found != shape and [n for n in found if n != 1] == [n for n in shape if n != 1]:
        return array.reshape(shape)
    if count is not None and found[:1] != (count,):
        raise ValueError(
            f"An observation or action has shape {found}, but its first axis must have one entry for each "
            f"of the {count} environments. For an environment that is not batched, use Record."
        )
    return array


def varying_fields(space: Space[Any] | None, path: Path = ()) -> Iterator[tuple[Path, Field]]:
    """The parts of `space` whose first value does not show what the others may be, and their fields."""
    for key, member in (_members(space) or {}).items():
        yield from varying_fields(member, (*path, str(key)))
    if isinstance(space, spaces.Sequence) and isinstance(space.feature_space, _ARRAY_SPACES):
        yield path, Field(shape=(None, *(space.feature_space.shape or ())), dtype=space.feature_space.dtype)
    elif isinstance(space, ONE_OF) and all(isinstance(own, spaces.Discrete) for own in space.spaces):
        return  # Always two integers.
    elif isinstance(space, (spaces.Sequence, spaces.Graph, ONE_OF, spaces.Text)):
        yield path, Field(dtype=object)


def mapped(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Calls `function` for each leaf of an encoded value, with the same leaf of the others."""
    if not isinstance(tree, dict):
        return function(tree, *others)
    return {key: mapped(function, own, *(other[key] for other in others)) for key, own in tree.items()}


def leaves_of(tree: Any) -> Iterator[Any]:
    if isinstance(tree, Mapping):
        for own in tree.values():
            yield from leaves_of(own)
    else:
        yield tree


def take(batch: Any, indices: NDArray[np.intp]) -> Any:
    """Copies the given environments out of an encoded batch."""
    return mapped(lambda own: [own[i] for i in indices] if isinstance(own, list) else own[indices], batch)


def put(batch: Any, index: int, value: Any) -> None:
    """Replaces one environment's part of an encoded batch."""
    mapped(lambda own, new: own.__setitem__(index, new), batch, value)
