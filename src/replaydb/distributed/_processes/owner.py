"""What the owner's sessions have in common: the engine, and the rules for taking their rows in."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from replaydb._engine.engine import Engine
from replaydb._platform.processes import private
from replaydb.distributed._processes.area import Area
from replaydb.distributed._processes.pacing import Pacing
from replaydb.distributed._processes.pause import Pause
from replaydb.distributed._processes.rate_limit import Balance, RateLimit
from replaydb.distributed._processes.rollbacks import lineage_of
from replaydb.distributed._processes.subclass import Subclass
from replaydb.errors import ReplayError
from replaydb.sampling.samplers.sampler import Sampler

logger = logging.getLogger("replaydb")

# While this many connections have gone and left rows waiting, new ones may not write.
_MOST_LEFT_WAITING = 16


class Served(Protocol):
    """A connection's `Session`."""

    ended: bool
    pending: bool

    def take(self, make_room: Callable[[], None]) -> bool: ...
    def note_new_fields(self) -> None: ...
    def finish(self) -> None: ...
    def hang_up(self) -> None: ...


class Owner:
    """The engine's lock guards everything here, and in the sessions."""

    def __init__(
        self, engine: Engine, sampler: Sampler | None, subclass: Subclass, rate_limit: RateLimit | None
    ) -> None:
        """`sampler` is the default, as `pipeline.sample` takes it."""
        self.engine, self.sampler, self.subclass, self.rate_limit = engine, sampler, subclass, rate_limit
        self.balance = Balance(rate_limit, private(Area()), len(engine)) if rate_limit else None
        self.sessions: list[Served] = []
        self.lineage, self.pause = lineage_of(engine), Pause()
        self.pacing = Pacing(engine, self.balance, self.pause, self.take_in_if_possible)

    def take_in(self) -> None:
        """Appends every row published so far, even in a pause, or raises what keeps some waiting."""
        failure, complete = None, True
        for session in self.sessions.copy():
            try:
                complete &= session.take(self.engine.checkpoints.make_room)
            except MemoryError as error:  # The other connections' rows may be smaller.
                failure = error
            if session.ended and not session.pending and session in self.sessions:
                self.sessions.remove(session)
                session.finish()
        if self.balance:
            self.balance.review(len(self.engine))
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
        if not self.pause.is_on:
            with suppress(OSError, MemoryError, ReplayError):
                self.take_in()

    @property
    def is_backlogged(self) -> bool:
        return sum(session.ended and session.pending for session in self.sessions) >= _MOST_LEFT_WAITING

    def begin_pause(self, holder: object, seconds: float, thread: int | None) -> None:
        """Takes in what was published first, for the calls that waited for the last pause to end."""
        self.take_in_if_possible()
        self.pause.begin(holder, seconds, thread)
        self.engine.limit.limiter = self.pacing

    def end_pause(self, holder: object) -> None:
        if self.pause.holder is holder:
            self.pause.end()
            self.engine.limit.limiter = self.pacing if self.balance else None

    def close(self) -> None:
        self.pause.end()
        while self.sessions:
            self.sessions.pop().hang_up()
        if self.balance:
            self.balance.counts.close()
