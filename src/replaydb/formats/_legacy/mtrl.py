"""Reads `mtrl`: `torch.save` files of NumPy arrays, each named after the ring slots that it holds."""

import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._kernels import BEGINS, GAP
from replaydb.formats._legacy.files import TwoPasses, matching, scanning
from replaydb.formats._legacy.mtrl_order import Chunk, subtract, write_order
from replaydb.formats._pickles import unpickle
from replaydb.formats._pickles.unpickle import DamagedFileError
from replaydb.formats._source import Block, FormatError, Importer, Source, warn, warn_skipped
from replaydb.schema import Field

FIELDS = ("env_obs", "next_env_obs", "action", "reward", "not_done", "task_obs")

_FILE = re.compile(r"([0-9]{1,15})_(-1|[0-9]{1,15})\.pt")
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C

Rows = dict[str, np.ndarray[Any, Any]]
# Oldest first, each chunk with the runs of its slots that no later one overwrote.
LiveRuns = list[tuple[Chunk, list[range]]]


@contextmanager
def open_source(folder: Path) -> Iterator[Source]:
    files = _chunks(folder)
    passes = TwoPasses(_read_chunk)
    layouts: dict[Chunk, dict[str, tuple[Any, ...]]] = {}
    by_task = False
    for chunk in scanning(files):
        try:
            rows = passes.first(chunk.path)
            _check(rows, chunk)
        except (DamagedFileError, OSError) as error:
            warn_skipped(chunk.path, error)
            continue
        layouts[chunk] = {name: (array.shape[1:], array.dtype) for name, array in rows.items()}
        by_task = by_task or (len(chunk.slots) > 1 and _tasks_take_turns(rows))
        del rows
    order = write_order(files, layouts)
    top = max(chunk.last for chunk in files)
    if not order and (top >= 0 or not layouts):
        raise FormatError(f"None of the chunks in {folder} can be read.")
    layout = layouts[order[-1]] if order else {}
    for chunk in order:
        if layouts[chunk] != layout:
            warn_skipped(chunk.path, "its arrays differ in shape or dtype from those of the newest chunk")
    live = _live_runs([chunk for chunk in order if layouts[chunk] == layout], top, folder)
    fields = {name: Field(shape=shape, dtype=dtype) for name, (shape, dtype) in layout.items()}
    yield _source(_blocks(live, passes, top, by_task), live, fields)


def read_unchecked(folder: Path) -> Source:
    """The rows without their episodes, reading each chunk once. A damaged one raises when its turn comes."""
    files = _chunks(folder)
    live = _live_runs(write_order(files, set(files)), max(chunk.last for chunk in files), folder)

    def blocks() -> Iterator[Block]:
        for chunk, runs in live:
            _check(whole := _read_chunk(chunk.path), chunk)
            yield from (Block(_rows_in(run, chunk, whole), len(run)) for run in runs)

    return _source(blocks(), live, {})


def _chunks(folder: Path) -> list[Chunk]:
    return [
        Chunk(int(match[1]), int(match[2]), path.stat().st_mtime_ns, path)
        for path, match in matching(folder, _FILE)
    ]


def _live_runs(order: list[Chunk], top: int, folder: Path) -> LiveRuns:
    live: LiveRuns = []
    unclaimed = [range(top + 1)]
    # Newest first, so that the latest write claims each slot.
    for chunk in reversed(order):
        runs = [range(max(run.start, chunk.first), min(run.stop, chunk.last + 1)) for run in unclaimed]
        if any(runs):
            live.append((chunk, [run for run in runs if run]))
            unclaimed = subtract(unclaimed, chunk.slots)
    if any(unclaimed):
        missing = ", ".join(f"{run.start} to {run.stop - 1}" for run in unclaimed)
        warn(f"Slots {missing} are missing from {folder}: no readable chunk holds them.")
    return live[::-1]


def _source(blocks: Iterator[Block], live: LiveRuns, fields: dict[str, Field]) -> Source:
    rows = sum(len(run) for _, runs in live for run in runs)
    first_slot = live[0][1][0].start if live else 0
    return Source(blocks, rows=rows, fields=fields, first_slot=first_slot, roles={"continues": "not_done"})


def _rows_in(run: range, chunk: Chunk, whole: Rows) -> Rows:
    return {name: array[run.start - chunk.first :][: len(run)] for name, array in whole.items()}


