"""Stores equal frames once.

Each incoming frame is compared with the frames of its stream's latest value. Nothing is inferred from
episode flags, so no padding or reset convention can make a row read back wrongly.
"""

cimport cython
from cpython.buffer cimport PyBUF_READ
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdlib cimport free
from libc.string cimport memcmp, memcpy

from replaydb._kernels.codecs.codec cimport IDENTITY_BYTES, split_frames
from replaydb._kernels.codecs.compressor cimport Key, store_compressed, store_frame, store_raw
from replaydb._kernels.memory.layout cimport FIXED
from replaydb._kernels.memory.arena cimport grow
from replaydb._kernels.native cimport store32

cdef enum:
    SEARCH_ALL_FRAMES = 8  # In a deeper stack only the likely places are compared.
    GENERATION = 16  # The heap grows by this many times the streams' latest values.


@cython.final
cdef class Memo:
    def __cinit__(self, int frames, bint is_coded):
        self.coded = [None] * (2 * frames) if is_coded else None
        grow(&self.slots, 0, 2 * frames * sizeof(Slot))
        grow(&self.held, 0, 2 * frames * sizeof(int))
        self.frames, self.habit = frames, Habit.__new__(Habit)
        self.shift[1] = 1

    def __dealloc__(self):
        cdef int i
        for i in range(2 * self.frames):
            free(self.slots[i].data)
        free(self.slots)
        free(self.held)

    cdef int64_t oldest(self, int64_t horizon, int64_t lowest) noexcept:
        """The lowest of `lowest` and the offsets, at or past `horizon`, that this stream may reuse."""
        cdef int i
        cdef int64_t offset
        for i in range(self.frames if self.turn else 0):
            offset = self.slots[self.held[i]].stored.oldest
            if offset >= horizon:
                lowest = min(lowest, offset)
        if self.habit.key is not None and self.habit.key.offset >= horizon:
            lowest = min(lowest, self.habit.key.offset)
        return lowest

    cdef int64_t size(self) noexcept:
        if self.coded is None or not self.turn:
            return self.frames * self.slots[self.held[0]].size
        frame = self.coded[self.held[0]]
        return self.frames * len(frame.payload) + (0 if frame.key is None else len(frame.key.payload))

    cdef int feed(self, object digest) except -1:
        cdef int i
        cdef Slot* slot
        for i in range(self.frames if self.turn else 0):
            slot = self.slots + self.held[i]
            digest.update(PyMemoryView_FromMemory(slot.data, slot.size, PyBUF_READ))
        return 0

    cdef int _find(self, const char* frame, Py_ssize_t size, int position, bint is_next) noexcept:
        cdef int i, at, likely = position + self.shift[is_next]
        cdef int* fresh = self.held + self.frames
        cdef int reach = self.frames if self.frames <= SEARCH_ALL_FRAMES else 1
        if self.turn:
            if 0 <= likely < self.frames and holds(self.slots + self.held[likely], frame, size):
                return self.held[likely]
            for at in range(max(position - reach, 0), min(position + reach + 1, self.frames)):
                if at != likely and holds(self.slots + self.held[at], frame, size):
                    if is_next and at != position and -1 <= at - position <= 1:
                        self.shift[1] = at - position
                    return self.held[at]
        for i in range(max(position - reach, 0), position):
            if self.slots[fresh[i]].used > self.turn and holds(self.slots + fresh[i], frame, size):
                return fresh[i]
        return -1


cdef inline bint holds(const Slot* slot, const char* frame, Py_ssize_t size) noexcept:
    return slot.size == size and memcmp(slot.data, frame, size) == 0


