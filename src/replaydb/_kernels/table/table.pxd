cimport cython
from libc.math cimport pow
from libc.stdint cimport int64_t

from replaydb._kernels.table.changes cimport Changes
from replaydb._kernels.memory.layout cimport Layout
from replaydb._kernels.lock cimport Lock
from replaydb._kernels.memory.arena cimport Arena
from replaydb._kernels.native cimport ROW_BITS, row_of
from replaydb._kernels.table.partition cimport Partition, item


@cython.final
cdef class Table:
    cdef readonly Lock lock
    cdef readonly Arena arena
    cdef readonly Layout layout
    cdef readonly list partitions
    cdef readonly dict by_name
    cdef readonly int64_t size, capacity
    cdef public int64_t version, episodes, cuts
    cdef readonly int64_t rewrites  # The part of `version` that changed no more than values and priorities.
    cdef public object eviction  # None where the oldest row goes.
    cdef public bint curates  # Partitions are curated as they are written to.
    cdef public bint is_curated  # Some partition is.
    cdef list untidy  # Partitions that may be due a sweep.
    cdef public str write_refusal
    cdef readonly bint prioritized
    cdef readonly int reading  # Reads in progress, which hold pointers into the logs.
    cdef public list journals  # The logs that belong to no partition.
    cdef Changes changes
    cdef dict pools  # By rule, or None: what all the partitions have to draw from.
    cdef public object drawn_rule  # Of the last draw by priority, unless any row would have done.
    cdef public object window_priority  # If not None, the default priority until the next update.
    cdef double alpha, eps, highest, highest_mass
    cdef bint highest_known  # `highest` is still the default priority.
    cdef int64_t default_limit, reserved
    cdef dict limits
    cdef int64_t* ranks  # A tournament between the partitions that share the capacity, by size.
    cdef Py_ssize_t rank_leaves

    cpdef int check_writable(self) except -1
    cdef int check_not_reading(self) except -1
    cdef Partition partition_named(self, object name)
    cdef int forget_partitions(self, Py_ssize_t keep) except -1
    cdef void rank(self, Partition partition) noexcept
    cdef Partition largest(self)
    cdef void evict_from(self, Partition partition) noexcept
    cdef void pack(self) noexcept
    cpdef int check_priority(self, double priority) except -1
    cdef int _set_limit(self, Partition partition) except -1
    cdef int _build_trees(self, Partition partition) except -1


cdef inline double mass_of(Table table, double priority) noexcept:
    return pow(priority + table.eps, table.alpha)


cdef inline int64_t id_of(Partition partition, int64_t row) noexcept:
    return <int64_t>partition.index << ROW_BITS | row


cdef inline void note_untidy(Table table, Partition partition) noexcept:
    if not partition.is_untidy:
        partition.is_untidy = True
        table.untidy.append(partition)


cdef inline void* holder(Table table, int64_t row_id) noexcept:
    """The partition (borrowed) that has a place, or NULL."""
    cdef int64_t index = row_id >> ROW_BITS, row = row_of(row_id)
    if not 0 <= index < len(table.partitions):
        return NULL
    cdef void* partition = item(table.partitions, index)
    if (<Partition>partition).first <= row < (<Partition>partition).end:
        return partition
    return NULL
