"""Gives a partition's places their origins, and converts between places and the ids that users see."""

import numpy as np

cimport numpy as cnp

from replaydb._kernels.arrays cimport int64s
from replaydb._kernels.index.links cimport StepCursor, next_step
from replaydb._kernels.memory.side cimport SideColumn, cell, new_side_column
from replaydb._kernels.native cimport ROW_BITS, STEP_BITS, row_of
from replaydb._kernels.table.partition cimport HOLE, is_hole, item
from replaydb._kernels.table.table cimport holder, id_of

from replaydb._kernels.refusals import no_row
from replaydb.errors import CorruptionError

cnp.import_array()


cpdef int curate(Table table, Partition partition) except -1:
    if table is None or partition is None:
        raise TypeError("origins need a table and a partition")
    if partition.origins is not None:
        return 0
    table.check_not_reading()
    cdef int64_t place, word, slots = partition.ring_slots or max(partition.end - partition.first, 1)
    cdef SideColumn origins = new_side_column(partition.arena, sizeof(Origin), slots)
    cdef Course* courses = partition.streams.courses
    cdef StepCursor cursor = StepCursor(NULL, 0)
    cdef Py_ssize_t stream
    for stream in range(partition.streams.count):
        courses[stream] = Course(-1, partition.streams.evicted[stream], -1, -1, False)
        partition.streams.states[stream].changed = True
    for place in range(partition.first, partition.end):
        word = next_step(partition, &cursor, place)
        (<Origin*>cell(origins, place))[0] = next_origin(courses + (word >> STEP_BITS), word, place)
        courses[word >> STEP_BITS].placed = place
    partition.origins, partition.numbered, partition.episodes = origins, partition.end, None
    partition.ring_slots, partition.lap = slots, partition.first - partition.first % slots
    partition.forget_starts()
    table.is_curated = partition.streams.has_courses = True
    return 0


def check_origins(Partition partition not None):
    """For those that a journal has given. Draws count on the number of holes."""
    cdef int64_t place, holes = 0, number = -1
    cdef const Origin* origin
    for place in range(partition.first, partition.first if partition.origins is None else partition.end):
        origin = origin_at(partition, place)
        if not (number < origin.number < partition.numbered and 0 <= origin.episode <= origin.number):
            raise CorruptionError(f"the store is damaged: the rows of partition {partition.name!r} are out of order")
        if not 0 <= origin.step < <int64_t>1 << 60:
            raise CorruptionError(f"the store is damaged: a row of partition {partition.name!r} has no step number")
        number, holes = origin.number, holes + (origin.step & HOLE)
    if holes != partition.holes or is_hole(partition, partition.first):
        raise CorruptionError(f"the store is damaged: partition {partition.name!r} has miscounted its removed rows")


cdef int64_t place_from(Partition partition, int64_t number) noexcept:
    """The first place whose row has at least this number, or the end."""
    if partition.origins is None or partition.first == partition.end:
        return min(max(number, partition.first), partition.end)
    # Numbers rise by at least 1 a place, which leaves nothing to search where none was skipped.
    cdef int64_t middle, low = max(partition.first, partition.end - max(partition.numbered - number, 0))
    cdef int64_t high = min(partition.end, partition.first + max(number - origin_at(partition, partition.first).number, 0))
    while low < high:
        middle = low + (high - low) // 2
        if origin_at(partition, middle).number < number:
            low = middle + 1
        else:
            high = middle
    return low


def first_place_from(Partition partition not None, int64_t number):
    return place_from(partition, max(number, 0))


def number_at(Partition partition not None, int64_t place):
    """That of the first row at or after a place, or else of the next to come."""
    place = max(place, partition.first)
    if place >= partition.end:
        return partition.added
    return place if partition.origins is None else origin_at(partition, place).number


def to_places(Table table not None, cnp.ndarray ids, bint must_be_live):
    """Padding stays -1. An id that is not live becomes that too, or else is a `KeyError`."""
    cdef const int64_t* wanted = int64s(ids)
    cdef cnp.ndarray result = np.empty_like(ids)
    cdef int64_t* places = int64s(result)
    cdef int64_t index, number, place = -1
    cdef Py_ssize_t i
    cdef Partition partition
    for i in range(cnp.PyArray_SIZE(ids)):
        index, number, places[i] = wanted[i] >> ROW_BITS, row_of(wanted[i]), -1
        if 0 <= index < len(table.partitions):
            partition = <Partition>item(table.partitions, index)
            if partition.origins is None:
                places[i] = wanted[i] if partition.first <= number < partition.end else -1
            else:
                # Ids often come in order.
                place = place + 1 if has_number(partition, place + 1, number) else place_from(partition, number)
                if has_number(partition, place, number) and not is_hole(partition, place):
                    places[i] = id_of(partition, place)
        if must_be_live and places[i] != wanted[i] and places[i] == -1:
            raise no_row(wanted[i])
    return result


cdef inline bint has_number(Partition partition, int64_t place, int64_t number) noexcept:
    return partition.first <= place < partition.end and origin_at(partition, place).number == number


def to_ids(Table table not None, cnp.ndarray places):
    """Padding stays -1."""
    return look_up(table, places, False)


def to_episodes(Table table not None, cnp.ndarray places):
    """The keys of their episodes, as ids; -1 in a partition without origins."""
    return look_up(table, places, True)


cdef cnp.ndarray look_up(Table table, cnp.ndarray places, bint episodes):
    cdef const int64_t* wanted = int64s(places)
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(cnp.PyArray_NDIM(places), cnp.PyArray_DIMS(places), cnp.NPY_INT64, 0)
    cdef int64_t* ids = int64s(result)
    cdef const Origin* origin
    cdef Py_ssize_t i
    cdef void* found
    for i in range(cnp.PyArray_SIZE(places)):
        found = holder(table, wanted[i])
        if found == NULL and wanted[i] != -1:
            raise no_row(wanted[i])
        if found == NULL or (<Partition>found).origins is None:
            ids[i] = -1 if episodes else wanted[i]
        else:
            origin = origin_at(<Partition>found, row_of(wanted[i]))
            ids[i] = id_of(<Partition>found, origin.episode if episodes else origin.number)
    return result
