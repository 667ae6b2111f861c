"""When each row was written: a field that only the shards see, which orders rows across them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaydb._engine.engine import Engine
from replaydb._engine.reader import Reader
from replaydb._engine.source import Ids
from replaydb._kernels import ROW_BITS
from replaydb._kernels.index.origins import number_at
from replaydb._kernels.read.gather import gather
from replaydb._kernels.rule import ANY_ROW_EVENLY
from replaydb._kernels.table.partition import Partition
from replaydb._store.origins import live_ids
from replaydb.distributed._ray.fields import time_index

_ROWS_AT_ONCE = 1 << 18


def ids_by_age(reader: Reader, partition: Partition, positions: Ids) -> Ids:
    """The live rows at these positions, counted from the oldest."""
    if partition.origins is None:
        return (partition.index << ROW_BITS | partition.first) + positions
    return reader.oldest(ANY_ROW_EVENLY, partition.name, positions)


class WriteTimes:
    """One shard's. Within a partition they never fall, whatever the writers' clocks say.

    The first release stored them as they came. Each of its rows counts as no older than those before it.
    """

    def __init__(self, engine: Engine, saved: Mapping[str, Any]) -> None:
        self._table, self._reader = engine.table, engine.reader
        filled = [partition for partition in engine.table.partitions if len(partition)]
        newest = [ids_by_age(self._reader, p, np.array([len(p) - 1], np.int64)) for p in filled]
        self._latest = int(self._stored(np.concatenate(newest)).max()) if filled else 0
        # By partition index: the row up to which the stored times may fall.
        ends = saved.get("unordered", {p.index: p.added for p in filled})
        self._unordered: dict[int, int] = {
            p.index: ends[p.index] for p in filled if ends.get(p.index, 0) > number_at(p, p.first)
        }
        self._floors: dict[int, tuple[Ids, Ids]] = {}

    def to_save(self) -> dict[str, Any]:
        return {"unordered": dict(self._unordered)}

    def stamp(self, times: Ids) -> Ids:
        """What to store for new rows, whose own times rise."""
        times = np.maximum(times, self._latest)
        self._latest = int(times[-1])
        return times

    def of(self, partition: Partition, ids: Ids) -> Ids:
        """For live local ids."""
        times = self._stored(ids)
        if self._unordered.get(partition.index, 0) == 0:
            return times
        if partition.index not in self._floors:
            self._floors[partition.index] = self._find_floors(partition)
        starts, floors = self._floors[partition.index]
        return np.maximum(times, floors[starts.searchsorted(ids, "right") - 1])

    def _stored(self, ids: Ids) -> Ids:
        if not len(ids):
            return ids
        layout = self._table.layout
        assert layout is not None
        column = layout.columns[time_index(layout.plan)]
        times: Ids = gather(self._table, [column], self._reader.places_or_padding(ids))[0]
        return times

    def _find_floors(self, partition: Partition) -> tuple[Ids, Ids]:
        """The ids at which the times fall, and the latest time before each."""
        held = live_ids(partition)
        held = held[: held.searchsorted(partition.index << ROW_BITS | self._unordered[partition.index])]
        starts, floors, latest = [np.zeros(1, np.int64)], [np.zeros(1, np.int64)], 0
        for first in range(0, len(held), _ROWS_AT_ONCE):
            ids = held[first : first + _ROWS_AT_ONCE]
            times = self._stored(ids)
            highest = np.maximum(np.maximum.accumulate(times), latest)
            behind = times < highest
            values, at = np.unique(highest[behind], return_index=True)
            starts.append(ids[behind][at])
            floors.append(values)
            latest = int(highest[-1])
        return np.concatenate(starts), np.concatenate(floors)
