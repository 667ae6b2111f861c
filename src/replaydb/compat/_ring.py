"""Shows a `Buffer` as the ring of numbered slots that the original classes expose."""

import numpy as np
from numpy.typing import NDArray

from replaydb.buffer import Buffer
from replaydb.compat._stores import keep_after_fork


class Ring:
    """Maps slots to ids. The rows are in one partition, so their ids are consecutive."""

    def _adopt(self, buffer: Buffer, first_slot: int = 0) -> None:
        """Takes over `buffer`. If it is full, its oldest row goes in `first_slot`.

        A buffer without a capacity stands for a ring of no slots.
        """
        keep_after_fork(buffer)
        self._buffer = buffer
        self._capacity = buffer.capacity or 0
        live = live_ids(buffer)
        self._newest = live.stop - 1
        self._id_at_slot_zero = live.start - (first_slot if len(live) == self._capacity else 0)

    def _next_slot(self) -> int:
        return (self._newest + 1 - self._id_at_slot_zero) % (self._capacity or 1)

    def _first_slot(self) -> int:
        return self._next_slot() if len(self._buffer) == self._capacity else 0

    def _ids(self, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        end = self._newest + 1
        next_slot = (end - self._id_at_slot_zero) % (self._capacity or 1)
        if next_slot == len(self._buffer):
            return slots + (end - next_slot)
        ages: NDArray[np.int64] = (slots - next_slot) % self._capacity
        return ages + (end - self._capacity)

    def _check_written(self, slots: NDArray[np.int64]) -> None:
        rows = len(self._buffer)
        if slots.size and not 0 <= slots.min() <= slots.max() < rows:
            valid = f"Use 0 to {rows - 1}." if rows else "The buffer is empty."
            raise IndexError(f"Slot {slots[(slots < 0) | (slots >= rows)][0]} holds no row. {valid}")


def live_ids(buffer: Buffer) -> range:
    """Of a buffer with one partition."""
    added = buffer.stats()["added"]
    return range(added - len(buffer), added)
