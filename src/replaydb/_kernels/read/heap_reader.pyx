"""Reads large, stacked, compressed and variable values back from the heaps.

A batch is read in stages, so that each can work on all of it at once: find the blobs (asking the disk
for them together), inflate each distinct one, then assemble the rows without the GIL.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_READ, PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint32_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from replaydb._kernels.codecs.codec cimport (
    CODEC_BITS,
    FRAME,
    FRAME_KEYED,
    HEADER,
    IDENTITY_BYTES,
    MAX_VALUE,
    RAW,
    SPARSE,
    ZSTD,
    ZSTD_KEYED,
    ZSTD_PLANES,
    from_planes,
    has_key,
    join_colours,
    join_frames,
    patch_sparse,
)
from replaydb._platform.helpers cimport alert_helpers, prepare_helpers, run_with_help, take
from replaydb._kernels.memory.layout cimport FIXED, MAX_DIMS, OBJECT, Column, align8
from replaydb._kernels.memory.log cimport Log, find
from replaydb._kernels.memory.arena cimport grow, read_ahead
from replaydb._kernels.native cimport load32, load64, prefetch, row_of
from replaydb._kernels.table.partition cimport Partition, mutable_cell
from replaydb._kernels.table.table cimport holder

from replaydb._images.frame import Frame
from replaydb._kernels.codecs.inflate import inflate_all
from replaydb._kernels.gil import kept_below
from replaydb._platform.processes import usable_threads
from replaydb.errors import CorruptionError

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_Empty(int ndim, const cnp.npy_intp* shape, cnp.dtype dtype, int fortran)

prepare_helpers()

cdef enum:
    BYTES_PER_THREAD = 768 << 10  # Less is done before a sleeping thread has woken.
    BYTES_PER_TURN = 64 << 10
    RELEASE_GIL_BYTES = 64 << 10
    TWIN_REACH = 16
    VARIES = -1  # As a frame size.
    LOSSY = -2


cdef struct Blob:
    void* log  # NULL for padding, and for a twin.
    Py_ssize_t twin  # How far back the same frame came before, or 0.
    const char* decoded  # Where the frame has been written, if it lies there in one piece.
    int64_t offset
    const char* data
    Py_ssize_t size, frame_size  # The latter may be VARIES or LOSSY.
    int codec
    uint32_t argument


cdef struct Part:
    char* data
    Py_ssize_t first_blob, frames, frame_size, outer


cdef object damaged(str what):
    return CorruptionError(f"the store is damaged: {what}. `replaydb repair` copies what is intact")


cdef int read_heap_columns(
    Table table, list columns, list results, const int64_t* ids, const Span* records, Py_ssize_t count,
    bint check,
) except -1:
    cdef Reading reading = Reading.__new__(Reading)
    cdef Column column
    cdef Py_ssize_t position = 0
    reading.plan(columns, results, count)
    if reading.helpers:
        alert_helpers(reading.helpers)
    reading.locate(table, columns, ids, records)
    reading.load(reading.blobs, table.arena.has_files, check)
    if reading.locate_keys():
        reading.load(reading.keys, table.arena.has_files, check)
    reading.inflate()
    if reading.row_bytes:
        reading.assemble()
    for column, result in zip(columns, results):
        if column.kind != FIXED:
            reading.build_values(column, position, result)
        elif column.coder is not None:
            reading.build_frames(column, position, result)
        position += column.frames
    return 0


cdef inline void find_twin(Blob* blob, Py_ssize_t reach) noexcept:
    """obs and next_obs share most of their frames, which need decoding only once."""
    cdef Py_ssize_t back
    cdef const Blob* other
    for back in range(1, reach + 1):
        other = blob - back
        if other.offset == blob.offset and other.log == blob.log and other.frame_size == blob.frame_size:
            blob.log, blob.twin = NULL, back
            return


cdef inline bint suits_its_field(const Blob* blob) noexcept:
    if blob.frame_size == LOSSY:
        return FRAME <= blob.codec <= FRAME_KEYED and blob.size >= IDENTITY_BYTES
    return blob.codec <= ZSTD_KEYED and not (blob.codec == RAW and 0 <= blob.frame_size != blob.size)


cdef inline void ask_for(const char* data, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t at
    for at in range(0, min(size, 1024), 64):
        prefetch(data + at)


@cython.final
cdef class Reading:
    cdef Blob* blobs  # `per_row` for each row.
    cdef Blob* keys  # The key frame of each blob that has one.
    cdef Span* spans
    cdef Part* parts
    cdef Py_ssize_t rows, per_row, total, part_count, row_bytes, scratch_bytes, next_row
    cdef int helpers
    cdef bint found_damage
    cdef dict frames  # Lossy ones by address, so that each is decoded once.
    cdef list kept  # What inflated blobs point into.

    def __dealloc__(self):
        free(self.blobs)
        free(self.spans)
        free(self.parts)

    cdef int plan(self, list columns, list results, Py_ssize_t rows) except -1:
        cdef Column column
        grow(&self.parts, 0, len(columns) * sizeof(Part))
        for column, result in zip(columns, results):
            if column.kind == FIXED and column.coder is None:
                self.parts[self.part_count] = Part(
                    cnp.PyArray_BYTES(result), self.per_row, column.frames, column.frame_size, column.outer
                )
                self.part_count += 1
                self.row_bytes += column.size
                if column.outer > 1:
                    self.scratch_bytes = max(self.scratch_bytes, column.size)
            self.per_row += column.frames
        self.rows, self.total = rows, rows * self.per_row
        if rows > 1 and rows * self.row_bytes >= 2 * BYTES_PER_THREAD:
            self.helpers = min(rows * self.row_bytes // BYTES_PER_THREAD, rows, <Py_ssize_t>usable_threads()) - 1
        grow(&self.blobs, 0, 2 * self.total * sizeof(Blob))
        grow(&self.spans, 0, self.total * sizeof(Span))
        self.keys = self.blobs + self.total
        return 0

    cdef int locate(self, Table table, list columns, const int64_t* ids, const Span* records) except -1:
        cdef Py_ssize_t i, frame
        cdef Blob* blob = self.blobs
        cdef Column column
        cdef Partition partition
        cdef const char* record
        for i in range(self.rows):
            record = records[i].data
            if record == NULL:
                blob += self.per_row
                continue
            partition = <Partition>holder(table, ids[i])
            for column in columns:
                for frame in range(column.frames):
                    blob.log = <void*>partition.heap.log
                    if column.mutable_offset >= 0:
                        blob.offset = load64(mutable_cell(partition, column, row_of(ids[i])))
                    else:
                        blob.offset = load64(record) + 8 * <int64_t>load32(record + column.offset + 4 * frame)
                    blob.frame_size = column.frame_size if column.kind == FIXED else VARIES
                    if column.coder is not None:
                        blob.frame_size = LOSSY
                    blob.size = 0 if column.compress or column.kind != FIXED else column.frame_size
                    if blob.frame_size >= 0:
                        find_twin(blob, min(blob - (self.blobs + i * self.per_row), TWIN_REACH))
                    blob += 1
        return 0

    cdef int load(self, Blob* blobs, bint may_be_cold, bint check) except -1:
        """Reads the headers. On entry a blob's size is its known length, or 0."""
        cdef Py_ssize_t i
        cdef Blob* blob
        cdef bint must_check, more_to_read = False
        for i in range(self.total):
            blob = blobs + i
            self.spans[i] = Span(NULL, 0)
            if blob.log != NULL:
                blob.data = find(<Log>blob.log, blob.offset, HEADER + blob.size)
                if blob.data == NULL:
                    (<Log>blob.log).checked(blob.offset, HEADER + blob.size)
                prefetch(blob.data)
                self.spans[i] = Span(blob.data, HEADER + blob.size)
        if may_be_cold:
            read_ahead(self.spans, self.total)
        for i in range(self.total):
            blob = blobs + i
            if blob.log == NULL:
                continue
            more_to_read |= load32(blob.data) > blob.size + 2048
            blob.size = load32(blob.data)
            blob.codec = load32(blob.data + 4) & ((1 << CODEC_BITS) - 1)
            blob.argument = load32(blob.data + 4) >> CODEC_BITS
            must_check = check and (<Log>blob.log).guarded
            if must_check or find(<Log>blob.log, blob.offset, HEADER + blob.size) == NULL:
                (<Log>blob.log).checked(blob.offset, HEADER + blob.size)
            blob.data += HEADER
            self.spans[i] = Span(blob.data, blob.size)
            if not suits_its_field(blob):
                raise damaged("a value has an unknown codec or the wrong length")
        if may_be_cold and more_to_read:
            read_ahead(self.spans, self.total)
        return 0

    cdef int locate_keys(self) except -1:
        cdef Py_ssize_t i
        cdef Blob* blob
        cdef bint any_keys = False
        for i in range(self.total):
            blob = self.blobs + i
            if has_key(blob.codec):
                if blob.frame_size == VARIES:
                    raise damaged("a variable value refers to a key frame")
                self.keys[i].log, self.keys[i].frame_size = blob.log, blob.frame_size
                self.keys[i].offset = blob.offset - 8 * <int64_t>blob.argument
                if any_keys and blob.frame_size >= 0:
                    find_twin(self.keys + i, min(i, TWIN_REACH))
                any_keys = True
        return any_keys

    cdef int inflate(self) except -1:
        """Leaves every blob raw, but for the sparse ones, whose keys are raw."""
        cdef Py_ssize_t i
        cdef Blob* blob
        cdef const Blob* key
        cdef list alone = []
        cdef dict by_key = {}
        self.kept = []
        for i in range(2 * self.total):
            blob = self.blobs + i
            if i >= self.total and has_key(blob.codec):
                raise damaged("a key frame refers to another")
            if blob.codec == ZSTD_KEYED:
                by_key.setdefault(i - self.keys[i].twin, []).append(i)
            elif blob.codec == ZSTD or blob.codec == ZSTD_PLANES:
                alone.append(i)
        if alone:
            self._inflate(alone, None)
        for i, keyed in by_key.items():
            key = self.keys + i
            self._inflate(keyed, PyBytes_FromStringAndSize(key.data, key.size))
        return 0

    cdef int _inflate(self, list indexes, bytes key) except -1:
        cdef Py_ssize_t i
        cdef Blob* blob
        cdef Py_buffer view
        cdef dict positions = {}
        cdef list frames = [], sizes = [], order = []
        cdef set restored = set()
        for i in indexes:
            blob = self.blobs + i
            position = positions.setdefault((<uintptr_t>blob.data, blob.frame_size), len(frames))
            if position == len(frames):
                frames.append(PyMemoryView_FromMemory(<char*>blob.data, blob.size, PyBUF_READ))
                sizes.append(blob.frame_size)
            order.append((i, position))
        cdef list inflated = inflate_all(frames, sizes, MAX_VALUE, key)
        self.kept.append(inflated)
        for i, position in order:
            blob = self.blobs + i
            if blob.codec == ZSTD_PLANES and position not in restored:
                inflated[position] = without_planes(inflated[position], blob.argument)
                restored.add(position)
            PyObject_GetBuffer(inflated[position], &view, PyBUF_SIMPLE)
            blob.data, blob.size, blob.codec = <const char*>view.buf, view.len, RAW
            PyBuffer_Release(&view)
            if 0 <= blob.frame_size != blob.size:
                raise damaged("a compressed frame has the wrong length")
        return 0

    cdef int assemble(self) except -1:
        cdef Py_ssize_t size = self.rows * self.row_bytes
        if size < RELEASE_GIL_BYTES:
            assemble_in_turns(<void*>self)
        elif size < kept_below.get():
            run_with_help(assemble_in_turns, <void*>self, self.helpers)
        else:
            with nogil:
                run_with_help(assemble_in_turns, <void*>self, self.helpers)
        if self.next_row < self.rows:
            raise MemoryError
        if self.found_damage:
            raise damaged("a frame's differences lie outside it")
        return 0

    cdef void take_turns(self) noexcept nogil:
        cdef Py_ssize_t start, turn = BYTES_PER_TURN // self.row_bytes + 1
        cdef char* scratch = <char*>malloc(self.scratch_bytes + 1)
        while scratch != NULL:
            start = take(&self.next_row, turn)
            if start >= self.rows:
                break
            if not self._assemble(start, min(start + turn, self.rows), scratch):
                self.found_damage = True
        free(scratch)

    cdef bint _assemble(self, Py_ssize_t start, Py_ssize_t stop, char* scratch) noexcept nogil:
        cdef Py_ssize_t row, k, frame, at, size
        cdef const Part* part
        cdef Blob* blob
        cdef const char* key
        cdef char* value
        cdef char* target
        cdef const char* colours[4]
        cdef bint is_colour
        for row in range(start, stop):
            for k in range(self.part_count):
                part = self.parts + k
                size = part.frame_size
                value = part.data + row * part.frames * size
                is_colour = part.outer > 1 and size == 3 * part.outer and 3 <= part.frames <= 4
                for frame in range(part.frames):
                    at = row * self.per_row + part.first_blob + frame
                    if row + 1 < self.rows:
                        self._ask_for(at + self.per_row, part.first_blob + frame)
                    at -= self.blobs[at].twin
                    blob, key = self.blobs + at, self.keys[at - self.keys[at].twin].data
                    target = (scratch if part.outer > 1 else value) + frame * size
                    if is_colour:
                        colours[frame] = target
                    if blob.decoded != NULL:
                        memcpy(target, blob.decoded, size)
                    elif blob.log == NULL:
                        memset(target, 0, size)
                    elif blob.codec == RAW and is_colour:
                        colours[frame] = blob.data
                    elif blob.codec == RAW:
                        memcpy(target, blob.data, size)
                    else:
                        memcpy(target, key, size)
                        if not patch_sparse(target, size, blob.data, blob.size):
                            return False
                    if part.outer == 1:
                        blob.decoded = target
                if is_colour:
                    join_colours(value, colours, part.frames, part.outer)
                elif part.outer > 1:
                    join_frames(value, scratch, part.outer, part.frames, size // part.outer)
        return True

    cdef inline void _ask_for(self, Py_ssize_t at, Py_ssize_t position) noexcept nogil:
        """While a frame is written: the next row's frame in the same position, and a share of its key."""
        cdef Py_ssize_t first = at - position
        cdef const Blob* key = self.keys + first - self.keys[first].twin
        cdef Py_ssize_t share = key.size // self.per_row
        if self.blobs[at].log != NULL:
            ask_for(self.blobs[at].data, self.blobs[at].size)
        if key.log != NULL:
            ask_for(key.data + position * share, share)

    cdef int build_values(self, Column column, Py_ssize_t position, list values) except -1:
        cdef Py_ssize_t row
        cdef const Blob* blob
        for row in range(self.rows):
            blob = self.blobs + row * self.per_row + position
            if column.kind != OBJECT:
                values[row] = ragged_array(column, blob)
            elif blob.log != NULL:
                values[row] = column.decode(PyBytes_FromStringAndSize(blob.data, blob.size))
        return 0

    cdef int build_frames(self, Column column, Py_ssize_t position, list values) except -1:
        cdef Py_ssize_t row, at, first
        if self.frames is None:
            self.frames = {}
        for row in range(self.rows):
            first = row * self.per_row + position
            if self.blobs[first].log != NULL:
                values[row] = tuple([
                    self._frame(column, self.blobs + at, self.keys + at) for at in range(first, first + column.frames)
                ])
        return 0

    cdef object _frame(self, Column column, const Blob* blob, const Blob* key):
        found = self.frames.get((<uintptr_t>blob.data, column.coder.codec))
        if found is None:
            found = self.frames[<uintptr_t>blob.data, column.coder.codec] = Frame(
                column.coder.codec, blob.data[:IDENTITY_BYTES], blob.data[IDENTITY_BYTES:blob.size],
                self._frame(column, key, NULL) if blob.codec == FRAME_KEYED else None,
            )
        return found


cdef void assemble_in_turns(void* reading) noexcept nogil:
    (<Reading>reading).take_turns()


cdef bytes without_planes(object planes, Py_ssize_t stride):
    cdef Py_buffer view
    if stride < 1:
        raise damaged("a frame has no byte planes")
    cdef bytes restored = PyBytes_FromStringAndSize(NULL, len(planes))
    cdef char* target = restored
    PyObject_GetBuffer(planes, &view, PyBUF_SIMPLE)
    with nogil:
        from_planes(target, <const char*>view.buf, view.len, stride)
    PyBuffer_Release(&view)
    return restored


cdef cnp.ndarray ragged_array(Column column, const Blob* blob):
    """The blob holds a u32 for each varying axis, padding to 8 bytes, then the elements."""
    cdef cnp.npy_intp[MAX_DIMS] shape
    cdef Py_ssize_t lead = align8(4 * column.ragged_dims), seen = 0
    cdef double size = column.dtype.itemsize, extent = 1  # Doubles, since the lengths could overflow.
    cdef int axis
    if blob.log != NULL and blob.size < lead:
        raise damaged(f"a value of {column.name!r} has no shape")
    for axis in range(column.ndim):
        shape[axis] = column.shape[axis]
        if shape[axis] < 0:
            shape[axis] = 0 if blob.log == NULL else load32(blob.data + 4 * seen)
            seen += 1
        size *= shape[axis]
        extent *= max(shape[axis], 1)
    if blob.log != NULL and (size != blob.size - lead or extent * column.dtype.itemsize > MAX_VALUE):
        raise damaged(f"a value of {column.name!r} does not match its shape")
    Py_INCREF(column.dtype)  # NumPy takes this reference.
    cdef cnp.ndarray array = PyArray_Empty(column.ndim, shape, column.dtype, 0)
    if size:
        memcpy(cnp.PyArray_DATA(array), blob.data + lead, <size_t>size)
    return array
