"""XXH3 checksums of many blocks at once.

The xxhash package keeps the GIL for blocks this small. Where its extension exports the library's C function, as
its Linux wheels do, that is called directly, so that hashing neither stops training nor is held to one core.
"""

import os

import xxhash

cimport numpy as cnp
from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free

from replaydb._kernels.arrays cimport int64s, vector
from replaydb._kernels.memory.layout cimport align8
from replaydb._kernels.memory.arena cimport Region, Span, grow
from replaydb._kernels.native cimport load64
from replaydb._platform.helpers cimport prepare_helpers, run_with_help, take
from replaydb._platform.libraries cimport exported_function

cdef extern from "Python.h":
    Py_buffer* PyMemoryView_GET_BUFFER(object view)

cnp.import_array()
prepare_helpers()

ctypedef uint64_t (*Hash)(const void* data, size_t size) noexcept nogil

cdef enum:
    BYTES_PER_THREAD = 512 << 10
    BLOCKS_PER_TURN = 4


cdef struct Hashing:
    Span* blocks
    uint64_t* sums
    Py_ssize_t count, next


cdef Hash exported_hash():
    cdef bytes probe = bytes(range(256)) * 8
    cdef bytes path = os.fsencode(getattr(getattr(xxhash, "_xxhash", None), "__file__", ""))
    cdef Hash found
    for name in (b"XXH3_64bits_dispatch", b"XXH3_64bits") if path else ():
        found = <Hash>exported_function(path, name)
        if found != NULL and found(<char*>probe, len(probe)) == xxhash.xxh3_64_intdigest(probe):
            return found
    return NULL


cdef Hash native_hash = exported_hash()


def block_sums(views, Py_ssize_t block, int threads=1):
    """A uint64 for each `block` bytes of the views laid end to end. The last block may be short.

    With 0 threads it goes through the package's Python function, as it does where nothing is exported.
    """
    cdef list held = [memoryview(view).cast("B") for view in views if len(view)]
    cdef Py_ssize_t total = sum(map(len, held))
    if block < 1:
        raise ValueError("a block has at least one byte")
    cdef cnp.ndarray sums = vector((total + block - 1) // block, cnp.NPY_UINT64)
    cdef Hashing hashing = Hashing(NULL, <uint64_t*>cnp.PyArray_DATA(sums), cnp.PyArray_SIZE(sums), 0)
    grow(&hashing.blocks, 0, hashing.count * sizeof(Span))
    try:
        joined = find_blocks(hashing.blocks, held, block)
        hash_all(&hashing, total, threads)
        del joined
    finally:
        free(hashing.blocks)
    return sums


def first_damaged(Region file not None, cnp.ndarray blocks, int threads):
    """The index of the first block that is cut short, fails its checksum or is not padded with zeros; or -1.

    Each row of `blocks` is an offset in the file, a size, and the offset of the checksum.
    """
    cdef const int64_t* rows = int64s(blocks)
    cdef const int64_t* row
    cdef Py_ssize_t i, at, total = 0, count = cnp.PyArray_SIZE(blocks) // 3
    cdef cnp.ndarray sums = vector(count, cnp.NPY_UINT64)
    cdef Hashing hashing = Hashing(NULL, <uint64_t*>cnp.PyArray_DATA(sums), 0, 0)
    grow(&hashing.blocks, 0, count * sizeof(Span))
    try:
        for i in range(count):
            row = rows + 3 * i
            if not (0 <= row[0] <= file.size and 0 <= row[1] <= file.size and 0 <= row[2] <= file.size - 8):
                break
            if row[0] + align8(row[1]) > file.size:
                break
            hashing.blocks[i] = Span(file.data + row[0], row[1])
            hashing.count += 1
            total += row[1]
        hash_all(&hashing, total, threads)
    finally:
        free(hashing.blocks)
    for i in range(hashing.count):
        row = rows + 3 * i
        if hashing.sums[i] != load64(file.data + row[2]):
            return i
        for at in range(row[0] + row[1], row[0] + align8(row[1])):
            if file.data[at]:
                return i
    return hashing.count if hashing.count < count else -1


cdef int hash_all(Hashing* hashing, Py_ssize_t total, int threads) except -1:
    cdef Py_ssize_t i
    if native_hash == NULL or threads == 0:
        for i in range(hashing.count):
            hashing.sums[i] = xxhash.xxh3_64_intdigest(
                PyMemoryView_FromMemory(<char*>hashing.blocks[i].data, hashing.blocks[i].size, PyBUF_READ)
            )
    elif total < BYTES_PER_THREAD:
        hash_in_turns(hashing)
    else:
        with nogil:
            run_with_help(hash_in_turns, hashing, min(threads, total // BYTES_PER_THREAD) - 1)
    return 0


cdef list find_blocks(Span* blocks, list views, Py_ssize_t block):
    """Returns the copies made of the blocks that straddle two views."""
    cdef list joined = []
    cdef bytearray carried = bytearray()
    cdef Py_ssize_t at, size
    cdef const char* data
    for view in views:
        data, size, at = <const char*>PyMemoryView_GET_BUFFER(view).buf, len(view), 0
        if carried:
            at = min(block - len(carried), size)
            carried += view[:at]
            if len(carried) < block:
                continue
            joined.append(carried)
            blocks[0] = Span(<char*>carried, block)
            blocks += 1
        while size - at >= block:
            blocks[0] = Span(data + at, block)
            blocks += 1
            at += block
        carried = bytearray(view[at:])
    if carried:
        joined.append(carried)
        blocks[0] = Span(<char*>carried, len(carried))
    return joined


cdef void hash_in_turns(void* context) noexcept nogil:
    cdef Hashing* hashing = <Hashing*>context
    cdef Py_ssize_t i, start = take(&hashing.next, BLOCKS_PER_TURN)
    while start < hashing.count:
        for i in range(start, min(start + BLOCKS_PER_TURN, hashing.count)):
            hashing.sums[i] = native_hash(hashing.blocks[i].data, hashing.blocks[i].size)
        start = take(&hashing.next, BLOCKS_PER_TURN)
