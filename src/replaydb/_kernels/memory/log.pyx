"""An append-only range of bytes, held in extents that may be in memory or in mapped files.

Offsets only rise, and written bytes never change. A record never straddles two extents.
"""

cimport cython
from cpython.ref cimport Py_XDECREF, Py_XINCREF
from libc.stdlib cimport free
from libc.string cimport memcpy, memmove

from replaydb._kernels.memory.arena cimport Block, Piece, grow

from replaydb.errors import CorruptionError


@cython.final
@cython.no_gc
cdef class Log:
    def __cinit__(self, Arena arena not None, int64_t start=0, int64_t end=0):
        if not 0 <= start <= end < 1 << 62:
            raise CorruptionError(f"a log cannot run from offset {start} to {end}")
        self.arena, self.start, self.end = arena, start, end

    def __dealloc__(self):
        cdef Py_ssize_t i
        for i in range(self.count):
            Py_XDECREF(self.extents[i].region)
        free(self.extents)
        free(self.hints)

    def write(self, *parts):
        """Appends byte strings or arrays as one record."""
        cdef Py_ssize_t size = 0
        cdef list views = [memoryview(part).cast("B") for part in parts if len(part)]
        cdef Py_buffer* view
        for part in views:
            size += len(part)
        if size == 0:
            return
        cdef char* target = append(self, size)
        for part in views:
            view = PyMemoryView_GET_BUFFER(part)
            memcpy(target, view.buf, view.len)
            target += view.len

    def drop_before(self, int64_t start):
        drop_before(self, max(self.start, min(start, self.end)))

    def freeze(self):
        """A copy that shares the bytes, for another thread to read while this log moves on."""
        cdef Log frozen = Log(self.arena, self.start, self.end)
        cdef Py_ssize_t i
        frozen._make_room(self.count)
        for i in range(self.count):
            frozen.extents[i] = self.extents[i]
            Py_XINCREF(self.extents[i].region)
        frozen.count, frozen.guarded = self.count, self.guarded
        return frozen

    def read(self, int64_t start, int64_t end):
        """Views that together hold a range, each a whole number of records."""
        cdef list views = []
        cdef Extent* extent = NULL
        cdef Py_ssize_t size, skip
        while start < end:
            size = 1
            if self.count:
                extent = search(self.extents, self.count, start)
                size = max(min(end, extent.end) - start, 1)
            skip = self.checked(start, size) - (<Region>extent.region).data
            views.append(memoryview(<Region>extent.region)[skip : skip + size])
            start += size
        return views

    def place(self, int64_t start, Region region not None):
        """Serves the live bytes from `start` on out of `region`, which holds the same bytes."""
        self.place_part(start, region, 0, region.size)

    def forget(self, int64_t end):
        """Frees the extents up to `end`. Their bytes stay live, as a gap that `place` can fill again."""
        cdef int64_t start = self.start
        drop_before(self, max(start, min(end, self.end)))
        self.start = start

    cdef int place_part(self, int64_t start, Region region, Py_ssize_t skip, Py_ssize_t size) except -1:
        cdef int64_t end = min(start + size, self.end)
        cdef Extent placed = Extent(max(start, self.start), end, NULL, <PyObject*>region)
        if not 0 <= start <= placed.start < end:
            return 0
        placed.data = region.data + skip + (placed.start - start)
        self._make_room(2)

        cdef Py_ssize_t low = 0, high, i, n = 0
        cdef Extent[3] kept
        if self.count:
            low = search(self.extents, self.count, placed.start) - self.extents
            low += self.extents[low].end <= placed.start
        high = low
        while high < self.count and self.extents[high].start < end:
            high += 1
        if low < high and max(self.extents[low].start, self.start) < placed.start:
            kept[n] = self.extents[low]
            kept[n].end = placed.start
            n += 1
        kept[n] = placed
        n += 1
        if low < high and self.extents[high - 1].end > end:
            kept[n] = self.extents[high - 1]
            kept[n].data += end - kept[n].start
            kept[n].start = end
            n += 1
        elif high == self.count:
            self.room = 0

        for i in range(n):
            Py_XINCREF(kept[i].region)
        if low < high:
            replaced = [<object>self.extents[i].region for i in range(low, high)]  # Freed once consistent.
        for i in range(low, high):
            Py_XDECREF(self.extents[i].region)
        memmove(self.extents + low + n, self.extents + high, (self.count - high) * sizeof(Extent))
        memcpy(self.extents + low, kept, n * sizeof(Extent))
        self.count += n - (high - low)
        self.arena.has_files = True
        if type(region) is Piece and (<Piece>region).unchecked is not None:
            self.guarded = True
        return 0

    def gaps(self):
        """The live ranges that no extent holds."""
        cdef int64_t at = self.start
        cdef Py_ssize_t i
        cdef list found = []
        for i in range(self.count):
            if self.extents[i].start > at:
                found.append((at, self.extents[i].start))
            at = self.extents[i].end
        return [*found, (at, self.end)] if at < self.end else found

    cdef int open_block(self, Py_ssize_t needed) except -1:
        cdef Py_ssize_t held = 0, i = self.count
        while i and self.count - i < 256 and type(<object>self.extents[i - 1].region) is Block:
            i -= 1
            held += self.extents[i].end - max(self.extents[i].start, self.start)
        cdef Block block = self.arena.log_block(held, needed)
        self._make_room(1)
        if self.count and self.extents[self.count - 1].start == self.end:  # All of it was given back.
            self.count -= 1
            Py_XDECREF(self.extents[self.count].region)
        Py_XINCREF(<PyObject*>block)
        self.extents[self.count] = Extent(self.end, self.end, block.data, <PyObject*>block)
        self.count += 1
        self.tail, self.room = block.data, block.size
        return 0

    cdef void free_evicted(self) noexcept:
        cdef Py_ssize_t gone = 0
        while gone < self.count and self.extents[gone].end <= self.start:
            Py_XDECREF(self.extents[gone].region)
            gone += 1
        self.count -= gone
        memmove(self.extents, self.extents + gone, self.count * sizeof(Extent))
        if self.count == 0:
            self.room = 0

    cdef void truncate(self, int64_t end) noexcept:
        """Takes back appends that nobody has seen."""
        if end >= self.end:
            return
        while self.count and self.extents[self.count - 1].start >= end:
            self.count -= 1
            Py_XDECREF(self.extents[self.count].region)
        if self.count:
            self.extents[self.count - 1].end = min(end, self.extents[self.count - 1].end)
        self.end, self.room = end, 0

    cdef void give_back(self, int64_t end) noexcept:
        """`truncate`, after which the same room is used again."""
        if end >= self.end:
            return
        cdef Py_ssize_t kept = self.count
        while kept and self.extents[kept - 1].start > end:
            kept -= 1
        if kept == 0 or type(<object>self.extents[kept - 1].region) is not Block:
            self.truncate(end)
            return
        while self.count > kept:
            self.count -= 1
            Py_XDECREF(self.extents[self.count].region)
        cdef Extent* last = self.extents + kept - 1
        self.end = last.end = end
        self.tail = last.data + (end - last.start)
        self.room = (<Block>last.region).data + (<Block>last.region).size - self.tail

    cdef const char* checked(self, int64_t offset, int64_t size) except NULL:
        """Like `find`, but raises, and first checks blocks that opening left unchecked."""
        cdef const char* data = find(self, offset, size)
        if data == NULL:
            raise CorruptionError(
                f"the store is damaged: {size:,} bytes at offset {offset:,} lie outside the data it holds. "
                "`replaydb repair` copies what is intact"
            )
        if self.guarded:
            region = <object>search(self.extents, self.count, offset).region
            if type(region) is Piece:
                (<Piece>region).check(data, size)
        return data

    cdef const Extent* look_up(self, int64_t offset, int64_t size) except NULL:
        if find(self, offset, size) == NULL:
            self.checked(offset, size)
        cdef const Extent* extent = search(self.extents, self.count, offset)
        if self.hints == NULL and self.end - self.start > 1 << 20:
            grow(&self.hints, 0, HINTS * sizeof(uint16_t))
            self.hint_shift = 14
        if self.hints != NULL:
            while (self.end - self.start) >> self.hint_shift >= HINTS:
                self.hint_shift += 1
            self.hints[offset >> self.hint_shift & (HINTS - 1)] = <uint16_t>(extent - self.extents)
        return extent

    cdef int _make_room(self, Py_ssize_t more) except -1:
        cdef Py_ssize_t wanted = self.count + more
        if wanted > self.allocated:
            wanted = max(wanted, 2 * self.allocated)
            grow(&self.extents, self.allocated * sizeof(Extent), wanted * sizeof(Extent))
            self.allocated = wanted
        return 0


cdef extern from "Python.h":
    Py_buffer* PyMemoryView_GET_BUFFER(object view)
