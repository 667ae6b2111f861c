cimport cython
from libc.stdint cimport int64_t, uint64_t

from .memory cimport Arena, Block


@cython.final
cdef class SideColumn:
    cdef Block values, changed
    cdef readonly Py_ssize_t width
    cdef int64_t mask, saved_end
    cdef bint any_changed

    cdef SideColumn resized(self, Arena arena, int64_t slots, int64_t first, int64_t end)


cdef SideColumn new_side_column(Arena arena, Py_ssize_t width, int64_t slots)
cdef void copy_ring(
    char* target, int64_t target_mask, const char* source, int64_t source_mask,
    Py_ssize_t width, int64_t first, int64_t end,
) noexcept nogil


cdef inline char* cell(SideColumn column, int64_t row) noexcept:
    return column.values.data + (row & column.mask) * column.width


cdef inline void note_change(SideColumn column, int64_t row) noexcept:
    if row < column.saved_end:
        (<uint64_t*>column.changed.data)[(row & column.mask) >> 6] |= <uint64_t>1 << (row & column.mask & 63)
        column.any_changed = True
