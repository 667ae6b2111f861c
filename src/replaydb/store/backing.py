"""The store behind a buffer with a path, and the one thread that writes to it.

That thread never takes the buffer's lock: it works on snapshots, and leaves the mappings that it makes in
a queue for the next caller. So a caller may wait for it while holding the lock, as a signal handler might.
"""

import atexit
import functools
import logging
import os
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import NamedTuple, TypeVar

from replaydb.store import tuning
from replaydb.store.catalog import Catalog, Logs, Placement
from replaydb.store.checkpoint import Checkpoint, listed, written
from replaydb.store.contents import Snapshot
from replaydb.store.directory import Directory
from replaydb.store.loading import Loaded
from replaydb.store.manifest import Identity, Manifest
from replaydb.store.mirror import Mirror
from replaydb.store.scratch import Scratch

logger = logging.getLogger("replaydb")

_MAX_IN_FLIGHT = 8

T = TypeVar("T")


class _Outcome(Future[T]):
    """Knows whether anyone has been told how it ended."""

    observed = False

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.observed = True
        return error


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
        return cls(written(manifest, meta), meta, version, sum(p.end for p in manifest.state.partitions))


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
        self.saved = Saved.of(loaded.manifest, loaded.meta, 0)
        self._catalog = Catalog(
            directory, loaded.segments, loaded.manifest.merge_credit if loaded.manifest else 0
        )
        self._thread = ThreadPoolExecutor(1, "replaydb-writer")
        self._checkpoints: list[_Outcome[Checkpoint]] = []
        self._spill: Future[None] | None = None
        self._placements: deque[Placement] = deque()
        self._spill_at = tuning.SPILL_BYTES
        if writable:
            directory.prepare(Identity(loaded.contents.store_id, loaded.contents.options))
            self._arena.alarm = self._spill_at
        if mirror is not None:
            weakref.finalize(self, mirror.stop).atexit = False
            _mirrored().add(self)
            if not mirror.required:
                mirror.request()

    def kept(self) -> list[Checkpoint]:
        latest, meta, *_ = self.saved
        return [
            written(found, meta)
            if latest and found.number == latest.number
            else listed(self.directory, found)
            for found in self.directory.intact()
        ]

    def _run(self, job: Callable[[], T]) -> _Outcome[T]:
        outcome: _Outcome[T] = _Outcome()
        outcome.set_running_or_notify_cancel()

        def work() -> None:
            try:
                result = job()
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # They hold on to the snapshot's memory.
                outcome.set_exception(error)
            else:
                outcome.set_result(result)

        try:
            self._thread.submit(work)
        except RuntimeError:  # In an atexit handler, by when the thread has finished its queue.
            work()
        return outcome

    def wait(self) -> None:
        """Until every checkpoint asked for so far has been written or has failed."""
        wait(self._checkpoints.copy())

    def raise_unobserved_failure(self) -> None:
        """Call with the lock held."""
        for outcome in [outcome for outcome in self._checkpoints if outcome.done()]:
            self._checkpoints.remove(outcome)
            if not outcome.observed:
                outcome.result()

    def checkpoint(self, snapshot: Snapshot, meta: bytes | None, pin: bool) -> "Future[Checkpoint]":
        """Call with the lock held, so that snapshots are written in the order in which they were taken."""

        def commit() -> Checkpoint:
            try:
                manifest = self._catalog.commit(snapshot, meta, pin)
                self._upload()
                self.saved = Saved.of(manifest, meta, snapshot.version)
                if self._catalog.displaced or self._arena.log_bytes > 2 * tuning.SPILL_BYTES:
                    try:
                        self._hand_over(snapshot.logs)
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

        wait(self._checkpoints[:-_MAX_IN_FLIGHT])  # Each holds its meta in memory.
        outcome = self._run(commit)
        self._checkpoints.append(outcome)
        return outcome

    def set_pinned(self, number: int, pinned: bool) -> None:
        keep = self._contents.options.keep

        def change() -> None:
            self.directory.set_pinned(number, pinned)
            self.directory.retire(keep)
            self.directory.remove_unneeded(self._catalog.segments)
            self._upload()

        self._run(change).result()

    def _upload(self) -> None:
        if self.mirror is not None:
            self.mirror.request()
            if self.mirror.required:
                self.mirror.wait()

    def wait_for_mirror(self, timeout: float | None) -> None:
        if self.mirror is not None:
            began = time.monotonic()
            if wait(self._checkpoints.copy(), timeout).not_done:
                raise TimeoutError("a checkpoint is still being written")
            self.mirror.wait(None if timeout is None else max(timeout - (time.monotonic() - began), 0))

    def _hand_over(self, logs: Logs) -> None:
        placements = self._catalog.placements(logs)
        logs.clear()
        self._placements.extend(placements)
        self._arena.alarm = -1  # The next write comes to `make_room`.

    def take_placements(self) -> None:
        """Call with the lock held."""
        if self._placements:
            logs = self._contents.logs()
            while self._placements:
                number, start, region = self._placements[0]
                logs[number].place(start, region)
                self._placements.popleft()

    def make_room(self) -> None:
        """Spills rows once they pass the memory budget, and holds writers up when the disk falls behind."""
        for may_wait in (True, False):
            with self._contents.table.lock:
                spill = self._advance_spill(start=may_wait)
            if spill is None or not may_wait:
                return
            wait([spill])

    def _advance_spill(self, start: bool) -> "Future[None] | None":
        """Returns the spill in progress, if it has to be waited for."""
        arena, headroom = self._arena, tuning.SPILL_BYTES // 4
        finished = self._spill if self._spill is not None and self._spill.done() else None
        self.take_placements()
        if finished:
            self._spill = None
            finished.result()
            # A `save` in another thread may be holding on to blocks that no spill can free.
            self._spill_at = max(tuning.SPILL_BYTES, arena.log_bytes + headroom)
        if self._spill is None and arena.log_bytes > self._spill_at and start:
            logs = self._contents.frozen_logs()
            self._spill = self._run(lambda: self._write_out(logs))
            self._spill.add_done_callback(lambda _: setattr(arena, "alarm", -1))
        arena.alarm = self._spill_at + (headroom if self._spill else 0)
        if self._placements or (self._spill and self._spill.done()):
            arena.alarm = -1
        return self._spill if arena.log_bytes > self._spill_at + headroom else None

    def _write_out(self, logs: Logs) -> None:
        try:
            self._catalog.spill(logs)
            self._hand_over(logs)
        finally:
            logs.clear()

    def close(self, *, writable: bool) -> None:
        self._thread.shutdown()
        self._placements.clear()
        self._catalog.segments.clear()
        try:
            if self.mirror is not None:
                _mirrored().discard(self)
                self.mirror.finish()
            if writable and not self.directory.damaged:
                self.directory.remove_unneeded(())  # Spilled rows that no checkpoint holds.
        finally:
            self.directory.close()
            if self._scratch is not None:
                self._scratch.close()


@functools.cache
def _mirrored() -> "weakref.WeakSet[Backing]":
    """The open stores with mirrors. A program that ends without closing them still waits for the uploads."""
    backings: weakref.WeakSet[Backing] = weakref.WeakSet()

    def finish() -> None:
        for backing in list(backings):
            backing.wait()
            if backing.mirror is not None:
                backing.mirror.finish()

    os.register_at_fork(after_in_child=backings.clear)
    # By the time that atexit runs, executors take no more work, and asyncio needs one to look up a host.
    with suppress(RuntimeError):
        getattr(threading, "_register_atexit", atexit.register)(finish)
    return backings
