"""Ids over all shards: the partition's index in its shard, an era, and `row * shards + shard`.

A shard's era is how many times it has died and come back from a checkpoint. The rows that it then adds have
the numbers of rows that it lost, and the era keeps their ids apart.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.source import Ids
from replaydb._kernels import ROW_BITS
from replaydb._kernels.refusals import no_row

_ERAS = 16
_SLOT_BITS = ROW_BITS - 4
_SLOT = (1 << _SLOT_BITS) - 1
_ROW = (1 << ROW_BITS) - 1


def positions_by_shard(shard_of: NDArray[np.int64]) -> dict[int, NDArray[np.intp]]:
    if len(shard_of) and (shard_of == shard_of[0]).all():
        return {int(shard_of[0]): np.arange(len(shard_of), dtype=np.int64)}
    return {int(shard): np.flatnonzero(shard_of == shard) for shard in np.unique(shard_of)}


def holders(ids: Ids, shards: int) -> dict[int, NDArray[np.intp]]:
    """Which of these flat ids each shard answers for."""
    return positions_by_shard((ids & _SLOT) % shards)


def joint_ends(local_ends: Sequence[Sequence[int]], restarted: bool) -> list[int]:
    """The `ends` that `as_ids` needs, from each shard's own.

    Ids cut to 32 bits lose their era too. So once a shard has restarted, every id stands for two rows.
    """
    shards = len(local_ends)
    ends = [max(alike) for alike in zip_longest(*local_ends, fillvalue=0)]
    return [end & ~_ROW | (end & _ROW) * shards for end in ends] * (1 + restarted)


def no_such_row(row_id: int) -> Exception:
    if row_id < 0:
        return no_row(row_id)
    return KeyError(
        f"id {row_id} is not in the buffer: its row was evicted or removed, was lost when its shard went "
        "back to a checkpoint, or was never added"
    )


def row_count(local: Ids) -> int:
    """How many rows the longest of these ids' partitions has had, up to them."""
    return int((local & _ROW).max(initial=-1)) + 1


class Numbering:
    """Converts between one shard's own ids and those that users see."""

    def __init__(self, shard: int, shards: int, eras: Mapping[int, int]) -> None:
        """`eras` gives the era of the rows from each local id on."""
        self._shard, self._shards = shard, shards
        self.most_rows = _SLOT // shards
        self._set(eras)

    def _set(self, eras: Mapping[int, int]) -> None:
        self.eras = dict(sorted({0: 0, **eras}.items()))
        self._starts = np.array(list(self.eras), np.int64)
        self._tags = np.array(list(self.eras.values()), np.int64) % _ERAS

    def _tag(self, local: Ids) -> Ids:
        return self._tags[self._starts.searchsorted(local, "right") - 1]

    def begin_era(self, era: int, ends: Sequence[int]) -> None:
        """`ends` are the partitions' next row numbers."""
        firsts = np.arange(len(ends) + 1, dtype=np.int64) << ROW_BITS
        unchanged = dict(zip(firsts.tolist(), self._tag(firsts).tolist(), strict=True))
        self._set(
            self.eras | unchanged | dict.fromkeys((firsts + np.array([*ends, 0], np.int64)).tolist(), era)
        )

    def public(self, local: Ids) -> Ids:
        """Padding stays -1."""
        ids = local & ~_ROW | (local & _ROW) * self._shards + self._shard
        if any(self.eras.values()):
            ids |= self._tag(local) << _SLOT_BITS
        return np.where(local < 0, -1, ids)

    def unknown(self, ids: Ids, era: int, ends: Sequence[int]) -> NDArray[np.bool_]:
        """Which no row has had, in this era or an earlier one. `ends` are the local ones, as for `as_ids`."""
        local = self.local(ids)
        beyond = local >= np.array([*ends, 0], np.int64).take(local >> ROW_BITS, mode="clip")
        never: NDArray[np.bool_] = np.where(local < 0, (ids & _ROW) >> _SLOT_BITS > era, beyond)
        return never & (ids >= 0) | (ids < -1)

    def local(self, ids: Ids) -> Ids:
        """-1 for an id of another era."""
        local = ids & ~_ROW | (ids & _SLOT) // self._shards
        return np.where(self.public(local) == ids, local, -1)
