"""Moves the queue's position: in each stream, the row after the last that it gave."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from replaydb._kernels.arrays cimport int64s, vector
from replaydb._kernels.index.links cimport Links, StepCursor, distance, links_of, next_step
from replaydb._kernels.index.starts cimport Starts, is_start, starts_of
from replaydb._kernels.native cimport STEP_BITS, row_of
from replaydb._kernels.table.changes cimport note
from replaydb._kernels.table.partition cimport Partition
from replaydb._kernels.table.table cimport Table, holder

cnp.import_array()


def give(Table table not None, rule, cnp.ndarray ids):
    """Moves it past these rows, which are their streams' oldest waiting ones.

    Returns where it stood in each one's stream, for `take_back`; or None, having moved nothing, if one is
    not waiting.
    """
    if not rule.waiting:
        raise ValueError("the rule is not a queue's")
    cdef const int64_t* row_ids = int64s(ids)
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    cdef cnp.ndarray streams = vector(count, cnp.NPY_INT64), before = vector(count, cnp.NPY_INT64)
    cdef dict starts = {}
    cdef Partition partition
    for i in range(count):
        if holder(table, row_ids[i]) == NULL:
            return None
        partition = <Partition>holder(table, row_ids[i])
        if partition not in starts:
            starts[partition] = starts_of(partition, rule)
        if not is_start(starts[partition], row_ids[i] & (partition.slots - 1)):
            return None
        int64s(streams)[i] = stream_of(partition, row_ids[i])
        int64s(before)[i] = partition.streams.progress[int64s(streams)[i]].given
    for partition in starts:
        starts[partition] = [own for other, own in partition.starts.items() if other.waiting]
        note(partition.changes, partition.index)
    for i in range(count):
        partition = <Partition>holder(table, row_ids[i])
        if row_of(row_ids[i]) >= partition.streams.progress[int64s(streams)[i]].given:
            if not pass_over(partition, starts[partition], int64s(streams)[i], row_of(row_ids[i])):
                forget_waiting(partition, rule)
            move_to(partition, int64s(streams)[i], row_of(row_ids[i]) + 1)
        else:
            (<Starts>partition.starts[rule]).set_drawn(row_ids[i] & (partition.slots - 1), True)
    return before


def take_back(Table table not None, cnp.ndarray ids, cnp.ndarray before):
    """Undoes `give`. Rows that were given later in the same streams wait again too."""
    cdef Py_ssize_t i
    cdef int64_t stream
    cdef set moved = set()
    cdef Partition partition
    if cnp.PyArray_SIZE(before) != cnp.PyArray_SIZE(ids):
        raise ValueError("each id needs a position")
    for i in range(cnp.PyArray_SIZE(ids)):
        if holder(table, int64s(ids)[i]) != NULL:
            partition = <Partition>holder(table, int64s(ids)[i])
            if partition not in moved:
                moved.add(partition)
                forget_waiting(partition, None)
            stream = stream_of(partition, int64s(ids)[i])
            move_to(partition, stream, max(min(int64s(before)[i], partition.streams.progress[stream].given), 0))


cdef bint pass_over(Partition partition, list waiting, int64_t stream, int64_t row) except -1:
    """Takes a stream's rows, from the queue's position up to `row`, out of every view's waiting ones.

    Returns False if a gap may hide some of them from the links.
    """
    cdef Links links = links_of(partition)
    cdef int64_t gap, lowest = max(partition.streams.progress[stream].given, partition.first)
    cdef Starts starts
    while row >= lowest:
        for starts in waiting:
            if starts.first <= row < starts.end:
                starts.set_drawn(row & links.mask, True)
        gap = distance(links.ring[row & links.mask].before, True)
        if len(waiting) == 1 or gap == 0:
            return len(waiting) == 1 or row == lowest or links.last_gap <= lowest
        row -= gap
    return True


cdef int64_t stream_of(Partition partition, int64_t row_id) except -1:
    cdef StepCursor cursor = StepCursor(NULL, 0)
    return next_step(partition, &cursor, row_of(row_id)) >> STEP_BITS


cdef inline void move_to(Partition partition, int64_t stream, int64_t row) noexcept:
    partition.streams.progress[stream].given = row
    partition.streams.states[stream].changed = True


cdef int forget_waiting(Partition partition, kept) except -1:
    for rule in list(partition.starts):
        if rule.waiting and rule != kept:
            del partition.starts[rule]
    note(partition.changes, partition.index)
    return 0
