cimport cython
from libc.stdint cimport int64_t, uint64_t

from replaydb._kernels.memory.arena cimport Arena, Block


@cython.final
cdef class SideColumn:
    cdef Block values, changed
    cdef readonly Py_ssize_t width
    cdef int64_t slots, saved_end
    cdef bint any_changed

    cdef SideColumn resized(self, Arena arena, int64_t slots, int64_t first, int64_t end)
    cdef void set_rows(
        self, int64_t base, const char* offsets, const char* values, Py_ssize_t count, int64_t first, int64_t end
    ) noexcept


cdef SideColumn new_side_column(Arena arena, Py_ssize_t width, int64_t slots)
cdef void copy_ring(
    char* target, int64_t target_slots, const char* source, int64_t source_slots,
    Py_ssize_t width, int64_t first, int64_t end,
) noexcept nogil


cdef inline int64_t slot_of(int64_t row, int64_t slots) noexcept nogil:
    return row % slots if slots & (slots - 1) else row & (slots - 1)


cdef inline char* cell(SideColumn column, int64_t row) noexcept:
    return column.values.data + slot_of(row, column.slots) * column.width


cdef inline void note_change(SideColumn column, int64_t row) noexcept:
    cdef int64_t slot = slot_of(row, column.slots)
    if row < column.saved_end:
        (<uint64_t*>column.changed.data)[slot >> 6] |= <uint64_t>1 << (slot & 63)
        column.any_changed = True
