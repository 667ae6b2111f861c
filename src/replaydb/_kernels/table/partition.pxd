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
    cdef int64_t ring_slots  # Theirs; 0 if there are none.
    cdef readonly object name
    cdef Tree masses, peaks
    cdef Layout layout
    cdef Arena arena
    cdef Changes changes
    cdef int64_t next_floor_row, staged_heap, staged_floor, released_end
    cdef int64_t seen_end, seen_version  # `drop_idle_frames` first saw this end at this version of the table.
    cdef object links, episodes  # Indexes, made when they are first needed.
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
    cdef void _shrink_rings(self) noexcept


cdef extern from "Python.h":
    void* item "PyList_GET_ITEM" (object items, Py_ssize_t index)


cdef inline void* group_of(Partition partition, int group) noexcept:
    return item(partition.groups, group)


cdef inline char* mutable_cell(Partition partition, Column column, int64_t row) noexcept:
    return cell(<SideColumn>group_of(partition, column.group), row) + column.mutable_offset


cdef inline int64_t* update_entry(Partition partition, int64_t number) noexcept:
    return <int64_t*>partition.updated.data + (number & (partition.updated.size // 8 - 1))


cdef inline void evict_oldest(Partition partition) noexcept:
    if partition.masses is not None:
        set_leaf(partition.masses, partition.first & (partition.slots - 1), 0)
        partition.peaks.levels[0][partition.first & (partition.slots - 1)] = 0
    partition.first += 1
