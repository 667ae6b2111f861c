"""Keeps all shards within the capacity: the largest partition loses its oldest rows, wherever they are.

Any process may trim at any time. What is left depends only on what was written, not on when or how often it
was trimmed, so trims need no lock and runs are repeatable. `victims.py` has the other orders of eviction.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.source import Name
from replaydb._kernels.table.partition import Partition
from replaydb._store.format.manifest import Options
from replaydb.distributed._ray.group import Group

# A *span* is how many rows a partition has lost on one shard, and how many it has been given there. Its live
# rows count as lying between the two, oldest first, wherever the lost ones were.
Spans = dict[Name, tuple[int, int]]

TRIMS_PER_CAPACITY = 32

_FEWEST_TIMES = 4096


@dataclass(frozen=True)
class Limits:
    capacity: int | None
    partitions: int | dict[Name, int] | None
    evict: str = "oldest"
    by_episode: bool = False

    @classmethod
    def of(cls, options: Options) -> "Limits":
        each = options.partition_capacity
        partitions = dict(each) if isinstance(each, list) else each
        return cls(options.capacity, partitions, options.evict or "oldest", options.evict_by == "episode")

    @property
    def is_oldest_first(self) -> bool:
        return self.evict == "oldest" and not self.by_episode

    @property
    def depends_on_timing(self) -> bool:
        """Whether a later trim may choose otherwise: episodes end, and priorities change or tie."""
        return self.by_episode or self.evict == "lowest_priority"

    @property
    def smallest(self) -> int | None:
        """Of the partitions' limits."""
        return (
            self.partitions if isinstance(self.partitions, int) else min(self.reserved.values(), default=None)
        )

    def of_partition(self, name: Name) -> int | None:
        return self.partitions if isinstance(self.partitions, int) else self.reserved.get(name)

    @cached_property
    def all_reserved(self) -> bool:
        """Whether the partitions with limits by name can fill the buffer."""
        return sum(self.reserved.values()) == self.capacity

    @property
    def reserved(self) -> dict[Name, int]:
        return self.partitions if isinstance(self.partitions, dict) else {}


def span_of(partition: Partition) -> tuple[int, int]:
    return partition.added - len(partition), partition.added


def surplus(sizes: Mapping[Name, int], limits: Limits) -> dict[Name, int]:
    """How many rows each partition must lose."""
    reserved = limits.reserved
    kept = {name: min(size, limits.of_partition(name) or size) for name, size in sizes.items()}
    if limits.capacity is not None and sum(kept.values()) > limits.capacity:
        room = limits.capacity - sum(size for name, size in kept.items() if name in reserved)
        kept |= _levelled({name: size for name, size in kept.items() if name not in reserved}, room)
    return {name: size - kept[name] for name, size in sizes.items() if size > kept[name]}


def _levelled(sizes: Mapping[Name, int], room: int) -> dict[Name, int]:
    """Cuts the largest down to one level, so that they fit. Odd rows go by name, the same way every time."""
    large = sorted(sizes, key=sizes.__getitem__, reverse=True)
    while sizes[large[-1]] * len(large) <= room:
        room -= sizes[large.pop()]
    level, odd = divmod(room, len(large))
    large.sort(key=lambda name: (isinstance(name, str), name))
    return {name: level + (place < odd) for place, name in enumerate(large)}


def oldest(group: Group, spans: Sequence[Spans], owed: Mapping[Name, int]) -> dict[Name, dict[int, int]]:
    """How many of each partition's oldest rows each shard holds: all that are owed, or at least one."""
    counts: dict[Name, dict[int, int]] = {}
    asked: dict[int, dict[Name, tuple[int, int]]] = {}
    for name, count in owed.items():
        holders = [shard for shard, held in enumerate(spans) if name in held]
        if len(holders) == 1:
            counts[name] = {holders[0]: count}
            continue
        most = min(count, _FEWEST_TIMES + 2 * count // len(holders))
        for shard in holders:
            first, end = spans[shard][name]
            asked.setdefault(shard, {})[name] = first, min(end, first + most)
    answers = group.read("times", {shard: (ranges,) for shard, ranges in asked.items()})
    for name in owed.keys() - counts.keys():
        times: dict[int, NDArray[np.int64]] = {
            k: found[name] for k, found in answers.items() if name in found
        }
        # Past the last time that a shard has told, its further rows could be the next oldest.
        known_until = min(
            (told[-1] for k, told in times.items() if asked[k][name][1] < spans[k][name][1]),
            default=np.iinfo(np.int64).max,
        )
        merged = np.concatenate(list(times.values()))
        going = np.argsort(merged, kind="stable")[: min(owed[name], np.count_nonzero(merged <= known_until))]
        losers = np.repeat(list(times), [len(told) for told in times.values()])[going]
        counts[name] = {shard: int(count) for shard, count in enumerate(np.bincount(losers)) if count}
    return counts
