"""When an adapter with a path checkpoints by itself."""

import logging
from concurrent.futures import Future
from math import inf
from time import monotonic
from typing import Any, Literal

import replaydb as rdb

logger = logging.getLogger("replaydb")

Every = int | Literal["auto"] | None

_AUTO_SECONDS = 10.0


def checked_every(every: Any) -> Every:
    if every is None or (isinstance(every, str) and every == "auto"):
        return None if every is None else "auto"
    is_count = hasattr(every, "__index__") or (isinstance(every, float) and every.is_integer())
    if isinstance(every, bool) or not is_count or every < 1:
        raise ValueError(
            f'checkpoint_every is a number of transitions (at least 1), "auto" or None, not {every!r}.'
        )
    return int(every)


class Schedule:
    """Counts what one writer has added since its last checkpoint."""

    def __init__(self, writer: rdb.Buffer) -> None:
        self._writer = writer
        self._in_flight: Future[rdb.Checkpoint] | None = None
        self._warned_of_meta = False
        self.restart()

    def restart(self) -> None:
        rows, self._unsaved = len(self._writer), 0
        # A young buffer changes too fast for the clock, so it is also saved whenever it has doubled.
        self._rows_to_double = inf if rows == self._writer.capacity else rows
        self._due_at = monotonic() + _AUTO_SECONDS

    def added(self, rows: int, every: Every) -> None:
        self._unsaved += rows
        if every is None:
            return
        if self._unsaved >= (self._rows_to_double if every == "auto" else every):
            self.checkpoint()
        elif every == "auto" and monotonic() >= self._due_at:
            self.checkpoint(wait=False)

    def checkpoint(self, *, wait: bool = True) -> None:
        if not wait and self._in_flight is not None and not self._in_flight.done():
            return
        if not self._has_meta():
            self._in_flight = self._writer.checkpoint_async()
            if wait:
                self._in_flight.result()
        self.restart()

    def _has_meta(self) -> bool:
        """Whoever saves meta with the rows resumes from both, and later rows would not match it."""
        kept = self._writer.checkpoints
        meta = kept[-1].meta if kept else {}
        if isinstance(meta, dict) and not meta:
            return False
        if not self._warned_of_meta:
            self._warned_of_meta = True
            logger.warning(
                "%s is not checkpointed automatically while its latest checkpoint has meta, which new rows "
                "would not match. Checkpoint its Buffer without meta to drop that, or pass "
                "checkpoint_every=None and make the checkpoints yourself",
                self._writer.path,
            )
        return True
