"""The coordinator's checkpoints, their meta, and copies."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replaydb._engine.saving.unsaved import MetaUse
from replaydb._store.format import parcel
from replaydb._store.local.checkpoint import Checkpoint
from replaydb.distributed._ray import copying
from replaydb.distributed._ray.background import Background
from replaydb.distributed._ray.commits import CommitRecord
from replaydb.distributed._ray.group import ShardLost
from replaydb.distributed._ray.ledger import Ledgers
from replaydb.distributed._ray.roster import Arguments, Roster
from replaydb.distributed._ray.shard import Status
from replaydb.errors import ReplayError, StateError

logger = logging.getLogger("replaydb")


class Keeper(Roster):
    def __init__(self, names: Sequence[str], arguments: Arguments) -> None:
        super().__init__(names, arguments)
        self._ledgers = Ledgers(len(names))
        self._background, self._copy_lock = Background(), threading.Lock()
        self._queue_lock = threading.Lock()  # Not `_lock`, which is held while a checkpoint is written.
        self._meta: tuple[int, bytes | None] = (0, None)  # Of the commit with that number.
        self._at_meta_read: list[Status] | None = None

    def _trim(self) -> None:
        with self._ledgers.borrowed() as ledger:
            ledger.refresh(self._healing)
            ledger.trim(self._healing)

    def checkpoint(
        self, meta: bytes | None, pin: bool, taken: Callable[[], None] = lambda: None
    ) -> Checkpoint:
        """`taken` is called once every shard has its snapshot."""
        with self._lock:
            self.start()
            commits, everyone = self._store(), dict.fromkeys(range(len(self._shards)), ())
            self._trim()
            try:
                record = self._snapshot("begin_checkpoint", everyone).successor(commits.next_number)
                taken()
                record = record.with_parts(self._shards.poll("finished_checkpoint", everyone))
            except ShardLost as lost:
                stands = f"checkpoint {self._record.number}" if self._record.number else "the empty store"
                raise ReplayError(
                    f"shard {lost} died during the checkpoint, so none was made and {stands} stands. The "
                    "shard comes back from there, and the others keep their rows: call checkpoint() again"
                ) from None
            checkpoint = commits.commit(record, meta, pin)
            self._record, self._meta = record, (record.number, meta)
            if meta is None:
                self._at_meta_read = None  # The program itself saves rows without meta.
            self._release(committed=True)
            return checkpoint

    def _snapshot(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> CommitRecord:
        """Has every shard take one. Returns their record, but for its number and parts."""
        with self._queue_lock:  # So that no batch is given on some shards only.
            rows, added = map(sum, zip(*self._shards.some(method, arguments).values(), strict=True))
        return replace(self._record, options=self._options, eras=list(self._eras), rows=rows, added=added)

    def begin_checkpoint(self, ticket: str, meta: bytes | None, pin: bool) -> None:
        self.start()
        self._store()
        self._background.begin(ticket, partial(self.checkpoint, meta, pin))

    def finish_checkpoint(self, ticket: str) -> Checkpoint:
        return self._background.result(ticket)

    def save(self, order: copying.Order) -> Checkpoint:
        """Checkpoints wait only while the snapshots are taken."""
        self.start()
        shards, ticket = range(len(self._shards)), secrets.token_hex(8)
        keep = self._commits.keep if self._commits else self._given.keep
        with self._copy_lock, copying.target_of(order, len(shards), keep, self._record.run) as target:
            try:
                with self._lock:
                    self._trim()
                    shares = order.shares([each.rows for each in self._healing.all("overview")], self._record)
                    record = self._snapshot(
                        "begin_copy", {k: (ticket, target.place, shares[k]) for k in shards}
                    )
                parts = self._shards.poll("finished_copy", dict.fromkeys(shards, (ticket,)))
            except Exception as error:
                with suppress(Exception):  # Or they would write into a target that is being removed.
                    self._shards.poll("has_stopped_copying", dict.fromkeys(shards, ()))
                if not isinstance(error, ShardLost):
                    raise
                message = f"shard {error} died during the save, so none was made: save again"
                raise ReplayError(message) from None
            return target.commit(record.with_parts(parts))

    def wait_for_mirror(self, timeout: float | None) -> None:
        if self._given.mirror is None:
            raise StateError("this buffer has no mirror: pass mirror=URL when opening it")
        began = time.monotonic()
        if not self._lock.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)):
            raise TimeoutError("a checkpoint is still being written, or a shard brought back")
        try:
            self.start()
        finally:
            self._lock.release()
        assert self._mirrored is not None
        self._mirrored.mirror.wait(None if timeout is None else max(timeout - (time.monotonic() - began), 0))

    def mirror_location(self) -> Path | str | None:
        return self._given.mirror

    def mirror_stats(self) -> dict[str, Any]:
        return self._mirrored.mirror.stats() if self._mirrored else {}

    def _release(self, *, committed: bool) -> None:
        """A failure here costs only space, and the next commit tries again."""
        needed = [self._record, *self._store().needed()]
        arguments = {k: ({record.parts[k] for record in needed}, committed) for k in range(len(self._shards))}
        try:
            with suppress(ShardLost):
                self._shards.some("retain", arguments)
        except OSError as error:
            logger.warning("the shards' old checkpoints could not be removed: %s", error)

    def unpin(self, number: int) -> None:
        with self._lock:
            self.start()
            self._latest_meta()  # The run may have resumed from the one that goes.
            self._store().unpin(number)
            self._release(committed=False)

    def checkpoints(self) -> tuple[list[Checkpoint], int]:
        """Those kept, and the bytes that their records and meta take."""
        with self._lock:
            self.start()
            return (self._commits.checkpoints(), self._commits.disk_bytes()) if self._commits else ([], 0)

    def meta(self, number: int | None) -> bytes | None:
        """Of that checkpoint, or else of the one loaded or written last, from which a program resumes."""
        with self._lock:
            self.start()
            if number is not None:
                return self._store().meta(number)
            if self._commits is not None and self._at_meta_read is None:
                self._at_meta_read = self._healing.all("status")
            return self._latest_meta()

    def saved_state(self, unless_only: Collection[str] | None) -> tuple[bytes | None, bool]:
        """The latest meta and tracked objects, as a `Tracker` takes them; and whether rows changed since.

        With `unless_only`, nothing is sent if it has no tracked objects but those.
        """
        with self._lock:
            self.start()
            saved = self._latest_meta()
            if unless_only is not None and parcel.parts_of(saved).tracked.keys() <= set(unless_only):
                saved = None
            return saved, saved is not None and any(status.unsaved for status in self._healing.all("status"))

    def _latest_meta(self) -> bytes | None:
        if self._meta[0] != self._record.number:
            self._meta = self._record.number, self._store().meta(self._record.number)
        return self._meta[1]

    def save_unsaved(
        self, save: bool | None, stopped: bool, tracking: bool, new_meta: bytes | None
    ) -> str | None:
        """What `Buffer.close` does. It returns any warning, for the caller's process to log.

        `new_meta` is the latest, with the tracked objects as they are now, if that differs. It may be empty.
        """
        with self._lock:
            self.recover()
            statuses: list[Status] = self._shards.all("status")
            changed = any(status.unsaved for status in statuses)
            if self._record.number:
                drawn = any(status.drawn for status in statuses)
                changed |= self._options != self._record.options or bool(save and drawn)
                parts = [status.part for status in statuses]
                changed |= parts != self._record.parts  # One went further back.
            if self._commits is None or not (changed or new_meta is not None):
                return None
            meta = self._latest_meta() if new_meta is None else new_meta or None
            read = self._at_meta_read or statuses
            wrote = [status.version for status in read] != [status.version for status in statuses]
            use = MetaUse(meta is not None, wrote, read[0].tickets != statuses[0].tickets, tracking)
            if not save and (reason := use.reason_not_to_save(stopped)):
                added = sum(status.added for status in statuses) - self._record.added
                return (
                    f"closing {self._given.root} without the {added} rows added, and any updates made, since "
                    f"its last checkpoint: {reason}. To keep them, call checkpoint(meta), or pass "
                    "save_on_close=True"
                )
            self.checkpoint(meta, False)
            return None if save else use.warning_after_saving(self._given.root)
