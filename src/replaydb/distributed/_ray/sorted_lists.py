"""One shard's valid starts as a sorted list, by age or by priority. `merging.py` joins such lists."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.plans.rows import Flags
from replaydb._engine.reader import Reader
from replaydb._engine.source import Ids, Name, Totals
from replaydb._kernels import ROW_BITS
from replaydb._kernels.rule import StartRule
from replaydb.distributed._ray.capacity import span_of
from replaydb.distributed._ray.times import WriteTimes

Keys = NDArray[Any]  # Times, or negated priorities. They never fall along a list.

_LAST_ID = _END_OF_TIME = (1 << 63) - 2


class Sorting(NamedTuple):
    rule: StartRule
    partition: Name | None
    by_priority: bool


class Extent(NamedTuple):
    """A partition on one shard when it was measured, or all of them together."""

    totals: Totals = Totals(0, 0, 0.0)
    first: int = 0  # A partition's span.
    end: int = 0


class ByAge:
    """Rows keep the positions that they had when `then` was measured, though older ones have gone."""

    def __init__(self, reader: Reader, times: WriteTimes, sorting: Sorting, then: Extent) -> None:
        self._reader, self._times, self._rule = reader, times, sorting.rule
        self._partitions = reader.chosen(sorting.partition)
        self._size, self._gone = reader.totals(sorting.rule, [sorting.partition])[0].candidates, 0
        if self._size and span_of(self._partitions[0])[0] != then.first:
            end = np.array([self._partitions[0].index << ROW_BITS | then.end], np.int64)
            self._gone = max(then.totals.candidates - int(_count_below(self._ids, self._size, end)[0]), 0)

    def _ids(self, positions: Ids) -> Ids:
        return self._reader.oldest(self._rule, self._partitions[0].name, positions)

    def keys_of(self, ids: Ids) -> Keys:
        return self._times.of(self._partitions[0], ids)

    def entries(self, positions: Ids) -> tuple[Ids, Keys]:
        """The id is -1 where a row has gone."""
        positions = positions - self._gone
        ids, keys = np.full(len(positions), -1, np.int64), np.where(positions < 0, 0, _END_OF_TIME)
        if (held := (positions >= 0) & (positions < self._size)).any():
            ids[held] = self._ids(positions[held])
            keys[held] = self.keys_of(ids[held])
        return ids, keys

    def count_before(self, keys: Keys, or_equal: Flags) -> Ids:
        return self._gone + _count_below(lambda at: self.keys_of(self._ids(at)), self._size, keys + or_equal)

    def positions_of(self, ids: Ids) -> Ids:
        """-1 for what is no valid start."""
        positions = self._reader.ages(self._rule, ids)
        return np.where(positions < 0, -1, positions + self._gone)


class ByPriority:
    """The calls are those of `ByAge`."""

    def __init__(self, reader: Reader, sorting: Sorting) -> None:
        self._reader, self._sorting = reader, sorting
        self._ranking = reader.ranking(sorting.rule, sorting.partition)

    def keys_of(self, ids: Ids) -> Keys:
        return -self._reader.priorities(ids)

    def entries(self, positions: Ids) -> tuple[Ids, Keys]:
        ids, keys = np.full(len(positions), -1, np.int64), np.full(len(positions), np.inf)
        held = positions < len(self._ranking)
        ids[held] = self._reader.highest(self._sorting.rule, self._sorting.partition, positions[held])
        keys[held] = self.keys_of(ids[held])
        return ids, keys

    def count_before(self, keys: Keys, or_equal: Flags) -> Ids:
        return self._ranking.count_before(-keys, np.where(or_equal, -1, _LAST_ID))

    def positions_of(self, ids: Ids) -> Ids:
        return self._reader.ranks(self._sorting.rule, self._sorting.partition, ids)


def _count_below(keys_at: Callable[[Ids], Keys], size: int, keys: Keys) -> Ids:
    """`searchsorted` in a list that is read only where needed: at even steps, and then by halving."""
    if size == 0:
        return np.zeros(len(keys), np.int64)
    step = -(-size // max(len(keys), 64))
    passed = keys_at(np.arange(step - 1, size, step, dtype=np.int64)).searchsorted(keys)
    low, high = passed * step, np.minimum(passed * step + step - 1, size)
    while len(unsettled := np.flatnonzero(low < high)):
        middle = (low[unsettled] + high[unsettled]) >> 1
        below = keys_at(middle) < keys[unsettled]
        low[unsettled[below]], high[unsettled[~below]] = middle[below] + 1, middle[~below]
    return low
