"""A shard's uploads and copies. They run on threads, so that the shard goes on serving calls."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from replaydb._engine import transfer
from replaydb._engine.engine import Engine
from replaydb._engine.subsets import room_for_subset
from replaydb._store.contents import Snapshot
from replaydb._store.disk.scratch import Scratch
from replaydb._store.local.copying import Copier
from replaydb._store.local.inventory import Inventory
from replaydb._store.remote.location import in_background
from replaydb._store.remote.remote_store import RemoteStore
from replaydb.distributed._ray import parts
from replaydb.distributed._ray.commits import FIRST_PART, Part
from replaydb.distributed._ray.group import ShardLost
from replaydb.distributed._ray.parts import Elsewhere
from replaydb.errors import CorruptionError, RemoteError, StateError


class Uploads:
    """To the mirror, one at a time. A ticket names an upload, so that asking again does not start another."""

    def __init__(self, index: int, engine: Engine) -> None:
        self._index, self._backing = index, engine.checkpoints.backing
        self._turn = threading.Lock()
        self._store: RemoteStore | None = None
        self._ticket: str | None = None
        self._latest: Future[None] = Future()

    @property
    def bytes_sent(self) -> int:
        return self._store.remote.bytes_sent if self._store else 0

    def has_sent(self, ticket: str, mirror: Elsewhere, part: Part) -> bool | None:
        if ticket != self._ticket:
            self._ticket = ticket
            self._latest = in_background(partial(self._send, ticket, mirror, part))
        if not self._latest.done():
            return None
        self._latest.result()
        return True

    def _send(self, ticket: str, mirror: Elsewhere, part: Part) -> None:
        def check_wanted() -> None:
            if self._ticket != ticket:
                raise StateError("the upload was given up")

        with self._turn:
            check_wanted()
            assert self._backing is not None
            try:
                if self._store is None:
                    mirror.check_seen_by(self._index)
                    self._store = RemoteStore(mirror.of_shard(self._index))
                parts.mirror_part(self._backing.directory, self._store, part, check_wanted)
            except (RemoteError, CorruptionError) as error:
                kind = RemoteError if isinstance(error, RemoteError) else CorruptionError
                raise kind(f"{parts.shard_on_node(self._index)}: {error}") from None

    def close(self) -> None:
        self._ticket = None
        if self._store is not None:
            self._store.remote.disconnect()


class _Copy(NamedTuple):
    ticket: str
    rows: int
    written: Future[Part]
    held: ExitStack  # Closed on the shard's own thread, since that changes the engine.


class Copies:
    """For `save`, one at a time. Those for URLs go through a lasting folder, to send only what is new."""

    def __init__(self, index: int, engine: Engine) -> None:
        self._index, self._engine = index, engine
        self._copier = Copier()
        self._stage: Scratch | None = None
        self._latest: _Copy | None = None

    def begin(self, ticket: str, target: Elsewhere, meta: bytes | None, rows: int | None) -> int:
        """Takes the snapshot, of all the rows or of that many, and returns how many it has."""
        if self._latest is None or self._latest.ticket != ticket:
            self._end_latest()
            with ExitStack() as held:
                source = self._engine if rows is None else self._subset(held, target, rows)
                snapshot = source.checkpoints.snapshot_to_copy()
                held.callback(source.checkpoints.release_copied, snapshot)
                copier = self._copier if rows is None else Copier()  # A subset's bytes are others.
                written = in_background(partial(self._write, copier, snapshot, target, meta))
                self._latest = _Copy(ticket, snapshot.state.rows, written, held.pop_all())
        return self._latest.rows

    def _subset(self, held: ExitStack, target: Elsewhere, rows: int) -> Engine:
        source = self._engine
        subset = held.enter_context(room_for_subset(source, target.location))
        subset.layouts.imposed = source.table.layout.plan if source.table.layout else None
        with source.lock:
            transfer.copy_subset(source, subset, transfer.random_ids(source, source.ids(), rows))
        return subset

    def _write(self, copier: Copier, snapshot: Snapshot, target: Elsewhere, meta: bytes | None) -> Part:
        location = target.of_shard(self._index)
        try:
            target.check_seen_by(self._index)
            if isinstance(location, str):
                return self._upload(
                    lambda stage: copier.save(stage, snapshot, meta, False, True).number, location
                )
        except RemoteError as error:
            raise RemoteError(f"{parts.shard_on_node(self._index)}: {error}") from None
        parts.write_first_part(location)
        written = copier.save(location, snapshot, meta, True, True)
        return Part(written.number, written.time)

    def _upload(self, write: Callable[[Path], int], url: str) -> Part:
        self._stage = self._stage or Scratch()
        number, store = write(self._stage.path), RemoteStore(url)
        try:
            stage, listing = Inventory.of(self._stage.path), store.listing(every_text=False)
            part = replace(stage.require(number), number=max(listing.highest, FIRST_PART) + 1)
            part = replace(part, pinned=True, history=[], released=[])  # Those were the stage's.
            parts.upload(stage, store, listing, part, lambda: None)
        finally:
            store.remote.disconnect()
        return Part(part.number, part.time)

    def finished(self, ticket: str) -> Part | None:
        if self._latest is None or self._latest.ticket != ticket:
            raise ShardLost(self._index)
        return self._latest.written.result() if self.has_ended() else None

    def has_ended(self) -> bool:
        if self._latest is not None and not self._latest.written.done():
            return False
        self._end_latest()
        return True

    def _end_latest(self) -> None:
        if self._latest is not None:
            self._latest.written.exception()
            self._latest.held.close()

    def close(self) -> None:
        self._end_latest()
        if self._stage is not None:
            self._stage.close()
