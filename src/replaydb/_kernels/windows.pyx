"""Keeps track of the rows that a full window can start from.

Drawing from a tree of exactly those rows needs no rejection, so it is quick however few there are, and
the chances are known. Catching up costs only as much as was added and evicted since the last batch.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t

from .links cimport Links, StepCursor, distance, links_of, next_step, widened
from .memory cimport Block
from .native cimport STEP_BITS
from .partition cimport Partition, Starts
from .tree cimport new_tree, set_leaf

cdef enum:
    KEPT_VIEWS = 4


# A stream's newest rows, which are not yet followed by enough others.
cdef struct Waiting:
    int64_t oldest, count


@cython.final
cdef class WindowStarts(Starts):
    cdef Block waiting


def window_starts(list partitions not None, int64_t length, bint cross_episodes):
    """Each partition's valid starts, up to date."""
    cdef Partition partition
    cdef WindowStarts starts
    cdef list found = []
    key = (length, cross_episodes)
    if length < 1:
        raise ValueError("length must be at least 1")
    for partition in partitions:
        starts = partition.starts.get(key)
        if starts is None or starts.first != partition.first or starts.end != partition.end:
            partition.starts.pop(key, None)  # It stays out if catching up fails, and returns as the newest.
            if starts is None or starts.end <= partition.first:
                starts = WindowStarts.__new__(WindowStarts)
                starts.tree = new_tree(partition.arena, partition.slots, None, False)
                starts.valid = partition.arena.side_block(partition.slots)
                starts.first = starts.end = partition.first
            catch_up(partition, starts, length, cross_episodes)
            if len(partition.starts) == KEPT_VIEWS:
                del partition.starts[next(iter(partition.starts))]
            partition.starts[key] = starts
        found.append(starts)
    return found


cdef int catch_up(Partition partition, WindowStarts starts, int64_t length, bint cross) except -1:
    cdef Links links = links_of(partition)
    cdef uint8_t* valid = <uint8_t*>starts.valid.data
    cdef int64_t row, slot, gap, mask = links.mask
    cdef StepCursor cursor = StepCursor(NULL, 0)
    cdef Waiting* waiting
    for row in range(starts.first, partition.first):
        starts.count -= valid[row & mask]
        valid[row & mask] = False
        set_leaf(starts.tree, row & mask, 0)
    starts.first = partition.first

    starts.waiting = widened(partition, starts.waiting, sizeof(Waiting))
    for row in range(starts.end, partition.end):
        waiting = <Waiting*>starts.waiting.data + (next_step(partition, &cursor, row) >> STEP_BITS)
        gap = distance(links.ring[row & mask].before, cross)
        if gap and waiting.count and waiting.oldest >= partition.first:
            waiting.count += 1
        else:  # A run begins, or eviction has reached this one.
            waiting[0] = Waiting(row, 1)
            while waiting.count < length:
                gap = distance(links.ring[waiting.oldest & mask].before, cross)
                if gap == 0 or waiting.oldest - gap < partition.first:
                    break
                waiting[0] = Waiting(waiting.oldest - gap, waiting.count + 1)
        if waiting.count == length:
            slot = waiting.oldest & mask
            valid[slot] = True
            starts.count += 1
            set_leaf(starts.tree, slot, 1 if partition.masses is None else partition.masses.levels[0][slot])
            waiting[0] = Waiting(waiting.oldest + distance(links.ring[slot].after, cross), length - 1)
    starts.end = partition.end
    return 0
