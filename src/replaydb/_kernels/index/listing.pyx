"""Groups a partition's live rows by episode, in two passes over its step words."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t

from replaydb._kernels.arrays cimport int64s, matrix, vector
from replaydb._kernels.index.links cimport StepCursor, next_step
from replaydb._kernels.native cimport BEGINS, ENDS, GAP, STEP_BITS, TERMINATED
from replaydb._kernels.table.partition cimport NEXT_LOST, Partition, is_hole, live_rows, origin_at
from replaydb._kernels.table.table cimport id_of

cnp.import_array()

# Beside the ENDS and TERMINATED of its last row.
cpdef enum:
    GOES_ON = 1
    LOST_ROWS = 2


cdef struct Listed:
    int64_t length, stream, flags, key


def list_episodes(Partition partition not None):
    """Every live id, episode by episode; and for each of those, by first row, a `Listed`."""
    cdef cnp.ndarray labels = vector(live_rows(partition), cnp.NPY_INT64), ids = np.empty_like(labels)
    cdef cnp.ndarray found = matrix(live_rows(partition), 4, cnp.NPY_INT64)  # Unused pages cost nothing.
    cdef Listed* episodes = <Listed*>int64s(found)
    cdef int64_t* label = int64s(labels)
    cdef int64_t count = label_rows(partition, label, episodes), place, k, total = 0
    cdef cnp.ndarray ends = vector(count, cnp.NPY_INT64)
    cdef int64_t* end = int64s(ends)
    cdef int64_t* listed = int64s(ids)
    for k in range(count):
        end[k], total = total, total + episodes[k].length
    for place in range(partition.first, partition.end):
        if not is_hole(partition, place):
            k, label = label[0], label + 1
            listed[end[k]] = id_of(partition, place if partition.origins is None else origin_at(partition, place).number)
            end[k] += 1
    return ids, found[:count]


cdef int64_t label_rows(Partition partition, int64_t* labels, Listed* episodes) except -1:
    """Returns the number of episodes."""
    cdef cnp.ndarray held = np.full(partition.streams.count, -1, np.int64)
    cdef int64_t* latest = int64s(held)
    cdef StepCursor cursor = StepCursor(NULL, 0)
    cdef int64_t place, word, stream, key = -1, count = 0
    cdef bint is_curated = partition.origins is not None, is_new
    cdef Listed* episode
    for place in range(partition.first, partition.end):
        word = next_step(partition, &cursor, place)
        stream = word >> STEP_BITS
        if is_curated:
            key = id_of(partition, origin_at(partition, place).episode)
        is_new = latest[stream] < 0 or word & BEGINS or episodes[latest[stream]].key != key
        if is_hole(partition, place):
            if not is_new:
                episodes[latest[stream]].flags |= LOST_ROWS
            continue
        if is_new:
            episodes[count] = Listed(0, stream, 0 if word & BEGINS else LOST_ROWS, key)
            latest[stream], count = count, count + 1
        episode = episodes + latest[stream]
        if is_curated and (origin_at(partition, place).step & NEXT_LOST or (word & GAP and not is_new)):
            episode.flags |= LOST_ROWS
        episode.length += 1
        episode.flags = episode.flags & LOST_ROWS | word & (ENDS | TERMINATED)
        labels[0], labels = latest[stream], labels + 1
    for stream in range(partition.streams.count):
        if latest[stream] >= 0 and not partition.streams.states[stream].pending & BEGINS:
            if not is_curated or episodes[latest[stream]].key == id_of(partition, partition.streams.courses[stream].episode):
                episodes[latest[stream]].flags |= GOES_ON
    return count
