"""Walks the entries of a journal of priorities or mutable values. With many partitions they are tiny."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t

from replaydb._kernels.arrays cimport int64s
from replaydb._kernels.memory.log cimport Extent, Log, search
from replaydb._kernels.native cimport load32, load64
from replaydb._kernels.table.partition cimport Partition
from replaydb._kernels.memory.side cimport SideColumn

from replaydb.errors import CorruptionError

cnp.import_array()

cdef enum:
    HEADER = 24


cdef struct Entry:
    void* partition
    void* column  # NULL if the partition has none.
    const char* offsets  # NULL for consecutive rows.
    const char* values
    int64_t base, count, end


cdef int read_entry(Entry* entry, Log log, int64_t at, list partitions, list columns) except -1:
    log.checked(at, 1)
    cdef const Extent* extent = search(log.extents, log.count, at)
    cdef int64_t left = extent.end - at - HEADER
    if left < 0:
        raise CorruptionError("a journal is damaged: an entry runs past its end")
    cdef const char* header = log.checked(at, HEADER)
    cdef uint64_t base = load64(header + 8), size = load64(header + 16)
    cdef bint listed = load32(header + 4) != 0
    if load32(header) >= len(partitions) or base >= <uint64_t>1 << 62:
        raise CorruptionError("a journal is damaged: an entry names no row")
    if size > <uint64_t>left:
        raise CorruptionError("a journal is damaged: an entry runs past its end")
    cdef const char* payload = log.checked(at, HEADER + size) + HEADER
    cdef Partition partition = <Partition?>partitions[load32(header)]
    cdef SideColumn column = columns[load32(header)]
    entry[0] = Entry(<void*>partition, NULL, NULL, payload, base, 0, at + HEADER + size)
    if listed:
        entry.offsets = payload
    if column is not None:
        entry.column, entry.count = <void*>column, size // (column.width + 4 * listed)
        entry.values += 4 * listed * entry.count
    return 0


def replay(Log log not None, list partitions not None, list columns not None):
    """Gives each live row the value of its last entry. `columns` has each partition's, or None."""
    cdef Entry entry
    cdef int64_t at = log.start
    while at < log.end:
        read_entry(&entry, log, at, partitions, columns)
        if entry.column != NULL:
            (<SideColumn>entry.column).set_rows(
                entry.base, entry.offsets, entry.values, entry.count,
                (<Partition>entry.partition).first, (<Partition>entry.partition).end,
            )
        at = entry.end


def last_stretches(Log log not None, list partitions not None, list columns not None, int stretches):
    """Cuts the journal, between entries, into about equal stretches, and finds each row's last entry.

    Returns where each stretch starts; for each row of each column in turn, the stretch of its last
    entry, or 0 if it has none; and how many rows each stretch thus has.
    """
    if not 0 < stretches < 256:
        raise ValueError("a stretch is numbered by a byte")
    cdef cnp.ndarray firsts = np.cumsum(
        [0, *[own.end - own.first if column else 0 for own, column in zip(partitions, columns)]], dtype=np.int64
    )
    cdef cnp.ndarray found = np.zeros(int64s(firsts)[len(partitions)], np.uint8)
    cdef cnp.ndarray counts = np.zeros(stretches, np.int64)
    cdef int64_t* totals = int64s(counts)
    cdef const int64_t* first_of = int64s(firsts)
    cdef uint8_t* last
    cdef int64_t i, row, at = log.start, step = (log.end - log.start) // stretches + 1
    cdef list starts = [at]
    cdef uint8_t stretch = 0
    cdef Partition partition
    cdef Entry entry
    while at < log.end:
        if at - log.start >= (stretch + 1) * step:
            starts.append(at)
            stretch += 1
        read_entry(&entry, log, at, partitions, columns)
        partition = <Partition>entry.partition
        if partition.index >= cnp.PyArray_SIZE(firsts) - 1:
            raise ValueError("the partitions are not a table's")
        last = <uint8_t*>cnp.PyArray_DATA(found) + first_of[partition.index]
        for i in range(entry.count):
            row = entry.base + (i if entry.offsets == NULL else load32(entry.offsets + 4 * i)) - partition.first
            if 0 <= row < first_of[partition.index + 1] - first_of[partition.index]:
                last[row] = stretch
        at = entry.end
    last = <uint8_t*>cnp.PyArray_DATA(found)
    for i in range(cnp.PyArray_SIZE(found)):
        totals[last[i]] += 1
    return starts, found, counts[: len(starts)]
