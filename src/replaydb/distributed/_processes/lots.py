"""The owner's side of a connection's loaders. A *lot* is several batches, drawn ahead in one call.

A call may wait milliseconds for the owner's interpreter lock, and a lot pays that once for all its batches.
"""

from contextlib import suppress

from replaydb._kernels import gil
from replaydb.batch import Batch
from replaydb.distributed._processes.channel import Channel
from replaydb.distributed._processes.orders import Order, request_of
from replaydb.distributed._processes.owner import Owner
from replaydb.errors import StateError
from replaydb.sampling import pipeline

_QUICK_COPY_BYTES = 8 << 20  # Done in less than Python's switch interval.


class Lots:
    """It is one of the engine's prefetchers, and so hears when batches that were drawn ahead must go."""

    def __init__(self, owner: Owner, channel: Channel) -> None:
        self._owner, self._engine, self._channel = owner, owner.engine, channel
        self._set_aside = 0  # Rows, under the rate limit.

    def draw(self, orders: tuple[Order, ...], times: int) -> tuple[int, list[Batch]]:
        """The channel's `drops` beforehand, and `times` batches for each order, or as many as can be drawn.

        The loader draws the first missing one by itself, and so waits for the rate limit, takes rows from
        the queue, or learns of the error.
        """
        keeping = gil.kept_below.set(_QUICK_COPY_BYTES)
        try:
            return self._draw(orders, times)
        finally:
            gil.kept_below.reset(keeping)

    def _draw(self, orders: tuple[Order, ...], times: int) -> tuple[int, list[Batch]]:
        owner, reader, batches = self._owner, self._engine.reader, list[Batch]()
        with self._engine.lock:
            self._engine.checkpoints.ahead.prefetchers.add(self)
            drops = self._channel.drops
        with suppress(Exception):
            for order in orders:
                request = request_of(order)[0]
                for _ in range(times):
                    with reader.tentatively():
                        if not owner.pacing.may_set_aside(request.size):
                            return drops, batches
                        batches.append(pipeline.sample(reader, request, owner.sampler))
                        self._set_aside += owner.pacing.set_aside(request.size)
        return drops, batches

    def settle(self, rows: int, were_used: bool) -> None:
        """For rows that a loader has handed out, or dropped. Hold the lock."""
        rows = min(rows, self._set_aside)
        self._set_aside -= rows
        self._owner.pacing.settle(rows, were_used)

    def abandon(self) -> None:
        """For a connection that has gone. Hold the lock."""
        self.settle(self._set_aside, False)

    def rewind(self) -> bool:
        """The connection may have handed out any of them, so their random numbers stay used."""
        return False

    def drop(self) -> None:
        with suppress(StateError):  # The connection has gone.
            self._channel.count_drop()
