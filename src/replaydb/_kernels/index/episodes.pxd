cimport cython
from libc.stdint cimport int64_t, uint32_t

from replaydb._kernels.index.links cimport Links
from replaydb._kernels.memory.arena cimport Block
from replaydb._kernels.table.partition cimport Partition


# Where a row stands in its episode.
cdef struct Place:
    int64_t step
    uint32_t episode  # An index into the records.
    uint32_t jump_rows, jump_steps  # To an earlier step of the episode, or 0.


# The live steps of an episode or, if it has holes, of one unbroken part.
cdef struct Record:
    int64_t first_step, last_step, last_row
    int64_t previous_row, next_row  # The nearest rows of the parts before and after it, or -1.


@cython.final
cdef class EpisodeIndex:
    cdef Block place_block, record_block
    cdef Block newest  # With origins: each stream's newest row, plus 1.
    cdef Place* places
    cdef Record* records
    cdef int64_t mask, first, end, used, free


cdef EpisodeIndex episodes_of(Partition partition)
cdef void forget_row(Partition partition, int64_t row, bint with_its_episode) noexcept
cdef int64_t row_at(EpisodeIndex index, Links links, const Record* record, int64_t step) noexcept
