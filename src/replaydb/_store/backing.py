"""The store behind a buffer with a path, and the one thread that writes to it.

That thread never takes the buffer's lock: it works on snapshots, and leaves the mappings that it makes in
a queue for the next caller. So a caller may wait for it while holding the lock, as a signal handler might.
"""

import logging
import time
import weakref
from collections import deque
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

from replaydb._store import tuning
from replaydb._store.contents import Snapshot
from replaydb._store.disk import files
from replaydb._store.disk.scratch import Scratch
from replaydb._store.format.manifest import Identity, Manifest
from replaydb._store.local.catalog import Catalog, Logs, Placement
from replaydb._store.local.checkpoint import Checkpoint, listed, written
from replaydb._store.local.directory import Directory
from replaydb._store.local.loading import Loaded
from replaydb._store.remote.mirror import Mirror
from replaydb._store.writer_thread import Job, WriterThread

logger = logging.getLogger("replaydb")

_MAX_IN_FLIGHT = 8


class Saved(NamedTuple):
    """The loaded or latest checkpoint, and how far the buffer had got by then."""

    checkpoint: Checkpoint | None
    meta: bytes | None
    version: int
    added: int

    @classmethod
    def of(cls, manifest: Manifest | None, meta: bytes | None, version: int) -> "Saved":
        if manifest is None:
            return cls(None, None, version, 0)
        return cls(written(manifest, meta), meta, version, sum(p.added for p in manifest.state.partitions))


