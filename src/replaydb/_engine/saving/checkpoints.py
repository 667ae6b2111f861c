"""The store behind an engine, if it has one: checkpoints, copies, and closing."""

import sys
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from replaydb._engine.saving.ahead import DrawnAhead
from replaydb._engine.saving.pickling import Pickled, pickled
from replaydb._engine.saving.tracker import Tracker
from replaydb._engine.saving.unclosed import Watch
from replaydb._engine.saving.unsaved import Unsaved
from replaydb._store.backing import Backing
from replaydb._store.contents import Contents, Snapshot
from replaydb._store.local.checkpoint import Checkpoint, encode_meta
from replaydb._store.local.copying import Copier
from replaydb._store.remote.remote_copying import RemoteCopier
from replaydb._store.remote.urls import shown
from replaydb.errors import StateError

_FORKED = (
    "this buffer belongs to the process that made it, and cannot be used in a forked child. Pass "
    "buf.share() to other processes, or open the store there with rdb.open(path, readonly=True)"
)


class Publishers(Protocol):
    """Other processes whose rows a checkpoint must hold."""

    def take_in(self) -> None: ...
    def note_new_fields(self) -> None: ...
    def close(self) -> None: ...


class Checkpoints:
    def __init__(
        self, contents: Contents, backing: Backing | None, readonly: bool, save_on_close: bool | None
    ) -> None:
        self._contents, self._table, self._lock = contents, contents.table, contents.table.lock
        self.backing, self.readonly = backing, readonly
        self.ahead = DrawnAhead()
        self.publishers: Publishers | None = None
        self.url: str | None = None  # Where it was opened from, if `path` is only a temporary copy.
        self.imported_meta: Any = {}  # What an import into memory learnt about its source.
        self._tracker = Tracker()
        self.copying = threading.RLock()
        self._copier, self._remote_copier = Copier(), RemoteCopier()
        self._unsaved: Unsaved | None = None
        if readonly:
            self._table.write_refusal = "the buffer is read-only: open it without readonly=True to change it"
        else:
            self._lock.refusal_after_fork = _FORKED
            if backing is not None:
                self._unsaved = Unsaved(contents, backing, save_on_close)
                Watch(self, type(self)._prepare_to_save, self._unsaved)

    @property
    def path(self) -> Path | None:
        return self.backing.directory.path if self.backing else None

    @property
    def location(self) -> str:
        return shown(self.url or str(self.path))

    @property
    def latest(self) -> Checkpoint | None:
        """The one that was loaded or written last."""
        return self.backing.saved.checkpoint if self.backing else None

    @property
    def meta(self) -> Any:
        return self.latest.meta if self.latest else self.imported_meta

    def meta_to_resume(self) -> Any:
        """For the program itself, which is then taken to resume from it."""
        if self._unsaved is not None:
            self._unsaved.note_meta_read()
        return self.meta

    @property
    def _saved_meta(self) -> bytes | None:
        return self.backing.saved.meta if self.backing else encode_meta(self.imported_meta)

    def rows_changed(self) -> bool:
        return self.backing is not None and self.backing.saved.version != self._table.version

    def meta_once_written(self) -> bytes | None:
        with self._lock:
            backing = self.backing
        if backing is not None:
            backing.wait()
        return self._saved_meta

    def track(self, objects: Mapping[str, Any]) -> bool:
        resumed = self._tracker.track(objects, self.meta_once_written())
        self._note_tracking()
        return resumed

    def untrack(self, names: Iterable[str]) -> None:
        self._tracker.untrack(names, self.meta_once_written())
        self._note_tracking()

    def _note_tracking(self) -> None:
        if self._unsaved is not None:
            self._unsaved.follow(self._tracker)

    def restore(self, template: Any) -> Any:
        restored = self._tracker.restore(template, self.meta_once_written())
        if self._unsaved is not None:
            self._unsaved.note_meta_read()
        return restored

    def encode(self, meta: Any) -> bytes | None:
        """What `write` and `begin` take: `meta`, with the tracked objects as they are now."""
        with self._lock:
            saved, changed = self._writable_backing().saved.meta, self.rows_changed()
        return self._tracker.encode(meta, saved, rows_changed=changed)

    def kept(self) -> list[Checkpoint]:
        return self.backing.kept() if self.backing else []

    def stats(self) -> dict[str, Any]:
        backing = self.backing
        disk_bytes = backing.directory.disk_bytes() if backing else 0
        of_mirror = backing.mirror.stats() if backing and backing.mirror else {}
        return of_mirror | {"disk_bytes": disk_bytes, "checkpoints": len(self.kept())}

    def make_room(self) -> None:
        """For when rows take more private memory than they should."""
        if self.backing is not None:
            self.backing.make_room()

    def take_placements(self) -> None:
        """Frees the memory of what has been written out and mapped. Hold the lock."""
        if self.backing is not None:
            self.backing.take_placements()

    def take_in_published(self) -> None:
        if self.publishers is not None:
            with self._lock:
                self.publishers.take_in()

    def _prepare_to_save(self) -> None:
        self.take_in_published()
        self.ahead.forget()

    def _snapshot(self) -> Snapshot:
        self.ahead.forget()
        self.take_placements()
        return self._contents.snapshot()

    def _writable_backing(self) -> Backing:
        self._table.check_writable()
        if self.backing is None:
            raise StateError("a buffer without a path has no checkpoints: give it one, or use buf.save(path)")
        return self.backing

    def check_writable(self) -> None:
        with self._lock:
            self._writable_backing()

    def write(self, meta: bytes | None, pin: bool) -> Checkpoint:
        with self._lock:
            backing = self._writable_backing()
        backing.wait()
        written = self.begin(meta, pin).result()
        with suppress(StateError), self._lock:  # Another thread may have closed the buffer.
            self.take_placements()
        return written

    def begin(self, meta: bytes | None, pin: bool) -> Future[Checkpoint]:
        with self._lock:
            backing = self._writable_backing()
            backing.raise_unobserved_failure()
            self.take_in_published()
            if meta is None and self._unsaved is not None:
                self._unsaved.meta_read = None  # The program itself saves rows without meta.
            return backing.checkpoint(self._snapshot(), meta, pin)

    def unpin(self, number: int) -> None:
        with self._lock:
            self._writable_backing().set_pinned(number, False)

    def is_mirror(self, target: Path | str) -> bool:
        return bool(self.backing and self.backing.mirror and self.backing.mirror.store.remote.is_at(target))

    def wait_for_mirror(self, timeout: float | None) -> None:
        with self._lock:
            if self.backing is None or self.backing.mirror is None:
                raise StateError("this buffer has no mirror: pass mirror=URL when opening it")
        self.backing.wait_for_mirror(timeout)

    def copy_to(self, target: Path | str, meta: Any, overwrite: bool, pin: bool) -> Checkpoint:
        """`Buffer.save` of all the rows. A str is a URL."""
        to_mirror = self.is_mirror(target)
        with self.copying:
            self.take_in_published()
            with self._lock:
                saved, changed = self._saved_meta, self.rows_changed()
                if meta is None and not changed:
                    encoded = self._tracker.encode_again(saved, rows_changed=False)
                else:
                    encoded = self._tracker.encode(meta, saved, rows_changed=changed)
                is_own = to_mirror or (target == self.path and not self.readonly)
                snapshot = None if is_own else self._snapshot()
            if snapshot is None:
                written = self.write(encoded, pin)
                if to_mirror:
                    self.wait_for_mirror(None)
                return written
            try:
                if isinstance(target, str):
                    return self._remote_copier.save(target, snapshot, encoded, pin, overwrite)
                return self._copier.save(target, snapshot, encoded, pin, overwrite)
            finally:
                self.release_copied(snapshot)

    def pickled(self) -> Pickled:
        with self.copying, self._lock:
            self.take_in_published()
            return pickled(self._snapshot())

    def snapshot_to_copy(self) -> Snapshot:
        """Any thread may write it out. Then pass it to `release_copied`."""
        with self._lock:
            return self._snapshot()

    def release_copied(self, copied: Snapshot) -> None:
        """After a copy, which has put the priorities and mutable values in the journals."""
        copied.logs.clear()
        with suppress(StateError), self._lock:  # Another thread may have closed the buffer.
            if self.backing is None:
                self._contents.journals.release(copied.copied_to)
            elif not self.readonly:
                self.backing.spill_journals()

    def close(self, save: bool | None) -> None:
        stopped, backing = sys.exc_info()[1] is not None, self.backing
        try:
            self._lock.__enter__()
        except StateError:
            if backing is not None and self._lock.refusal != _FORKED:
                backing.release()
            return
        try:
            if save is not False:
                self._prepare_to_save()
            if backing is not None:
                backing.wait()
            if self._unsaved is not None:
                self._unsaved.settle(save, stopped=stopped)
            self._lock.refusal = "the buffer is closed" + (f": open {self.location} again" if backing else "")
            if self.publishers is not None:
                self.publishers.close()
            self._contents.close()
            self._remote_copier.close()
            if backing is not None:
                backing.close(writable=not self.readonly)
                backing.raise_unobserved_failure()
        finally:
            self._lock.__exit__(None, None, None)
