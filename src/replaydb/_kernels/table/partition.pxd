cimport cython
from libc.stdint cimport int64_t

from replaydb._kernels.table.changes cimport Changes
from replaydb._kernels.memory.layout cimport Column, Layout
from replaydb._kernels.memory.log cimport Log
from replaydb._kernels.memory.arena cimport Arena, Block
from replaydb._kernels.table.heap cimport Heap
from replaydb._kernels.memory.side cimport SideColumn, cell
from replaydb._kernels.table.streams cimport Streams
from replaydb._kernels.table.tree cimport Tree, set_leaf


cdef enum:
    ORIGIN_BITS = 2
    HOLE = 1  # The row has gone, and its place is still to be swept.
    NEXT_LOST = 2  # The next step of its episode has gone, place and all.


# Who the row at a place is. Until a partition has these, each row's number is its place.
cdef struct Origin:
    int64_t number
    int64_t episode  # Its key: the number of its first known row.
    int64_t step  # `step number << ORIGIN_BITS | flags`.


@cython.final
cdef class Partition:
    cdef readonly int64_t first, end, slots, staged, limit
    cdef readonly int index
    cdef readonly bint exempt
    cdef readonly Log rows, steps
    cdef readonly Heap heap
    cdef readonly Streams streams
    cdef readonly SideColumn priorities
    cdef readonly list groups  # The mutable records. The first is None if the first row had no mutable field.
    cdef readonly SideColumn origins
    cdef int64_t ring_slots  # Of the groups and the origins; 0 if there are none.
    cdef int64_t lap  # The last place at or before `first` that has slot 0 of those rings.
    cdef readonly int64_t holes, hole_bytes  # Between `first`, which is never one, and `end`.
    cdef int64_t numbered  # With origins: the next row's number.
    cdef int64_t sifted  # During a call: the place at which its next row was staged.
    cdef int64_t sweep_at  # After a sweep has failed: the holes that it takes to try again.
    cdef bint is_untidy  # It is on the table's list.
    cdef readonly object name
    cdef Tree masses, peaks
    cdef Layout layout
    cdef Arena arena
    cdef Changes changes
    cdef int64_t next_floor_row, staged_heap, staged_floor, released_end
    cdef int64_t seen_end, seen_version  # `drop_idle_frames` first saw this end at this version of the table.
    cdef object links, episodes, victims  # Indexes, made when they are first needed.
    cdef dict starts  # By rule: the rows that a draw may give.
    cdef Block updated  # For `starts` to catch up from: a ring of the rows whose priorities last changed.
    cdef int64_t updates

    cdef int set_slots(self, int64_t slots) except -1
    cdef int set_ring_slots(self, int64_t slots) except -1
    cdef void forget_starts(self) noexcept
    cdef int drop_idle_frames(self, int64_t version, int64_t lap) except -1
    cdef void release(self) noexcept
    cdef void set_priority(self, int64_t row, double priority, double mass) noexcept
    cdef void _count_evicted_steps(self) noexcept
    cdef void shrink_rings(self) noexcept


cdef extern from "Python.h":
    void* item "PyList_GET_ITEM" (object items, Py_ssize_t index)


cdef inline void* group_of(Partition partition, int group) noexcept:
    return item(partition.groups, group)


cdef inline char* mutable_cell(Partition partition, Column column, int64_t row) noexcept:
    return cell(<SideColumn>group_of(partition, column.group), row) + column.mutable_offset


cdef inline int64_t* update_entry(Partition partition, int64_t number) noexcept:
    return <int64_t*>partition.updated.data + (number & (partition.updated.size // 8 - 1))


cdef inline int64_t live_rows(Partition partition) noexcept:
    return partition.end - partition.first - partition.holes


cdef inline Origin* origin_at(Partition partition, int64_t place) noexcept:
    """For a place from `first` on that the ring has room for. Unlike `cell`, it needs no division."""
    cdef int64_t slot = place - partition.lap
    return <Origin*>partition.origins.values.data + (slot if slot < partition.ring_slots else slot - partition.ring_slots)


cdef inline bint is_hole(Partition partition, int64_t place) noexcept:
    return partition.holes and origin_at(partition, place).step & HOLE


cdef inline void clear_priority(Partition partition, int64_t place) noexcept:
    if partition.masses is not None:
        set_leaf(partition.masses, place & (partition.slots - 1), 0)
        partition.peaks.levels[0][place & (partition.slots - 1)] = 0


cdef inline void evict_oldest(Partition partition) noexcept:
    clear_priority(partition, partition.first)
    partition.first += 1
    if partition.origins is None:
        return
    while partition.first < partition.end and is_hole(partition, partition.first):
        partition.first, partition.holes = partition.first + 1, partition.holes - 1
    if partition.first - partition.lap >= partition.ring_slots:
        partition.lap += partition.ring_slots
    if partition.holes == 0:
        partition.hole_bytes = 0
