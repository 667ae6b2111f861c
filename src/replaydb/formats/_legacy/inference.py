"""Finds the field that holds a column of loose Python values without changing any of them."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from replaydb._kernels import BEGINS
from replaydb._wide_ints import wide_array
from replaydb.formats._source import Block, rows_per_block
from replaydb.schema import Field

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
_MAX_BLOCK_ROWS = 8192


class SeenValues:
    """What has been seen of one field's values.

    Numbers of one shape make an array field, in the dtype that NumPy gives them together (if `promote`).
    Shapes that differ make it ragged, dicts with the same keys nest, and anything else makes an object
    field, as `opaque` does.
    """

    def __init__(self, *, opaque: bool = False, promote: bool = True) -> None:
        self._opaque = opaque
        self._promote = promote
        self._kinds: set[tuple[tuple[int, ...], np.dtype[Any]]] = set()
        self._children: dict[str, SeenValues] | None = None

    def observe(self, values: Iterable[Any]) -> None:
        if isinstance(values, np.ndarray):
            self.observe_array(values.shape[1:], values.dtype)
            return
        for value in values:
            if self._opaque:
                return
            if isinstance(value, dict):
                self._observe_dict(value)
            elif (array := _as_numbers(value)) is None:
                self._opaque = True
            else:
                self.observe_array(array.shape, array.dtype)

    def observe_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._kinds.add((shape, dtype))
        self._opaque |= self._children is not None or dtype.kind not in "biufc"

    def _observe_dict(self, value: dict[Any, Any]) -> None:
        if self._children is None:
            self._children = {key: SeenValues() for key in value}
            self._opaque = bool(self._kinds) or not value or not all(type(key) is str for key in value)
        if value.keys() != self._children.keys():
            self._opaque = True
            return
        for key, child in self._children.items():
            child.observe([value[key]])

    def _layout(self) -> tuple[tuple[int | None, ...], np.dtype[Any]] | None:
        """The shape and dtype of an array field; None for an object field."""
        shapes = {shape for shape, _ in self._kinds}
        dtypes = {dtype.newbyteorder("=") for _, dtype in self._kinds}
        if self._opaque or len({len(shape) for shape in shapes}) != 1:
            return None
        if len(dtypes) > 1 and not self._promote:
            return None
        axes = zip(*shapes, strict=True)
        shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in axes)
        return shape, np.dtype(np.result_type(*dtypes).name)

    def fields(self, name: str, **declared: Any) -> dict[str, Field]:
        """The declarations for this column, by flat name."""
        if self._children and not self._opaque:
            nested = (child.fields(f"{name}/{key}", **declared) for key, child in self._children.items())
            return {flat: field for fields in nested for flat, field in fields.items()}
        if (layout := self._layout()) is None:
            return {name: Field(dtype=object, **declared)}
        return {name: Field(shape=layout[0], dtype=layout[1], **declared)}

    def pack(self, values: Collection[Any]) -> Any:
        """`values` in the form that `Buffer.extend` takes for this column."""
        if self._children and not self._opaque:
            return {key: child.pack([v[key] for v in values]) for key, child in self._children.items()}
        if (layout := self._layout()) is None:
            return [_storable(value) for value in values]
        shape, dtype = layout
        return [np.asarray(value, dtype) for value in values] if None in shape else np.asarray(values, dtype)

    def largest_bytes(self) -> int:
        if self._children and not self._opaque:
            return sum(child.largest_bytes() for child in self._children.values())
        return max((math.prod(shape) * dtype.itemsize for shape, dtype in self._kinds), default=0)


def declare(columns: Mapping[str, SeenValues]) -> dict[str, Field]:
    return {flat: field for name, column in columns.items() for flat, field in column.fields(name).items()}


def block_rows(columns: Mapping[str, SeenValues]) -> int:
    return min(_MAX_BLOCK_ROWS, rows_per_block(sum(column.largest_bytes() for column in columns.values())))


def pack_blocks(
    columns: Mapping[str, SeenValues], rows: Sequence[Any], partition: int = 0
) -> Iterator[Block]:
    """Blocks of `rows`, each of which is a sequence with a value per column."""
    step = block_rows(columns)
    marks = _unseen_resets(columns, rows)
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        by_column = zip(columns.items(), zip(*part, strict=True), strict=True)
        packed = {name: column.pack(values) for (name, column), values in by_column}
        yield Block(packed, len(part), partition, marks=marks[start : start + step])


def _unseen_resets(columns: Mapping[str, SeenValues], rows: Sequence[Any]) -> np.ndarray[Any, Any]:
    """Marks the rows that do not start from the last one's next state, where a buffer would not notice.

    It compares only fields of one layout, and these two differ if, say, the last next state is None.
    """
    marks = np.zeros(len(rows), np.uint8)
    if "state" in columns and columns["state"].fields("") != columns["next_state"].fields(""):
        state, next_state = map(list(columns).index, ("state", "next_state"))
        marks[1:] = [0 if _same(last[next_state], row[state]) else BEGINS for last, row in pairwise(rows)]
    return marks


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return first is second or np.array_equal(first, second)


def _as_numbers(value: Any) -> np.ndarray[Any, Any] | None:
    """`value` as an array of numbers, or None if it is not one."""
    if type(value) is not np.ndarray:
        if not _holds_numbers(value):
            return None
        try:
            value = wide_array(value)
        except ValueError:  # Lists of unequal length.
            return None
    return value if value.dtype.kind in "biufc" else None


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple | deque):
        return all(map(_holds_numbers, value))
    return isinstance(value, _NUMBERS) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _storable(value: Any) -> Any:
    """`value` with the containers that an object field lacks (deques and sets) as lists."""
    if isinstance(value, dict):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_storable, value))
    if isinstance(value, list | deque | set | frozenset):
        return list(map(_storable, value))
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return np.fromiter(map(_storable, value.flat), object, value.size).reshape(value.shape)
    return bytes(value) if isinstance(value, bytearray) else value
