"""The owner's side of `Buffer.share`: it accepts connections, and takes in what they publish."""

import logging
import os
import secrets
import threading
import time
from contextlib import closing, suppress
from functools import partial
from typing import Any

from replaydb._platform import lines
from replaydb._platform.processes import private
from replaydb.batch import Batch
from replaydb.buffer import Buffer
from replaydb.distributed._processes.area import Area
from replaydb.distributed._processes.connection import Handle
from replaydb.distributed._processes.limited_owner import LimitedOwner, check_suits
from replaydb.distributed._processes.rate_limit import Limiter, RateLimit
from replaydb.distributed._processes.rollbacks import lineage_of
from replaydb.distributed._processes.session import STREAM_PATTERN, Session, end_streams
from replaydb.distributed._processes.subclass import Subclass
from replaydb.errors import ReplayError, StateError

__all__ = ["Handle", "RateLimit", "Sharing", "share"]

logger = logging.getLogger("replaydb")

# How often the rings are looked at: soon after rows last came, and otherwise.
_BUSY_MILLISECONDS, _IDLE_MILLISECONDS, _BUSY_SECONDS = 4, 25, 1.0

# While this many connections have gone and left rows waiting, new ones may not write.
_MOST_LEFT_WAITING = 16


def share(buffer: Buffer, rate_limit: RateLimit | None) -> Handle:
    """Hold the buffer's lock."""
    if reason := lines.why_unavailable():
        raise StateError(
            f"share() {reason}. Use threads, which one Buffer serves, or replaydb.distributed.ShardedBuffer"
        )
    if rate_limit is not None and not isinstance(rate_limit, RateLimit):
        raise TypeError(f"rate_limit is None or replaydb.distributed.RateLimit(...), not {rate_limit!r}")
    sharing = buffer._sharing
    if sharing is None or sharing.handle.pid != os.getpid():
        sharing = buffer._sharing = Sharing(buffer, rate_limit)
    elif rate_limit not in (None, sharing.rate_limit):
        raise StateError(
            f"the buffer is already shared, with {sharing.rate_limit or 'no rate limit'}. Give the limit to "
            "the first call of share()"
        )
    return sharing.handle


class Sharing:
    """The buffer's lock guards everything here, and in the sessions."""

    def __init__(self, buffer: Buffer, rate_limit: RateLimit | None) -> None:
        if rate_limit is not None:
            check_suits(buffer, rate_limit)
        self.buffer, self.rate_limit = buffer, rate_limit
        self.limiter = rate_limit and Limiter(rate_limit, private(Area()), len(buffer))
        self.sessions: list[Session] = []
        self.lineage = lineage_of(buffer)
        self._rows_of_finished = 0
        self.subclass = Subclass(buffer)
        self._listener = lines.Listener()
        self.handle = Handle(self._listener.address, secrets.token_bytes(16), os.getpid())
        self._closed = False
        threading.Thread(target=self._run, name="replaydb-share", daemon=True).start()
        if not buffer.readonly:
            end_streams(buffer, STREAM_PATTERN)  # An earlier run's connections are not coming back.
        self._limited = LimitedOwner(self, self.limiter) if self.limiter else None

    def take_in(self) -> None:
        """Appends every row published so far, or raises what keeps some waiting."""
        if self.handle.pid != os.getpid():
            return
        failure, complete = None, True
        for session in self.sessions.copy():
            try:
                complete &= session.take(self.buffer._make_room)
            except MemoryError as error:  # The other connections' rows may be smaller.
                failure = error
            if session.ended and not session.pending and session in self.sessions:
                self.sessions.remove(session)
                self._rows_of_finished += session.rows_taken
                session.finish()
        if self.limiter:
            self.limiter.review(len(self.buffer))
        if failure:
            raise failure
        if not complete:
            logger.warning(
                "a signal handler interrupted a call on the shared buffer, so what it saves lacks the rows "
                "that were published during that call. They wait for the next checkpoint, unless the handler "
                "closes the buffer: set a flag in it instead, or raise SystemExit"
            )

    def take_in_if_possible(self) -> None:
        """Reading goes on while a full disk, say, keeps new rows waiting."""
        with suppress(OSError, MemoryError, ReplayError):
            self.take_in()

    @property
    def is_backlogged(self) -> bool:
        return sum(session.ended and session.pending for session in self.sessions) >= _MOST_LEFT_WAITING

    @property
    def rows_taken(self) -> int:
        """From all connections so far."""
        return self._rows_of_finished + sum(session.rows_taken for session in self.sessions)

    def sample(self, size: int, options: dict[str, Any]) -> Batch | None:
        """A connection's batch, unless the rate limit holds it back. Do not hold the lock."""
        draw = partial(self.subclass.sample, size, options)
        if self._limited is None:
            return draw()
        return self._limited.drawn(size, draw) if self._limited.admit_sample(size) else None

    def close(self) -> None:
        """The threads end by themselves, once the caller lets go of the lock."""
        if self.handle.pid != os.getpid():
            return
        self._closed = True
        self._listener.hang_up()
        while self.sessions:
            self.sessions.pop().hang_up()
        if self.limiter:
            self.limiter.counts.close()

    def _run(self) -> None:
        last_work, failing, accepted = 0.0, False, False
        with closing(self._listener):
            while not self._closed:
                busy = time.monotonic() - last_work < _BUSY_SECONDS
                pause = _BUSY_MILLISECONDS if busy else _IDLE_MILLISECONDS
                try:
                    try:
                        if self._listener.wait(pause if accepted else None):
                            accepted = True
                            self._accept()
                    finally:  # Neither job waits for the other to stop failing.
                        if self._has_work():
                            last_work = time.monotonic()
                            with self.buffer._lock:
                                self.take_in()
                    failing = False
                except Exception as error:  # Such as a full disk, which the next flush or checkpoint raises.
                    if not failing and not self._closed:
                        logger.warning("the shared buffer cannot serve its connections for now: %s", error)
                    failing = True
                    time.sleep(_IDLE_MILLISECONDS / 1000)

    def _has_work(self) -> bool:
        if self.rate_limit and self.sessions and len(self.buffer) < self.rate_limit.min_rows:
            return True  # If the buffer was cleared, inserting has to be allowed again.
        return any(session.pending or session.ended for session in self.sessions.copy())

    def _accept(self) -> None:
        if self._closed or (line := self._listener.accept()) is None:
            return
        try:
            threading.Thread(
                target=Session.serve, args=(self, line), name="replaydb-connection", daemon=True
            ).start()
        except BaseException:
            line.close()
            raise
