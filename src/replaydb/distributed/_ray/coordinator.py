"""The actor that decides what concerns all shards: the fields, commits, the queue, and dead shards' return.

No rows pass through it. If it dies, it learns the state again from the shards and the commit records.
"""

import logging
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from replaydb._engine.source import Ids
from replaydb._kernels.rule import StartRule
from replaydb.distributed._ray import giving
from replaydb.distributed._ray.capacity import Limits
from replaydb.distributed._ray.gate import Gate
from replaydb.distributed._ray.keeper import Keeper
from replaydb.distributed._ray.roster import Arguments

logger = logging.getLogger("replaydb")

_TRIM_SECONDS = 0.1


class Coordinator(Keeper):
    def __init__(self, names: Sequence[str], arguments: Arguments) -> None:
        super().__init__(names, arguments)
        self._turns_taken, self._turns_lock = 0, threading.Lock()
        self._gate = arguments.rate_limit and Gate(arguments.rate_limit, self._count_rows)
        self._trimming = threading.Thread(target=self._keep_trimmed, daemon=True)
        self._trimming.start()

    def _keep_trimmed(self) -> None:
        """For writers that stop before they have written enough to trim for themselves."""
        while not self._closed.wait(_TRIM_SECONDS):
            try:
                if self._restarted and self._started is None:
                    self.start()
                if self._started and self._must_trim():
                    self._trim()
            except Exception as error:
                if not self._closed.wait(1):
                    logger.warning("the shards could not be trimmed to their capacity: %s", error)

    def _must_trim(self) -> bool:
        """Where it matters when, a lone writer trims for itself, so that its runs are repeatable."""
        limits, has_copies = Limits.of(self._options), bool(self._turns_taken or self._restarted)
        return bool(limits.capacity or limits.partitions) and (has_copies or not limits.depends_on_timing)

    def take_turns(self, count: int) -> int:
        """Spreads the streams of many handles evenly, though each calls its own stream 0."""
        with self._turns_lock:
            self._turns_taken += count
            return self._turns_taken - count

    def _count_rows(self) -> tuple[int, int]:
        shards = self._healing.all("overview")
        return sum(shard.rows for shard in shards), sum(shard.added for shard in shards)

    def pace(self, method: str, *args: Any) -> Any:
        """Calls one of `Gate`'s methods."""
        return getattr(self._gate, method)(*args)

    def give(self, batch: str, rule: StartRule, rows: Mapping[int, tuple[Ids, giving.Setbacks]]) -> None:
        with self._queue_lock:
            giving.give(self._shards, batch, rule, rows)

    def close(self) -> None:
        """Frees the locks now, rather than whenever the processes end."""
        self._closed.set()
        self._trimming.join()  # Ray complains of a call that is under way when its actor is stopped.
        with self._lock:
            try:
                self._shards.all("close")
            finally:
                if self._commits is not None:
                    self._commits.close()
