"""A pickle as a tree. None of its code runs, and its large arrays stay in the file."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._names import INFOS
from replaydb._wide_ints import wide_array
from replaydb.formats._pickles.inert import Inert, load_file, plain_data
from replaydb.formats._pickles.stored import StoredArray
from replaydb.formats._session import remembered
from replaydb.formats._source import FormatError
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.objects import column_of, node_of
from replaydb.formats._trees.tree import DictTree, Node, Tree

_SUFFIXES = (".pkl", ".pickle")
_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def is_pickle(path: Path) -> bool:
    """By its name; or by its start, unless the name is that of a checkpoint of PyTorch's."""
    if not path.is_file() or path.suffix.lower() in (".pt", ".pth", ".ckpt"):
        return False
    with path.open("rb") as file:
        start = file.read(2)
    return start in _STARTS or (path.suffix.lower() in _SUFFIXES and start != b"PK")


class Pickled:
    """Attributes:
    value: With each instance as an `Inert`.
    """

    def __init__(self, path: Path) -> None:
        self.value = load_file(path)

    @cached_property
    def data(self) -> Any:
        return plain_data(self.value)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Empty unless the whole pickle is one instance."""
        return self.value.attributes() if type(self.value) is Inert else {}


def pickled(path: Path) -> Pickled:
    return remembered((Pickled, path), lambda: Pickled(path))


def attributes_if(path: Path) -> dict[str, Any]:
    """For detectors."""
    return pickled(path).attributes if is_pickle(path) else {}


def open_pickle(path: Path) -> Tree:
    return tree_of(pickled(path).data, path)


def tree_of(data: Any, where: object) -> Tree:
    """From `plain_data`: a dict of arrays, or a list with a dict or a tuple for each row."""
    if isinstance(data, list) and data and all(type(row) is tuple for row in data):
        data = [dict(enumerate(row)) for row in data]
    if not isinstance(node := _node(data, where, ""), Tree):
        raise FormatError(f"{where} is neither a dict of arrays nor a list of dicts.")
    return node


def _node(data: Any, where: object, name: str) -> Node:
    """Infos stay whole, since their keys come and go. Any other key that a row lacks is None there."""
    if isinstance(data, list) and name in INFOS:
        return objects_of(data)
    if isinstance(data, list) and data and all(type(row) is dict for row in data):
        data = {key: [row.get(key) for row in data] for key in {key: 0 for row in data for key in row}}
    if isinstance(data, dict):
        prefix = f"{name}/" if name else ""
        members = {str(key): _node(own, where, f"{prefix}{key}") for key, own in data.items()}
        return DictTree(members, where, prefix)
    if isinstance(data, StoredArray):
        return FileArray.of(data)
    if isinstance(data, list | tuple):
        return _column(data)
    return node_of(wide_array(data) if isinstance(data, int | float | np.generic) else data, where, name)


def _column(rows: Sequence[Any]) -> FileArray:
    layouts = {(row.shape, row.dtype) if isinstance(row, StoredArray) else None for row in rows}
    if len(layouts) == 1 and (layout := layouts.pop()):
        shape, dtype = layout
        return FileArray(
            (len(rows), *shape), dtype, lambda i, j: np.array([row[:] for row in rows[i:j]], dtype)
        )
    return column_of([_as_numbers(in_memory(row)) for row in rows])


def _as_numbers(row: Any) -> Any:
    try:
        numbers = wide_array(row) if isinstance(row, list | tuple) and row else None
    except ValueError:
        return row
    return numbers if numbers is not None and numbers.dtype.kind in "biufc" else row


def objects_of(rows: Sequence[Any]) -> FileArray:
    return FileArray((len(rows),), np.dtype(object), lambda start, stop: in_memory(list(rows[start:stop])))


def in_memory(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: in_memory(own) for key, own in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(map(in_memory, data))
    return np.array(data) if isinstance(data, StoredArray) else data
