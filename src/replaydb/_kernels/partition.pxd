cimport cython
from libc.stdint cimport int64_t, uint8_t

from .layout cimport Layout
from .log cimport Log
from .memory cimport Arena, Block
from .sharing cimport Heap
from .side cimport SideColumn
from .streams cimport Streams
from .tree cimport Tree, set_leaf


# The rows that a view may start from, as a tree to draw from. `windows.pyx` keeps it up to date.
cdef class Starts:
    cdef Tree tree
    cdef Block valid
    cdef int64_t first, end
    cdef readonly int64_t count


@cython.final
cdef class Partition:
    cdef readonly int64_t first, end, slots, staged, limit
    cdef readonly int index
    cdef readonly bint exempt
    cdef readonly Log rows, steps
    cdef readonly Heap heap
    cdef readonly Streams streams
    cdef readonly SideColumn mutable, priorities
    cdef readonly object name
    cdef Tree masses, peaks
    cdef Layout layout
    cdef Arena arena
    cdef int64_t next_floor_row, staged_heap, staged_floor
    cdef object links
    cdef dict starts

    cdef int set_slots(self, int64_t slots) except -1
    cdef void release(self) noexcept
    cdef void set_priority(self, int64_t row, double priority, double mass) noexcept


cdef inline void evict_oldest(Partition partition) noexcept:
    if partition.masses is not None:
        set_leaf(partition.masses, partition.first & (partition.slots - 1), 0)
        partition.peaks.levels[0][partition.first & (partition.slots - 1)] = 0
    partition.first += 1
