cimport cython
from libc.stdint cimport int64_t

from replaydb._kernels.memory.arena cimport Block
from replaydb._kernels.table.partition cimport Partition
from replaydb._kernels.table.tree cimport Tree


@cython.final
cdef class Starts:
    cdef tuple window  # (length, cross_episodes)
    cdef Block valid  # A bit for each slot that starts a window.
    cdef Block weighty  # A byte for each group: how many of its starts have a mass above 0.
    cdef Block waiting
    cdef Tree tree, peaks  # Over groups of slots: their starts' total mass, and highest priority.
    cdef Tree masses, priorities  # The partition's, or None.
    cdef int shift  # From a slot to its group.
    cdef int64_t slots, first, end, updates, count, drawable

    cdef int64_t slot_under(self, int64_t group, double target) noexcept
    cdef void set_drawn(self, int64_t slot, bint drawn) noexcept
    cdef double highest(self, Partition partition) except -1
    cdef void _sum_up(self, int64_t group) noexcept
    cdef void _sum_up_all(self) noexcept
    cdef int _catch_up_rows(self, Partition partition) except -1
    cdef void _catch_up_priorities(self, Partition partition) noexcept


cdef enum:
    KEPT_WINDOWS = 256


cdef Starts starts_of(Partition partition, tuple window)
