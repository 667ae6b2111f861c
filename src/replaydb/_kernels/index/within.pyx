"""Where rows stand within their episodes, and which valid starts those have."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from replaydb._kernels.arrays cimport doubles, int64s, vector
from replaydb._kernels.index.episodes cimport EpisodeIndex, Place, Record, episodes_of, row_at
from replaydb._kernels.index.links cimport Links, distance, linked_holder, steps_left
from replaydb._kernels.index.starts cimport Starts, is_start, starts_of
from replaydb._kernels.native cimport row_of
from replaydb._kernels.table.partition cimport ORIGIN_BITS, Partition, is_hole, origin_at
from replaydb._kernels.table.table cimport Table, id_of

from replaydb._kernels.refusals import no_row

cnp.import_array()


cdef inline Partition live_holder(Table table, int64_t row_id):
    cdef Partition partition = linked_holder(table, row_id)
    if is_hole(partition, row_of(row_id)):
        raise no_row(row_id)
    return partition


cdef inline const Record* record_of(EpisodeIndex index, int64_t row) noexcept:
    return index.records + index.places[row & index.mask].episode


cdef inline int64_t share_of(int64_t count, double fraction) noexcept:
    return min(<int64_t>(fraction * count), count - 1) if 0 <= fraction < 1 else count - 1


def starts_in_episode(Table table not None, cnp.ndarray ids, rule, cnp.ndarray fractions):
    """For each id: the valid start that lies a fraction of the way through its episode's, and their number.

    The start is -1 in an episode that has none.
    """
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    cdef int64_t after = rule.after, before = rule.before, stride = rule.stride, low, high, row, n
    cdef bint cross = rule.cross_episodes, leaves_rows_out = bool(rule.present)
    if cnp.PyArray_SIZE(fractions) != count or min(after, before, stride - 1) < 0 or (cross and before):
        raise ValueError("the fractions or the rule do not fit")
    cdef cnp.ndarray picked = vector(count, cnp.NPY_INT64), counts = vector(count, cnp.NPY_INT64)
    cdef Partition partition
    cdef EpisodeIndex index
    cdef Links links
    cdef Starts starts
    cdef const Record* record
    even_rule = rule.evenly()
    for i in range(count):
        partition = live_holder(table, int64s(ids)[i])
        index, links = episodes_of(partition), <Links>partition.links
        record, int64s(picked)[i] = record_of(index, row_of(int64s(ids)[i])), -1
        if leaves_rows_out or record.previous_row >= partition.first or record.next_row >= 0:
            while record.previous_row >= partition.first:
                record = record_of(index, record.previous_row)
            starts, row = starts_of(partition, even_rule), row_at(index, links, record, record.first_step)
            n = int64s(counts)[i] = count_starts(index, links, starts, &row, -1)
            if n:
                count_starts(index, links, starts, &row, share_of(n, doubles(fractions)[i]))
                int64s(picked)[i] = id_of(partition, row)
            continue
        low, high = (record.first_step + before + stride - 1) // stride, record.last_step - after
        row = record.last_row
        while cross and high < record.last_step and distance(links.ring[row & index.mask].after, True):
            row, high = row + distance(links.ring[row & index.mask].after, True), high + 1
        n = int64s(counts)[i] = max(high // stride - low + 1, 0) if high >= 0 else 0
        if n:
            low += share_of(n, doubles(fractions)[i])
            int64s(picked)[i] = id_of(partition, row_at(index, links, record, low * stride))
    return picked, counts


cdef int64_t count_starts(EpisodeIndex index, Links links, Starts starts, int64_t* row, int64_t wanted) noexcept:
    """Walks an episode from `row`, over its holes. If it comes to start number `wanted`, `row` is left there."""
    cdef int64_t gap, count = 0, at = row[0]
    while at >= 0:
        if is_start(starts, at & index.mask):
            if count == wanted:
                row[0] = at
                break
            count += 1
        gap = distance(links.ring[at & index.mask].after, False)
        at = at + gap if gap else record_of(index, at).next_row
    return count


def places_of(Table table not None, cnp.ndarray ids):
    """Each row's step number, and how many steps follow it with no hole. Both are -1 for padding."""
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    cdef cnp.ndarray numbers = vector(count, cnp.NPY_INT64), left = vector(count, cnp.NPY_INT64)
    cdef Partition partition
    cdef EpisodeIndex index
    cdef const Place* place
    cdef int64_t row
    for i in range(count):
        int64s(numbers)[i] = int64s(left)[i] = -1
        if int64s(ids)[i] == -1:
            continue
        partition, row = live_holder(table, int64s(ids)[i]), row_of(int64s(ids)[i])
        if partition.holes and partition.episodes is None:  # The next hole would undo the index again.
            int64s(numbers)[i] = origin_at(partition, row).step >> ORIGIN_BITS
            int64s(left)[i] = steps_left(<Links>partition.links, row, partition.slots) - 1
        else:
            index = episodes_of(partition)
            place = index.places + (row & index.mask)
            int64s(numbers)[i], int64s(left)[i] = place.step, index.records[place.episode].last_step - place.step
    return numbers, left
