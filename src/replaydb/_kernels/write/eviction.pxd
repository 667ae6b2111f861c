cimport cython
from libc.stdint cimport int64_t, uint64_t

from replaydb._kernels.index.victims cimport Policy
from replaydb._kernels.table.partition cimport Partition
from replaydb._kernels.table.table cimport Table


# The partition that has the most urgent victim, among some.
cdef struct Leader:
    uint64_t urgency
    int64_t size
    Py_ssize_t index


@cython.final
cdef class Eviction:
    cdef Policy policy
    cdef Leader* leaders  # A tournament between the partitions that share the capacity, with the root at 1.
    cdef Py_ssize_t leaves
    cdef int64_t round  # Of the changes that it has yet to see.

    cdef int catch_up(self, Table table) except -1
    cdef void rank(self, Partition partition) noexcept
    cdef uint64_t bar(self, Table table, Partition partition) noexcept
    cdef void make_room(self, Table table, Partition partition) noexcept
    cdef void _evict_from(self, Table table, Partition partition) noexcept
