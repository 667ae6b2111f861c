"""The coordinator's side of a rate limit: it counts the rows that all handles insert and sample."""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from replaydb.distributed._processes.rate_limit import RateLimit, allowed_inserts, may_sample

_STALE_SECONDS = 0.1
_ARRIVAL_SECONDS = 3.0  # Rows that were allowed this long ago and have not arrived count as lost.
_SECONDS_BETWEEN_RETRIES = 0.01


class Grant(NamedTuple):
    rows: int
    pause: float = 0.0  # With no rows: how long to wait before asking again.


class _Queue:
    """Spaces out the retries of those who wait, so that any number of them leave the coordinator time."""

    def __init__(self) -> None:
        self._last = 0.0

    def refusal(self) -> Grant:
        now = time.monotonic()
        self._last = max(self._last, now) + _SECONDS_BETWEEN_RETRIES
        return Grant(0, self._last - now - _SECONDS_BETWEEN_RETRIES)


class Gate:
    """Leave to insert counts as inserted until it is given back, so a writer that dies holds nobody up."""

    def __init__(self, limit: RateLimit, count_rows: Callable[[], tuple[int, int]]) -> None:
        """`count_rows` gives those that the shards hold, and all that have been added to them."""
        self._limit, self._count_rows, self._lock = limit, count_rows, threading.Lock()
        self._inserted = self._sampled = self._held = 0
        self._added = self._expected = 0  # What will have been added once all that was allowed has arrived.
        self._counted_at = self._granted_at = -math.inf
        self._inserters, self._samplers = _Queue(), _Queue()

    def _review(self, afresh: bool = False) -> int:
        """How many rows the shards hold. It is never out of date when it is below `min_rows`."""
        least = self._limit.min_rows
        if afresh or self._held < least or time.monotonic() > self._counted_at + _STALE_SECONDS:
            (self._held, self._added), self._counted_at = self._count_rows(), time.monotonic()
            if self._counted_at > self._granted_at + _ARRIVAL_SECONDS or self._expected < self._added:
                self._expected = self._added
            self._inserted = max(self._inserted, min(self._held, least))  # They were loaded.
        return self._held

    def insert(self, unused: int, wanted: int, is_settled: bool) -> Grant:
        """`unused` is what is left of the caller's last grant, and negative if it has written more.

        `is_settled`: all its rows have reached the shards. If those have too few, it may make them up.
        """
        with self._lock:
            if self._counted_at == -math.inf:
                self._review()
            self._count_inserted(-unused)
            if not wanted:
                return Grant(0)
            limit = self._limit
            room = allowed_inserts(limit, self._sampled, self._inserted, limit.min_rows) - self._inserted
            if room <= 0 and is_settled:
                room = limit.min_rows - self._review() - max(self._expected - self._added, 0)
            if room <= 0:
                return self._inserters.refusal() if is_settled else Grant(0)
            self._count_inserted(rows := min(wanted, room))
            self._granted_at = time.monotonic()
            return Grant(rows)

    def _count_inserted(self, rows: int) -> None:
        self._inserted, self._expected = self._inserted + rows, self._expected + rows

    def sample(self, rows: int, afresh: bool) -> Grant:
        with self._lock:
            held = self._review(afresh)
            allowed = allowed_inserts(self._limit, self._sampled, self._inserted, held)
            if not may_sample(self._limit, self._sampled + rows, self._inserted, allowed, held):
                return self._samplers.refusal()
            self._sampled += rows
            return Grant(rows)

    def uncount_sample(self, rows: int) -> None:
        with self._lock:
            self._sampled -= rows
