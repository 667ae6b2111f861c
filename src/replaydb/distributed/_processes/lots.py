"""The owner's side of a connection's loaders. A *lot* is several batches, drawn ahead in one call.

A call may wait milliseconds for the owner's interpreter lock, and a lot pays that once for all its batches.
"""

import sys
from contextlib import suppress
from typing import Any

import numpy as np

from replaydb._kernels import gil
from replaydb.batch import Batch
from replaydb.distributed._processes.channel import Channel
from replaydb.distributed._processes.orders import Order, request_of
from replaydb.distributed._processes.owner import Owner
from replaydb.errors import StateError
from replaydb.sampling import pipeline

_QUICK_COPY_BYTES = 8 << 20  # Done in less than Python's switch interval.
_FULL_BYTES = 32 << 20  # A lot ends here, so that no learner's `prefetch` can use up the owner's memory.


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
        room = _FULL_BYTES
        with suppress(Exception):
            for order in orders:
                request, each = request_of(order)[0], 0
                for _ in range(times):
                    with reader.tentatively():
                        if room <= 0 or not owner.pacing.may_set_aside(request.size):
                            return drops, batches
                        batch = pipeline.sample(reader, request, owner.sampler)
                        batches.append(batch)
                        self._set_aside += owner.pacing.set_aside(request.size)
                    each = each or batch.ids.nbytes + sum(map(_bytes_in, batch.values()))
                    room -= each
        return drops, batches

    def count_used(self, rows: int) -> None:
        """For rows that a loader has handed out. Hold the lock."""
        released = min(rows, self._set_aside)
        self._set_aside -= released
        self._owner.pacing.settle(released, rows)

    def release_beyond(self, held: int) -> None:
        """Frees the share of rows that were dropped, or lost on the way. Hold the lock."""
        if self._set_aside > held:
            released, self._set_aside = self._set_aside - held, held
            self._owner.pacing.settle(released, 0)

    def rewind(self) -> bool:
        """The connection may have handed out any of them, so their random numbers stay used."""
        return False

    def drop(self) -> None:
        with suppress(StateError):  # The connection has gone.
            self._channel.count_drop()


def _bytes_in(value: Any) -> int:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.nbytes
    if isinstance(value, dict | np.ndarray):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value.flat))
    return sum(map(_bytes_in, value)) if isinstance(value, list | tuple) else sys.getsizeof(value)
