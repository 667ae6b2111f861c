"""How the logs of a store are numbered: `partition index * 8 + kind`."""

from replaydb.store.manifest import State

ROWS, STEPS, HEAP = range(3)
# These belong to the whole store, and are numbered as partition 0's.
STREAMS, PRIORITIES, MUTABLE, META = range(3, 7)
JOURNALS = (STREAMS, PRIORITIES, MUTABLE)

STEP_BYTES = 4


def log_number(partition: int, kind: int) -> int:
    return partition * 8 + kind


def live_ranges(state: State) -> dict[int, tuple[int, int]]:
    """The bytes that a checkpoint needs of each log."""
    ranges = dict(zip(JOURNALS, state.journals, strict=True))
    width = state.layout.row_bytes if state.layout else 0
    for index, partition in enumerate(state.partitions):
        ranges[log_number(index, ROWS)] = (partition.first * width, partition.end * width)
        ranges[log_number(index, STEPS)] = (partition.first * STEP_BYTES, partition.end * STEP_BYTES)
        ranges[log_number(index, HEAP)] = (partition.heap_start, partition.heap_end)
    return ranges
