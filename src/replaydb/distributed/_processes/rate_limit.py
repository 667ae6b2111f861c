"""Keeps sampling and inserting in step."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from replaydb._values import as_count, as_real
from replaydb.distributed._processes.area import ALLOWED, INSERTED, Area
from replaydb.errors import ReplayError

_NO_LIMIT = 1 << 62
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.01


class RateLimitTimeout(ReplayError, TimeoutError):
    """The other side did not catch up in time. The call changed nothing, and can be repeated."""


@dataclass(frozen=True, kw_only=True)
class RateLimit:
    """Keeps learning and acting in step, by making the side that is ahead wait.

    Give it to `Buffer.share` or to `ShardedBuffer`. It counts rows, over all processes. See
    docs/scaling.md#the-rate-limit.

    Attributes:
        min_rows: Sampling waits until the buffer holds this many rows.
        samples_per_insert: Rows sampled for each row inserted beyond `min_rows`. A batch of 256 for every 4
            steps is 64. With None, inserts never wait.
        tolerance: How far either side may get ahead, in sampled rows. A few batches' worth lets both sides
            work at once. A call larger than this still goes through once the other side is waiting, so the
            two never wait for each other.
        timeout: Seconds that a call waits before it raises `RateLimitTimeout`. The call has then changed
            nothing. None waits for ever.

    Examples:
        >>> from replaydb.distributed import RateLimit
        >>> with rdb.Buffer(100_000) as buf:
        ...     handle = buf.share(rate_limit=RateLimit(min_rows=1000, samples_per_insert=64))
    """

    min_rows: int = 1
    samples_per_insert: float | None = None
    tolerance: float = 10_000.0
    timeout: float | None = 60.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "min_rows", as_count(self.min_rows, "min_rows"))
        object.__setattr__(self, "tolerance", as_real(self.tolerance, "tolerance"))
        for name in ("samples_per_insert", "timeout"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_real(getattr(self, name), name))
        if self.samples_per_insert == 0:
            raise ValueError("samples_per_insert must be above 0, or None for no limit on the ratio")


def attempts(limit: RateLimit | None, call: str) -> Iterator[None]:
    """Pauses before each further attempt at a call that has been held back. Polling survives any death."""
    assert limit is not None
    deadline = time.monotonic() + (math.inf if limit.timeout is None else limit.timeout)
    pause = _FIRST_PAUSE
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(1.5 * pause, _LONGEST_PAUSE)
        yield
    awaited = "rows to be inserted" if call == "sample" else "rows to be sampled"
    raise RateLimitTimeout(
        f"{call} waited {limit.timeout:g} s for {awaited}, under {limit}. Check that the "
        f"{'actors' if call == 'sample' else 'learners'} are running, or raise the timeout"
    )


def check_kind(limit: object) -> None:
    if limit is not None and not isinstance(limit, RateLimit):
        raise TypeError(f"rate_limit is None or replaydb.distributed.RateLimit(...), not {limit!r}")


def check_fits(limit: RateLimit, capacity: int | None) -> None:
    if limit.min_rows > (capacity or limit.min_rows):
        raise ValueError(
            f"min_rows is {limit.min_rows:,}, but the buffer can hold only {capacity:,}: lower it, or raise "
            "the capacity"
        )


def allowed_inserts(limit: RateLimit, sampled: int, inserted: int, held: int) -> int:
    """Inserting may go on while fewer rows than this have been inserted."""
    if limit.samples_per_insert is None:
        return _NO_LIMIT
    allowed = limit.min_rows + (sampled + limit.tolerance) / limit.samples_per_insert
    if held < limit.min_rows:  # After `clear`, or a death between counting rows and writing them.
        allowed = max(allowed, inserted + limit.min_rows - held)
    return int(min(allowed, _NO_LIMIT))


def may_sample(limit: RateLimit, sampled: int, inserted: int, allowed: int, held: int) -> bool:
    """`sampled` includes the batch that is asked for."""
    if held < limit.min_rows or limit.samples_per_insert is None:
        return held >= limit.min_rows
    earned = (inserted - limit.min_rows) * limit.samples_per_insert
    return sampled <= earned + limit.tolerance or inserted >= allowed


def admit_insert(counts: Area, rows: int) -> bool:
    return bool(counts.add_if_below(INSERTED, rows, ALLOWED))


class Balance:
    """Of rows sampled and inserted. Inserting processes count for themselves, in `counts`. Hold the lock."""

    def __init__(self, limit: RateLimit, counts: Area, held: int) -> None:
        self.limit, self.counts, self._sampled = limit, counts, 0
        self.review(held)

    def review(self, held: int) -> None:
        """Sets how far inserting may go, given the rows that the buffer holds."""
        limit, inserted = self.limit, self.counts.load(INSERTED)
        uncounted = min(held, limit.min_rows) - inserted
        if uncounted > 0:  # They were loaded or merged.
            self.counts.add(INSERTED, uncounted)
        self.counts.store(ALLOWED, allowed_inserts(limit, self._sampled, inserted, held))

    def may_sample(self, rows: int, held: int) -> bool:
        self.review(held)
        inserted, allowed = self.counts.load(INSERTED), self.counts.load(ALLOWED)
        return may_sample(self.limit, self._sampled + rows, inserted, allowed, held)

    def count_sampled(self, rows: int, held: int) -> None:
        self._sampled += rows
        self.review(held)

    def has_earned(self, rows: int, held: int) -> bool:
        """`may_sample`, with no exception for actors that are waiting: rows drawn ahead do not free them."""
        return may_sample(self.limit, self._sampled + rows, self.counts.load(INSERTED), _NO_LIMIT, held)
