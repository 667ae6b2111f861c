"""The owner's side of `Buffer.share`: it accepts connections, and takes in what they publish."""

import logging
import os
import secrets
import threading
import time
from contextlib import closing

from replaydb._engine.engine import Engine
from replaydb._platform import lines
from replaydb.distributed._processes.connection import Handle
from replaydb.distributed._processes.owner import Owner
from replaydb.distributed._processes.rate_limit import RateLimit, check_fits, check_kind
from replaydb.distributed._processes.session import STREAM_PATTERN, Session, end_streams
from replaydb.distributed._processes.subclass import Subclass
from replaydb.errors import StateError
from replaydb.sampling.samplers.sampler import Sampler

logger = logging.getLogger("replaydb")

# How often the rings are looked at: soon after rows last came, and otherwise.
_BUSY_MILLISECONDS, _IDLE_MILLISECONDS, _BUSY_SECONDS = 4, 25, 1.0


def share(
    engine: Engine, sampler: Sampler | None, subclass: Subclass, rate_limit: RateLimit | None
) -> Handle:
    """Hold the engine's lock. The arguments are `Owner`'s."""
    if reason := lines.why_unavailable():
        raise StateError(
            f"share() {reason}. Use threads, which one Buffer serves, or replaydb.distributed.ShardedBuffer"
        )
    check_kind(rate_limit)
    sharing = engine.checkpoints.publishers
    if not isinstance(sharing, Sharing) or sharing.handle.pid != os.getpid():
        if rate_limit is not None:
            _check_suits(engine, rate_limit)
        sharing = engine.checkpoints.publishers = Sharing(Owner(engine, sampler, subclass, rate_limit))
        engine.limit.limiter = sharing.owner.pacing if rate_limit else None
    elif rate_limit not in (None, sharing.owner.rate_limit):
        raise StateError(
            f"the buffer is already shared, with {sharing.owner.rate_limit or 'no rate limit'}. Give the "
            "limit to the first call of share()"
        )
    return sharing.handle


def _check_suits(engine: Engine, limit: RateLimit) -> None:
    capacity = engine.contents.options.capacity
    if engine.checkpoints.readonly:
        raise StateError("nothing can be inserted into a read-only buffer: share it without a rate limit")
    check_fits(limit, capacity)


class Sharing:
    """The engine's `Publishers`. In a forked child they are the parent's, and it leaves them alone."""

    def __init__(self, owner: Owner) -> None:
        self.owner, self._listener = owner, lines.Listener()
        self._secret, self._closed = secrets.token_bytes(16), False
        self.handle = Handle(self._listener.address, self._secret, os.getpid())
        threading.Thread(target=self._run, name="replaydb-share", daemon=True).start()
        if not owner.engine.checkpoints.readonly:
            end_streams(owner.engine, STREAM_PATTERN)  # An earlier opening's connections are not coming back.

    def take_in(self) -> None:
        if self.handle.pid == os.getpid():
            self.owner.take_in()

    def note_new_fields(self) -> None:
        if self.handle.pid == os.getpid():
            for session in self.owner.sessions:
                session.note_new_fields()

    def close(self) -> None:
        """The threads end by themselves, once the caller lets go of the lock."""
        if self.handle.pid == os.getpid():
            self._closed = True
            self._listener.hang_up()
            self.owner.close()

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
                            with self.owner.engine.lock:
                                if not self.owner.pause.is_on:
                                    self.owner.take_in()
                    failing = False
                except Exception as error:  # Such as a full disk, which the next flush or checkpoint raises.
                    if not failing and not self._closed:
                        logger.warning("the shared buffer cannot serve its connections for now: %s", error)
                    failing = True
                    time.sleep(_IDLE_MILLISECONDS / 1000)

    def _has_work(self) -> bool:
        limit, sessions = self.owner.rate_limit, self.owner.sessions.copy()
        if limit and sessions and len(self.owner.engine) < limit.min_rows:
            return True  # If the buffer was cleared, inserting has to be allowed again.
        return any(session.pending or session.ended for session in sessions)

    def _accept(self) -> None:
        if self._closed or (line := self._listener.accept()) is None:
            return
        try:
            threading.Thread(
                target=Session.serve,
                args=(self.owner, line, self._secret),
                name="replaydb-connection",
                daemon=True,
            ).start()
        except BaseException:
            line.close()
            raise
