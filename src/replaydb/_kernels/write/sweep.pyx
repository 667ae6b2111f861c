"""Closes a partition's holes, by appending its live rows again and moving `first` up to them.

Rows keep their order and their ids, and stored bytes are copied as they are. First their room is taken, past the
ends of the logs, which can fail but touches no page. Then they move, and each block is freed as it empties.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from replaydb._kernels.arrays cimport int64s, vector
from replaydb._kernels.codecs.codec cimport CODEC_BITS, HEADER, has_key
from replaydb._kernels.index.links cimport StepCursor, next_step
from replaydb._kernels.index.origins cimport place_from
from replaydb._kernels.memory.layout cimport FIXED, Column, align8
from replaydb._kernels.memory.log cimport Extent, Log, append, drop_before, extent_of, find, search
from replaydb._kernels.memory.side cimport SideColumn, cell, new_side_column
from replaydb._kernels.native cimport GAP, STEP_BITS, copy, load32, load64, store32, store64
from replaydb._kernels.table.partition cimport NEXT_LOST, Origin, is_hole, item, live_rows, mutable_cell, origin_at
from replaydb._kernels.table.streams cimport Streams
from replaydb._kernels.table.tree cimport FAN, Tree, new_tree

from replaydb.errors import CorruptionError

cnp.import_array()


cdef struct Trail:
    int64_t last  # The new place of a stream's latest live row, or -1.
    int64_t given  # The number of the row before which the queue gives none.
    int64_t broken  # A hole has come since.


cdef struct Cursor:
    char* at
    int64_t left


cdef inline char* next_record(Log log, Cursor* cursor, int64_t offset, int64_t size) noexcept:
    """For consecutive records that are known to be there."""
    cdef const Extent* extent
    if cursor.left < size:
        extent = search(log.extents, log.count, offset)
        cursor[0] = Cursor(extent.data + (offset - extent.start), extent.end - offset)
    cursor[0] = Cursor(cursor.at + size, cursor.left - size)
    return cursor.at - size


cdef inline void free_before(Log log, int64_t offset) noexcept:
    """Files wait: they take no memory, and closing one can run Python code while rows are on their way."""
    if not log.arena.has_files:
        drop_before(log, offset)


cdef inline const char* record_at(Partition partition, int64_t place) except NULL:
    cdef int64_t width = partition.layout.width
    if partition.rows.guarded:  # Or damage would get a fresh checksum.
        return partition.rows.checked(place * width, width)
    cdef const Extent* extent = extent_of(<void*>partition.rows, place * width, width)
    return extent.data + (place * width - extent.start)


cdef inline int64_t blob_of(Partition partition, int64_t place, const char* record, Column column, int frame) noexcept:
    if column.kind != FIXED and column.mutable_offset >= 0:
        return load64(mutable_cell(partition, column, place))
    return load64(record) + 8 * <int64_t>load32(record + column.offset + 4 * frame)


cdef inline int64_t blob_bytes(Log heap, int64_t offset) except -1:
    return HEADER + align8(load32(heap.checked(offset, HEADER)))


cdef inline int64_t words_to_key(const char* blob) noexcept:
    """0 for a blob that needs no key frame."""
    cdef uint32_t kind = load32(blob + 4)
    return kind >> CODEC_BITS if has_key(kind & ((1 << CODEC_BITS) - 1)) else 0


cdef list heap_columns(Partition partition):
    return partition.layout.heap_current + partition.layout.heap_following


cdef int64_t heap_bytes(Partition partition, int64_t place) except -1:
    """Of a row whose values are its own."""
    cdef const char* record = record_at(partition, place)
    return sum([
        blob_bytes(partition.heap.log, blob_of(partition, place, record, column, 0))
        for column in heap_columns(partition)
    ])


cdef Py_ssize_t keep_distinct(cnp.ndarray array) except -1:
    """Moves them to the front, in order, and counts them. In `np.unique`, a Ctrl-C would be raised and lost."""
    cdef int64_t* values = int64s(array)
    cdef Py_ssize_t i, count = 0
    array.sort()
    for i in range(cnp.PyArray_SIZE(array)):
        if count == 0 or values[i] != values[count - 1]:
            values[count] = values[i]
            count += 1
    return count


@cython.final
cdef class MovedBlobs:
    """Copies the blobs that live rows need, in their order, so that shared frames stay shared."""

    cdef cnp.ndarray old, new  # The offsets. `new` has one more: the end.
    cdef list columns

    cdef int take_room(self, Partition partition) except -1:
        cdef Log heap = partition.heap.log
        cdef Py_ssize_t i, count
        cdef int64_t size
        self.columns = heap_columns(partition)
        self.old = self._needed(partition)
        count = cnp.PyArray_SIZE(self.old)
        self.new = vector(count + 1, cnp.NPY_INT64)
        cdef const int64_t* old = int64s(self.old)
        cdef int64_t* new = int64s(self.new)
        for i in range(count):
            size, new[i] = blob_bytes(heap, old[i]), heap.end
            heap.checked(old[i], size)
            if old[i] + size > new[0]:
                raise CorruptionError("the store is damaged: a value lies outside its heap")
            append(heap, size)
        new[count] = heap.end
        return 0

    cdef void move(self, Log heap) noexcept:
        cdef const int64_t* old = <int64_t*>cnp.PyArray_DATA(self.old)
        cdef const int64_t* new = <int64_t*>cnp.PyArray_DATA(self.new)
        cdef Cursor target = Cursor(NULL, 0)
        cdef Py_ssize_t i
        cdef int64_t size, back
        cdef char* blob
        for i in range(cnp.PyArray_SIZE(self.old)):
            size = new[i + 1] - new[i]
            free_before(heap, old[i])
            blob = next_record(heap, &target, new[i], size)
            memcpy(blob, find(heap, old[i], size), size)
            if words_to_key(blob):
                back = (new[i] - self.moved(old[i] - 8 * words_to_key(blob))) // 8
                store32(blob + 4, back << CODEC_BITS | load32(blob + 4) & ((1 << CODEC_BITS) - 1))

    cdef cnp.ndarray _needed(self, Partition partition):
        cdef Column column
        cdef Py_ssize_t k, frame, count = 0, frames = sum([column.frames for column in self.columns])
        cdef cnp.ndarray found = vector(live_rows(partition) * frames, cnp.NPY_INT64)
        cdef int64_t* offsets = int64s(found)
        cdef int64_t place
        for place in range(partition.first, partition.end):
            if is_hole(partition, place):
                continue
            record = record_at(partition, place)
            for column in self.columns:
                for frame in range(column.frames):
                    offsets[count] = blob_of(partition, place, record, column, frame)
                    count += 1
                    if not partition.heap.log.start <= <int64_t>load64(record) <= offsets[count - 1]:
                        raise CorruptionError("the store is damaged: a value lies outside its heap")
        count = keep_distinct(found)
        cdef cnp.ndarray with_keys = vector(2 * count, cnp.NPY_INT64)
        cdef int64_t* pairs = int64s(with_keys)
        for k in range(count):
            pairs[2 * k] = offsets[k] - 8 * words_to_key(partition.heap.log.checked(offsets[k], HEADER))
            pairs[2 * k + 1] = offsets[k]
        return with_keys[: keep_distinct(with_keys)]

    cdef int64_t moved(self, int64_t offset) noexcept:
        """The new offset of the first blob at or after an old one."""
        cdef const int64_t* old = <int64_t*>cnp.PyArray_DATA(self.old)
        cdef Py_ssize_t middle, low = 0, high = cnp.PyArray_SIZE(self.old)
        while low < high:
            middle = (low + high) // 2
            if old[middle] < offset:
                low = middle + 1
            else:
                high = middle
        return (<int64_t*>cnp.PyArray_DATA(self.new))[low]

    cdef void repoint(
        self, Partition partition, int64_t place, const char* old, char* record, list groups, int64_t new_place
    ) noexcept:
        cdef int64_t offset, floor = self.moved(load64(old))
        cdef Column column
        cdef int frame
        store64(record, floor)
        for column in self.columns:
            for frame in range(column.frames):
                offset = self.moved(blob_of(partition, place, old, column, frame))
                if column.kind != FIXED and column.mutable_offset >= 0:
                    store64(cell(<SideColumn>item(groups, column.group), new_place) + column.mutable_offset, offset)
                    offset = floor  # Nothing reads the value that the row was added with.
                store32(record + column.offset + 4 * frame, (offset - floor) // 8)


cdef int sweep(Partition partition) except -1:
    cdef int64_t end = partition.end, live = live_rows(partition), heap_end = partition.heap.log.end
    cdef int64_t slots = FAN, ring_slots = live + live * 9 // 32 + FAN
    cdef Py_ssize_t stream
    cdef Streams streams = partition.streams
    cdef cnp.ndarray trails_held = vector(3 * streams.count, cnp.NPY_INT64)
    cdef Trail* trails = <Trail*>int64s(trails_held)
    cdef MovedBlobs blobs = None
    cdef SideColumn priorities = None
    cdef Tree masses = None, peaks = None
    while slots < live + live // 4:  # As many as it will need before the next sweep.
        slots *= 2
    for stream in range(streams.count):
        trails[stream] = Trail(-1, number_from(partition, streams.progress[stream].given), False)
    partition.victims = None  # Before the new rings take their memory.
    cdef SideColumn origins = new_side_column(partition.arena, sizeof(Origin), ring_slots)
    cdef list groups = [
        new_side_column(partition.arena, width, ring_slots) if width else None
        for width in partition.layout.group_widths
    ]
    if partition.priorities is not None:
        priorities = new_side_column(partition.arena, sizeof(double), slots)
        peaks, masses = new_tree(partition.arena, slots, priorities.values, True), new_tree(partition.arena, slots, None, False)
    try:
        if partition.layout.has_heap:
            blobs = MovedBlobs.__new__(MovedBlobs)
            blobs.take_room(partition)
        partition.rows.read(partition.first * partition.layout.width, end * partition.layout.width)  # Checks them.
        copy_all_but_records(partition, trails, origins, groups, peaks, masses)
    except BaseException:
        partition.rows.truncate(end * partition.layout.width)
        partition.steps.truncate(end * 4)
        partition.heap.log.truncate(heap_end)
        raise

    if blobs is not None:
        blobs.move(partition.heap.log)
    move_records(partition, blobs, groups)
    partition.first, partition.end, partition.holes, partition.hole_bytes = end, end + live, 0, 0
    partition.origins, partition.groups = origins, groups
    partition.ring_slots, partition.lap = ring_slots, end - end % ring_slots
    partition.priorities, partition.peaks, partition.masses, partition.slots = priorities, peaks, masses, slots
    partition.links = partition.episodes = None
    partition.forget_starts()
    partition.heap.take_back(partition.heap.log.end, partition.heap.log.end)  # New rows share no frame with these.
    for stream in range(streams.count):
        streams.states[stream].last = trails[stream].last if trails[stream].last >= 0 else min(streams.states[stream].last, end - 1)
        streams.states[stream].changed = True
        streams.courses[stream].placed = trails[stream].last
        streams.courses[stream].lost |= trails[stream].broken
        streams.progress[stream].given = place_from(partition, trails[stream].given)
    return 0


cdef inline int64_t number_from(Partition partition, int64_t place) noexcept:
    return partition.numbered if place >= partition.end else origin_at(partition, max(place, partition.first)).number


cdef void move_records(Partition partition, MovedBlobs blobs, list groups) noexcept:
    cdef int64_t place, new = partition.end, width = partition.layout.width
    cdef Cursor source = Cursor(NULL, 0), target = source
    cdef char* record
    for place in range(partition.first, partition.end):
        if source.left < width:
            free_before(partition.rows, place * width)
        old = next_record(partition.rows, &source, place * width, width)
        if not is_hole(partition, place):
            record = next_record(partition.rows, &target, new * width, width)
            copy(record, old, width)
            if blobs is not None:
                blobs.repoint(partition, place, old, record, groups, new)
            new += 1


cdef int copy_all_but_records(
    Partition partition, Trail* trails, SideColumn origins, list groups, Tree peaks, Tree masses
) except -1:
    cdef int64_t place, word, new = partition.end
    cdef Py_ssize_t k, width = partition.layout.width
    cdef StepCursor cursor = StepCursor(NULL, 0)
    cdef const Origin* origin
    cdef Trail* trail
    for place in range(partition.first, partition.end):
        word, origin = next_step(partition, &cursor, place), origin_at(partition, place)
        trail = trails + (word >> STEP_BITS)
        if is_hole(partition, place):
            if trail.last >= 0 and not trail.broken and (<Origin*>cell(origins, trail.last)).episode == origin.episode:
                (<Origin*>cell(origins, trail.last)).step |= NEXT_LOST
            trail.broken = True
            continue
        append(partition.rows, width)
        store32(append(partition.steps, 4), word | GAP * trail.broken)
        (<Origin*>cell(origins, new))[0] = origin[0]
        for k in range(len(groups) if partition.layout.mutable_width else 0):
            if groups[k] is not None:
                copy(cell(<SideColumn>groups[k], new), cell(<SideColumn>partition.groups[k], place), (<SideColumn>groups[k]).width)
        if peaks is not None:
            peaks.levels[0][new & (peaks.slots - 1)] = partition.peaks.levels[0][place & (partition.slots - 1)]
            masses.levels[0][new & (peaks.slots - 1)] = partition.masses.levels[0][place & (partition.slots - 1)]
        trail.last, trail.broken, new = new, False, new + 1
    if peaks is not None:
        peaks.rebuild()
        masses.rebuild()
    return 0
