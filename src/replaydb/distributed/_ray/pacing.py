"""A handle's side of a rate limit: its calls wait here until the coordinator lets them through."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from replaydb.distributed._processes.rate_limit import RateLimit, attempts
from replaydb.distributed._ray import actors
from replaydb.distributed._ray.gate import Grant
from replaydb.distributed._ray.link import Link
from replaydb.errors import StateError

_LARGEST_GRANT = 1 << 16
_GRANT_SECONDS = 0.5  # A grant is meant to last this long, and is given back after twice that.


def _granted(limit: RateLimit, call: str, ask: Callable[[], Grant]) -> int:
    deadline = time.monotonic() + (math.inf if limit.timeout is None else limit.timeout)
    held_back = attempts(limit, call)
    while not (grant := ask()).rows:
        next(held_back)
        time.sleep(max(min(grant.pause, deadline - time.monotonic()), 0))
    return grant.rows


@contextmanager
def sampling(link: Link, rows: int, seen: int | None = None) -> Iterator[None]:
    """Counts a batch, unless it fails. A loader gives `seen`, the rows that the shards last told it of."""
    limit = link.address.rate_limit
    if limit is None or (limit.samples_per_insert is None and (seen or 0) >= limit.min_rows):
        yield
        return
    afresh = (seen or 0) < limit.min_rows
    _granted(limit, "sample", lambda: link.coordinate("pace", "sample", rows, afresh))
    try:
        yield
    except BaseException:
        with suppress(StateError):
            link.coordinate("pace", "uncount_sample", rows)
        raise


class Allowance:
    """Leave to insert rows, asked for at the rate at which it is used. For one thread at a time.

    Attributes:
        left: A call may go ahead while this is above 0, and then takes its rows off.
    """

    def __init__(self, link: Link) -> None:
        self._link, limit = link, link.address.rate_limit
        self._limit = limit if limit and limit.samples_per_insert is not None else None
        self.left: float = 0 if self._limit else math.inf
        self._last_grant, self._granted_at, self._wanted = 0, 0.0, 1
        self._giving_back: actors.Pending | None = None

    @property
    def is_open(self) -> bool:
        """Whether the coordinator's count is not yet the rows that were written."""
        return self._limit is not None and self.left != 0

    def _unused(self) -> int:
        """Ends the grant, and sizes the next."""
        if self._last_grant:
            growth = _GRANT_SECONDS / max(time.monotonic() - self._granted_at, _GRANT_SECONDS / 2)
            self._wanted = min(max(int((self._last_grant - self.left) * growth), 1), _LARGEST_GRANT)
        unused, self.left, self._last_grant = int(self.left), 0, 0
        return unused

    def renew(self, settle: Callable[[], None]) -> None:
        """Waits for leave. Before it does, `settle` is to get the caller's rows to the shards."""
        assert self._limit is not None
        link, unused, wanted = self._link, self._unused(), self._wanted
        rows = link.coordinate("pace", "insert", unused, wanted, False).rows
        if not rows:
            settle()
            rows = _granted(self._limit, "insert", lambda: link.coordinate("pace", "insert", 0, wanted, True))
        self.left = self._last_grant = rows
        self._granted_at = time.monotonic()

    def give_back(self, *, wait: bool) -> None:
        """Puts the coordinator's count right. Without `wait`, only if the grant is overdrawn or old."""
        if self._limit is None:
            return
        if self._giving_back is not None:
            if actors.outcome(self._giving_back, None if wait else 0) is actors.NOT_YET:
                return
            self._giving_back = None
        if self.left and wait:
            self._link.coordinate("pace", "insert", self._unused(), 0, False)
        elif self.left < 0 or (self.left and time.monotonic() > self._granted_at + 2 * _GRANT_SECONDS):
            arguments = "insert", self._unused(), 0, False
            self._giving_back = actors.submit(self._link.address.coordinator, "pace", *arguments)
