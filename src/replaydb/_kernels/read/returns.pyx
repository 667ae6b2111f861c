"""N-step returns."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from replaydb._kernels.arrays cimport data_of, int64s, vector
from replaydb._kernels.memory.layout cimport Column, Layout, is_raised, is_termination
from replaydb._kernels.index.links cimport Link, Links, distance, links_of
from replaydb._kernels.memory.log cimport Extent, extent_of
from replaydb._kernels.memory.arena cimport Span, grow, read_ahead
from replaydb._kernels.native cimport prefetch, row_of
from replaydb._kernels.read.gather cimport pick_columns
from replaydb._kernels.table.partition cimport Partition
from replaydb._kernels.table.table cimport Table, holder

from replaydb._kernels.refusals import no_row

cnp.import_array()

cdef enum:
    MOST_FLAGS = 5  # One for each role that ends an episode.
    AHEAD = 24  # Walks between asking for one's rows and reading them.


cdef struct Walk:
    void* partition
    const Link* ring
    int64_t mask
    const char* record
    int64_t bytes_left  # After this row, in the same extent.
    int64_t steps
    double total, discount


def packed_returns(
    Table table not None, Column reward not None, cnp.ndarray ids, int64_t n, double gamma, bint stop_at_flags,
    dict from_first not None, dict from_last not None,
):
    """Values, last ids, returns, discounts and steps taken, read straight from the row records.

    The values are those of the columns in the two dicts, at each return's first and last step.
    The reward is one float32 or float64; it and the flags, which are not per agent, are in the record.
    `stop_at_flags` is for episodes that may have been recorded under other roles.
    """
    cdef Layout layout = table.layout
    cdef int kind = reward.dtype.type_num
    if reward is not layout.columns[reward.index] or not is_packed(reward) or reward.ndim:
        raise ValueError("the reward is not a number in the row record")
    if kind != cnp.NPY_FLOAT32 and kind != cnp.NPY_FLOAT64:
        raise ValueError("the reward is not a float32 or float64")
    cdef Py_ssize_t i, k, going, went, count = cnp.PyArray_SIZE(ids), width = layout.width
    cdef cnp.ndarray last_ids = cnp.PyArray_Copy(ids), sums = vector(count, kind), discounts = vector(count, kind)
    cdef cnp.ndarray lengths = vector(count, cnp.NPY_INT64)
    cdef int64_t* last = int64s(last_ids)
    cdef int64_t* taken = int64s(lengths)
    cdef int64_t gap
    cdef Py_ssize_t reward_at = reward.offset
    cdef bint is_first_round
    cdef Walk* walks = NULL
    cdef Walk* walk
    cdef float single
    cdef double value
    cdef Py_ssize_t[MOST_FLAGS] flag_offsets
    find_flags(layout, flag_offsets)
    grow(&walks, 0, count * (sizeof(Walk) + sizeof(Span) + sizeof(Py_ssize_t) + sizeof(char*)))
    cdef Span* spans = <Span*>(walks + count)
    cdef Py_ssize_t* unfinished = <Py_ssize_t*>(spans + count)
    cdef const char** records = <const char**>(unfinished + count)
    cdef dict values = {}
    table.reading += 1
    try:
        for i in range(count):
            begin(table, walks + i, last[i], walks[i - 1].partition if i else NULL)
            if i < AHEAD:
                ask_for_steps(walks + i, last[i], n, width, reward_at)
            spans[i], unfinished[i], records[i] = Span(walks[i].record, width), i, walks[i].record
        if table.arena.has_files:
            read_ahead(spans, count)
        is_first_round, going = True, count
        while going:  # In rounds over the whole batch, so that cache misses overlap.
            went, going = going, 0
            for k in range(went):
                if is_first_round and k + AHEAD < count:
                    ask_for_steps(walks + k + AHEAD, last[k + AHEAD], n, width, reward_at)
                i, gap = unfinished[k], 1
                walk = walks + i
                while gap == 1:  # The very next row has been asked for already, or soon is by the processor.
                    if kind == cnp.NPY_FLOAT32:
                        memcpy(&single, walk.record + reward_at, 4)
                        value = single
                    else:
                        memcpy(&value, walk.record + reward_at, 8)
                    walk.total += walk.discount * value
                    walk.discount *= gamma
                    walk.steps += 1
                    gap = distance(walk.ring[last[i] & walk.mask].after, False) if walk.steps < n else 0
                    if stop_at_flags and raised_in(layout, flag_offsets, walk.record):
                        gap = 0
                    last[i] += gap
                    walk.bytes_left -= gap * width
                    if walk.bytes_left < 0:
                        locate(walk, last[i], width)
                    else:
                        walk.record += gap * width
                if gap:
                    unfinished[going] = i
                    going += 1
                    prefetch(walk.ring + (last[i] & walk.mask))
                    prefetch(walk.record + reward_at)
                    prefetch(walk.record + width - 1)
            is_first_round = False
        pick_columns(layout, from_first, ids, records, values)
        for i in range(count):
            taken[i], records[i] = walks[i].steps, walks[i].record
            if is_termination(raised_in(layout, flag_offsets, walks[i].record)):
                walks[i].discount = 0
            if kind == cnp.NPY_FLOAT32:
                (<float*>cnp.PyArray_DATA(sums))[i] = walks[i].total
                (<float*>cnp.PyArray_DATA(discounts))[i] = walks[i].discount
            else:
                (<double*>cnp.PyArray_DATA(sums))[i] = walks[i].total
                (<double*>cnp.PyArray_DATA(discounts))[i] = walks[i].discount
        pick_columns(layout, from_last, ids, records, values)
    finally:
        table.reading -= 1
        free(walks)
    return values, last_ids, sums, discounts, lengths


def terminations():
    """Whether each set of raised flags, as a bit for each kind, is a termination."""
    return [is_termination(raised) for raised in range(16)]


cdef inline bint is_packed(Column column) noexcept:
    return not column.in_heap and column.mutable_offset < 0


cdef inline int begin(Table table, Walk* walk, int64_t row_id, void* linked) except -1:
    walk.partition = holder(table, row_id)
    if walk.partition == NULL:
        raise no_row(row_id)
    if walk.partition != linked:
        links_of(<Partition>walk.partition)
    walk.ring = (<Links>(<Partition>walk.partition).links).ring
    walk.mask = (<Links>(<Partition>walk.partition).links).mask
    walk.discount = 1
    return locate(walk, row_id, table.layout.width)


cdef inline void ask_for_steps(
    const Walk* walk, int64_t row_id, int64_t n, Py_ssize_t width, Py_ssize_t reward
) noexcept:
    """The first row, for the gather that follows; with one stream, the rows after it are the next steps."""
    cdef Py_ssize_t at, rows = 1
    if (<Partition>walk.partition).streams.count == 1 and n <= 8 and (n - 1) * width <= walk.bytes_left:
        rows = n
    prefetch(walk.ring + (row_id & walk.mask))
    for at in range(0, min(reward, 256), 64):
        prefetch(walk.record + at)
    for at in range(rows):
        prefetch(walk.record + at * width + reward)
    for at in range(rows * width - 1, max((rows - 1) * width + reward, rows * width - 256), -64):
        prefetch(walk.record + at)


cdef inline int locate(Walk* walk, int64_t row_id, Py_ssize_t width) except -1:
    cdef int64_t offset = row_of(row_id) * width
    cdef const Extent* extent = extent_of(<void*>(<Partition>walk.partition).rows, offset, width)
    walk.record, walk.bytes_left = extent.data + (offset - extent.start), extent.end - offset - width
    return 0


cdef int find_flags(Layout layout, Py_ssize_t* offsets) except -1:
    cdef Column column
    cdef int k
    for k in range(layout.flag_count):
        column = layout.columns[layout.flags[k].column]
        if k == MOST_FLAGS or not is_packed(column):
            raise ValueError("the flags are too many, or not in the row record")
        offsets[k] = column.offset
    return 0


cdef inline int raised_in(Layout layout, const Py_ssize_t* offsets, const char* record) noexcept:
    cdef int k, raised = 0
    for k in range(layout.flag_count):
        raised |= is_raised(layout.flags + k, record + offsets[k]) << layout.flags[k].kind
    return raised


def discounted_sums(cnp.ndarray rewards, double gamma):
    """Sums float32 or float64 rewards of shape [batch, steps, ...] over the steps."""
    if cnp.PyArray_NDIM(rewards) < 2:
        raise ValueError("rewards need a batch axis and a step axis")
    cdef bint single = cnp.PyArray_TYPE(rewards) == cnp.NPY_FLOAT32
    cdef const void* source = data_of(rewards, cnp.NPY_FLOAT32 if single else cnp.NPY_FLOAT64)
    cdef Py_ssize_t i, k, j, at, count = cnp.PyArray_DIM(rewards, 0), steps = cnp.PyArray_DIM(rewards, 1)
    cdef cnp.ndarray sums = rewards[:, 0].copy()
    cdef Py_ssize_t width = cnp.PyArray_SIZE(sums) // max(count, 1)
    cdef double total
    for i in range(count):
        for j in range(width):
            total = 0
            for k in range(steps - 1, -1, -1):
                at = (i * steps + k) * width + j
                total = total * gamma + (
                    (<const float*>source)[at] if single else (<const double*>source)[at]
                )
            if single:
                (<float*>cnp.PyArray_DATA(sums))[i * width + j] = total
            else:
                (<double*>cnp.PyArray_DATA(sums))[i * width + j] = total
    return sums
