"""Reads `multi-agent-npz`: snapshots of a ring, as five compressed arrays and an info.txt."""

import json
import math
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from replaydb._kernels import GAP
from replaydb.formats._files import scanning
from replaydb.formats._source import (
    BLOCK_BYTES,
    Block,
    FormatError,
    Importer,
    Source,
    rows_per_block,
    warn,
    warn_skipped,
)
from replaydb.formats._unpickle import DamagedFileError
from replaydb.schema import Field

_FILES = {
    "obs": "state.npz",
    "action": "action.npz",
    "reward": "reward.npz",
    "next_obs": "next_state.npz",
    "done": "done.npz",
}
_STEP = re.compile(r"-?[0-9]+")
_UNREADABLE = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class _Array:
    """The array in an .npz file, read by ranges of rows."""

    file: IO[bytes]
    start: int
    length: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray[Any, Any]:
        self.file.seek(self.start + start * self.row_bytes)
        data = self.file.read((stop - start) * self.row_bytes)
        return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape)


def holds_snapshot(folder: Path) -> bool:
    # Unlike `Path.is_file`, this passes over a folder that may not be entered, such as lost+found.
    return any(os.path.isfile(folder / name) for name in ("state.npz", "next_state.npz"))


def snapshot_folders(root: Path) -> list[Path]:
    """Every folder that could be a snapshot, highest step first. Steps that are not numbers come last."""
    base = root / "buffer" if (root / "buffer").is_dir() else root
    if not base.is_dir():
        return []
    steps = {path: _step(path.name) for path in sorted(base.iterdir()) if path.is_dir()}
    try:
        steps[base] = _step(_read_info(base)["step"])
    except _UNREADABLE:
        steps[base] = -math.inf
    return sorted(steps, key=lambda path: (steps[path], path.stat().st_mtime_ns), reverse=True)


def _step(label: object) -> float:
    return int(str(label)) if _STEP.fullmatch(str(label)) else -math.inf


@contextmanager
def open_source(root: Path, *, name: str | None = None) -> Iterator[Source]:
    """Opens the highest complete step, or the one whose folder is called `name`."""
    folders = [folder for folder in snapshot_folders(root) if holds_snapshot(folder)]
    if name is not None:
        steps = ", ".join(folder.name for folder in folders)
        folders = [folder for folder in folders if folder.name == str(name)]
        if not folders:
            raise FormatError(f"{root} has no step {name!r}. Its steps are: {steps}.")
    for folder in folders:
        with ExitStack() as files:
            try:
                source = files.enter_context(open_snapshot(folder))
            except DamagedFileError as error:
                warn_skipped(folder, error)
                continue
            yield source
            return
    raise FormatError(f"{root} holds no complete snapshot.")


@contextmanager
def open_snapshot(folder: Path) -> Iterator[Source]:
    """Opens the snapshot held directly in `folder`, having checked all of it."""
    with ExitStack() as files:
        current = "info.txt"
        try:
            info = _read_info(folder)
            arrays = {}
            for field, current in scanning(_FILES.items()):
                arrays[field] = _open_array(folder / current, files)
        except _UNREADABLE as error:
            raise DamagedFileError(f"its {current} cannot be read ({error})") from error
        length = arrays["obs"].length
        if length < info["capacity"] or any(array.length != length for array in arrays.values()):
            raise DamagedFileError("its arrays do not all have the length that its info.txt gives")
        own = _own_slots(info, length - info["capacity"])
        appended = range(info["capacity"], length)
        if appended:
            warn(
                f"append_data added {len(appended)} slots to {folder}. Their size and position were not "
                "saved, so they may be out of order or include unwritten slots, and the buffer's own rows "
                "are miscounted if it was added to afterwards."
            )
        rows = sum(map(len, own)) + len(appended)
        agents = arrays["obs"].shape[:1]
        yield Source(
            _blocks(arrays, [*own, appended], gap_before=appended),
            rows=rows,
            capacity=max(info["capacity"], rows),
            fields={
                field: Field(shape=array.shape, dtype=array.dtype, shared=array.shape[:1] != agents)
                for field, array in arrays.items()
            },
            first_slot=own[0].start,
        )


def _read_info(folder: Path) -> dict[str, Any]:
    with (folder / "info.txt").open("rb") as file:
        info = json.loads(file.read(1 << 16))
    counts = [info.get(key) for key in ("capacity", "idx", "size")] if isinstance(info, dict) else [None]
    if not all(type(count) is int and count >= 0 for count in counts) or counts[0] == 0:
        raise ValueError("capacity, idx and size are not all counts")
    return dict(info)


def _open_array(path: Path, files: ExitStack) -> _Array:
    archive = files.enter_context(zipfile.ZipFile(path))
    file = files.enter_context(archive.open("arr_0.npy"))
    size = 0
    while part := file.read(BLOCK_BYTES):  # Reading to the end verifies the checksum.
        size += len(part)
    file.seek(0)
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("it is not a plain array")
    try:
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
    except (tokenize.TokenError, SyntaxError, TypeError, IndexError) as error:  # NumPy lets these through.
        raise ValueError("its header is damaged") from error
    if fortran or dtype.kind not in "biuf" or not shape or min(shape) < 1:
        raise ValueError("it is not an array of numbers, rows first")
    array = _Array(file, file.tell(), shape[0], shape[1:], dtype)
    if array.start + array.length * array.row_bytes != size:
        raise ValueError("its shape does not match its data")
    return array


def _own_slots(info: dict[str, Any], appended: int) -> list[range]:
    """The slots that `add` wrote, oldest first."""
    capacity, size = info["capacity"], info["size"]
    # append_data moved idx on by the slots it added, or by one fewer from slot 0.
    position = info["idx"] - appended
    if appended and size == info["idx"]:
        return [range(min(max(position, 0), capacity))]
    if size < capacity:
        return [range(size)]
    position = 0 if position == -1 else position % capacity
    return [range(position, capacity), range(position)]


def _blocks(arrays: dict[str, _Array], runs: list[range], gap_before: range) -> Iterator[Block]:
    step = rows_per_block(sum(array.row_bytes for array in arrays.values()))
    for run in runs:
        for start in run[::step]:
            stop = min(start + step, run.stop)
            marks = np.zeros(stop - start, np.uint8)
            if start == gap_before.start:
                marks[0] = GAP
            rows = {field: array.read(start, stop) for field, array in arrays.items()}
            yield Block(rows, stop - start, marks=marks)


IMPORTER = Importer(
    "multi-agent-npz",
    "state.npz, next_state.npz and info.txt in buffer/<step>/ or buffer/",
    lambda path: any(map(holds_snapshot, snapshot_folders(path))),
    open_source,
)
