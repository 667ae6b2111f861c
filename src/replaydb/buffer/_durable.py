"""Rows with a store behind them: checkpoints, and closing."""

import sys
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from replaydb._store.backing import Backing
from replaydb._store.contents import Contents, Snapshot
from replaydb._store.local.checkpoint import Checkpoint, encode_meta
from replaydb._store.local.copying import Copier
from replaydb._store.remote import remote_copying
from replaydb._store.remote.urls import shown
from replaydb._values import as_count, as_flag, as_seconds
from replaydb.buffer._loader import Loader, forget_batches_ahead
from replaydb.buffer._rows import Rows
from replaydb.buffer._unclosed import Watch
from replaydb.buffer._unsaved import Unsaved
from replaydb.errors import StateError

if TYPE_CHECKING:
    from replaydb.distributed._processes.sharing import Sharing

_FORKED = (
    "this buffer belongs to the process that made it, and cannot be used in a forked child. Pass "
    "buf.share() to other processes, or open the store there with rdb.open(path, readonly=True)"
)


class Durable(Rows):
    def _start(
        self, contents: Contents, backing: Backing | None, readonly: bool, save_on_close: bool | None
    ) -> None:
        self._hold(contents)
        self._backing = backing
        self._unsaved: Unsaved | None = None
        self._unsaved_meta: Any = {}  # What an import into memory learnt about its source.
        self._copier, self._copying = Copier(), threading.RLock()
        self._remote_copier = remote_copying.RemoteCopier()
        self._url: str | None = None  # Where it was opened from, if `path` is only a temporary copy.
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._sharing: Sharing | None = None
        if readonly:
            self._table.write_refusal = "the buffer is read-only: open it without readonly=True to change it"
        else:
            self._lock.refusal_after_fork = _FORKED
            if backing is not None:
                self._unsaved = Unsaved(contents, backing, save_on_close)
                Watch(self, self._prepare_to_save, self._unsaved)

    def _make_room(self) -> None:
        if self._backing is not None:
            self._backing.make_room()

    @property
    def path(self) -> Path | None:
        return self._backing.directory.path if self._backing else None

    @property
    def _location(self) -> str:
        return shown(self._url or str(self.path))

    @property
    def readonly(self) -> bool:
        return self._table.write_refusal is not None

    @property
    def closed(self) -> bool:
        return self._lock.refusal is not None

    @property
    def meta(self) -> Any:
        """The meta of the checkpoint that was loaded or written last; `{}` if there is none.

        A run that reads it is taken to resume from it: see `close`.
        """
        if self._unsaved is not None:
            self._unsaved.note_meta_read()
        return self._meta

    @property
    def _meta(self) -> Any:
        """For replaydb's own reading, which says nothing about the program."""
        latest = self._backing and self._backing.saved.checkpoint
        return latest.meta if latest else self._unsaved_meta

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The kept checkpoints, oldest first."""
        return self._backing.kept() if self._backing else []

    def _take_in_published(self) -> None:
        if self._sharing is not None:
            with self._lock:
                self._sharing.take_in()

    def _prepare_to_save(self) -> None:
        self._take_in_published()
        forget_batches_ahead(list(self._loaders))

    def _snapshot(self) -> Snapshot:
        forget_batches_ahead(list(self._loaders))
        self._take_placements()
        return self._contents.snapshot()

    def _take_placements(self) -> None:
        """Frees the memory of what has been written out and mapped. Hold the lock."""
        if self._backing is not None:
            self._backing.take_placements()

    def _release_journals(self, copied: Snapshot) -> None:
        """After a `save`, which has put the priorities and mutable values in the journals."""
        with suppress(StateError), self._lock:  # Another thread may have closed the buffer.
            if self._backing is None:
                self._contents.journals.release(copied.copied_to)
            elif not self.readonly:
                self._backing.spill_journals()

    def _writable_backing(self) -> Backing:
        self._table.check_writable()
        if self._backing is None:
            raise StateError("a buffer without a path has no checkpoints: give it one, or use buf.save(path)")
        return self._backing

    def checkpoint(self, meta: Any = None, *, pin: bool = False) -> Checkpoint:
        """Saves rows, episodes, priorities, random state and `meta` in one commit, durable on return.

        `meta` is plain data, arrays included. A pinned checkpoint is outside `keep` until `unpin`.
        """
        return self._checkpoint(encode_meta(meta), as_flag(pin, "pin"))

    def _checkpoint(self, meta: bytes | None, pin: bool) -> Checkpoint:
        with self._lock:
            backing = self._writable_backing()
        backing.wait()
        written = self._begin_checkpoint(meta, pin).result()
        with suppress(StateError), self._lock:  # Another thread may have closed the buffer.
            self._take_placements()
        return written

    def checkpoint_async(self, meta: Any = None, *, pin: bool = False) -> Future[Checkpoint]:
        """Like `checkpoint`, of the state as of this call, but written while training goes on.

        A failure is raised by the future and, if nobody asked it, by the next checkpoint or `close`.
        """
        return self._begin_checkpoint(encode_meta(meta), as_flag(pin, "pin"))

    def _begin_checkpoint(self, meta: bytes | None, pin: bool) -> Future[Checkpoint]:
        with self._lock:
            backing = self._writable_backing()
            backing.raise_unobserved_failure()
            self._take_in_published()
            if meta is None and self._unsaved is not None:
                self._unsaved.meta_read = None  # The program itself saves rows without meta.
            return backing.checkpoint(self._snapshot(), meta, pin)

    def unpin(self, number: int) -> None:
        """Lets `keep` apply to a pinned checkpoint again."""
        with self._lock:
            self._writable_backing().set_pinned(as_count(number, "a checkpoint's number"), False)

    def wait_for_mirror(self, timeout: float | None = None) -> None:
        """Blocks until the mirror has every checkpoint asked for so far. Other threads may go on meanwhile.

        Raises `RemoteError` if the upload fails, and `TimeoutError` after `timeout` seconds.
        """
        timeout = as_seconds(timeout, "timeout")
        with self._lock:
            if self._backing is None or self._backing.mirror is None:
                raise StateError("this buffer has no mirror: pass mirror=URL when opening it")
        self._backing.wait_for_mirror(timeout)

    def close(self, *, save: bool | None = None) -> None:
        """Finishes checkpoints in flight, saves unsaved changes as `save_on_close` says, and frees the store.

        By default it leaves out, with a logged warning, changes that would not match `meta`: if the latest
        checkpoint has meta, or if the run read `meta` before them and then sampled or met an exception.
        `save=True` saves them, and the random state of a run that only sampled.

        If that last checkpoint fails, the buffer stays open: make room and close again, or pass `save=False`.
        """
        save, stopped = None if save is None else as_flag(save, "save"), sys.exception() is not None
        try:
            self._lock.__enter__()
        except StateError:
            if self._backing is not None and self._lock.refusal != _FORKED:
                self._backing.release()
            return
        try:
            if save is not False:
                self._prepare_to_save()
            backing = self._backing
            if backing is not None:
                backing.wait()
            if self._unsaved is not None:
                self._unsaved.settle(save, stopped=stopped)
            self._lock.refusal = "the buffer is closed" + (
                f": open {self._location} again" if backing else ""
            )
            if self._sharing is not None:
                self._sharing.close()
            self._contents.close()
            self._remote_copier.close()
            if backing is not None:
                backing.close(writable=not self.readonly)
                backing.raise_unobserved_failure()
        finally:
            self._lock.__exit__(None, None, None)

    def __enter__(self) -> Self:
        with self._lock:
            return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        finally:
            self.close(save=False)