@cython.final
cdef class Heap:
    """One partition's large and variable values."""

    def __cinit__(self, Log log not None, int families):
        self.log = log
        self.floor = self.horizon = self.mark = log.end
        self.keys = [None] * families

    cdef int store(self, char* record, Column column, list memos, Value* value, Py_ssize_t row) except -1:
        """Writes one value and its references. Returns whether it differs from the family's latest."""
        cdef const char* data = value.data + row * value.size
        cdef tuple coded = None
        cdef Py_ssize_t size = column.frame_size
        cdef bytes kept
        cdef bint is_stored = self.refused == NULL or not self.refused[row]
        if column.kind != FIXED:
            kept = <bytes?>(<list>value.owner)[row]
            data, size = kept, len(kept)
        elif column.coder is not None:
            coded = <tuple?>(<list>value.owner)[row]
            kept, size = b"".join([frame.identity for frame in coded]), IDENTITY_BYTES
            if len(coded) != column.frames or len(kept) != size * column.frames:
                raise ValueError(f"field {column.name!r} was given frames that are not its own")
            data = kept
        if column.family < 0:
            if is_stored:
                store32(record + column.offset, (self.store_once(column, data, size) - self.floor) // 8)
            return True
        if column.outer > 1 and coded is None:
            kept = PyBytes_FromStringAndSize(NULL, column.size)
            split_frames(kept, data, column.outer, column.frames, size // column.outer)
            data = kept
        if memos[column.family] is None:
            memos[column.family] = Memo(column.frames, coded is not None)

        cdef Memo memo = <Memo>memos[column.family]
        cdef int* fresh = memo.held + memo.frames
        cdef int position, found, unused = 0
        cdef bint differs = memo.turn == 0
        cdef const char* previous
        cdef Slot* slot
        for position in range(memo.frames):
            found = memo._find(data + position * size, size, position, column.is_next)
            if found < 0:
                while memo.slots[unused].used >= max(memo.turn, 1):
                    unused += 1
                found = unused
                slot = memo.slots + found
                if slot.data == NULL or size > slot.allocated:
                    grow(&slot.data, slot.allocated, size)
                    slot.allocated = size
                memcpy(slot.data, data + position * size, size)
                slot.size, slot.stored.oldest, slot.used = size, -1, memo.turn + 1
            fresh[position] = found
            slot = memo.slots + found
            if coded is not None and memo.coded[found] != coded[position]:  # It may have been encoded twice.
                memo.coded[found], slot.stored.oldest = coded[position], -1
            if is_stored and slot.stored.oldest < self.floor:
                if coded is not None:
                    store_frame(&slot.stored, self.log, self.floor, memo.habit, coded[position])
                elif column.compress:
                    previous = memo.slots[memo.held[position]].data if memo.turn else NULL
                    store_compressed(
                        &slot.stored, self.log, self.floor, column, memo.habit,
                        <Key>self.keys[column.family], slot.data, size, previous,
                    )
                    if memo.habit.key is not None and memo.habit.key.offset == slot.stored.offset:
                        self.keys[column.family] = memo.habit.key
                else:
                    slot.stored.offset = slot.stored.oldest = store_raw(self.log, slot.data, size)
            store32(record + column.offset + 4 * position, (slot.stored.offset - self.floor) // 8)
            if not differs and found != memo.held[position]:
                differs = not holds(memo.slots + memo.held[position], slot.data, size)
        memo.turn += 1
        for position in range(memo.frames):
            memo.held[position] = fresh[position]
            memo.slots[fresh[position]].used = memo.turn
        return differs

    cdef int64_t store_once(self, Column column, const char* data, Py_ssize_t size) except -1:
        """Writes a value that nothing else will share."""
        cdef Stored stored
        if not column.compress:
            return store_raw(self.log, data, size)
        store_compressed(
            &stored, self.log, self.log.end, column, Habit.__new__(Habit), None, data, size, NULL
        )
        return stored.offset

    cdef void take_back(self, int64_t end, int64_t floor) noexcept:
        cdef Py_ssize_t family
        self.log.truncate(end)
        self.floor = self.horizon = self.mark = floor
        for family in range(len(self.keys)):
            self.keys[family] = None

    cdef void advance(self, int64_t row, int64_t most_rows) noexcept:
        """Moves the horizon, so that a still image or an idle stream cannot hold evicted bytes for ever."""
        if self.log.end - self.mark > GENERATION * self.held or row - self.mark_row >= most_rows:
            self.horizon, self.horizon_row = self.mark, self.mark_row
            self.mark, self.mark_row = self.log.end, row
