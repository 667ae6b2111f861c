"""How the logs of a store are numbered: `partition index * 8 + kind`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.memory.log import Log
from replaydb._store.format.manifest import ATTRS_LOG, State

ROWS, STEPS, HEAP = range(3)
# These belong to the whole store, and are numbered as partition 0's.
STREAMS, PRIORITIES, MUTABLE, META = range(3, 7)
JOURNALS = (STREAMS, PRIORITIES, MUTABLE)
# Further journals, which a store has only if it needs them, take those kinds under other partitions' numbers.
# Group k of mutable fields has `log_number(k, MUTABLE)`.
ATTRS, ORIGINS = ATTRS_LOG, 8 + PRIORITIES

STEP_BYTES = 4


def log_number(partition: int, kind: int) -> int:
    return partition * 8 + kind


def is_journal(number: Any) -> Any:
    """For a log's number, or an array of them."""
    return (number % 8 >= STREAMS) & (number % 8 <= MUTABLE)


def journal_spans(state: State) -> dict[int, tuple[int, int]]:
    groups = len(state.layout.groups) if state.layout else 0
    known = {ATTRS, ORIGINS, *(log_number(group + 1, MUTABLE) for group in range(groups))}
    if unknown := state.logs.keys() - known:
        raise ValueError(f"it lists the unknown log {min(unknown)}")
    return dict(zip(JOURNALS, state.journals, strict=True)) | state.logs


def _spans(ranges: dict[int, tuple[int, int]]) -> NDArray[np.int64]:
    spans = np.zeros((max(ranges, default=0) + 1, 2), np.int64)
    if ranges:
        spans[list(ranges)] = list(ranges.values())
    return spans


def spans_of(logs: dict[int, Log]) -> NDArray[np.int64]:
    """By log number, the start and end of its live bytes."""
    return _spans({number: (log.start, log.end) for number, log in logs.items()})


def needed_spans(state: State) -> NDArray[np.int64]:
    """By log number, the start and end of the bytes that a checkpoint needs."""
    ranges = journal_spans(state)
    width = state.layout.row_bytes if state.layout else 0
    for index, partition in enumerate(state.partitions):
        if partition.end * max(width, STEP_BYTES) > 1 << 61 or partition.first > partition.end:
            raise ValueError(
                f"partition {partition.name!r} cannot hold rows {partition.first} to {partition.end}"
            )
        ranges[log_number(index, ROWS)] = (partition.first * width, partition.end * width)
        ranges[log_number(index, STEPS)] = (partition.first * STEP_BYTES, partition.end * STEP_BYTES)
        ranges[log_number(index, HEAP)] = (partition.heap_start, partition.heap_end)
    return _spans(ranges)
