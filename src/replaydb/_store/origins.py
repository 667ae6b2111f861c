"""A partition's origins as arrays: for each place, who its row is."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels import BEGINS, HOLE, NEXT_LOST, ORIGIN_BITS, ROW_BITS, STEP_BITS
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.table import Table

Ints = NDArray[np.int64]


class Origins(NamedTuple):
    numbers: Ints
    episodes: Ints  # Their keys.
    steps: Ints
    is_hole: NDArray[np.bool_]
    loses_next: NDArray[np.bool_]


def stored_origins(partition: Partition) -> Origins:
    assert partition.origins is not None
    taken = partition.origins.take(np.arange(partition.first, partition.end, dtype=np.int64))
    numbers, episodes, steps = taken.view(np.int64).reshape(-1, 3).T
    return Origins(numbers, episodes, steps >> ORIGIN_BITS, steps & HOLE != 0, steps & NEXT_LOST != 0)


def origins_of(partition: Partition, words: NDArray[np.uint32]) -> Origins:
    """Those that it has, or else those that follow from its step words."""
    if partition.origins is not None:
        return stored_origins(partition)
    order = np.argsort(words >> STEP_BITS, kind="stable")
    streams, begins = words[order] >> STEP_BITS, words[order] & BEGINS != 0
    at = np.arange(len(words), dtype=np.int64)
    heads = np.maximum.accumulate(np.where(begins | (np.diff(streams, prepend=-1) != 0), at, 0))
    evicted = np.array([*partition.streams.evicted_steps(), 0], np.int64).take(streams, mode="clip")
    episodes, steps = np.empty((2, len(words)), np.int64)
    episodes[order], steps[order] = partition.first + order[heads], at - heads + evicted * ~begins[heads]
    nothing: Any = np.zeros(len(words), bool)
    return Origins(partition.first + at, episodes, steps, nothing, nothing)


def live_ids(partition: Partition) -> Ints:
    base = partition.index << ROW_BITS
    if partition.origins is None:
        return np.arange(base + partition.first, base + partition.end, dtype=np.int64)
    origins = stored_origins(partition)
    return base + origins.numbers[~origins.is_hole]


def episode_keys(table: Table) -> Ints:
    """As ids, with repeats: those of the episodes that have rows, or are the latest of their streams."""
    keys = [np.empty(0, np.int64)]
    for partition in table.partitions:
        if partition.origins is not None:
            origins = stored_origins(partition)
            held = origins.episodes[~origins.is_hole]
            held = np.append(held[np.diff(held, prepend=-1) != 0], partition.streams.latest_episodes())
            keys.append(partition.index << ROW_BITS | held.astype(np.int64))
    return np.concatenate(keys)
