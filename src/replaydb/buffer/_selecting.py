"""What a `Buffer` does for its subsets, beyond being read."""

from collections.abc import Callable
from typing import Any

from replaydb._engine.engine import Engine
from replaydb.batch import Batch
from replaydb.buffer._loader import Loader
from replaydb.sampling.readable import Readable


class LocalReadable(Readable):
    _engine: Engine

    def _drawn_for_subset(self, size: int, draw: Callable[[], Batch]) -> Batch:
        limiter = self._engine.limit.limiter
        if limiter is None:
            return draw()
        with limiter.sampling(size):
            return draw()

    def _loader_for_subset(self, sample: Callable[..., Batch], *arguments: Any) -> Loader:
        return Loader(self._engine, sample, *arguments)