class Backing:
    def __init__(
        self,
        directory: Directory,
        loaded: Loaded,
        *,
        writable: bool,
        mirror: Mirror | None = None,
        scratch: Scratch | None = None,
    ) -> None:
        """`scratch` holds the directory, if that is a temporary copy of a remote store."""
        self.directory, self.mirror, self._scratch = directory, mirror, scratch
        self._contents = loaded.contents
        self._arena = loaded.contents.table.arena
        self.opened_at = loaded.manifest
        self.saved = Saved.of(loaded.manifest, loaded.meta, 0)
        self._catalog = Catalog(
            directory, loaded.segments, loaded.manifest.merge_credit if loaded.manifest else 0
        )
        self._thread = WriterThread()
        self._checkpoints: dict[Job[Checkpoint], int] = {}  # With the size of the meta that each holds.
        self._spill: Job[None] | None = None
        self._spill_ending = False
        self._placements: deque[Placement] = deque()
        self._spill_at = tuning.SPILL_BYTES
        if writable:
            fresh = Identity(loaded.contents.store_id, loaded.contents.options)
            directory.prepare(Identity.of(loaded.manifest) if loaded.manifest else fresh)
            self._arena.alarm = self._spill_at
        if mirror is not None:
            weakref.finalize(self, mirror.stop).atexit = False
            self._thread.at_exit = mirror.finish
            if not mirror.required:
                mirror.request()

    def kept(self) -> list[Checkpoint]:
        latest = self.saved.checkpoint
        return [
            replace(latest, pinned=found.pinned)
            if latest and found.number == latest.number
            else listed(self.directory, found)
            for found in self.directory.intact_summaries()
        ]

    def wait(self) -> None:
        """Until every checkpoint asked for so far has been written or has failed."""
        self._thread.wait()

    def raise_unobserved_failure(self) -> None:
        """Call with the lock held."""
        for outcome in [outcome for outcome in self._checkpoints if outcome.finished]:
            del self._checkpoints[outcome]
            if not outcome.observed:
                outcome.result()

    def checkpoint(self, snapshot: Snapshot, meta: bytes | None, pin: bool) -> "Future[Checkpoint]":
        """Call with the lock held, so that snapshots are written in the order in which they were taken."""

        def commit() -> Checkpoint:
            try:
                manifest = self._catalog.commit(snapshot, meta, pin)
                self._upload()
                self.saved = Saved.of(manifest, meta, snapshot.version)
                rows_too = self._catalog.displaced or self._arena.log_bytes > 2 * tuning.SPILL_BYTES
                if rows_too or self._catalog.unmapped_journal_bytes >= tuning.JOURNAL_BYTES:
                    try:
                        self._hand_over(snapshot.logs, journals_only=not rows_too)
                    except OSError as error:
                        logger.warning(
                            "checkpoint %d is safe, but could not be mapped: %s", manifest.number, error
                        )
                return written(manifest, meta)
            except Exception as error:
                logger.warning("a checkpoint of %s failed: %s", self.directory.path, error)
                raise
            finally:
                snapshot.logs.clear()

        self._thread.wait(all_but=_MAX_IN_FLIGHT)
        for earlier in list(self._checkpoints):
            if (
                sum(size for job, size in self._checkpoints.items() if not job.finished)
                > tuning.QUEUED_META_BYTES
            ):
                earlier.wait()
        outcome = self._thread.submit(commit)
        self._checkpoints[outcome] = len(meta or b"")
        return outcome

    def spill_journals(self) -> None:
        """Call with the lock held, after a snapshot that no checkpoint will write here."""
        if sum(log.end - log.start for log in self._contents.table.journals) <= tuning.JOURNAL_BYTES:
            return
        logs = self._contents.frozen_logs()

        def write_out() -> None:
            try:
                self._catalog.spill(logs, journals_only=True)
                self._hand_over(logs, journals_only=not self._catalog.displaced)
            except OSError as error:
                logger.warning("the journals of %s stay in memory: %s", self.directory.path, error)
            finally:
                logs.clear()

        self._thread.submit(write_out).wait()
        self.take_placements()

    def lacks_files(self) -> bool:
        """Whether a file of the latest checkpoint has been purged, so that another should be written."""
        latest = self.saved.checkpoint
        found = latest and self.directory.manifests.get(latest.number)
        if not found:
            return latest is not None
        paths = [
            self.directory.manifest_path(found.number),
            *map(self.directory.segment_path, found.file_names()),
        ]
        return not all(map(files.size_of, paths))

    def set_pinned(self, number: int, pinned: bool) -> None:
        keep = self._contents.options.keep

        def change() -> None:
            self.directory.set_pinned(number, pinned)
            self.directory.retire(keep)
            self.directory.remove_unneeded(self._catalog.segments)
            self._upload()

        self._thread.submit(change).result()

    def _upload(self) -> None:
        if self.mirror is not None:
            self.mirror.request()
            if self.mirror.required:
                self.mirror.wait()

    def wait_for_mirror(self, timeout: float | None) -> None:
        if self.mirror is not None:
            began = time.monotonic()
            self._thread.wait(timeout)
            self.mirror.wait(None if timeout is None else max(timeout - (time.monotonic() - began), 0))

    def _hand_over(self, logs: Logs, *, journals_only: bool = False) -> None:
        placements = self._catalog.placements(logs, journals_only=journals_only)
        logs.clear()
        self._placements.extend(placements)
        self._arena.alarm = -1  # The next write comes to `make_room`.

    def take_placements(self) -> None:
        """Call with the lock held."""
        if self._placements and not self._contents.table.reading:
            logs = self._contents.logs()
            while self._placements:
                segment, table = self._placements[0]
                segment.place(logs, table)
                self._placements.popleft()

    def make_room(self) -> None:
        """Spills rows once they pass the memory budget, and holds writers up when the disk falls behind."""
        for may_wait in (True, False):
            with self._contents.table.lock:
                spill = self._advance_spill(start=may_wait)
            if spill is None or not may_wait:
                return
            spill.wait()

    def _advance_spill(self, start: bool) -> Job[None] | None:
        """Returns the spill in progress, if it has to be waited for."""
        arena, headroom = self._arena, tuning.SPILL_BYTES // 4
        finished = self._spill if self._spill is not None and self._spill.finished else None
        self.take_placements()
        failed = finished is not None and finished.exception() is not None
        if finished:
            self._spill = None
            if not failed:
                # A `save` in another thread may be holding on to blocks that no spill can free.
                self._spill_at = max(tuning.SPILL_BYTES, arena.log_bytes + headroom)
            elif not start:
                finished.result()
        if self._spill is None and arena.log_bytes > self._spill_at and start:
            logs, self._spill_ending = self._contents.frozen_logs(), False
            self._spill = self._thread.submit(lambda: self._write_out(logs))
        arena.alarm = self._spill_at + (headroom if self._spill else 0)
        if self._placements or (self._spill and self._spill_ending):
            arena.alarm = -1
        # The cause of an earlier failure may have passed, so only that of a fresh try is raised.
        return self._spill if failed or arena.log_bytes > self._spill_at + headroom else None

    def _write_out(self, logs: Logs) -> None:
        try:
            self._catalog.spill(logs)
            self._hand_over(logs)
        finally:
            logs.clear()
            self._spill_ending, self._arena.alarm = True, -1

    def close(self, *, writable: bool) -> None:
        try:
            self._thread.close()
            self._placements.clear()
            self._catalog.let_go()
            if self.mirror is not None:
                self.mirror.finish()
            if writable and not self.directory.damaged:
                self.directory.remove_unneeded(())  # Spilled rows that no checkpoint holds.
        finally:
            self.release()

    def release(self) -> None:
        """May be called again, as after a `close` that was interrupted."""
        if self.mirror is not None:
            self.mirror.stop()
        self.directory.close()
        if self._scratch is not None:
            self._scratch.close()
