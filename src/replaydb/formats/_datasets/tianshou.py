"""Tianshou's buffers, from `save_hdf5` or pickled. A vector buffer is a ring for each environment."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from replaydb.formats._pickles.inert import load_bytes, plain_data
from replaydb.formats._session import remembered
from replaydb.formats._shapes.dataset import Dataset, Part, Run
from replaydb.formats._shapes.views import check_slots, count_in, oldest_first
from replaydb.formats._source import FormatError, Importer
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.opening import open_tree, tree_if
from replaydb.formats._trees.pickled import attributes_if, in_memory, pickled, tree_of
from replaydb.formats._trees.tree import Tree

_STATE = ("maxsize", "stack_num", "_size", "_index", "_insertion_idx", "_offset", "_lengths", "last_index")
_TIME_LIMIT = "info/TimeLimit.truncated"  # All that told before version 0.4.10.


def _detect(path: Path) -> bool:
    if tree := tree_if(path, "hdf5"):
        return isinstance(tree.get("_meta"), Tree) and "last_index" in tree
    return attributes_if(path).keys() >= {"_meta", "maxsize", "last_index"}


def _describe(path: Path) -> Dataset:
    state = _saved(path)[0]
    slots = count_in(state, "maxsize", path)
    rings = _vector_rings(state, slots, path) if "_offset" in state else [_lone_ring(state, slots, path)]

    def load(stream: int, offset: int, size: int, head: int) -> Run:
        arrays = _saved(path)[1]
        check_slots(arrays, (slots,), path)
        own = {name: oldest_first(array.rows(offset), size, head) for name, array in arrays.items()}
        if "truncated" not in own and _TIME_LIMIT in own:
            own["truncated"] = own[_TIME_LIMIT]
        return Run(own, stream=stream)

    parts = [
        Part(f"buffer {k} of {path}" if len(rings) > 1 else str(path), functools.partial(load, k, *ring))
        for k, ring in enumerate(rings)
        if ring[1]
    ]
    if not parts:
        raise FormatError(f"The buffer in {path} is empty.")
    return Dataset(
        parts, capacity=slots, meta={"tianshou": {"stack_num": count_in(state, "stack_num", path)}}
    )


def _lone_ring(state: dict[str, Any], slots: int, path: Path) -> tuple[int, int, int]:
    """Its first slot, its number of rows, and which is the oldest."""
    cursor = "_insertion_idx" if "_insertion_idx" in state else "_index"
    return 0, count_in(state, "_size", path, slots), count_in(state, cursor, path, slots)


def _vector_rings(state: dict[str, Any], slots: int, path: Path) -> list[tuple[int, int, int]]:
    saved = (state.get(name) for name in ("_offset", "_lengths", "last_index"))
    offsets, sizes, newest = lists = [
        own if isinstance(own, np.ndarray) else np.zeros(0, np.int64) for own in saved
    ]
    if (
        not all(own.ndim == 1 and own.shape == offsets.shape and own.dtype.kind == "i" for own in lists)
        or not ((offsets >= 0) & (sizes >= 0) & (sizes <= np.diff(offsets, append=slots))).all()
        or not ((sizes == 0) | ((newest >= offsets) & (newest < offsets + sizes))).all()
    ):
        raise FormatError(f"{path} is damaged: its _offset, _lengths and last_index do not fit together.")
    return list(zip(offsets.tolist(), sizes.tolist(), (newest - offsets + 1).tolist(), strict=True))


def _saved(path: Path) -> tuple[dict[str, Any], dict[str, FileArray]]:
    """The buffer's counters, and its arrays."""

    def load() -> tuple[dict[str, Any], dict[str, FileArray]]:
        if tree_if(path, "hdf5") is None:
            own = pickled(path).attributes
            state = {name: in_memory(plain_data(own[name])) for name in _STATE if name in own}
            return state, tree_of(plain_data(own["_meta"]), path).arrays()
        tree = open_tree(path)
        state = {name: _value(tree, name) for name in _STATE if name in tree}
        steps = tree.group("_meta")
        unpickled = {name: _value(steps, name) for name in steps.arrays() if _is_pickled(steps, name)}
        return tree.attrs | state, steps.arrays() | tree_of(unpickled, path).arrays()

    return remembered((IMPORTER.name, path), load)


def _is_pickled(tree: Tree, name: str) -> bool:
    """What HDF5 cannot hold, such as text, objects and NumPy's scalars, is saved as a pickle's bytes."""
    return str(tree.attrs_of(name).get("__data_type__", "ndarray")) not in ("ndarray", "Tensor")


def _value(tree: Tree, name: str) -> Any:
    value = tree.value(name)
    if not _is_pickled(tree, name):
        return value
    return plain_data(load_bytes(np.asarray(value).tobytes(), f"{tree.prefix + name!r} in {tree.file}"))


IMPORTER: Importer = Importer("tianshou", "a buffer of Tianshou's, as HDF5 or pickled", _detect, _describe)
