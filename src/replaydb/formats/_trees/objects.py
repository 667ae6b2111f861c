"""Python values that are already in memory, such as a pickle's, as trees."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from replaydb._wide_ints import wide_array
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.tree import DictTree, Node
from replaydb.schema import Field


def node_of(value: Any, file: object, name: str = "") -> Node:
    """A dict is a group, and so is a list of dicts with the same keys. Any other list has a row an item."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        value = value.tolist()
    if isinstance(value, deque):
        value = list(value)
    if isinstance(value, list) and value and all(_same_keys(row, value[0]) for row in value):
        value = {key: [row[key] for row in value] for key in value[0]}
    prefix = f"{name}/" if name else ""
    if _same_keys(value, value):
        return DictTree({key: node_of(value[key], file, prefix + key) for key in value}, file, prefix)
    if isinstance(value, np.ndarray) and value.dtype.names:
        return node_of({part: value[part] for part in value.dtype.names}, file, name)
    if isinstance(value, np.ndarray):
        return FileArray.of(value)
    if isinstance(value, list):
        return column_of(value)
    return FileArray((), np.dtype(object), lambda *_: value)


def column_of(rows: Sequence[Any]) -> FileArray:
    """Numbers of one shape make an array, and shapes that differ a ragged one. Others stay objects."""
    declared = None
    if all(isinstance(row, int | float | np.generic | np.ndarray) for row in rows):
        arrays = [wide_array(row) for row in rows]
        shapes, dtypes = {row.shape for row in arrays}, {row.dtype for row in arrays}
        if all(dtype.kind in "biufc" for dtype in dtypes) and len(set(map(len, shapes))) == 1:
            dtype = np.result_type(*dtypes)
            if len(shapes) == 1:
                own = (len(arrays), *arrays[0].shape)
                return FileArray(
                    own, dtype, lambda i, j: np.array(arrays[i:j], dtype).reshape(j - i, *own[1:])
                )
            shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))
            declared = Field(shape=shape, dtype=dtype)
    return FileArray.of(np.fromiter(rows, object, len(rows)), declared)


def _same_keys(row: Any, model: Any) -> bool:
    named = isinstance(row, dict) and bool(row) and all(isinstance(key, str) for key in row)
    return named and row.keys() == model.keys()
