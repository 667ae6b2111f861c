"""Where an adapter's rows live, and what its pickle holds.

Stable-Baselines3 builds a buffer whenever it loads a model, even for inference, builds another in
`load_replay_buffer` while the first is alive, and closes neither. So a store is opened only when it is used,
and locked only when it is written.
"""

import contextlib
import logging
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import replaydb as rdb
from replaydb._platform.files import resolved
from replaydb._store.disk.layout import LOCK
from replaydb._store.disk.scratch import Scratch
from replaydb._store.format.manifest import NewerFormatError
from replaydb.buffer import engine_of
from replaydb.integrations._saved_copies import files_of, unpack
from replaydb.integrations._schedule import Schedule
from replaydb.integrations.sb3._callers import file_being_pickled_to
from replaydb.integrations.sb3._pins import FOLDER, Pins
from replaydb.integrations.sb3._saved_files import Stamp, label

logger = logging.getLogger("replaydb")

_WRITING = Path(FOLDER, "writing")  # There from an adapter's first write until it is closed.


@dataclass(frozen=True)
class Settings:
    """What it takes to make the buffer."""

    capacity: int
    n_envs: int
    fields: dict[str, rdb.Field]
    quick_fields: set[str]
    seed: int | None

    def open(self, path: Path | None = None) -> rdb.Buffer:
        # Like the stock buffer, follow NumPy's global generator, which the algorithm's `seed` sets.
        seed = int(np.random.randint(2**31)) if self.seed is None else self.seed
        return rdb.Buffer(self.capacity, path, fields=self.fields, seed=seed)


class InMemory:
    """Rows with no store. Their pickle holds the files of a saved copy."""

    path = schedule = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._buffer: rdb.Buffer | None = None

    def for_writing(self) -> rdb.Buffer:
        if self._buffer is None:
            self._buffer = self._settings.open()
            engine_of(self._buffer).layouts.keep_quick(self._settings.quick_fields)
        return self._buffer

    for_reading = for_writing

    def close(self) -> None:
        """Keeps the rows, which have nowhere else to be."""

    def dump(self) -> dict[str, Any]:
        return {"files": files_of(self.for_reading())}

    def restore(self, files: dict[str, bytes]) -> None:
        self._start_from(lambda folder: unpack(files, folder), self._settings.capacity)

    def copy_from(self, source: rdb.Buffer) -> None:
        if source.fields:
            self._start_from(source.save, source.capacity)

    def _start_from(self, write_store: Callable[[Path], object], capacity: int | None) -> None:
        """Takes its rows from a store in a temporary directory, which goes when the rows do."""
        scratch = Scratch()
        write_store(scratch.path)
        self._buffer = rdb.Buffer(capacity, scratch.path, save_on_close=False)
        engine_of(self._buffer).layouts.keep_quick(self._settings.quick_fields)
        # The backing outlives a dropped buffer until that has closed, which needs the directory.
        scratch.outlive(engine_of(self._buffer).checkpoints.backing)


_writers: weakref.WeakValueDictionary[Path, "OnDisk"] = weakref.WeakValueDictionary()
_loaded: weakref.WeakSet["OnDisk"] = weakref.WeakSet()  # Until they write, they need their checkpoint.
_handover = threading.RLock()


