cimport cython
from libc.stdint cimport int64_t

from replaydb._kernels.codecs.compressor cimport Habit, Stored
from replaydb._kernels.memory.layout cimport Column, Layout, Value
from replaydb._kernels.memory.log cimport Log


cdef struct Slot:
    char* data
    Py_ssize_t size, allocated
    Stored stored
    int64_t used  # The `Memo.turn` at which a value last held it.


# A stream's latest value of one family of fields, frame by frame.
@cython.final
cdef class Memo:
    cdef Slot* slots
    cdef int* held  # The slots of the latest value's frames; then room for the next value's.
    cdef int frames
    cdef int64_t turn
    cdef int shift[2]  # Where frames were last found, for x and for next_x.
    cdef Habit habit
    cdef list coded  # Of a lossy field, whose slots hold only identities: each slot's `Frame`.

    cdef int64_t oldest(self, int64_t horizon, int64_t lowest) noexcept
    cdef int64_t size(self) noexcept
    cdef int feed(self, object digest) except -1
    cdef int _find(self, const char* frame, Py_ssize_t size, int position, bint is_next) noexcept


@cython.final
cdef class Heap:
    cdef readonly Log log
    cdef readonly int64_t floor  # No new row refers to anything below this.
    cdef list keys
    cdef const char* refused  # NULL; or for each of a call's rows, whether its values are only to be compared.
    # Time passes in generations. This one began at the mark, and the one before it at the horizon.
    # What lies below the horizon is stored again if a stream still needs it.
    cdef int64_t horizon, horizon_row, mark, mark_row
    cdef int64_t held  # The size of the streams' latest values: what storing them again would cost.

    cdef int store(self, char* record, Column column, list memos, Value* value, Py_ssize_t row) except -1
    cdef int64_t store_once(self, Column column, const char* data, Py_ssize_t size) except -1
    cdef void take_back(self, int64_t end, int64_t floor) noexcept
    cdef void advance(self, int64_t row, int64_t most_rows) noexcept
