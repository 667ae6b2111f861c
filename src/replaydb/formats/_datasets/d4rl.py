"""D4RL-style HDF5: one flat file with `observations`, `actions`, `rewards`, `terminals` and `timeouts`."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._extras import require
from replaydb._roles import Declared
from replaydb.formats._columns import FLAGS, find_roles, leaves, stored_endings, top
from replaydb.formats._datasets.minari import is_minari_file
from replaydb.formats._excerpt import Excerpt, Exporter, dataset_name
from replaydb.formats._shapes.dataset import Arrays, Dataset, Part, Run
from replaydb.formats._shapes.home_made import flat_file, home_made, own_arrays
from replaydb.formats._source import FormatError
from replaydb.formats._table_export import Array, arrays
from replaydb.formats._trees.hdf5 import SUFFIXES, is_hdf5
from replaydb.formats._trees.opening import open_tree
from replaydb.formats._trees.tree import Tree

_NAMES = {"obs": "observations", "next_obs": "next_observations", "action": "actions", "reward": "rewards"}
_CHUNK_BYTES = 1 << 20


def _detect(path: Path) -> bool:
    return is_hdf5(path) and not is_minari_file(path)


def _flat(path: Path, roles: Declared) -> Dataset:
    """The file's own arrays, or else those of its numbered chunks under `virtual/`."""
    tree = open_tree(path)
    own = _outside_chunks(tree)
    if _has_steps(own) or roles.get("reward") in list(own):
        return flat_file(path, arrays=_outside_chunks)
    chunks = [name for name in tree.matching("virtual/*") if name.partition("/")[2].isdecimal()]
    if not chunks or not all(_has_steps(tree.group(name).arrays()) for name in chunks):
        raise FormatError(
            f"{path} is not a D4RL-style file: it has no observations, actions or rewards at its top level, "
            f"only: {', '.join(tree.names()[:10]) or 'nothing'}."
        )

    def load(name: str) -> Run:
        tree = open_tree(path)
        return Run(tree.group(name).arrays() | (_outside_chunks(tree) if name == chunks[0] else {}))

    return Dataset([Part(f"{name!r} in {path}", functools.partial(load, name)) for name in chunks])


def _outside_chunks(tree: Tree) -> dict[str, Any]:
    return {name: array for name, array in own_arrays(tree).items() if top(name) != "virtual"}


def _has_steps(arrays: Arrays) -> bool:
    return not find_roles(arrays).keys().isdisjoint(_NAMES)


def _write(excerpt: Excerpt, target: Path, dest: Path) -> None:
    h5py = require("h5py", "hdf5")
    excerpt.need("d4rl", "obs", "action", "reward")
    excerpt.warn_of_missing_agents()
    roles = excerpt.roles
    tops = {roles[role]: name for role, name in _NAMES.items() if role in roles}
    flags = leaves(excerpt.fields, *(roles.get(role) for role in FLAGS))
    # `terminals` and `timeouts` say all that flags for the whole step do. Flags for each agent say more.
    summed_up = [name for name in flags if "/" not in name and excerpt.fields[name].shape in ((), (1,))]
    names = {name: dataset_name(name, tops) for name in excerpt.fields if name not in summed_up}
    with h5py.File(target, "w") as file:
        for array in itertools.chain(_endings(excerpt), arrays(excerpt, names)):
            _write_array(file, array)
    excerpt.advance(len(excerpt.ids) * len(summed_up))


def _endings(excerpt: Excerpt) -> list[Array]:
    endings = [stored_endings(excerpt.buf, ids) for ids in excerpt.id_blocks()]
    terminals, timeouts = (np.concatenate(flags) for flags in zip(*endings, strict=True))
    # D4RL's readers know an episode's end by these two alone.
    timeouts[excerpt.last_rows[:-1]] |= ~excerpt.flagged[:-1]
    return [Array.of("terminals", terminals), Array.of("timeouts", timeouts)]


def _write_array(file: Any, array: Array) -> None:
    text = array.dtype.kind == "U"
    dtype = require("h5py", "hdf5").string_dtype() if text else array.dtype
    layout = {}
    if array.shape and all(array.shape):
        row_bytes = int(np.prod(array.shape[1:], dtype=np.int64)) * array.dtype.itemsize
        rows = min(array.shape[0], max(1, _CHUNK_BYTES // row_bytes))
        layout = {"chunks": (rows, *array.shape[1:]), "compression": "gzip", "compression_opts": 1}
    dataset = file.create_dataset(array.name, array.shape, dtype, **layout)
    start = 0
    for block in array.blocks:
        values = block.astype(object) if text else block
        if not array.shape:
            dataset[()] = values[()]
        elif block.size:
            dataset[start : start + len(block)] = values
            start += len(block)


IMPORTER = home_made(
    "d4rl", "an HDF5 file with observations, actions, rewards and terminals", _detect, by_default=_flat
)
EXPORTER = Exporter("d4rl", lambda dest: dest.suffix.lower() in SUFFIXES, _write)
