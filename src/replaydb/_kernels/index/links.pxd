cimport cython
from libc.stdint cimport int64_t, uint32_t

from replaydb._kernels.memory.arena cimport Block
from replaydb._kernels.table.partition cimport Partition
from replaydb._kernels.table.table cimport Table


# Each is `distance in rows << 1 | whether an episode begins in between`. A distance of 0 is no link.
cdef struct Link:
    uint32_t after, before


@cython.final
cdef class Links:
    cdef Block block, newest
    cdef Link* ring
    cdef int64_t mask, end


# Reads a partition's step words in order.
cdef struct StepCursor:
    const char* at
    int64_t left


cdef Links links_of(Partition partition)
cdef Partition linked_holder(Table table, int64_t row_id)
cdef int64_t next_step(Partition partition, StepCursor* cursor, int64_t row) except -1
cdef Block widened(Partition partition, Block per_stream, Py_ssize_t width)


cdef inline int64_t distance(uint32_t link, bint cross_episodes) noexcept nogil:
    return link >> 1 if cross_episodes or not link & 1 else 0