def _read_chunk(path: Path) -> Rows:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        zipped = file.read(2) == b"PK"
        file.seek(0)
        if zipped:
            data = _unzip(file, size)
            arrays = unpickle.load(io.BytesIO(data), len(data), path)
        else:
            # Before 1.6, torch wrote pickles in a row: a magic number, a version, the system, the value.
            magic = unpickle.load(file, size, path)
            if type(magic) is not int or magic != _OLD_TORCH_MAGIC:
                raise DamagedFileError("it is not a file that torch.save wrote")
            *_, arrays = (unpickle.load(file, size, path) for _ in range(3))
    if not (
        isinstance(arrays, list | tuple)
        and len(arrays) == len(FIELDS)
        and all(isinstance(a, np.ndarray) and a.ndim and a.dtype.kind in "biuf" for a in arrays)
    ):
        raise DamagedFileError("it does not hold six arrays of numbers")
    return dict(zip(FIELDS, arrays, strict=True))


def _unzip(file: io.BufferedReader, size: int) -> bytes:
    try:
        with zipfile.ZipFile(file) as archive:
            # The folder inside is the name that the file was saved under, or "archive".
            for member in archive.infolist():
                if member.filename.partition("/")[2] == "data.pkl":
                    if member.compress_size > size or member.file_size > 1100 * size:
                        raise ValueError("data.pkl claims more bytes than the file can hold")
                    with archive.open(member) as pickled:
                        return pickled.read(member.file_size + 1)
            raise ValueError("it has no data.pkl")
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise DamagedFileError(f"it is cut short or damaged ({error})") from error


def _check(rows: Rows, chunk: Chunk) -> None:
    if any(len(array) != len(chunk.slots) for array in rows.values()):
        raise DamagedFileError(f"it does not hold the {len(chunk.slots)} rows that its name promises")
    if rows["env_obs"].shape != rows["next_env_obs"].shape or rows["not_done"].size != len(chunk.slots):
        raise DamagedFileError("its arrays are not observations and flags")


def _tasks(rows: Rows) -> np.ndarray[Any, Any]:
    tasks = rows["task_obs"].reshape(len(rows["task_obs"]), -1)
    return tasks[:, 0].astype(np.int64) if tasks.size else np.zeros(len(tasks), np.int64)


def _tasks_take_turns(rows: Rows) -> bool:
    """Whether a row more often continues its task's last row than the row just before it."""

    def continued(order: np.ndarray[Any, Any]) -> int:
        same = rows["env_obs"][order[1:]] == rows["next_env_obs"][order[:-1]]
        return int(same.all(axis=tuple(range(1, same.ndim))).sum())

    tasks = _tasks(rows)[:512]
    return continued(np.argsort(tasks, kind="stable")) > continued(np.arange(len(tasks), dtype=np.int64))


def _blocks(live: LiveRuns, passes: TwoPasses[Rows], top: int, by_task: bool) -> Iterator[Block]:
    # By stream, its last row's next observation, or None if that row ended an episode.
    expected: dict[int, np.ndarray[Any, Any] | None] = {}
    next_slot = None
    for chunk, runs in live:
        whole = passes.second(chunk.path)
        for run in runs:
            if run.start != next_slot or run.start != chunk.first:
                expected.clear()
            rows = _rows_in(run, chunk, whole)
            streams = _tasks(rows) if by_task else np.zeros(len(run), np.int64)
            yield Block(rows, len(run), stream=streams, marks=_marks(rows, streams, expected))
            # A chunk's last rows are overwritten only by a resumed run, which thereby loses them.
            next_slot = run.stop % (top + 1) if run.stop == chunk.last + 1 else None


def _marks(
    rows: Rows, streams: np.ndarray[Any, Any], expected: dict[int, np.ndarray[Any, Any] | None]
) -> np.ndarray[Any, Any]:
    """Marks where rows are lost, and where episodes begin."""
    marks = np.zeros(len(streams), np.uint8)
    ended = rows["not_done"].reshape(-1) == 0
    for stream in np.unique(streams).tolist():
        own = np.flatnonzero(streams == stream)
        marks[own[1:][ended[own[:-1]]]] = BEGINS
        if stream not in expected:
            marks[own[0]] = GAP
        elif (observation := expected[stream]) is None:
            marks[own[0]] = BEGINS
        elif observation.tobytes() != rows["env_obs"][own[0]].tobytes():
            marks[own[0]] = GAP  # A whole lap can pass between two saves and leave no other trace.
        expected[stream] = None if ended[own[-1]] else rows["next_env_obs"][own[-1]].copy()
    return marks


IMPORTER = Importer(
    "mtrl", "files named <first>_<last>.pt", lambda path: bool(matching(path, _FILE)), open_source
)
