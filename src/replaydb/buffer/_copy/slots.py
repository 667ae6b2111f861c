"""Which row lies in which slot of the device's arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.source import Ids
from replaydb._kernels import ROW_BITS

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # The high bits of its multiples are spread evenly.
_RESERVED = -2  # Matches no id, so a slot whose upload was interrupted is never found.


class Slots:
    """A hash table from ids, which stay with a row wherever the host moves it. Slot 0 is padding's, -1.

    A partition's consecutive ids go to consecutive buckets, so in the usual buffer none collide.
    """

    def __init__(self, ids: Ids | None = None, count: int = 1) -> None:
        """`ids` has the row in each of the first slots, or -1."""
        self.ids = np.full(count, -1, np.int64)
        if ids is not None:
            self.ids[: len(ids)] = ids
        self.dtype: Any = np.int32 if count <= np.iinfo(np.int32).max else np.int64
        bits = (3 * count).bit_length()
        self._buckets: NDArray[Any] = np.zeros(1 << bits, self.dtype)
        self._shift = 64 - bits
        self._free, taken = np.flatnonzero(self.ids < 0)[1:], np.flatnonzero(self.ids >= 0)
        self.assign(taken, self.ids[taken])

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, ids: Ids) -> NDArray[Any]:
        """For flat ids. One that has no slot gives 0."""
        at = self._first_buckets(ids)
        slots = self._buckets[at]
        unsure = np.flatnonzero((self.ids[slots] != ids) & (slots != 0))
        at, ids = at[unsure], ids[unsure]
        while len(unsure):
            at = self._next_buckets(at, ids)
            slots[unsure] = own = self._buckets[at]
            left = np.flatnonzero((self.ids[own] != ids) & (own != 0))
            unsure, at, ids = unsure[left], at[left], ids[left]
        return slots

    def reserve(self, count: int) -> Ids:
        slots, self._free = self._free[:count], self._free[count:]
        self.ids[slots] = _RESERVED
        return slots

    def assign(self, slots: Ids, ids: Ids) -> None:
        """Once the reserved slots hold these rows."""
        at, left = self._first_buckets(ids), np.arange(len(ids), dtype=np.int64)
        while len(left):
            own = slots[left]
            is_empty = self._buckets[at] == 0
            self._buckets[at[is_empty]] = own[is_empty]
            lost = self._buckets[at] != own
            if len(left := left[lost]):
                at = self._next_buckets(at[lost], ids[left])
        self.ids[slots] = ids

    def _first_buckets(self, ids: Ids) -> Ids:
        return (ids + ((ids >> ROW_BITS) * _GOLDEN >> self._shift)) & (len(self._buckets) - 1)

    def _next_buckets(self, at: Ids, ids: Ids) -> Ids:
        """An odd step visits every bucket. Each id has its own, so that runs which meet come apart."""
        return (at + (ids * _GOLDEN >> self._shift | 1)) & (len(self._buckets) - 1)
