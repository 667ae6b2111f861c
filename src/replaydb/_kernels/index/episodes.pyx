"""Numbers each row within its episode, and finds any step of an episode in logarithmic time.

Beside its link to the step before it, each row has one to a step further back. Their lengths follow the
skew-binary numbers (Myers, 1983), so a few of them reach any earlier step.
"""

cimport cython
from libc.string cimport memcpy

from replaydb._kernels.index.links cimport StepCursor, distance, links_of, next_step, widened
from replaydb._kernels.native cimport BEGINS, STEP_BITS
from replaydb._kernels.table.partition cimport ORIGIN_BITS, is_hole, origin_at

cdef uint32_t NO_EPISODE = 0xFFFFFFFF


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
    for row in range(index.first, first):
        let_go(index, row)
    index.first = first


cdef inline void let_go(EpisodeIndex index, int64_t row) noexcept:
    cdef Place* place = index.places + (row & index.mask)
    if place.episode == NO_EPISODE:
        return
    cdef Record* record = index.records + place.episode
    record.first_step = place.step + 1
    if record.last_row == row:  # Free records are chained through `previous_row`.
        record.last_row, record.previous_row, index.free = -1, index.free, place.episode
    place.episode = NO_EPISODE


cdef void forget_row(Partition partition, int64_t row, bint with_its_episode) noexcept:
    """For one that becomes a hole. If that breaks an episode in two, the index is made afresh."""
    cdef EpisodeIndex index = <EpisodeIndex>partition.episodes
    if index is None or row >= index.end:
        return
    if with_its_episode:
        let_go(index, row)
    else:
        partition.episodes = None


cdef int place_new_rows(EpisodeIndex index, Partition partition) except -1:
    cdef Links links = links_of(partition)
    cdef StepCursor cursor = StepCursor(NULL, 0)
    cdef int64_t row, word, gap
    cdef Place place
    if partition.origins is not None:
        index.newest = widened(partition, index.newest, sizeof(int64_t))
    for row in range(index.end, partition.end):
        word = next_step(partition, &cursor, row)
        if is_hole(partition, row):
            index.places[row & index.mask].episode, index.end = NO_EPISODE, row + 1
            continue
        gap = distance(links.ring[row & index.mask].before, False)
        if gap and row - gap >= partition.first:
            place = place_after(index, row - gap, gap)
        else:
            place = Place(0, new_record(index, partition), 0, 0)
            if partition.origins is not None:
                place.step = origin_at(partition, row).step >> ORIGIN_BITS
            elif not word & BEGINS:
                place.step = partition.streams.evicted[word >> STEP_BITS]
            index.records[place.episode] = Record(place.step, 0, 0, -1, -1)
            if partition.origins is not None:
                join_parts(index, partition, (<int64_t*>index.newest.data)[word >> STEP_BITS] - 1, row, place.episode)
        if partition.origins is not None:
            (<int64_t*>index.newest.data)[word >> STEP_BITS] = row + 1
        index.places[row & index.mask] = place
        index.records[place.episode].last_step, index.records[place.episode].last_row = place.step, row
        index.end = row + 1
    return 0


cdef inline void join_parts(
    EpisodeIndex index, Partition partition, int64_t previous, int64_t row, uint32_t record
) noexcept:
    if previous >= partition.first and not is_hole(partition, previous):
        if origin_at(partition, previous).episode == origin_at(partition, row).episode:
            index.records[index.places[previous & index.mask].episode].next_row = row
            index.records[record].previous_row = previous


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
        index.free = index.records[record].previous_row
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
