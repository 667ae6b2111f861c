"""A drop-in for the thread-safe queue of arbitrary rows with numbered checkpoints."""

import contextlib
import copy
import os
import pickle
import random
import re
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any
from urllib.parse import quote

import numpy as np

from replaydb.compat._folders import LocalFolder, RemoteFolder, folder_at
from replaydb.compat._memory_rows import Rows
from replaydb.compat._stores import open_saved
from replaydb.errors import CorruptionError, NotEnoughRows
from replaydb.formats import _unpickle
from replaydb.formats._replay_memory import FIELDS
from replaydb.formats._source import warn_skipped
from replaydb.formats._unpickle import DamagedFileError, RefusedPickleError
from replaydb.store.urls import shown

__all__ = ["ReplayMemory"]

_Folder = LocalFolder | RemoteFolder
_ALLOW_PICKLE = "If you trust it, call restore(..., allow_pickle=True), which can run any code."


class ReplayMemory:
    """Holds the newest `capacity` rows, or all with None. A row is anything that can be pickled.

    Rows are copied on the way in and out. Every method is safe from several threads.
    """

    def __init__(self, name: str, capacity: int | None) -> None:
        self._name = str(name)
        self._rows = Rows.like(capacity, None)
        self._capacity = self._rows.buffer.capacity
        self._lock = threading.Lock()
        self._files_lock = threading.Lock()

    @property
    def size(self) -> int:
        return len(self._rows.buffer)

    @property
    def capacity(self) -> int | None:
        return self._capacity

    def extend(self, experience: Iterable[Any]) -> None:
        """Appends each element of `experience`."""
        if type(experience) is not list:
            # A generator may reuse its arrays from one row to the next.
            experience = list(
                map(copy.deepcopy, experience) if isinstance(experience, Iterator) else experience
            )
        if experience:
            with self._lock:
                self._rows = self._rows_like(experience[0]).extended(experience)

    def batch_extend(self, batch_experience: Iterable[Any], include_init_state: bool = False) -> None:
        """Appends a list per row of seven parallel sequences, without the first unless `include_init_state`.

        The sequences are init state, state, action, reward, next state, done and info. One that is a dict
        of columns is split into a dict per row.
        """
        columns = [
            column if isinstance(column, Sized | None) else list(column) for column in batch_experience
        ]
        if len(columns) != len(FIELDS):
            raise ValueError(f"batch_extend takes seven sequences ({', '.join(FIELDS)}); got {len(columns)}.")
        first = 0 if include_init_state else 1
        named = dict(zip(FIELDS[first:], columns[first:], strict=True))
        lengths = dict(_lengths(named))
        if len(set(lengths.values())) != 1:
            raise ValueError(f"The sequences differ in length, so no row was added: {lengths}.")
        if count := next(iter(lengths.values())):
            used = [_by_row(column, count) for column in named.values()]
            with self._lock:
                rows = self._rows_like([next(iter(column)) for column in used])
                self._rows = rows.extended_by_columns(used)

    def clear(self) -> None:
        with self._lock:
            self._rows = Rows.like(self._capacity, None)

    def sample(self, size: int) -> list[Any]:
        """A list of `size` distinct rows, drawn by Python's `random`."""
        with self._lock:
            if size > self.size:
                raise NotEnoughRows(f"The memory has {self.size} rows, too few for a sample of {size}.")
            return self._rows.get(random.sample(range(self.size), size))

    def sample_with_replacement(self, size: int) -> list[Any]:
        """A list of `size` rows, drawn by Python's `random`."""
        with self._lock:
            if size > 0 and not self.size:
                raise IndexError("The memory is empty. Add rows before sampling.")
            draws = np.frombuffer(random.randbytes(8 * max(size, 0)), "<i8")
            return self._rows.get(draws % max(self.size, 1))

    def get_buffer(self) -> deque[Any]:
        """A copy of the rows as they are now, oldest first."""
        with self._lock:
            return deque(self._rows.get(np.arange(self.size)), self._capacity)

    def save(self, checkpoint_dir_path: str | os.PathLike[str], delete_old: bool = False) -> None:
        """Writes the store `replay_memory-<name>.replaydb-<n>`, with the next n, in a folder or fsspec URL.

        `delete_old` then removes this name's older stores. The original's files are never removed.
        """
        folder = folder_at(checkpoint_dir_path)
        with self._files_lock:
            older = self._checkpoints(folder)
            entry = f"{self._store_prefix()}{older[0][0] + 1 if older else 0}"
            rows = self._rows
            try:
                rows.buffer.save(folder.location(entry), meta=rows.layout())
            except OSError:
                with contextlib.suppress(OSError):
                    folder.remove_store(entry)
                raise
            for _, is_store, old in older:
                if delete_old and is_store:
                    folder.remove_store(old)

    def restore(self, checkpoint_dir_path: str | os.PathLike[str] | None, allow_pickle: bool = False) -> None:
        """Replaces the rows with the newest that fit from the highest readable checkpoint, if there is any.

        Rows that are not plain containers and NumPy data need `allow_pickle`, which can run any code.
        """
        if checkpoint_dir_path is None:
            return
        folder = folder_at(checkpoint_dir_path)
        with self._files_lock:
            damaged = False
            for _, is_store, entry in self._checkpoints(folder):
                read = self._read_store if is_store else self._read_pickle
                try:
                    rows = read(folder, entry, allow_pickle)
                except (CorruptionError, DamagedFileError) as error:
                    warn_skipped(shown(folder.location(entry)), error)
                    damaged = True
                    continue
                if rows is not None:
                    with self._lock:
                        self._rows = rows
                    return
        if damaged:
            raise CorruptionError(
                f"None of the checkpoints of {self._name!r} in {shown(checkpoint_dir_path)} can be read. "
                "To start without them, move them away."
            )

    def _rows_like(self, row: Any) -> Rows:
        """The rows, laid out for `row` if it is the first."""
        return self._rows if len(self._rows.buffer) else Rows.like(self._capacity, row)

    def _store_prefix(self) -> str:
        name = re.sub(r"[\x00-\x1f%*/:?\[\\\]]", lambda match: quote(match[0], safe=""), self._name)
        return f"replay_memory-{name}.replaydb-"

    def _checkpoints(self, folder: _Folder) -> list[tuple[int, bool, str]]:
        """This name's checkpoints, newest first, as (number, whether it is a store, entry)."""
        prefixes = {self._store_prefix(): True, f"replay_memory-{self._name}.pkl-": False}
        found = [
            (int(entry[len(prefix) :]), is_store, entry)
            for entry in folder.names()
            for prefix, is_store in prefixes.items()
            if re.fullmatch(re.escape(prefix) + "[0-9]+", entry)
        ]
        return sorted(found, reverse=True)

    def _read_store(self, folder: _Folder, entry: str, allow_pickle: bool) -> Rows | None:
        if (saved := open_saved(folder.location(entry))) is None:
            return None
        with saved:
            rows = Rows.from_saved(self._capacity, saved)
        if not allow_pickle and rows.needs_pickle():
            raise RefusedPickleError(f"{shown(folder.location(entry))} holds pickled rows. {_ALLOW_PICKLE}")
        return rows

    def _read_pickle(self, folder: _Folder, entry: str, allow_pickle: bool) -> Rows:
        file, size = folder.open(entry)
        with file:
            try:
                queue = _unpickle.load(file, size, shown(folder.location(entry)), _ALLOW_PICKLE)
            except RefusedPickleError:
                if not allow_pickle:
                    raise
                file.seek(0)
                try:
                    queue = pickle.load(file)
                except (pickle.UnpicklingError, EOFError) as damage:
                    raise DamagedFileError(f"it is not a whole pickle ({damage})") from damage
        if not isinstance(queue, deque):
            raise DamagedFileError("it does not hold a deque")
        newest = list(deque(queue, self._capacity))
        return Rows.like(self._capacity, newest[0] if newest else None).extended(newest)


def _lengths(columns: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for name, column in columns.items():
        if isinstance(column, Mapping):
            yield from _lengths(column, f"{prefix}{name}/")
        elif (
            isinstance(column, str | bytes)
            or not isinstance(column, Sized)
            or getattr(column, "ndim", 1) == 0
        ):
            raise ValueError(f"{prefix}{name} must be a sequence with a value per row; got {column!r}.")
        else:
            yield f"{prefix}{name}", len(column)


def _by_row(column: Any, count: int) -> Any:
    if not isinstance(column, Mapping):
        return column if type(column) in (list, np.ndarray) else list(column)
    columns = {key: _by_row(values, count) for key, values in column.items()}
    return [{key: values[row] for key, values in columns.items()} for row in range(count)]
