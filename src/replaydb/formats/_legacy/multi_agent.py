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
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from replaydb._kernels import GAP
from replaydb.formats._legacy.files import scanning
from replaydb.formats._pickles.unpickle import DamagedFileError
from replaydb.formats._source import (
    Block,
    FormatError,
    Importer,
    Source,
    rows_per_block,
    warn,
    warn_skipped,
)
from replaydb.formats._zip_member import open_member
from replaydb.schema import Field

_FILES = {
    "obs": "state.npz",
    "action": "action.npz",
    "reward": "reward.npz",
    "next_obs": "next_state.npz",
    "done": "done.npz",
}
_STEP = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_NO_STEP = Decimal("-Infinity")
_MAX_DEFLATE_RATIO = 1100
_UNREADABLE = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class _Array:
    """The array in an .npz file, read by ranges of rows."""

    name: str
    file: IO[bytes]
    start: int
    length: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray[Any, Any]:
        with _reading(self.name):
            self.file.seek(self.start + start * self.row_bytes)
            data = self.file.read((stop - start) * self.row_bytes)
            return np.frombuffer(data, self.dtype).reshape(stop - start, *self.shape)

    def check(self) -> None:
        """Reads on to the end, which verifies the checksum."""
        with _reading(self.name):
            while self.file.read(1 << 20):
                pass
            if self.file.tell() != self.start + self.length * self.row_bytes:
                raise ValueError("it is cut short")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except _UNREADABLE as error:
        raise DamagedFileError(f"its {name} cannot be read ({error})") from error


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
        steps[base] = _NO_STEP
    return sorted(steps, key=lambda path: (steps[path], path.stat().st_mtime_ns), reverse=True)


def _step(label: object) -> Decimal:
    return Decimal(str(label)) if _STEP.fullmatch(str(label)) else _NO_STEP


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
def open_snapshot(folder: Path, *, check_first: bool = True, needs_info: bool = True) -> Iterator[Source]:
    """Opens the snapshot held directly in `folder`.

    Args:
        check_first: Read all of it now. Otherwise it is read only once: damage shows as the blocks are
            taken, and a wrapped ring's newest rows wait in memory for their turn.
        needs_info: Without it, arrays that have no info.txt are taken to be all rows.
    """
    with ExitStack() as files:
        arrays = {field: _open_array(folder / name, files) for field, name in _FILES.items()}
        length = arrays["obs"].length
        if needs_info or (folder / "info.txt").exists():
            with _reading("info.txt"):
                info = _read_info(folder)
        else:
            warn(f"{folder} has no info.txt, so every slot of its arrays is taken for a row.")
            info = {"capacity": length, "idx": 0, "size": length}
        if length < info["capacity"] or any(array.length != length for array in arrays.values()):
            raise DamagedFileError("its arrays do not all have the length that its info.txt gives")
        if check_first:
            for array in scanning(arrays.values()):
                array.check()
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
            _blocks(arrays, own, appended, in_one_pass=not check_first),
            rows=rows,
            capacity=max(info["capacity"], rows) or None,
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
    if not all(type(count) is int and count >= 0 for count in counts):
        raise ValueError("capacity, idx and size are not all counts")
    return dict(info)


def _open_array(path: Path, files: ExitStack) -> _Array:
    with _reading(path.name):
        archive = files.enter_context(zipfile.ZipFile(path))
        entry = archive.getinfo("arr_0.npy")
        file = files.enter_context(open_member(archive, entry))
        shape, dtype = _read_header(file)
        array = _Array(path.name, file, file.tell(), shape[0], shape[1:], dtype)
        size = array.start + array.length * array.row_bytes
        if size != entry.file_size or size > _MAX_DEFLATE_RATIO * path.stat().st_size:
            raise ValueError("its shape does not match its data")
        return array


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("it is not a plain array")
    try:
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
    except (tokenize.TokenError, SyntaxError, TypeError, IndexError) as error:  # NumPy lets these through.
        raise ValueError("its header is damaged") from error
    if fortran or dtype.kind not in "biuf" or not shape or shape[0] < 0 or min(shape[1:], default=1) < 1:
        raise ValueError("it is not an array of numbers, rows first")
    return shape, dtype


def _own_slots(info: dict[str, Any], appended: int) -> list[range]:
    """The slots that `add` wrote, oldest first."""
    capacity, size = info["capacity"], info["size"]
    # append_data moved idx on by the slots it added, or by one fewer from slot 0.
    position = info["idx"] - appended
    if not capacity or (appended and size == info["idx"]):
        return [range(min(max(position, 0), capacity))]
    if size < capacity:
        return [range(size)]
    position = 0 if position == -1 else position % capacity
    return [range(position, capacity), range(position)]


def _blocks(
    arrays: dict[str, _Array], own: list[range], appended: range, *, in_one_pass: bool
) -> Iterator[Block]:
    step = rows_per_block(4 * sum(array.row_bytes for array in arrays.values()))  # To stay in the cache.

    def read(run: range) -> Iterator[Block]:
        for start in run[::step]:
            stop = min(start + step, run.stop)
            marks = np.zeros(stop - start, np.uint8)
            if start == appended.start:
                marks[0] = GAP
            rows = {field: array.read(start, stop) for field, array in arrays.items()}
            yield Block(rows, stop - start, marks=marks)

    # The rows that wrapped round come first in the files, and seeking back means inflating them again.
    wrapped = [list(read(run)) if in_one_pass else read(run) for run in own[1:]]
    yield from chain(read(own[0]), *wrapped, read(appended))
    if in_one_pass:
        for array in arrays.values():
            array.check()


IMPORTER = Importer(
    "multi-agent-npz",
    "state.npz, next_state.npz and info.txt in buffer/<step>/ or buffer/",
    lambda path: any(map(holds_snapshot, snapshot_folders(path))),
    open_source,
)
