"""Turns parallel sequences into rows, and refuses those of unequal length."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from replaydb.compat._queue import copied

_ENDLESS = (itertools.repeat, itertools.cycle, itertools.count)


def rows_of(columns: Mapping[str, Any]) -> list[list[Any]]:
    """A list of copies per row. An endless column, such as `itertools.repeat({})`, fits any length."""
    finite = {name: _listed(column) for name, column in columns.items() if not _is_endless(column)}
    lengths = dict(_lengths(finite))
    if len(set(lengths.values())) != 1:
        raise ValueError(f"The sequences differ in length, so no row was added: {lengths}.")
    count = next(iter(lengths.values()))
    by_row = [
        _by_row(finite[name], count) if name in finite else map(copied, itertools.islice(column, count))
        for name, column in columns.items()
    ]
    return list(map(list, zip(*by_row, strict=True)))


def _is_endless(column: Any) -> bool:
    return isinstance(column, _ENDLESS) and not operator.length_hint(column)


def _listed(column: Any) -> Any:
    """A generator may reuse its arrays from one value to the next."""
    return (
        list(map(copied, column))
        if isinstance(column, Iterable) and not isinstance(column, Sized)
        else column
    )


def _lengths(columns: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, column in columns.items():
        if isinstance(column, Mapping):
            yield from _lengths(column, f"{prefix}{name}/")
        elif (
            isinstance(column, str | bytes)
            or not isinstance(column, Sized)
            or getattr(column, "ndim", 1) == 0
        ):
            raise ValueError(f"{prefix}{name} must be a sequence with a value per row; got {column!r}.")
        else:
            yield f"{prefix}{name}", len(column)


def _by_row(column: Any, count: int) -> Any:
    if type(column) is np.ndarray and not column.dtype.hasobject:
        return column.copy()
    if not isinstance(column, Mapping):
        return map(copied, column)
    columns = {key: list(_by_row(values, count)) for key, values in column.items()}
    return [{key: values[row] for key, values in columns.items()} for row in range(count)]