class OnDisk:
    """Rows in a store. Their pickle names a pinned checkpoint."""

    def __init__(self, settings: Settings, path: str | os.PathLike[str], start: Stamp | None = None) -> None:
        self._settings = settings
        self._given_path = os.fspath(path)
        if "://" in self._given_path:
            raise ValueError(f"path must be a local directory, not the URL {self._given_path!r}.")
        self.path = resolved(Path(path).expanduser())
        self._start = start  # None is the newest checkpoint.
        self._buffer: rdb.Buffer | None = None
        self._close_buffer: Callable[[], None] = lambda: None
        self._finalizer: Callable[[], Any] = lambda: None
        self._taken_over = False
        self.schedule: Schedule | None = None  # Only a writer has one.

    def for_reading(self) -> rdb.Buffer:
        """The writer if this is one; else a read-only buffer, which takes nothing from anyone."""
        self._check_not_taken_over()
        if self._buffer is None or self._buffer.closed:
            self.close()
            try:
                self._buffer = rdb.open(self.path, checkpoint=self._start_number(), readonly=True)
                self._close_buffer = self._buffer.close
            except FileNotFoundError:
                if self._start is not None:
                    raise
                return rdb.Buffer(self._settings.capacity)
        return self._buffer

    def for_writing(self) -> rdb.Buffer:
        if self.schedule and self._buffer is not None and not self._buffer.closed:
            return self._buffer
        with _handover:
            self._check_not_taken_over()
            number = self._start_number()
            earlier = _writers.get(self.path)
            if earlier is not None:
                earlier.close()  # If opening fails below, it reopens where it left off.
            buffer = self._open_writer(number)
            engine_of(buffer).layouts.keep_quick(self._settings.quick_fields)
            self.close()
            if earlier is not None and earlier is not self:
                earlier._taken_over = True
            if number is None and (self.path / _WRITING).exists():
                logger.warning(
                    "the last run that wrote to %s never closed it, so any rows after its last checkpoint "
                    "are lost. Going on from the %d that were saved; checkpoint_every= sets how often",
                    self.path, len(buffer),
                )  # fmt: skip
            self._buffer, self.schedule, self._start = buffer, Schedule(buffer), None
            self._close_buffer = _closer(buffer, self.path)
            self._finalizer = _when_dropped(self, self._close_buffer)
            _writers[self.path] = self
            return buffer

    def close(self) -> None:
        """Checkpoints unsaved rows and unlocks the store. The next use opens it again."""
        with _handover:
            self._close_buffer()  # Directly first, so that after a failure the finalizer tries again.
            self._finalizer()
            if _writers.get(self.path) is self:
                del _writers[self.path]
            self._buffer = self.schedule = None

    def _open_writer(self, number: int | None) -> rdb.Buffer:
        if number is not None:
            with contextlib.ExitStack() as on_failure:
                buffer = on_failure.enter_context(rdb.open(self.path, checkpoint=number))
                if buffer.checkpoints[-1].number != number:
                    buffer.checkpoint()  # Whoever opens the newest from now on gets this state.
                on_failure.pop_all()
            return buffer
        try:
            return self._settings.open(self.path)
        except rdb.CapacityError:
            # The capacity is a multiple of n_envs, so one buffer_size can mean a few rows fewer than before.
            buffer = rdb.open(self.path)
            if len(buffer) - self._settings.capacity >= self._settings.n_envs:
                buffer.close()
                raise
            buffer.resize(self._settings.capacity)
            return buffer

    def _check_not_taken_over(self) -> None:
        if self._taken_over:
            raise rdb.StateError(
                f"Another replay buffer in this process has taken over {self.path} by writing to it. Go on "
                "with that one (this one's rows were checkpointed first), or give each model its own path."
            )

    def _start_number(self) -> int | None:
        if self._start is None:
            return None
        if not _holds(self.path, self._start):
            raise _checkpoint_is_gone(self.path, self._start)
        return self._start[0]

    def dump(self) -> dict[str, Any]:
        start, pins, file = self._start, Pins(self.path), file_being_pickled_to()
        if start is None:
            writer = self.for_writing()
            checkpoint = writer.checkpoint(pin=True)
            start = (checkpoint.number, checkpoint.time)
            pins.note(start, file, is_new=True)
            with _handover:
                pins.release_unneeded(writer, in_use={each._start for each in _loaded})
        else:
            self._start_number()  # A file must not name a checkpoint that is gone.
            pins.note(start, file, is_new=False)
        # The path as it was given comes first, so that a run's folder can be moved or copied as a whole.
        return {"paths": [self._given_path, str(self.path)], "checkpoint": start, "label": label(start)}


def load(settings: Settings, dumped: dict[str, Any]) -> InMemory | OnDisk:
    """The inverse of either `dump`."""
    if "files" in dumped:
        rows = InMemory(settings)
        rows.restore(dumped["files"])
        return rows
    for path in dumped["paths"]:
        if _holds(Path(path).expanduser(), dumped["checkpoint"]):
            with _handover:
                _loaded.add(loaded := OnDisk(settings, path, dumped["checkpoint"]))
            return loaded
    raise _checkpoint_is_gone(dumped["paths"][-1], dumped["checkpoint"])


def _checkpoint_is_gone(path: str | Path, checkpoint: Stamp) -> rdb.StoreError:
    return rdb.StoreError(
        f"This saved replay buffer points to checkpoint {checkpoint[0]} of the store at {path}, which is no "
        "longer there: the store was moved or replaced, or the checkpoint unpinned, as it is when the file "
        "that was saved is overwritten. Put the store back, or load the model with "
        'replay_buffer_kwargs={"path": ...} to go on from the newest checkpoint there.'
    )


def _holds(path: Path, checkpoint: Stamp) -> bool:
    try:
        with rdb.open(path, readonly=True, verify=False) as store:
            return any((kept.number, kept.time) == checkpoint for kept in store.checkpoints)
    except NewerFormatError:
        raise
    except (FileNotFoundError, rdb.StoreError):
        return False


def _closer(writer: rdb.Buffer, path: Path) -> Callable[[], None]:
    """Marks the store as being written. The result closes `writer`, saving nothing to a replaced store."""
    marker, token = path / _WRITING, secrets.token_hex(8)
    with contextlib.suppress(OSError):  # A full disk must not keep the rows from being read.
        marker.parent.mkdir(exist_ok=True)
        marker.write_text(token)
    lock = (path / LOCK).stat()  # The writer holds this file open, so no other gets its inode.

    def close() -> None:
        try:
            is_there = os.path.samestat(lock, (path / LOCK).stat())
        except FileNotFoundError:
            is_there = False
        writer.close(save=None if is_there else False)
        with contextlib.suppress(OSError):
            if marker.read_text() == token:
                marker.unlink()

    return close


def _when_dropped(owner: object, action: Callable[[], None]) -> Callable[[], Any]:
    """Runs `action` once, in this process: when `owner` is collected, at exit, or on calling the result."""
    pid = os.getpid()
    return weakref.finalize(owner, lambda: action() if os.getpid() == pid else None)
