"""Loops over a segment's table of pieces. A checkpoint of many partitions writes thousands of small ones.

A table has a row for each piece: its log, its start and end in that log, and the offsets in the file of its
bytes and of its checksums. `spans` has a row for each log number: the start and end of its live bytes.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from replaydb._kernels.arrays cimport int64s, matrix
from replaydb._kernels.memory.layout cimport align8
from replaydb._kernels.memory.log cimport Log
from replaydb._kernels.memory.arena cimport Mapping, Piece
from replaydb._kernels.native cimport load64

cnp.import_array()

cdef int64_t LARGEST = <int64_t>1 << 61


cdef struct Row:
    int64_t log, start, end, offset, sums_offset


cdef struct Range:
    int64_t start, end


cpdef inline int64_t block_bytes(int64_t size) noexcept:
    """How much of a piece each checksum covers: little enough that damage costs a small part of it."""
    cdef int64_t unit = 512
    while unit <= size // 128 and unit < 65536:
        unit *= 2
    return unit


cpdef inline int64_t block_count(int64_t size) noexcept:
    return (size + block_bytes(size) - 1) // block_bytes(size)


cdef inline Range live_part(const Row* row, cnp.ndarray spans) except *:
    """Empty, with `end <= start`, if there is none. Without spans, all of it."""
    if spans is None:
        return Range(row.start, row.end)
    if not 0 <= row.log < cnp.PyArray_SIZE(spans) // 2:
        return Range(0, 0)
    cdef const Range* span = <Range*>int64s(spans) + row.log
    return Range(max(row.start, span.start), min(row.end, span.end))


def lay_out(bytes entries not None, int64_t sums_offset):
    """The table for a run's (log, start, size) entries, and where the run ends. None if they are absurd."""
    cdef Py_ssize_t i, count = len(entries) // 24
    cdef cnp.ndarray table = matrix(count, 5, cnp.NPY_INT64)
    cdef Row* rows = <Row*>int64s(table)
    cdef const char* entry
    cdef uint64_t log, start, size, sums = 0, data = 0
    for i in range(count):
        entry = <char*>entries + 24 * i
        log, start, size = load64(entry), load64(entry + 8), load64(entry + 16)
        if log | start | size | data >= <uint64_t>LARGEST:
            return None
        rows[i] = Row(log, start, start + size, data, sums_offset + sums)
        data += align8(size)
        sums += 8 * block_count(size)
    for i in range(count):
        rows[i].offset += sums_offset + sums
    return table, sums_offset + sums + data


def tally(cnp.ndarray table, cnp.ndarray spans not None, cnp.ndarray held):
    """Returns the pieces' live bytes, how many have any, and how many run past their log's end.

    `held` is shaped like `spans`. For each log it adds up the live bytes, and keeps the furthest end.
    """
    cdef const Row* rows = <Row*>int64s(table)
    cdef const Range* ranges = <Range*>int64s(spans)
    cdef int64_t* totals = int64s(held)
    cdef Py_ssize_t i, logs = min(cnp.PyArray_SIZE(spans), cnp.PyArray_SIZE(held)) // 2
    cdef int64_t log, size, live_bytes = 0, live_pieces = 0, overruns = 0
    for i in range(cnp.PyArray_SIZE(table) // 5):
        log = rows[i].log
        if not 0 <= log < logs:
            overruns += 1
            continue
        overruns += rows[i].end > ranges[log].end
        size = min(rows[i].end, ranges[log].end) - max(rows[i].start, ranges[log].start)
        if size > 0:
            live_bytes += size
            live_pieces += 1
            totals[2 * log] += size
            totals[2 * log + 1] = max(totals[2 * log + 1], rows[i].end)
    return live_bytes, live_pieces, overruns


def live_blocks(cnp.ndarray table, cnp.ndarray spans, int64_t file_size):
    """(offset, size, offset of its checksum) for each block with live bytes, up to one that is cut short."""
    cdef const Row* rows = <Row*>int64s(table)
    cdef Py_ssize_t i, count = 0
    cdef int64_t block, unit, offset, size
    cdef cnp.ndarray blocks = None
    cdef int64_t* out = NULL
    cdef Range live
    while True:  # Once to count, and once to fill in.
        offset = 0
        for i in range(cnp.PyArray_SIZE(table) // 5):
            live, size = live_part(rows + i, spans), rows[i].end - rows[i].start
            if live.end <= live.start or offset > file_size:
                continue
            unit = block_bytes(size)
            for block in range((live.start - rows[i].start) // unit, block_count(size)):
                offset = rows[i].offset + block * unit
                if out == NULL:
                    count += 1
                else:
                    out[0], out[1], out[2] = offset, min(unit, size - block * unit), rows[i].sums_offset + 8 * block
                    out += 3
                if offset > file_size:
                    break
        if blocks is not None:
            return blocks
        blocks = matrix(count, 3, cnp.NPY_INT64)
        out = int64s(blocks)


def place_pieces(cnp.ndarray table, Mapping mapping not None, dict logs not None, check_block=None):
    """Serves the logs, by number, from a mapped file. `check_block(row, block)` is called before first use."""
    cdef const Row* rows = <Row*>int64s(table)
    cdef Py_ssize_t i
    cdef int64_t size
    cdef Log log
    for i in range(cnp.PyArray_SIZE(table) // 5):
        log, size = logs.get(rows[i].log), rows[i].end - rows[i].start
        if log is None or rows[i].end <= log.start or rows[i].start >= log.end:
            continue
        if not (0 <= rows[i].offset <= mapping.size and 0 <= size <= mapping.size - rows[i].offset):
            raise ValueError("range outside the mapping")
        if check_block is None:
            log.place_part(rows[i].start, mapping, rows[i].offset, size)
        else:
            piece = Piece(mapping, rows[i].offset, size, block_bytes(size), check_block, i)
            log.place_part(rows[i].start, piece, 0, size)
