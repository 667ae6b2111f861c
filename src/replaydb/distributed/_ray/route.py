"""One writer's parcels for one shard. One is on its way at a time, so they arrive in order."""

import time
from collections import deque

from replaydb.distributed._ray import actors
from replaydb.distributed._ray.group import ShardLost
from replaydb.distributed._ray.link import Link
from replaydb.distributed._ray.parcels import Parcel, Receipt, ShardFull
from replaydb.errors import ReplayError

_RETRY_SECONDS = 0.03


class ShardTimeout(ReplayError, TimeoutError):
    """A shard did not take a writer's rows in time. The writer still has them."""


class Route:
    """
    Attributes:
        highest: The shard's highest priority, as of its latest receipt.
        is_unconfirmed: The shard has been sent something since the last flush.
        has_lost_rows, refusal: What receipts have told, until the writer has passed it on.
    """

    def __init__(self, link: Link, shard: int, writer: str) -> None:
        self._link, self._shard, self._writer = link, shard, writer
        self.parcels: deque[Parcel] = deque()
        self.highest, self.is_unconfirmed, self.has_lost_rows = 0.0, False, False
        self.refusal: Exception | None = None
        self._call: actors.Pending | None = None
        self._setback: ShardLost | ShardFull | None = None  # What the last attempt met with.
        self._retry_at = 0.0
        self._reached: tuple[str, int] | None = None  # The shard's life and count of rows, after its last.

    @property
    def is_busy(self) -> bool:
        """Not after an error: only the writer's own calls try again then."""
        return self._call is not None or self._setback is not None

    def add(self, parcel: Parcel) -> None:
        """Adding it again does no harm: the shard stores it once."""
        self.is_unconfirmed = True
        self.parcels.append(parcel)

    def advance(self, deadline: float, keep: int = 0) -> bool:
        """Sends until no more than `keep` parcels are left, and returns whether that was before the deadline.

        An error leaves its parcel here, for the next call to send again.
        """
        while self.parcels:
            if self._call is None:
                if (now := time.monotonic()) < self._retry_at:
                    if len(self.parcels) <= keep or deadline <= now:
                        return len(self.parcels) <= keep
                    time.sleep(min(self._retry_at, deadline) - now)
                    continue
                self._call = self._next_call()
            if len(self.parcels) <= keep:
                break
            seconds = max(deadline - time.monotonic(), 0)
            if (outcome := actors.outcome(self._call, seconds)) is actors.NOT_YET:
                return False
            self._take(outcome)
        return True

    def _next_call(self) -> actors.Pending:
        address = self._link.address
        if isinstance(self._setback, ShardLost):
            return actors.submit(address.coordinator, "recover", self._link.recovery.fields)
        shard = address.shards[self._shard]
        return actors.submit(shard, "deliver", self._writer, self.parcels[0], self._reached)

    def _take(self, outcome: object) -> None:
        self._call = self._setback = None
        if isinstance(outcome, ShardLost | ShardFull):
            self._setback, self._retry_at = outcome, time.monotonic() + _RETRY_SECONDS
        elif isinstance(outcome, BaseException):
            raise outcome
        elif isinstance(outcome, Receipt):
            rows = self.parcels[0].rows
            self.highest, self.refusal = outcome.highest, self.refusal or outcome.refusal
            self.has_lost_rows |= outcome.has_lost_rows
            if rows is not None:
                self._reached = outcome.life, outcome.added
                self._link.untrimmed += len(rows.times)
            elif self._reached is not None and self._reached[0] != outcome.life:
                self._reached = None
            self.parcels.popleft()  # Last: after Ctrl-C it goes again, and the shard repeats its receipt.

    def timed_out(self, seconds: float | None) -> ShardTimeout:
        cause = (
            "it is over its capacity, and the coordinating actor has not trimmed it"
            if isinstance(self._setback, ShardFull)
            else "it is dead, busy or out of reach"
        )
        return ShardTimeout(
            f"shard {self._shard} took no rows for {seconds:g} s: {cause}. The writer keeps the rows that it "
            "has accepted: see Ray's logs, and call again"
        )
