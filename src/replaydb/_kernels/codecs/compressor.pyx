"""Chooses a codec for each frame from the data, and writes it to the heap.

Frames that mostly repeat an earlier one (games, fixed cameras) are stored as a difference from a key
frame. Others go to Zstandard, and what does not shrink stays raw.
"""

import threading

import zstandard

cimport cython
from cpython.buffer cimport PyBUF_READ
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.string cimport memcpy

from replaydb._kernels.codecs.codec cimport (
    CODEC_BITS,
    FRAME,
    FRAME_KEYED,
    HEADER,
    MAX_ARGUMENT,
    RAW,
    SPARSE,
    ZSTD,
    ZSTD_KEYED,
    ZSTD_PLANES,
    encode_sparse,
    to_planes,
)
from replaydb._kernels.memory.layout cimport FIXED, align8
from replaydb._kernels.memory.log cimport append
from replaydb._kernels.native cimport store32, store64

cdef enum:
    SMALL = 2  # `Column.compress` for "small"; 1 is True.
    SMALL_LEVEL = 6
    TRIAL_INTERVAL = 32  # Frames between comparisons of the Zstandard variants.
    SMALLEST_KEYED = 256

cdef object per_thread = threading.local()


@cython.final
cdef class Key:
    pass


@cython.final
cdef class Habit:
    """What one stream has learnt about compressing one family of frames: its key frame, and its best codec."""


cdef int64_t store_blob(Log heap, int codec, int64_t argument, const char* data, Py_ssize_t size) except -1:
    cdef int64_t offset = heap.end
    cdef Py_ssize_t padded = HEADER + align8(size)
    cdef char* blob = append(heap, padded)
    store64(blob + padded - 8, 0)
    store32(blob, size)
    store32(blob + 4, argument << CODEC_BITS | codec)
    memcpy(blob + HEADER, data, size)
    return offset


cdef int64_t store_raw(Log heap, const char* data, Py_ssize_t size) except -1:
    return store_blob(heap, RAW, 0, data, size)


cdef bytes deflate(Column column, const char* data, Py_ssize_t size):
    cdef int level = SMALL_LEVEL if column.compress == SMALL else 1
    cdef dict compressors = per_thread.__dict__
    if level not in compressors:
        compressors[level] = zstandard.ZstdCompressor(level=level)
    return compressors[level].compress(PyMemoryView_FromMemory(<char*>data, size, PyBUF_READ))


cdef bytes deflate_with_key(const char* frame, Py_ssize_t size, bytes key):
    """Keeping a compressor for each stream's key would be quicker, but takes more memory than it saves."""
    dictionary = zstandard.ZstdCompressionDict(key, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
    dictionary.precompute_compress(level=SMALL_LEVEL)
    compressor = zstandard.ZstdCompressor(dict_data=dictionary)
    return compressor.compress(PyMemoryView_FromMemory(<char*>frame, size, PyBUF_READ))


cdef int64_t store_alone(Log heap, Column column, Habit habit, const char* frame, Py_ssize_t size) except -1:
    """Writes a frame that needs no other."""
    if column.quick:
        return store_raw(heap, frame, size)
    cdef bint trial = habit.until_trial <= 0
    cdef bytes planes, packed, best = None
    cdef Py_ssize_t best_size = size - size // 32  # A smaller gain is not worth decoding.
    cdef int codec = RAW
    if trial or habit.codec == ZSTD:
        packed = deflate(column, frame, size)
        if len(packed) < best_size:
            codec, best, best_size = ZSTD, packed, len(packed) - len(packed) // 16
    if trial or habit.codec == ZSTD_PLANES:
        planes = PyBytes_FromStringAndSize(NULL, size)
        to_planes(planes, frame, size, column.pixel_size)
        packed = deflate(column, planes, size)
        if len(packed) < best_size:
            codec, best = ZSTD_PLANES, packed
    habit.until_trial = TRIAL_INTERVAL if trial else habit.until_trial - 1
    habit.codec = codec
    if codec == RAW:
        return store_raw(heap, frame, size)
    return store_blob(heap, codec, column.pixel_size if codec == ZSTD_PLANES else 0, best, len(best))


cdef inline bint reachable(Key key, Log heap, int64_t floor) noexcept:
    return key is not None and key.offset >= floor and (heap.end - key.offset) // 8 <= MAX_ARGUMENT


cdef int store_frame(Stored* stored, Log heap, int64_t floor, Habit habit, object frame) except -1:
    """Writes a lossy field's frame as it is, after its key unless that is the stream's latest."""
    key = frame if frame.key is None else frame.key
    cdef bytes data = <bytes?>frame.identity + <bytes?>frame.payload
    cdef Key held = habit.key
    if not (reachable(held, heap, floor) and held.identity == key.identity and held.frame == key.payload):
        habit.key, held = None, Key.__new__(Key)
        held.identity, held.frame = key.identity, key.payload
        whole = data if key is frame else held.identity + held.frame
        held.offset = store_blob(heap, FRAME, 0, <bytes>whole, len(whole))
        habit.key = held
    stored.offset = stored.oldest = held.offset
    if key is not frame:
        stored.offset = store_blob(heap, FRAME_KEYED, (heap.end - held.offset) // 8, data, len(data))
    return 0


cdef int store_compressed(
    Stored* stored, Log heap, int64_t floor, Column column, Habit habit, Key borrowed,
    const char* frame, Py_ssize_t size, const char* previous,
) except -1:
    """`borrowed` is another stream's key, to start from. `previous` is this stream's last frame, or NULL."""
    cdef Py_ssize_t length, budget = size // 3
    cdef bytes work
    cdef bint keep_key = False
    stored.offset = stored.oldest = heap.end
    if column.kind != FIXED or size < SMALLEST_KEYED:
        store_alone(heap, column, habit, frame, size)
        return 0

    work = PyBytes_FromStringAndSize(NULL, size)
    if not reachable(habit.key, heap, floor):
        habit.key = None
        if previous == NULL and reachable(borrowed, heap, floor):
            habit.key, habit.spent, habit.uses, habit.recent = borrowed, 0, 0, 0
    length = -1 if habit.key is None else encode_sparse(work, frame, habit.key.frame, size, budget)
    if length >= 0:
        if column.compress == SMALL:
            work = deflate_with_key(frame, size, habit.key.frame)
            length = len(work)
        # A new key pays once differences cost more than this key's average, its own bytes included.
        habit.recent += (length - habit.recent) / 8
        if habit.recent * habit.uses <= habit.spent:
            habit.spent += length
            habit.uses += 1
            stored.oldest = habit.key.offset
            store_blob(
                heap, ZSTD_KEYED if column.compress == SMALL else SPARSE,
                (heap.end - habit.key.offset) // 8, work, length,
            )
            return 0
        keep_key = True
    elif previous != NULL:
        keep_key = encode_sparse(work, frame, previous, size, size // 5) >= 0

    if keep_key and column.compress != SMALL:
        store_raw(heap, frame, size)
    else:
        store_alone(heap, column, habit, frame, size)
    habit.key = None
    if keep_key:
        habit.key = Key.__new__(Key)
        habit.key.offset, habit.key.frame = stored.offset, PyBytes_FromStringAndSize(frame, size)
        habit.spent, habit.uses, habit.recent = heap.end - stored.offset, 1, 0
    return 0
