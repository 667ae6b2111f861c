"""Keeps all shards within the capacity: the largest partition loses its oldest rows, wherever they are.

Any process may trim at any time. What is left depends only on what was written, not on when or how often it
was trimmed, so trims need no lock and runs are repeatable.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb.distributed._shard_group import Group

Name = int | str

_FEWEST_TIMES = 4096


class Limits(NamedTuple):
    capacity: int | None
    partitions: int | dict[Name, int] | None

    @property
    def reserved(self) -> dict[Name, int]:
        return self.partitions if isinstance(self.partitions, dict) else {}


class Survey(NamedTuple):
    """What one shard holds."""

    era: int
    spans: dict[Name, tuple[int, int]]  # The first and the next row number of each partition with rows.
    highest: float
    limits: Limits


def sizes_of(surveys: Sequence[Survey]) -> dict[Name, int]:
    sizes: Counter[Name] = Counter()
    for survey in surveys:
        sizes.update({name: end - first for name, (first, end) in survey.spans.items()})
    return dict(sizes)


def surplus(sizes: Mapping[Name, int], limits: Limits) -> dict[Name, int]:
    """How many rows each partition must lose."""
    reserved, each = limits.reserved, limits.partitions if isinstance(limits.partitions, int) else None
    kept = {name: min(size, reserved.get(name, each) or size) for name, size in sizes.items()}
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


def trim(group: Group, surveys: list[Survey]) -> list[Survey]:
    """Evicts what is over the limits in these surveys, and returns them as they are afterwards."""
    owed = surplus(sizes_of(surveys), surveys[0].limits)
    eras = [survey.era for survey in surveys]
    spans = [dict(survey.spans) for survey in surveys]
    while owed and eras == [survey.era for survey in surveys]:
        cuts: dict[int, dict[Name, int]] = {}
        for name, counts in _oldest(group, spans, owed).items():
            for shard, count in counts.items():
                first, end = spans[shard].pop(name)
                if first + count < end:
                    spans[shard][name] = first + count, end
                cuts.setdefault(shard, {})[name] = first + count
                owed[name] -= count
        after = group.some("evict", {shard: (eras[shard], cut) for shard, cut in cuts.items()})
        surveys = [after.get(shard, survey) for shard, survey in enumerate(surveys)]
        owed = {name: count for name, count in owed.items() if count}
    return surveys


def _oldest(
    group: Group, spans: Sequence[Mapping[Name, tuple[int, int]]], owed: Mapping[Name, int]
) -> dict[Name, dict[int, int]]:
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
    answers = group.some("times", {shard: (ranges,) for shard, ranges in asked.items()}) if asked else {}
    for name in owed.keys() - counts.keys():
        times: dict[int, NDArray[np.int64]] = {
            k: found[name] for k, found in answers.items() if name in found
        }
        # Past the last time that a shard has told, its further rows could be the next oldest.
        horizon = min(
            (told[-1] for k, told in times.items() if asked[k][name][1] < spans[k][name][1]),
            default=np.iinfo(np.int64).max,
        )
        merged = np.concatenate(list(times.values()))
        oldest = np.argsort(merged, kind="stable")[: min(owed[name], np.count_nonzero(merged <= horizon))]
        losers = np.repeat(list(times), [len(told) for told in times.values()])[oldest]
        counts[name] = {shard: int(count) for shard, count in enumerate(np.bincount(losers)) if count}
    return counts
