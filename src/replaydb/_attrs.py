"""Turns episodes' attrs, a dict for each, into a column for each name."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.read.attrs import as_numbers, kinds_of, values_of
from replaydb._wide_ints import wide_array

Attrs = Mapping[str, Any]

_NUMBERS = frozenset({bool, int, float, complex})
_UNCHANGING = _NUMBERS | {type(None), str, bytes}


class RowAttrs(NamedTuple):
    """A batch's, until they are first used."""

    names: tuple[str, ...]
    each: Sequence[Attrs]  # For each row.
    shape: tuple[int, ...]

    def reshape(self, shape: tuple[int, ...]) -> "RowAttrs":
        return self._replace(shape=shape)

    def columns(self) -> dict[str, Any]:
        found = columns(self.names, self.each)
        return {name: column.reshape(self.shape + column.shape[1:]) for name, column in found.items()}


def columns(names: Iterable[str], each: Sequence[Attrs]) -> dict[str, NDArray[Any]]:
    names = tuple(names)
    return dict(zip(names, map(column, values_of(each, names)), strict=True))


def column(values: list[Any]) -> NDArray[Any]:
    """Numbers of one shape make an ordinary array, with NaN for missing floats. Others stay objects."""
    if (array := as_numbers(values)) is not None:
        return array
    kinds = kinds_of(values)
    are_numbers = all(issubclass(kind, (*_NUMBERS, np.number, np.bool_, np.ndarray)) for kind in kinds)
    if values and are_numbers and (np.ndarray not in kinds or len(set(map(np.shape, values))) == 1):
        array = wide_array(values)
        mixes_ints = array.dtype.kind == "f" and any(issubclass(kind, int | np.integer) for kind in kinds)
        if array.dtype.kind in "biufc" and not (mixes_ints and np.nanmax(np.abs(array)) >= 2.0**53):
            return array
    present = kinds - {type(None)}
    if present and all(issubclass(kind, float | np.floating) for kind in present):
        return np.array([math.nan if value is None else value for value in values], np.result_type(*present))
    return np.fromiter(values if kinds <= _UNCHANGING else map(copy.deepcopy, values), object, len(values))


def own_copy(attrs: Attrs) -> dict[str, Any]:
    """One that a user may change."""
    return {
        name: value if type(value) in _UNCHANGING else copy.deepcopy(value) for name, value in attrs.items()
    }
