"""Dopamine's checkpoints, as in the DQN Replay Dataset: a gzipped ring for each array."""

import functools
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._values import as_count
from replaydb.formats._pickles.inert import load_bytes
from replaydb.formats._shapes.dataset import Arrays, Dataset, Part, Run
from replaydb.formats._shapes.options import listed
from replaydb.formats._shapes.views import (
    check_slots,
    count_in,
    numbers_in,
    oldest_first,
    raised_at,
    without_rows,
)
from replaydb.formats._source import SKIP_BAD, FormatError, Importer, warn_skipped
from replaydb.formats._trees.array import FileArray, joined
from replaydb.formats._trees.npy import read_npy
from replaydb.formats._trees.opening import check_downloaded

_STORE = "$store$_"
_FILE = re.compile(r"\$store\$_(.+)_ckpt\.([0-9]{1,9})\.gz")
_NEEDED = ("observation", "action", "reward", "terminal")
_MOST_BYTES = 64 << 20  # Of the pickled set of episodes' ends.


class _Checkpoint(NamedTuple):
    """Rows are numbered by how many were added before them. It holds those from `first` up to `added`."""

    number: int
    first: int
    added: int
    stack_size: int
    blank: NDArray[np.int64]  # The rows of zeros before each episode, which fill its first stacks.
    timeouts: NDArray[np.int64]


def _stored(path: Path) -> dict[int, set[str]]:
    """The arrays of each checkpoint."""
    found: dict[int, set[str]] = {}
    for file in path.glob("$store$_*") if path.is_dir() else ():
        if name := _FILE.fullmatch(file.name):
            found.setdefault(int(name[2]), set()).add(name[1])
    return dict(sorted(found.items()))


def _describe(path: Path, *, checkpoint: int | None = None, skip_bad: bool = False) -> Dataset:
    """Checkpoints overlap, and each row is read once. `checkpoint` picks one by its number."""
    stored = _stored(path)
    if checkpoint is not None:
        if as_count(checkpoint, "checkpoint", 0) not in stored:
            raise FormatError(f"{path} has no checkpoint {checkpoint}, only {listed(map(str, stored))}.")
        stored = {checkpoint: stored[checkpoint]}
    names = list(dict.fromkeys([*_NEEDED, *sorted(set().union(*stored.values()))]))

    @functools.lru_cache(maxsize=2)  # An array keeps the block that it read last.
    def rings(number: int) -> Arrays:
        return {name: _array(path, _STORE + name, number) for name in names}

    whole = []
    for number in stored:
        try:
            whole.append(_checked(path, number, rings(number)))
        except FormatError as error:
            if len(stored) == 1:
                raise
            if not skip_bad:
                raise FormatError(f"{error} {SKIP_BAD}") from error
            warn_skipped(f"Checkpoint {number} of {path}", error)
    parts = [
        Part(f"checkpoint {chain[0][0].number} of {path}", functools.partial(_run, chain, rings, path))
        for chain in _chains(whole)
    ]
    if not parts:
        raise FormatError(f"No checkpoint in {path} has a step that can be read.")
    return Dataset(parts, meta={"dopamine": {"stack_size": whole[0].stack_size}})


def _file(path: Path, name: str, number: int) -> Path:
    check_downloaded(file := path / f"{name}_ckpt.{number}.gz")
    return file


def _array(path: Path, name: str, number: int) -> FileArray:
    if not (file := _file(path, name, number)).is_file():
        raise FormatError(f"{file} is missing: the download is partial.")
    if not isinstance(array := read_npy(file, name), FileArray):
        raise FormatError(f"{file} holds no array.")
    return array


