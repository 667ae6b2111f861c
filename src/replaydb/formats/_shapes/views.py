"""Views of a file's arrays that several formats need: rings, rows left out, and flags that a file lacks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb.formats._shapes.dataset import Arrays
from replaydb.formats._source import FormatError
from replaydb.formats._trees.array import FileArray, joined, plain


def count_in(values: Mapping[str, Any], name: str, where: object, most: int | None = None) -> int:
    """A size or a position that a buffer saved."""
    value = values.get(name)
    if not isinstance(value, int | np.integer) or value < 0 or (most is not None and value > most):
        limit = "" if most is None else f" up to {most:,}"
        raise FormatError(f"{where} is damaged: its {name} is {repr(value)[:50]}, and not a count{limit}.")
    return int(value)


def numbers_in(array: FileArray, name: str, where: object, kinds: str = "biuf") -> NDArray[Any]:
    """The whole of a small array with one number in each row."""
    if len(array.shape) != 1 or (array.dtype.kind not in kinds and array.length):
        raise FormatError(
            f"{name!r} in {where} is {array.dtype}{list(array.shape)}, and not a list of numbers."
        )
    return np.asarray(array.whole())


def check_slots(arrays: Arrays, shape: tuple[int, ...], where: object) -> None:
    for name, array in arrays.items():
        if array.shape[: len(shape)] != shape:
            raise FormatError(
                f"{name!r} in {where} has shape {list(array.shape)}, but the buffer's is {list(shape)}."
            )


def oldest_first(ring: FileArray, size: int, head: int) -> FileArray:
    """The first `size` slots, starting with `head`."""
    return joined([ring.rows(head, size), ring.rows(0, min(head, size))])


def without_rows(array: FileArray, dropped: NDArray[Any]) -> FileArray:
    """`dropped` rises."""
    kept_before = dropped - np.arange(len(dropped), dtype=np.int64)

    def read(start: int, stop: int) -> Any:
        rows = np.arange(start, stop, dtype=np.int64)
        rows += np.searchsorted(kept_before, rows, "right")
        first, last = (int(rows[0]), int(rows[-1]) + 1) if len(rows) else (0, 0)
        values = plain(array.read(first, last))
        return [values[k] for k in rows - first] if isinstance(values, list) else values[rows - first]

    return dataclasses.replace(array, shape=(array.shape[0] - len(dropped), *array.shape[1:]), read=read)


def raised_at(rows: ArrayLike, count: int) -> FileArray:
    """A flag for each of `count` rows."""
    ordered = np.sort(np.asarray(rows, np.int64))

    def read(start: int, stop: int) -> NDArray[np.bool_]:
        flags = np.zeros(stop - start, np.bool_)
        flags[ordered[slice(*np.searchsorted(ordered, [start, stop]))] - start] = True
        return flags

    return FileArray((count,), np.dtype(np.bool_), read)
