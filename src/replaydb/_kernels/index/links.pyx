"""Links each row to its neighbours in its stream, and walks the links.

The links are derived from the step words when a view first needs them, and extended as rows arrive. So
`add` does not pay for them and checkpoints do not hold them.
"""

cimport cython
cimport numpy as cnp
from libc.string cimport memcpy, memset

from replaydb._kernels.arrays cimport doubles, int64s, matrix, vector
from replaydb._kernels.memory.log cimport Extent, search
from replaydb._kernels.native cimport BEGINS, GAP, STEP_BITS, load32, row_of
from replaydb._kernels.table.partition cimport is_hole
from replaydb._kernels.table.table cimport holder

from replaydb._kernels.refusals import no_row
from replaydb.errors import CorruptionError

cnp.import_array()


@cython.final
cdef class Links:
    pass


cdef int64_t next_step(Partition partition, StepCursor* cursor, int64_t row) except -1:
    cdef Extent* extent
    if cursor.left < 4:
        partition.steps.checked(4 * row, 4)
        extent = search(partition.steps.extents, partition.steps.count, 4 * row)
        cursor.left = min(extent.end - 4 * row, 65536)
        cursor.at = partition.steps.checked(4 * row, cursor.left)
    cdef uint32_t step = load32(cursor.at)
    cursor.at += 4
    cursor.left -= 4
    if step >> STEP_BITS >= partition.streams.count:
        raise CorruptionError("the store is damaged: a row names an unknown stream")
    return step


cdef Block widened(Partition partition, Block per_stream, Py_ssize_t width):
    """An array with `width` bytes for each of the partition's streams; new entries are zero."""
    cdef Py_ssize_t needed = partition.streams.count * width
    if per_stream is not None and per_stream.size >= needed:
        return per_stream
    cdef Block wider = partition.arena.side_block(2 * needed)
    if per_stream is not None:
        memcpy(wider.data, per_stream.data, per_stream.size)
    return wider


cdef Links links_of(Partition partition):
    cdef Links links = <Links>partition.links
    if links is None:
        links = Links.__new__(Links)
        links.block = partition.arena.side_block(partition.slots * sizeof(Link))
        links.ring, links.mask = <Link*>links.block.data, partition.slots - 1
        partition.links = links
    if links.end == partition.end:
        return links

    links.one_stream = partition.streams.count == 1
    links.newest = widened(partition, links.newest, sizeof(int64_t))
    cdef int64_t* newest = <int64_t*>links.newest.data  # Row + 1.
    cdef StepCursor cursor = StepCursor(NULL, 0)
    cdef int64_t row, step, previous
    cdef uint32_t link
    for row in range(max(links.end, partition.first), partition.end):
        step = next_step(partition, &cursor, row)
        previous, link = newest[step >> STEP_BITS] - 1, step & BEGINS
        if partition.holes and previous >= partition.first and (is_hole(partition, previous) or is_hole(partition, row)):
            step |= GAP
        if previous >= partition.first and not step & GAP and row - previous < <int64_t>1 << 31:
            link |= (row - previous) << 1
            links.ring[previous & links.mask].after = link
        elif previous >= partition.first:
            links.last_gap = row + 1
        links.ring[row & links.mask] = Link(0, link)
        newest[step >> STEP_BITS] = row + 1
        links.end = row + 1
    links.end = partition.end
    return links


cdef void cut_out(Partition partition, int64_t row) noexcept:
    """For a row that becomes a hole."""
    cdef Links links = <Links>partition.links
    if links is None or row >= links.end:
        return
    cdef Link* link = links.ring + (row & links.mask)
    cdef int64_t previous = row - distance(link.before, True), following = row + distance(link.after, True)
    if partition.first <= previous < row:
        links.ring[previous & links.mask].after = 0
    links.ring[following & links.mask].before &= 1
    links.last_gap = max(links.last_gap, following + 1)
    link[0] = Link(0, link.before & 1)


cdef Partition linked_holder(Table table, int64_t row_id):
    cdef void* found = holder(table, row_id)
    if found == NULL:
        raise no_row(row_id)
    if (<Partition>found).links is None or (<Links>(<Partition>found).links).end != (<Partition>found).end:
        links_of(<Partition>found)
    return <Partition>found


cdef inline void follow_neighbours(
    Links links, int64_t* last, int64_t* taken, int64_t* steps, Py_ssize_t length
) noexcept:
    cdef int64_t k, start = last[0], run = neighbours(links.ring, links.mask, start, length - 1) + 1
    for k in range(run):
        steps[k] = start + k
    last[0], taken[0] = start + run - 1, run


