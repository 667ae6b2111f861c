"""A value per row that may change, in a ring, with a record of what the journal has not seen."""

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.string cimport memcpy, memset

from replaydb._kernels.native cimport copy, load32, lowest_bit

from replaydb.errors import CorruptionError

cnp.import_array()


cdef SideColumn new_side_column(Arena arena, Py_ssize_t width, int64_t slots):
    cdef SideColumn column = SideColumn.__new__(SideColumn)
    column.width, column.slots = width, slots
    column.values = arena.side_block(slots * width) if width <= 8 else arena.mutable_block(slots * width)
    column.changed = arena.side_block((slots + 63) // 64 * 8)
    return column


cdef void copy_ring(
    char* target, int64_t target_slots, const char* source, int64_t source_slots,
    Py_ssize_t width, int64_t first, int64_t end,
) noexcept nogil:
    cdef int64_t run, to, at
    while first < end:
        to, at = slot_of(first, target_slots), slot_of(first, source_slots)
        run = min(end - first, target_slots - to, source_slots - at)
        memcpy(target + to * width, source + at * width, run * width)
        first += run


@cython.final
cdef class SideColumn:
    cdef SideColumn resized(self, Arena arena, int64_t slots, int64_t first, int64_t end):
        cdef SideColumn other = new_side_column(arena, self.width, slots)
        cdef int64_t row, slot
        other.saved_end = self.saved_end
        copy_ring(other.values.data, slots, self.values.data, self.slots, self.width, first, end)
        for row in range(first, min(end, self.saved_end) if self.any_changed else first):
            slot = slot_of(row, self.slots)
            if (<uint64_t*>self.changed.data)[slot >> 6] >> (slot & 63) & 1:
                note_change(other, row)
        return other

    def unsaved_from(self, int64_t first):
        """The first live row that the journal has no value for."""
        return max(first, self.saved_end)

    def changed_rows(self, int64_t first):
        """The live rows changed since `mark_saved`, other than new ones, in order."""
        cdef uint64_t* words = <uint64_t*>self.changed.data
        cdef Py_ssize_t i, changed = 0, found = 0, count = self.changed.size // 8 if self.any_changed else 0
        cdef uint64_t word
        cdef int64_t row, to_wrap = self.slots - slot_of(first, self.slots)
        if count == 0:
            return np.empty(0, np.int64)
        for i in range(count):
            word = words[i]
            while word:
                changed += 1
                word &= word - 1
        cdef cnp.ndarray rows = np.empty(changed, np.int64)
        for i in range(count):
            word = words[i]
            while word:
                row = first + slot_of(i * 64 + lowest_bit(word) + to_wrap, self.slots)
                (<int64_t*>cnp.PyArray_DATA(rows))[found] = row
                found += row < self.saved_end
                word &= word - 1
        return np.sort(rows[:found], kind="stable")

    def take(self, rows):
        ring = np.frombuffer(self.values, f"V{self.width}")
        return ring.take(rows % self.slots).view(np.uint8)

    def fill(self, bytes record not None, int64_t first, int64_t end):
        """Gives these rows one value, of which the journal need not hear."""
        cdef int64_t row
        if len(record) != self.width:
            raise ValueError("the value does not fit the column")
        for row in range(first, end if any(record) else first):  # Zeros would only take up pages.
            copy(cell(self, row), record, self.width)
        self.saved_end = end

    def mark_saved(self, int64_t end):
        if self.any_changed:
            memset(self.changed.data, 0, self.changed.size)
        self.saved_end, self.any_changed = end, False

    def restore(self, int64_t base, offsets, values, int64_t first, int64_t end):
        """Sets the live ones of the rows `base + offsets`; with no offsets, of a run from `base`."""
        cdef Py_buffer source
        cdef Py_ssize_t count
        cdef bytes listed = None if offsets is None else bytes(offsets)
        cdef char* listed_data = NULL if listed is None else <char*>listed
        PyObject_GetBuffer(values, &source, PyBUF_SIMPLE)
        try:
            count = source.len // self.width
            if not 0 <= base < 1 << 62 or (listed is not None and len(listed) != 4 * count):
                raise CorruptionError("a journal entry is malformed")
            self.set_rows(base, listed_data, <char*>source.buf, count, first, end)
        finally:
            PyBuffer_Release(&source)

    cdef void set_rows(
        self, int64_t base, const char* offsets, const char* values, Py_ssize_t count, int64_t first, int64_t end
    ) noexcept:
        cdef Py_ssize_t i
        cdef int64_t row
        for i in range(count):
            row = base + (i if offsets == NULL else load32(offsets + 4 * i))
            if first <= row < end:
                copy(cell(self, row), values + i * self.width, self.width)
