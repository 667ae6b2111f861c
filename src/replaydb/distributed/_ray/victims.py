"""Evicts by reservoir, by priority or by episode, over all shards together.

Each shard lists the *victims* that it would lose next: rows or ended episodes, each with an urgency
that means the same on every shard. A trim merges the lists, and takes from the front as one buffer would.
"""

import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.engine import Engine
from replaydb._engine.source import Ids, Name
from replaydb._kernels.index.origins import to_ids
from replaydb._kernels.table.partition import Partition
from replaydb.distributed._ray.capacity import Limits, Spans
from replaydb.distributed._ray.times import WriteTimes, ids_by_age

_FEWEST_ROWS, _MOST_ROWS = 8, 1 << 16  # To ask one shard for, from one partition.


class Victims(NamedTuple):
    """The first of one partition on one shard, in the order in which they would go."""

    urgencies: NDArray[np.uint64]
    times: Ids  # Of equals, the older goes.
    ids: Ids  # Local. An episode's is that of its last row.
    lengths: Ids
    are_episodes: bool
    held: int  # The partition's rows there.


Going = dict[Name, tuple[Ids, bool]]  # The ids of some `Victims`, and whether they are episodes.


def victims_of(engine: Engine, times: WriteTimes, partition: Partition, rows: int) -> Victims:
    """A shard's side. While none of its episodes there has ended, they are its oldest rows."""
    table, limits = engine.table, Limits.of(engine.contents.options)
    urgencies, firsts, lasts, lengths = table.eviction.next_victims(table, partition, rows)
    if not len(lasts):
        ids = ids_by_age(engine.reader, partition, np.arange(min(rows, len(partition)), dtype=np.int64))
        urgencies, lengths = np.zeros(len(ids), np.uint64), np.ones(len(ids), np.int64)
        return Victims(urgencies, times.of(partition, ids), ids, lengths, False, len(partition))
    ids = to_ids(table, lasts)
    if limits.evict != "oldest":
        return Victims(urgencies, times.of(partition, ids), ids, lengths, limits.by_episode, len(partition))
    began = np.maximum.accumulate(times.of(partition, to_ids(table, firsts)))
    return Victims(np.ones_like(urgencies), began, ids, lengths, True, len(partition))


def asking(
    spans: Sequence[Spans], sizes: Mapping[Name, int], owed: Mapping[Name, int], limits: Limits, attempt: int
) -> dict[int, dict[Name, int]]:
    """How many rows' worth to ask of each shard and partition. `owed` is what the largest would lose."""
    rows = sum(sizes.values())
    over = max(rows - (limits.capacity or rows), 0)
    wanted: dict[int, dict[Name, int]] = {}
    for shard, held in enumerate(spans):
        for name in held if over else owed.keys() & held.keys():
            if name in owed or name not in limits.reserved:
                first, end = held[name]
                expected = (end - first) * max(owed.get(name, 0) / sizes[name], over / rows)
                guess = int(1.25 * expected) + _FEWEST_ROWS << 2 * min(attempt, 8)
                wanted.setdefault(shard, {})[name] = min(guess, max(owed.get(name, 0), over), _MOST_ROWS)
    return wanted


class _Line:
    """One partition's victims from all shards, as far as their order is known."""

    def __init__(self, by_shard: Mapping[int, Victims]) -> None:
        self._by_shard, lists = by_shard, list(by_shard.values())
        self.size, self._taken = sum(own.held for own in lists), 0
        urgencies, times, _, lengths = map(np.concatenate, zip(*(own[:4] for own in lists), strict=True))
        order = np.lexsort((times, ~urgencies))
        counts = [len(own.ids) for own in lists]
        self._shards = np.repeat(list(by_shard), counts)[order]
        # Past the last victim that a shard has told of, its further ones could be the next.
        lasts = [
            end - 1 for end, own in zip(np.cumsum(counts), lists, strict=True) if own.lengths.sum() < own.held
        ]
        known = order[: np.argsort(order)[lasts].min(initial=len(order)) + 1]
        self._urgencies, self._lengths = urgencies[known].tolist(), lengths[known].tolist()

    @property
    def urgency(self) -> int:
        """Of the next; or, if that is not known, the most that it can be."""
        urgency: int = self._urgencies[min(self._taken, len(self._urgencies) - 1)]
        return urgency

    def take(self) -> int:
        """Returns how many rows the next has; 0 if it is not known."""
        if self._taken == len(self._lengths):
            return 0
        rows: int = self._lengths[self._taken]
        self.size, self._taken = self.size - rows, self._taken + 1
        return rows

    def going(self) -> dict[int, tuple[Ids, bool]]:
        counts = enumerate(np.bincount(self._shards[: self._taken]).tolist())
        return {k: (self._by_shard[k].ids[:n], self._by_shard[k].are_episodes) for k, n in counts if n}


def choose(
    answers: Mapping[int, Mapping[Name, Victims]], sizes: Mapping[Name, int], limits: Limits, is_full: bool
) -> tuple[dict[int, Going], bool]:
    """What each shard loses, and whether that is all. `is_full`: all that share the capacity were asked."""
    by_name: dict[Name, dict[int, Victims]] = {}
    for shard, own in answers.items():
        for name, victims in own.items():
            by_name.setdefault(name, {})[shard] = victims
    lines, is_all = {name: _Line(by_shard) for name, by_shard in by_name.items()}, True
    for name, line in lines.items():
        limit = limits.of_partition(name) or line.size
        while line.size > limit and line.take():
            pass
        is_all &= line.size <= limit
    if is_all and is_full and limits.capacity is not None:
        reserved = sum(
            lines[name].size if name in lines else min(sizes.get(name, 0), limit)
            for name, limit in limits.reserved.items()
        )
        names = sorted(lines.keys() - limits.reserved.keys(), key=lambda name: (isinstance(name, str), name))
        sharing = [lines[name] for name in reversed(names)]
        is_all = _make_room(sharing, limits.capacity - reserved, limits.evict != "oldest")
    going: dict[int, Going] = {}
    for name, line in lines.items():
        for shard, victims_there in line.going().items():
            going.setdefault(shard, {})[name] = victims_there
    return going, is_all


def _make_room(lines: Sequence[_Line], room: int, by_urgency: bool) -> bool:
    """Of equals, the larger partition loses. Returns False where the lists give out."""

    def entry(k: int) -> tuple[int, int, int]:
        return -lines[k].urgency * by_urgency, -lines[k].size, k

    heap = sorted(entry(k) for k, line in enumerate(lines) if line.size)
    over = sum(line.size for line in lines) - room
    while over > 0 and heap:
        k = heapq.heappop(heap)[2]
        if not (rows := lines[k].take()):
            return False
        over -= rows
        if lines[k].size:
            heapq.heappush(heap, entry(k))
    return True