def _checked(path: Path, number: int, rings: Arrays) -> _Checkpoint:
    where = f"checkpoint {number} of {path}"
    slots = rings["terminal"].length or 1
    check_slots(rings, (slots,), where)
    for ring in rings.values():
        ring.read(slots - 1, slots)  # Only at its end is a gzipped file's checksum compared.
    added = count_in({"add_count": _array(path, "add_count", number).whole()}, "add_count", where, 1 << 60)
    size, cursor = min(added, slots), added % slots
    # It lists the `update_horizon` slots before the cursor, and the `stack_size` from there on.
    invalid = numbers_in(_array(path, "invalid_range", number), "invalid_range", where, "iu").tolist()
    if cursor not in invalid:
        raise FormatError(f"The invalid_range of {where} does not fit its add_count.")
    stack_size = len(invalid) - invalid.index(cursor)
    ordered = {name: oldest_first(ring, size, cursor) for name, ring in rings.items()}
    terminals = np.flatnonzero(numbers_in(ordered["terminal"], "terminal", where))
    ends = np.union1d(terminals, (_episode_ends(path, number, size) - cursor) % max(size, 1))
    blank = (ends[:, None] + np.arange(1, stack_size, dtype=np.int64)).ravel()
    blank = np.union1d(
        np.arange(_leading_blanks(ordered, min(stack_size - 1, size)), dtype=np.int64), blank[blank < size]
    )
    if any(np.asarray(ordered[name].whole())[blank].any() for name in ("action", "reward", "terminal")):
        raise FormatError(f"An episode in {where} does not begin with {stack_size - 1} rows of zeros.")
    first = added - size
    return _Checkpoint(number, first, added, stack_size, first + blank, first + np.setdiff1d(ends, terminals))


def _leading_blanks(ordered: Arrays, most: int) -> int:
    """The flag before them may have been overwritten."""
    filled = [
        np.asarray(ordered[name].read(0, most)).reshape(most, -1).any(axis=1) for name in _NEEDED if most
    ]
    return int(np.argmax(np.append(np.any(filled, axis=0), True))) if most else 0


def _episode_ends(path: Path, number: int, size: int) -> NDArray[np.int64]:
    """Slots. Early versions have no such file, and call a time limit terminal."""
    slots: Any = set()
    if (file := _file(path, "episode_end_indices", number)).is_file():
        try:
            with gzip.open(file) as packed:
                slots = load_bytes(packed.read(_MOST_BYTES), file)
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise FormatError(f"{file} is damaged or only partly downloaded: {error}.") from error
    if not isinstance(slots, set) or not all(
        isinstance(k, int | np.integer) and 0 <= k < size for k in slots
    ):
        raise FormatError(f"{file} is not a set of the buffer's slots.")
    return np.array(list(slots), np.int64)


def _chains(checkpoints: list[_Checkpoint]) -> Iterator[list[tuple[_Checkpoint, int]]]:
    """Runs of checkpoints with no row missing between them, each with its first new row."""
    chain: list[tuple[_Checkpoint, int]] = []
    for own in checkpoints:
        if chain and own.first <= (reached := chain[-1][0].added) < own.added:
            chain.append((own, reached))
        elif own.added:
            yield from [chain] if chain else ()
            chain = [(own, own.first)]
    yield from [chain] if chain else ()


def _run(chain: list[tuple[_Checkpoint, int]], rings: Callable[[int], Arrays], path: Path) -> Run:
    models = rings(chain[0][0].number)

    def new_rows(name: str, own: _Checkpoint, start: int) -> FileArray:
        def read(first: int, last: int) -> Any:
            ring, model = rings(own.number)[name], models[name]
            if (ring.shape[1:], ring.dtype) != (model.shape[1:], model.dtype):
                raise FormatError(
                    f"{name!r} in checkpoint {own.number} of {path} differs from those before it."
                )
            ordered = oldest_first(ring, own.added - own.first, own.added % ring.shape[0])
            return ordered.rows(start - own.first).read(first, last)

        return FileArray((own.added - start, *models[name].shape[1:]), models[name].dtype, read)

    origin, count = chain[0][1], chain[-1][0].added - chain[0][1]
    arrays = {name: joined([new_rows(name, *link) for link in chain]) for name in models}
    arrays["timeout"] = raised_at(np.concatenate([own.timeouts for own, _ in chain]) - origin, count)
    blank = np.concatenate([own.blank[own.blank >= start] for own, start in chain]) - origin
    return Run({name: without_rows(array, blank) for name, array in arrays.items()})


IMPORTER = Importer(
    "dopamine", "files named $store$_<array>_ckpt.<n>.gz", lambda path: bool(_stored(path)), _describe
)
