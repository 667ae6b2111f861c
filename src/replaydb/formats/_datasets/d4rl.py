"""D4RL-style HDF5: one flat file with `observations`, `actions`, `rewards`, `terminals` and `timeouts`."""

import dataclasses
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._extras import require
from replaydb._kernels import GAP
from replaydb._roles import Declared
from replaydb.formats._columns import FLAGS, find_roles, leaves, stored_endings, top
from replaydb.formats._datasets.minari import is_minari_file
from replaydb.formats._excerpt import Excerpt, Exporter, dataset_name
from replaydb.formats._source import Block, FormatError, Importer, Source, warn
from replaydb.formats._table import METADATA, FileArray, read_table
from replaydb.formats._table_export import Array, arrays
from replaydb.schema import Field

_SUFFIXES = (".h5", ".hdf5")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_NAMES = {"obs": "observations", "next_obs": "next_observations", "action": "actions", "reward": "rewards"}
_CHUNK_BYTES = 1 << 20


def _detect(path: Path) -> bool:
    if not path.is_file() or is_minari_file(path):
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in _SUFFIXES or file.read(len(_SIGNATURE)) == _SIGNATURE


@contextmanager
def _open(
    path: Path,
    *,
    standard_names: bool = False,
    max_episode_steps: int | None = None,
    add_next: bool = False,
    roles: Declared | None = None,
) -> Iterator[Source]:
    h5py = require("h5py", "hdf5")
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        raise FormatError(f"{path} cannot be read as HDF5: {error}.") from error
    with file:
        parts = [
            read_table(
                path,
                table,
                standard_names=standard_names,
                max_episode_steps=max_episode_steps,
                add_next=add_next,
                declared_roles=roles or {},
            )
            for table in _tables(path, file, roles or {})
        ]
        blocks = itertools.chain.from_iterable(_after_gap(part) for part in parts)
        yield dataclasses.replace(parts[0], blocks=blocks, rows=sum(part.rows or 0 for part in parts))


def _tables(path: Path, file: Any, roles: Declared) -> list[dict[str, FileArray]]:
    """The file's own arrays, or else those of its numbered chunks under `virtual/`."""
    found = dict(_walk(path, file, "", ()))
    own = {name: column for name, column in found.items() if top(name) != "virtual"}
    own |= {METADATA + key: FileArray.of(np.asarray(value)) for key, value in file.attrs.items()}
    if _has_steps(own) or roles.get("reward") in list(own):
        return [own]
    chunks: dict[int, dict[str, FileArray]] = {}
    for name in leaves(found, "virtual"):
        number, _, rest = name.removeprefix("virtual/").partition("/")
        if number.isdecimal() and rest:
            chunks.setdefault(int(number), {})[rest] = found[name]
    tables = [chunks[number] for number in sorted(chunks)]
    if not tables or not all(map(_has_steps, tables)):
        raise FormatError(
            f"{path} is not a D4RL-style file: it has no observations, actions or rewards at its top level, "
            f"only: {', '.join(list(file)[:10]) or 'nothing'}."
        )
    tables[0] |= own
    return tables


def _has_steps(columns: dict[str, FileArray]) -> bool:
    return not find_roles(columns).keys().isdisjoint(_NAMES)


def _walk(path: Path, group: Any, prefix: str, parents: tuple[Any, ...]) -> Iterator[tuple[str, FileArray]]:
    # Not `visititems`, which passes over a second name for an array, and over soft links.
    h5py = require("h5py", "hdf5")
    for key in group:
        name, item = f"{prefix}{key}", group.get(key)
        if isinstance(item, h5py.Group):
            if item != group and item not in parents:
                yield from _walk(path, item, f"{name}/", (*parents, group))
        elif not isinstance(item, h5py.Dataset) or item.shape is None or h5py.check_ref_dtype(item.dtype):
            warn(f"{name!r} in {path} was left out: it is a broken link, or holds no data.")
        elif item.dtype.names:
            yield from ((f"{name}/{part}", _member(path, name, item, part)) for part in item.dtype.names)
        else:
            element = h5py.check_vlen_dtype(item.dtype)
            ragged = isinstance(element, np.dtype) and item.ndim == 1
            yield (
                name,
                _guarded(
                    path, name, FileArray.of(item, Field(shape=(None,), dtype=element) if ragged else None)
                ),
            )


def _member(path: Path, name: str, compound: Any, part: str) -> FileArray:
    rows, dtype = _guarded(path, name, FileArray.of(compound)), compound.dtype[part]
    return FileArray((*rows.shape, *dtype.shape), dtype.base, lambda n: rows.take(n)[part])


def _guarded(path: Path, name: str, column: FileArray) -> FileArray:
    def take(n: int) -> Any:
        try:
            return column.take(n)
        except OSError as error:
            raise FormatError(
                f"{name!r} in {path} is damaged, or needs a missing filter: {error}."
            ) from error

    return dataclasses.replace(column, take=take)


def _after_gap(part: Source) -> Iterator[Block]:
    for number, block in enumerate(part.blocks):
        if number == 0 and block.marks is not None:
            block.marks[0] = GAP
        yield block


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
        row_bytes = int(np.prod(array.shape[1:])) * array.dtype.itemsize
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


IMPORTER = Importer("d4rl", "an HDF5 file with observations, actions, rewards and terminals", _detect, _open)
EXPORTER = Exporter("d4rl", lambda dest: dest.suffix.lower() in _SUFFIXES, _write)
