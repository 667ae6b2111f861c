cimport cython
from libc.stdint cimport int64_t, uint8_t

from replaydb._kernels.memory.layout cimport Layout
from replaydb._kernels.table.changes cimport Changes
from replaydb._kernels.table.heap cimport Heap

cdef enum:
    CUT = 16  # Beside BEGINS in `Stream.pending`: the next row counts as a cut.
    NUMBERED = 4096  # Streams named by an int below this are found without a dict.
    MOST_IDLE = 4096  # Streams whose episodes stay open although all their rows have been evicted.


cdef struct Stream:
    int64_t last  # Its newest row, or -1.
    uint8_t pending  # The flags of its next row; 0 within an episode.
    uint8_t changed  # Since the journal last saw it.
    uint8_t digested  # Only a digest of its last next_x is at hand.


cdef struct Progress:
    int64_t given  # The queue gives none of its rows before this one.
    int64_t saved_evicted  # What the journal has for `Streams.evicted`.


# Where a stream stands in a partition whose rows have origins. Staging does not touch this.
cdef struct Course:
    int64_t episode, steps  # The key of its latest episode, or -1; and the number of that one's next step.
    int64_t placed  # Its newest row that was given a place, or -1.
    int64_t open_row  # For eviction by episodes: the newest live row of an episode that goes on, or -1.
    bint lost  # Rows have come since `placed`, and have no place.


@cython.final
cdef class Streams:
    cdef Layout layout
    cdef Changes changes
    cdef int partition
    cdef int64_t endings  # Rises when an episode ends with no row to show it.
    cdef Stream* states
    cdef Progress* progress
    cdef Course* courses
    cdef bint has_courses
    cdef Py_ssize_t last_ended  # By the latest of the `endings`, or -1.
    cdef int64_t* evicted  # Steps gone from the episode of its last evicted row. The next row has that number.
    cdef char* expected  # For each stream, its last row's small next_x values.
    cdef char* carried  # For each stream, the layout's `carried_bytes`. They begin as zeros.
    cdef int* numbered  # Index + 1.
    cdef Py_ssize_t count, allocated, numbered_count, prune_at
    cdef readonly list names
    cdef list memos, digests, unused
    cdef dict indexes
    cdef set holding  # The streams that may have memos.

    cdef Py_ssize_t index_of(self, object name, int64_t first_live) except -1
    cdef Py_ssize_t _create(self, object name) except -1
    cdef int _register(self, object name, Py_ssize_t index) except -1
    cdef int _prune(self, int64_t first_live) except -1
    cdef int make_room_for(self, Layout layout) except -1
    cdef void change_layout(self, Layout layout, bint compares_alike) noexcept
    cdef tuple _saved(self, Py_ssize_t index)
    cdef bytes digest(self, Py_ssize_t index)
    cdef list new_memos(self, Py_ssize_t index)
    cdef int raise_floor(self, Heap heap) except -1
    cdef void count_evicted(self, const char* words, int64_t count) noexcept
    cdef void end_abandoned(self, int64_t first_live) noexcept
    cdef void forget_since(self, int64_t row) noexcept


cdef object checked_name(object name, str role)
