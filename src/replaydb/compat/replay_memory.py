"""A drop-in for the thread-safe queue of arbitrary rows with numbered checkpoints."""

import contextlib
import logging
import os
import random
import re
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from replaydb._store.remote.urls import shown
from replaydb._values import as_count
from replaydb.compat._batches import rows_of
from replaydb.compat._folders import LocalFolder, RemoteFolder, folder_at
from replaydb.compat._links import link_checkpoint
from replaydb.compat._one_at_a_time import one_at_a_time
from replaydb.compat._queue import Queue, copies
from replaydb.compat._saved_queues import SavedQueues
from replaydb.compat._stores import open_saved
from replaydb.errors import CorruptionError, NotEnoughRows
from replaydb.formats._legacy.replay_memory import FIELDS
from replaydb.formats._pickles import unpickle
from replaydb.formats._pickles.unpickle import DamagedFileError
from replaydb.formats._source import warn_skipped

__all__ = ["ReplayMemory"]

logger = logging.getLogger("replaydb")

_Folder = LocalFolder | RemoteFolder
# Sharing less saves no time, and checkpoints that share no files cannot be damaged together.
_LEAST_SHARED_BYTES = 64 << 10


class ReplayMemory:
    """Holds the newest `capacity` rows, or all with None. A row is anything that can be copied.

    `name` goes into the names of its checkpoints. Rows are copied on the way in and out. Every method is safe
    from several threads and in signal handlers. See docs/migration.md#replay_memory.
    """

    def __init__(self, name: str, capacity: int | None) -> None:
        self._name = str(name)
        self._capacity = None if capacity is None else as_count(capacity, "capacity", 0)
        self._rows, self._files_lock = self._no_rows(), threading.Lock()

    def _no_rows(self) -> SavedQueues:
        rows = SavedQueues(self._capacity, _field_names, partitioned=False)
        rows.queue(0)
        return rows

    @property
    def _queue(self) -> Queue:
        return self._rows.queues[0]

    @property
    def size(self) -> int:
        """How many rows it holds."""
        return len(self._queue)

    @property
    def capacity(self) -> int | None:
        """The most rows held, or None."""
        return self._capacity

    def extend(self, experience: Iterable[Any]) -> None:
        """Appends each element of `experience`."""
        self._queue.extend(experience)

    def batch_extend(self, batch_experience: Iterable[Any], include_init_state: bool = False) -> None:
        """Appends a list for each row of the seven parallel sequences in `batch_experience`.

        The sequences are init state, state, action, reward, next state, done and info. The first is left out
        unless `include_init_state`. One that is a dict of columns is split into a dict for each row.
        """
        columns = list(batch_experience)
        if len(columns) != len(FIELDS):
            raise ValueError(f"batch_extend takes seven sequences ({', '.join(FIELDS)}); got {len(columns)}.")
        first = 0 if include_init_state else 1
        self._queue.adopt(rows_of(dict(zip(FIELDS[first:], columns[first:], strict=True))))

    def clear(self) -> None:
        """Removes every row."""
        self._rows = self._no_rows()

    def sample(self, size: int) -> list[Any]:
        """A list of `size` distinct rows, drawn by Python's `random`."""
        queue = self._queue
        if size > len(queue):
            raise NotEnoughRows(f"The memory has {len(queue)} rows, too few for a sample of {size}.")
        return copies(queue.drawn(size))

    def sample_with_replacement(self, size: int) -> list[Any]:
        """A list of `size` rows, drawn by Python's `random`."""
        queue = self._queue
        if size > 0 and not queue:
            raise IndexError("The memory is empty. Add rows before sampling.")
        return copies(queue.at(random.choices(range(len(queue)), k=size)))

    def get_buffer(self) -> deque[Any]:
        """A copy of the rows as they are now, oldest first."""
        return deque(copies(self._queue.since(0)[1]), self._capacity)

    def save(self, checkpoint_dir_path: str | os.PathLike[str], delete_old: bool = False) -> None:
        """Writes the store `replay_memory-<name>.replaydb-<n>`, with the next n.

        Args:
            checkpoint_dir_path: A folder or an fsspec URL. An empty memory writes nothing where there is a
                checkpoint.
            delete_old: Then removes this name's older stores. The original's files are never removed.
        """
        folder = folder_at(checkpoint_dir_path)
        with one_at_a_time(self._files_lock):
            rows, older = self._rows, self._checkpoints(folder)
            if older and not rows.filled():
                logger.warning(
                    "the memory is empty, so what is saved in %s is kept", shown(checkpoint_dir_path)
                )
                return
            entry = self._get_checkpoint_filename(older[0][0] + 1 if older else 0)
            stores = [name for _, is_store, name in older if is_store]
            try:
                if not (stores and _save_by_sharing(rows, folder, stores[0], entry)):
                    rows.save_whole(folder.location(entry), keep=1)
            except (OSError, TypeError):
                with contextlib.suppress(OSError):
                    folder.remove_store(entry)
                raise
            for old in stores if delete_old else ():
                folder.remove_store(old)

    def restore(self, checkpoint_dir_path: str | os.PathLike[str] | None, allow_pickle: bool = False) -> None:
        """Replaces the rows with the newest that fit from the highest readable checkpoint, if there is any.

        Args:
            checkpoint_dir_path: The folder or fsspec URL to look in.
            allow_pickle: Reads objects that only their own code can rebuild. That can run any code.
        """
        if not checkpoint_dir_path:
            return
        folder = folder_at(checkpoint_dir_path)
        with one_at_a_time(self._files_lock):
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
                    self._rows = rows
                    return
        if damaged:
            raise CorruptionError(
                f"None of the checkpoints of {self._name!r} in {shown(checkpoint_dir_path)} can be read. "
                "To start without them, move them away."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": self._queue.since(0)[1], "_files_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._rows, self._files_lock = self._no_rows(), threading.Lock()
        self._queue.adopt(state["_rows"])

    # The original's own tests use the next three members.

    @property
    def _buffer(self) -> deque[Any]:
        return self.get_buffer()

    def _get_checkpoint_filename(self, number: int) -> str:
        return f"{self._store_prefix()}{number}"

    def _get_latest_checkpoint_number(self, checkpoint_dir_path: str | os.PathLike[str] | None) -> int:
        found = self._checkpoints(folder_at(checkpoint_dir_path)) if checkpoint_dir_path else []
        return found[0][0] if found else -1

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

    def _read_store(self, folder: _Folder, entry: str, allow_pickle: bool) -> SavedQueues | None:
        if (saved := open_saved(folder.location(entry))) is None:
            return None
        rows = self._no_rows()
        with saved:
            rows.read(saved, shown(folder.location(entry)), allow_pickle)
        return rows

    def _read_pickle(self, folder: _Folder, entry: str, allow_pickle: bool) -> SavedQueues:
        file, size = folder.open(entry)
        with file:
            queue = unpickle.load_or_trust(file, size, shown(folder.location(entry)), allow_pickle)
        if not isinstance(queue, deque):
            raise DamagedFileError("it does not hold a deque")
        rows = self._no_rows()
        rows.queues[0].adopt(list(queue))
        return rows


def _field_names(length: int) -> Sequence[str]:
    return FIELDS[-length:] if length in (6, 7) else [f"element{index}" for index in range(length)]


def _save_by_sharing(rows: SavedQueues, folder: _Folder, previous: str, entry: str) -> bool:
    """Makes `entry` from hard links to the files of `previous` and the rows since, if that is possible."""
    if not isinstance(folder, LocalFolder):
        return False
    try:
        saved = open_saved(folder.location(previous))
    except CorruptionError:
        return False
    if saved is None:
        return False
    with saved:
        if not rows.can_add_to(saved) or saved.stats()["data_bytes"] < _LEAST_SHARED_BYTES:
            return False
        link_checkpoint(saved, Path(folder.location(entry)), keep=1)
    return rows.add_to(Path(folder.location(entry)))