def follow(Table table not None, cnp.ndarray ids, Py_ssize_t length, bint cross_episodes, bint mark_first):
    """From each id, `length` steps of its stream, padded with -1.

    Also returns each one's last id, how many steps it has and, if asked, which steps begin an episode.
    """
    if length < 1:
        raise ValueError("length must be at least 1")
    cdef const int64_t* starts = int64s(ids)
    cdef Py_ssize_t i, k, count = cnp.PyArray_SIZE(ids)
    cdef cnp.ndarray step_ids = matrix(count, length, cnp.NPY_INT64), last_ids = vector(count, cnp.NPY_INT64)
    cdef cnp.ndarray lengths = vector(count, cnp.NPY_INT64), tables = vector(2 * count, cnp.NPY_INT64)
    cdef cnp.ndarray first = matrix(count, length, cnp.NPY_BOOL) if mark_first else None
    cdef int64_t* steps = int64s(step_ids)
    cdef int64_t* last = int64s(last_ids)
    cdef int64_t* taken = int64s(lengths)
    cdef void** links = <void**>int64s(tables)
    cdef char* begins = cnp.PyArray_BYTES(first) if mark_first else NULL
    cdef int64_t* unfinished = int64s(tables) + count
    cdef Py_ssize_t went, going = 0
    cdef uint32_t link
    cdef Partition partition
    cdef int64_t gap
    for i in range(count):
        partition = linked_holder(table, starts[i])
        links[i] = <void*>partition.links
        last[i], taken[i] = starts[i], 1
        ask_for_links(<Links>links[i], starts[i], length)
    for i in range(count):
        follow_neighbours(<Links>links[i], last + i, taken + i, steps + i * length, length)
        if mark_first:
            memset(begins + i * length, 0, length)
            begins[i * length] = (<Links>links[i]).ring[starts[i] & (<Links>links[i]).mask].before & 1
        if taken[i] < length:
            unfinished[going] = i
            going += 1
    while going:  # A step at a time for the whole batch, so that cache misses overlap.
        went, going = going, 0
        for k in range(went):
            i = unfinished[k]
            link = (<Links>links[i]).ring[last[i] & (<Links>links[i]).mask].after
            gap = distance(link, cross_episodes)
            if gap == 0:
                memset(steps + i * length + taken[i], -1, (length - taken[i]) * sizeof(int64_t))
                continue
            last[i] += gap
            steps[i * length + taken[i]] = last[i]
            if mark_first:
                begins[i * length + taken[i]] = link & 1
            taken[i] += 1
            if taken[i] < length:
                prefetch((<Links>links[i]).ring + (last[i] & (<Links>links[i]).mask))
                unfinished[going] = i
                going += 1
    return step_ids, last_ids, lengths, first


def count_steps(Table table not None, cnp.ndarray ids, int64_t most):
    """How many steps each id's episode has from there on, up to `most`."""
    cdef cnp.ndarray lengths = vector(cnp.PyArray_SIZE(ids), cnp.NPY_INT64)
    cdef const int64_t* starts = int64s(ids)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(ids)):
        ask_for_links(<Links>linked_holder(table, starts[i]).links, starts[i], most)
    for i in range(cnp.PyArray_SIZE(ids)):
        int64s(lengths)[i] = steps_left(<Links>linked_holder(table, starts[i]).links, starts[i], most)
    return lengths


cdef int64_t steps_left(Links links, int64_t at, int64_t most) noexcept:
    cdef int64_t steps = 1 + neighbours(links.ring, links.mask, at, most - 1)
    at += steps - 1
    while steps < most and distance(links.ring[at & links.mask].after, False):
        at += distance(links.ring[at & links.mask].after, False)
        steps += 1
    return steps


def pick_in_episode(Table table not None, cnp.ndarray ids, cnp.ndarray fractions, bint from_start):
    """For each id, the step that lies a fraction of the way from it (or its episode's start) to the end."""
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
    if cnp.PyArray_SIZE(fractions) != count:
        raise ValueError("each id needs a fraction")
    cdef cnp.ndarray picked = vector(count, cnp.NPY_INT64)
    cdef Partition partition
    cdef Links links
    cdef int64_t start, steps, gap
    for i in range(count):
        start = int64s(ids)[i]
        partition = linked_holder(table, start)
        links = <Links>partition.links
        while from_start:
            gap = distance(links.ring[start & links.mask].before, False)
            if gap == 0 or row_of(start) - gap < partition.first:
                break
            start -= gap
        steps = steps_left(links, start, partition.slots)
        for _ in range(<int64_t>(doubles(fractions)[i] * steps) if 0 <= doubles(fractions)[i] < 1 else steps):
            start += distance(links.ring[start & links.mask].after, False)
        int64s(picked)[i] = start
    return picked
