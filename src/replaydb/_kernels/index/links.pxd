cimport cython
from libc.stdint cimport int64_t, uint32_t

from replaydb._kernels.memory.arena cimport Block
from replaydb._kernels.native cimport prefetch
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
    cdef bint one_stream
    cdef int64_t last_gap  # The newest row, plus 1, that a gap parts from a live row of its stream.


# Reads a partition's step words in order.
cdef struct StepCursor:
    const char* at
    int64_t left


cdef Links links_of(Partition partition)
cdef Partition linked_holder(Table table, int64_t row_id)
cdef int64_t next_step(Partition partition, StepCursor* cursor, int64_t row) except -1
cdef void cut_out(Partition partition, int64_t row) noexcept
cdef int64_t steps_left(Links links, int64_t at, int64_t most) noexcept
cdef Block widened(Partition partition, Block per_stream, Py_ssize_t width)


cdef inline int64_t distance(uint32_t link, bint cross_episodes) noexcept nogil:
    return link >> 1 if cross_episodes or not link & 1 else 0


cdef inline int64_t neighbours(const Link* ring, int64_t mask, int64_t row, int64_t most) noexcept nogil:
    """How many of a row's next steps are simply the next rows, as in a buffer of one stream.

    No read here waits for the one before it, so this is several times as fast as following the links.
    """
    cdef int64_t count = 0
    while count < most and ring[(row + count) & mask].after == 1 << 1:
        count += 1
    return count


cdef inline void ask_for_links(Links links, int64_t row, int64_t count) noexcept:
    """The row's, and with one stream those of the steps after it."""
    cdef int64_t k
    prefetch(links.ring + (row & links.mask))
    if links.one_stream:
        for k in range(min(count - 1, 64), 0, -8):
            prefetch(links.ring + ((row + k) & links.mask))
