cimport cython
from libc.stdint cimport int64_t, uint32_t

from replaydb._kernels.memory.arena cimport Block
from replaydb._kernels.table.partition cimport Partition


# Where a row stands in its episode.
cdef struct Place:
    int64_t step
    uint32_t episode  # An index into the records.
    uint32_t jump_rows, jump_steps  # To an earlier step of the episode, or 0.


# The live steps of an episode.
cdef struct Record:
    int64_t first_step, last_step, last_row


@cython.final
cdef class EpisodeIndex:
    cdef Block place_block, record_block
    cdef Place* places
    cdef Record* records
    cdef int64_t mask, first, end, used, free


cdef EpisodeIndex episodes_of(Partition partition)
