"""Finds the steps at any offsets from a row, along its episode."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport free

from replaydb._kernels.arrays cimport int64s, matrix
from replaydb._kernels.index.links cimport Link, Links, ask_for_links, distance, linked_holder, neighbours
from replaydb._kernels.memory.arena cimport grow
from replaydb._kernels.native cimport prefetch
from replaydb._kernels.table.table cimport Table, id_of

cnp.import_array()


cdef struct Walker:
    const Link* ring  # NULL for padding.
    int64_t mask, first_id, id, offset
    Py_ssize_t row  # Of the result.


cdef inline int begin(Walker* walker, Table table, int64_t row_id, int64_t reach) except -1:
    walker[0] = Walker(NULL, 0, 0, row_id, 0, 0)
    if row_id != -1:
        partition = linked_holder(table, row_id)
        walker.ring, walker.mask = (<Links>partition.links).ring, (<Links>partition.links).mask
        walker.first_id = id_of(partition, partition.first)
        ask_for_links(<Links>partition.links, row_id, reach)
    return 0


cdef inline bint step(Walker* walker, int direction, bint cross) noexcept:
    """One step forward or back. Returns whether there was one."""
    if walker.ring == NULL:
        return False
    cdef const Link* link = walker.ring + (walker.id & walker.mask)
    cdef int64_t gap = distance(link.after, cross) if direction > 0 else -distance(link.before, cross)
    if gap == 0 or walker.id + gap < walker.first_id:
        return False
    walker.id += gap
    walker.offset += direction
    prefetch(walker.ring + (walker.id & walker.mask))
    return True


def walk(Table table not None, cnp.ndarray ids, cnp.ndarray offsets, bint cross_episodes, bint edge):
    """The ids at these offsets from each id, and which of them are real. Both are `[len(ids), k]`.

    `offsets` is `[k]`, or `[len(ids), k]`. A step that does not exist is -1; with `edge`, the nearest that
    does. An id of -1 has no steps.
    """
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids), axes = cnp.PyArray_NDIM(offsets)
    if not (axes == 1 or (axes == 2 and cnp.PyArray_DIM(offsets, 0) == count)):
        raise ValueError("the offsets do not fit the ids")
    cdef Py_ssize_t width = cnp.PyArray_DIM(offsets, axes - 1)
    cdef cnp.ndarray found = matrix(count, width, cnp.NPY_INT64), real = matrix(count, width, cnp.NPY_BOOL)
    cdef Walker* walkers = NULL
    cdef const int64_t* wanted = int64s(offsets)
    cdef const int64_t* row_ids = int64s(ids)
    cdef int64_t* steps = int64s(found)
    cdef char* mask = cnp.PyArray_BYTES(real)
    cdef int64_t lowest = 0, highest = 0, left = 0
    grow(&walkers, 0, (count + 1) * sizeof(Walker))
    try:
        for i in range(width if axes == 1 else 0):
            lowest, highest = min(lowest, wanted[i]), max(highest, wanted[i])
        for i in range(count):
            begin(walkers + i, table, row_ids[i], highest + 1)
        if axes == 1:
            for i in range(count):
                if not visit_neighbours(
                    walkers + i, wanted, width, lowest, highest, cross_episodes, edge,
                    steps + i * width, mask + i * width,
                ):
                    walkers[left] = walkers[i]
                    walkers[left].row = i
                    left += 1
            visit(walkers, left, wanted, width, cross_episodes, edge, steps, mask)
            return found, real
        for i in range(count):
            visit(
                walkers + i, 1, wanted + i * width, width, cross_episodes, edge,
                steps + i * width, mask + i * width,
            )
        return found, real
    finally:
        free(walkers)


cdef inline bint visit_neighbours(
    const Walker* walker, const int64_t* offsets, Py_ssize_t width, int64_t lowest, int64_t highest, bint cross,
    bint edge, int64_t* found, char* real,
) noexcept:
    """Does it by arithmetic if the steps within reach are consecutive rows, and returns whether they are."""
    if walker.ring == NULL:
        return False
    cdef const Link* ring = walker.ring
    cdef int64_t row_id = walker.id, mask = walker.mask, low = 0, nearest
    cdef int64_t high = neighbours(ring, mask, row_id, highest)
    cdef Py_ssize_t k
    lowest = max(lowest, walker.first_id - row_id)
    while low > lowest and ring[(row_id + low) & mask].before == 1 << 1:
        low -= 1
    if high < highest and distance(ring[(row_id + high) & mask].after, cross):
        return False
    if low > lowest and distance(ring[(row_id + low) & mask].before, cross):
        return False
    for k in range(width):
        nearest = min(max(offsets[k], low), high)
        real[k] = nearest == offsets[k]
        found[k] = row_id + nearest if edge or nearest == offsets[k] else -1
    return True


cdef void visit(
    Walker* walkers, Py_ssize_t count, const int64_t* offsets, Py_ssize_t width, bint cross, bint edge,
    int64_t* found, char* real,
) noexcept:
    """A step at a time for all the walkers, so that cache misses overlap."""
    cdef Py_ssize_t i, k
    cdef int64_t target
    cdef bint moving, there
    cdef Walker* walker
    for k in range(width):
        target, moving = offsets[k], True
        while moving:
            moving = False
            for i in range(count):
                walker = walkers + i
                if walker.offset != target and step(walker, 1 if walker.offset < target else -1, cross):
                    moving |= walker.offset != target
        for i in range(count):
            walker = walkers + i
            there = real[walker.row * width + k] = walker.offset == target and walker.ring != NULL
            found[walker.row * width + k] = walker.id if there or edge else -1


def begins(Table table not None, cnp.ndarray ids):
    """Which of these rows begin an episode. Padding does not."""
    cdef cnp.ndarray result = cnp.PyArray_ZEROS(cnp.PyArray_NDIM(ids), cnp.PyArray_DIMS(ids), cnp.NPY_BOOL, 0)
    cdef const int64_t* row_ids = int64s(ids)
    cdef Py_ssize_t i
    cdef Walker walker
    for i in range(cnp.PyArray_SIZE(ids)):
        begin(&walker, table, row_ids[i], 1)
        if walker.ring != NULL:
            cnp.PyArray_BYTES(result)[i] = walker.ring[walker.id & walker.mask].before & 1
    return result
