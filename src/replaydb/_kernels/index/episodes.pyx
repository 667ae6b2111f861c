"""Numbers each row within its episode, and finds any step of an episode in logarithmic time.

Beside its link to the step before it, each row has one to a step further back. Their lengths follow the
skew-binary numbers (Myers, 1983), so a few of them reach any earlier step.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy

from replaydb._kernels.arrays cimport doubles, int64s, vector
from replaydb._kernels.index.links cimport Links, StepCursor, distance, linked_holder, links_of, next_step
from replaydb._kernels.native cimport BEGINS, STEP_BITS, row_of
from replaydb._kernels.table.table cimport Table, id_of

cnp.import_array()


@cython.final
cdef class EpisodeIndex:
    pass


cdef EpisodeIndex episodes_of(Partition partition):
    """The partition's index, up to date."""
    cdef EpisodeIndex index = <EpisodeIndex>partition.episodes
    if index is None or index.end < partition.first:
        index = EpisodeIndex.__new__(EpisodeIndex)
        index.place_block = partition.arena.side_block(partition.slots * sizeof(Place))
        index.record_block = partition.arena.side_block(8 * sizeof(Record))
        index.places, index.records = <Place*>index.place_block.data, <Record*>index.record_block.data
        index.mask, index.free = partition.slots - 1, -1
        index.first = index.end = partition.first
        partition.episodes = index
    if index.first != partition.first:
        forget_evicted(index, partition.first)
    if index.end != partition.end:
        place_new_rows(index, partition)
    return index


cdef void forget_evicted(EpisodeIndex index, int64_t first) noexcept:
    cdef int64_t row
    cdef const Place* place
    cdef Record* record
    for row in range(index.first, first):
        place = index.places + (row & index.mask)
        record = index.records + place.episode
        record.first_step = place.step + 1
        if record.last_row == row:  # Free records are chained through `last_row`.
            record.last_row, index.free = index.free, place.episode
    index.first = first


cdef int place_new_rows(EpisodeIndex index, Partition partition) except -1:
    cdef Links links = links_of(partition)
    cdef StepCursor cursor = StepCursor(NULL, 0)
    cdef int64_t row, word, gap
    cdef Place place
    for row in range(index.end, partition.end):
        word = next_step(partition, &cursor, row)
        gap = distance(links.ring[row & index.mask].before, False)
        if gap and row - gap >= partition.first:
            place = place_after(index, row - gap, gap)
        else:
            place = Place(0, new_record(index, partition), 0, 0)
            if not word & BEGINS:
                place.step = partition.streams.evicted[word >> STEP_BITS]
            index.records[place.episode].first_step = place.step
        index.places[row & index.mask] = place
        index.records[place.episode].last_step, index.records[place.episode].last_row = place.step, row
        index.end = row + 1
    return 0


cdef inline Place place_after(EpisodeIndex index, int64_t previous, int64_t gap) noexcept:
    """Two equally long jumps in a row are joined into one."""
    cdef const Place* near = index.places + (previous & index.mask)
    cdef const Place* far = index.places + ((previous - near.jump_rows) & index.mask)
    cdef int64_t rows = gap + near.jump_rows + far.jump_rows
    if near.jump_steps and previous - near.jump_rows >= index.first:
        if near.jump_steps == far.jump_steps and rows < <int64_t>1 << 32:
            return Place(near.step + 1, near.episode, rows, 2 * near.jump_steps + 1)
    return Place(near.step + 1, near.episode, gap, 1)


cdef int64_t new_record(EpisodeIndex index, Partition partition) except -1:
    cdef int64_t record = index.free
    cdef Block larger
    if record >= 0:
        index.free = index.records[record].last_row
        return record
    if (index.used + 1) * <Py_ssize_t>sizeof(Record) > index.record_block.size:
        larger = partition.arena.side_block(2 * index.used * sizeof(Record))
        memcpy(larger.data, index.records, index.used * sizeof(Record))
        index.record_block, index.records = larger, <Record*>larger.data
    index.used += 1
    return index.used - 1


cdef int64_t row_at(EpisodeIndex index, Links links, const Record* record, int64_t step) noexcept:
    """The row of a live step."""
    cdef int64_t row = record.last_row, back = record.last_step - step
    cdef const Place* place = index.places + (row & index.mask)
    # One stream, or several that write in turn, has its steps evenly spaced.
    cdef int64_t guess = row - back * distance(links.ring[row & index.mask].before, False)
    if index.first <= guess <= row and index.places[guess & index.mask].episode == place.episode:
        if index.places[guess & index.mask].step == step:
            return guess
    while back > 0:
        place = index.places + (row & index.mask)
        if 0 < place.jump_steps <= back:
            row, back = row - place.jump_rows, back - place.jump_steps
        else:
            row, back = row - distance(links.ring[row & index.mask].before, False), back - 1
    return row


def starts_in_episode(Table table not None, cnp.ndarray ids, rule, cnp.ndarray fractions):
    """For each id: the valid start that lies a fraction of the way through its episode's, and their number.

    The start is -1 in an episode that has none.
    """
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    cdef int64_t after = rule.after, before = rule.before, stride = rule.stride, low, high, row, n
    cdef bint cross = rule.cross_episodes
    if cnp.PyArray_SIZE(fractions) != count or min(after, before, stride - 1) < 0 or (cross and before):
        raise ValueError("the fractions or the rule do not fit")
    cdef cnp.ndarray picked = vector(count, cnp.NPY_INT64), counts = vector(count, cnp.NPY_INT64)
    cdef Partition partition
    cdef EpisodeIndex index
    cdef Links links
    cdef const Record* record
    for i in range(count):
        partition = linked_holder(table, int64s(ids)[i])
        index, links = episodes_of(partition), <Links>partition.links
        record = index.records + index.places[row_of(int64s(ids)[i]) & index.mask].episode
        low, high = (record.first_step + before + stride - 1) // stride, record.last_step - after
        row = record.last_row
        while cross and high < record.last_step and distance(links.ring[row & index.mask].after, True):
            row, high = row + distance(links.ring[row & index.mask].after, True), high + 1
        n = int64s(counts)[i] = max(high // stride - low + 1, 0) if high >= 0 else 0
        int64s(picked)[i] = -1
        if n:
            low += min(<int64_t>(doubles(fractions)[i] * n), n - 1) if 0 <= doubles(fractions)[i] < 1 else n - 1
            int64s(picked)[i] = id_of(partition, row_at(index, links, record, low * stride))
    return picked, counts


def places_of(Table table not None, cnp.ndarray ids):
    """Each row's step number, and how many steps follow it in its episode. Both are -1 for padding."""
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    cdef cnp.ndarray numbers = vector(count, cnp.NPY_INT64), left = vector(count, cnp.NPY_INT64)
    cdef EpisodeIndex index
    cdef const Place* place
    for i in range(count):
        int64s(numbers)[i] = int64s(left)[i] = -1
        if int64s(ids)[i] != -1:
            index = episodes_of(linked_holder(table, int64s(ids)[i]))
            place = index.places + (int64s(ids)[i] & index.mask)
            int64s(numbers)[i], int64s(left)[i] = place.step, index.records[place.episode].last_step - place.step
    return numbers, left
