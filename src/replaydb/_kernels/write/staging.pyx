"""Writes rows past the ends of the logs, where nobody looks, and finds where their episodes begin and end."""

import numpy as np

cimport cython
from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memset

from replaydb._kernels.memory.layout cimport Column, Copy, Layout, Pair, Value, is_termination, raised_in_row
from replaydb._kernels.memory.log cimport append, claim
from replaydb._kernels.memory.arena cimport grow
from replaydb._kernels.native cimport BEGINS, CONTINUES, ENDS, FOLLOWS, GAP, STEP_BITS, TERMINATED, copy, equal, store32, store64
from replaydb._kernels.table.streams cimport CUT, Stream, Streams
from replaydb._kernels.write.boundaries cimport Boundaries
from replaydb._kernels.write.runs cimport (
    RUN, Outflow, any_flag_bytes, any_set, are_steady, bypassing_cache_pays, can_bypass_cache, close_outflow,
    copy_columns, flow, go_on, open_outflow, prepare_outflow,
)

from replaydb.errors import SchemaError

cdef enum:
    CACHE_BYTES = 64 << 20  # New rows of a smaller partition are better left in the cache, for sampling.
    LEAST_UNCACHED_BYTES = 16 << 10

cdef int64_t REFERENCE_REACH = <int64_t>8 << 32
cdef bint may_bypass_cache = bypassing_cache_pays(), must_bypass_cache = False


def always_bypass_cache(bint always):
    """For tests, whose buffers are small. Returns whether this processor can."""
    global must_bypass_cache
    must_bypass_cache = always and can_bypass_cache()
    return can_bypass_cache()


cdef int stage(Table table, Intake* intake, const Placement* placement, stream, list stream_names) except -1:
    cdef Layout layout = table.layout
    if not layout.casts:
        return stage_rows(table, intake, placement, stream, stream_names)
    cdef Intake widened = intake[0]
    cdef Py_ssize_t k, columns = len(layout.columns)
    cdef Column column
    cdef list kept = []
    widened.values = NULL
    grow(&widened.values, 0, (columns + len(layout.casts)) * sizeof(Value))
    try:
        memcpy(widened.values, intake.values, columns * sizeof(Value))
        for k, (column, dtype) in enumerate(layout.casts if intake.rows else ()):
            raw = PyMemoryView_FromMemory(
                <char*>intake.values[column.index].data, intake.rows * column.size, PyBUF_READ
            )
            kept.append(np.frombuffer(raw, column.dtype).astype(dtype).tobytes())
            widened.values[columns + k].data = <bytes>kept[k]
            widened.values[columns + k].size = len(kept[k]) // intake.rows
        return stage_rows(table, &widened, placement, stream, stream_names)
    finally:
        free(widened.values)


cdef int stage_rows(
    Table table, Intake* intake, const Placement* placement, object stream, list stream_names
) except -1:
    cdef Py_ssize_t i = 0, index = -1
    cdef int64_t name
    cdef Partition partition = None
    cdef void* found
    cdef bint may_cut = True, in_runs = intake.rows > 8 and not (
        table.layout.has_heap or placement.partitions or placement.marks or stream_names is not None
    )
    while i < intake.rows:
        found = target(table, placement, i)
        if found != <void*>partition:
            partition, index = <Partition>found, -1
        if in_runs and partition.staged:
            i += stage_run(table, partition, intake, placement.streams, index, i)
            if i == intake.rows:
                return reserve(table, partition, 0)
        if placement.streams:
            name = placement.streams[i]
            if stream_names is not None:
                index = partition.streams.index_of(stream_names[name], partition.first)
            elif 0 <= name < partition.streams.numbered_count and partition.streams.numbered[name]:
                index = partition.streams.numbered[name] - 1
            else:
                index = partition.streams.index_of(name, partition.first)
        elif index < 0:
            index = partition.streams.index_of(stream, partition.first)
        if placement.marks:
            apply_mark(partition.streams, index, placement.marks[i])
            may_cut = placement.marks[i] & (FOLLOWS | CONTINUES) != FOLLOWS
        stage_row(table, table.layout, partition, partition.streams, index, intake.values, i, may_cut)
        i += 1
        reserve(table, partition, 0 if placement.partitions else intake.rows - i)
    return 0


cdef void apply_mark(Streams streams, Py_ssize_t index, int64_t mark) noexcept:
    cdef Stream* state = streams.states + index
    if mark & (BEGINS | GAP):
        state.pending = state.pending & ~CUT | BEGINS | (mark & GAP)
    elif mark & CONTINUES and state.last < 0:
        state.pending, streams.evicted[index] = GAP, max(mark >> STEP_BITS, 0)
    elif mark & CONTINUES and not state.pending:
        state.pending = GAP


cdef inline int reserve(Table table, Partition partition, Py_ssize_t coming) except -1:
    """Makes the rings large enough for the staged rows and `coming` more."""
    cdef int64_t slots = partition.slots
    cdef int64_t needed = min(partition.end - partition.first + partition.staged + coming, partition.limit)
    while slots < min(needed, table.capacity):
        slots *= 2
    if slots != partition.slots:
        partition.set_slots(slots)
    if 0 < partition.ring_slots < min(needed, table.capacity):
        needed = max(needed, partition.ring_slots * 3 // 2)
        partition.set_ring_slots(min(needed, partition.limit, table.capacity))
    return 0


cdef Py_ssize_t stage_run(
    Table table, Partition partition, Intake* intake, const int64_t* names, Py_ssize_t index, Py_ssize_t start
) noexcept:
    """`stage_row` for as many rows as need nothing but copying, a column at a time. Returns how many.

    It stops at the end of a block, at a stream that is new or has just been reopened, and at a row whose
    boundaries take more than that to find.
    """
    cdef Layout layout = table.layout
    cdef Streams streams = partition.streams
    cdef const Value* values = intake.values
    cdef Stream* states = streams.states
    cdef const int* numbered = streams.numbered
    cdef uint64_t name, numbered_count = streams.numbered_count
    cdef Py_ssize_t width = layout.width, pair_bytes = layout.pair_bytes, at = start, count, i
    cdef Py_ssize_t stop = min(
        intake.rows, start + partition.rows.room // width, start + partition.steps.room // 4
    )
    cdef int64_t row, episodes = 0, cuts = 0
    cdef char* records
    cdef char* words
    cdef char* expecteds = streams.expected
    cdef char* expected[RUN]
    cdef uint32_t indexes[RUN]
    cdef uint8_t differs[RUN]
    cdef Outflow outflow
    cdef bint uncached = bypasses_cache(partition, stop - start) and prepare_outflow(&outflow, layout, values)
    cdef int flags, pending
    cdef bint may_end, steady
    cdef Boundaries boundaries = <Boundaries>layout.boundaries
    if uncached:
        open_outflow(&outflow, partition.rows.tail)
    while at < stop and layout.copy_count and width > 1:
        count = min(RUN, stop - at)
        steady = names != NULL and boundaries is None and are_steady(streams, names + at, count)
        if steady:
            index = numbered[names[at]] - 1
            for i in range(count):
                indexes[i] = <uint32_t>index + <uint32_t>i
            for i in range(count):
                expected[i] = expecteds + (index + i) * pair_bytes
        else:
            count = 0
        memset(differs, 0, RUN)
        while count < min(RUN, stop - at):
            if names:
                name = names[at + count]
                index = numbered[name] - 1 if name < numbered_count else -1
            if index < 0 or states[index].digested or (
                boundaries is not None
                and not boundaries.is_ordinary(streams.carried + index * layout.carried_bytes, values, at + count)
            ):
                stop = at + count
                break
            indexes[count], expected[count] = index, expecteds + index * pair_bytes
            count += 1
        if count == 0:
            break
        records, words = claim(partition.rows, count * width), claim(partition.steps, count * 4)
        if uncached:
            flow(&outflow, at, count, expected, differs)
        else:
            copy_columns(layout, values, at, count, records, expected, differs)
        row = partition.end + partition.staged
        may_end = boundaries is not None or any_flag_bytes(layout, values, at, count)
        steady = steady and not may_end and not any_set(differs)
        if steady:
            go_on(states + index, index, words, row, count)
        for i in range(0 if steady else count):
            flags, pending = ending(layout, values, at + i) if may_end else 0, states[indexes[i]].pending
            if pending | differs[i]:
                pending = pending or BEGINS | CUT
                episodes += 1
                cuts += (pending & CUT) != 0
            store32(words + 4 * i, indexes[i] << STEP_BITS | flags | (pending & (BEGINS | GAP)))
            states[indexes[i]] = Stream(row + i, BEGINS if flags else 0, True, False)
        partition.staged += count
        at += count
    if uncached:
        close_outflow(&outflow)
    table.episodes += episodes
    table.cuts += cuts
    return at - start


cdef inline bint bypasses_cache(Partition partition, Py_ssize_t rows) noexcept:
    cdef int64_t width = partition.layout.width
    return rows > 0 and must_bypass_cache or (
        may_bypass_cache and rows * width >= LEAST_UNCACHED_BYTES
        and (partition.end - partition.first) * width > CACHE_BYTES
    )


@cython.boundscheck(False)
cdef inline int stage_row(
    Table table, Layout layout, Partition partition, Streams streams, Py_ssize_t index,
    Value* values, Py_ssize_t i, bint may_cut,
) except -1:
    cdef Stream* state = streams.states + index
    cdef int64_t row = partition.end + partition.staged
    cdef char* expected = streams.expected + index * layout.pair_bytes
    cdef const Copy* part
    cdef const Pair* pair
    cdef bint differs = False
    cdef int k, flags
    if layout.has_heap:
        open_heap_row(table, partition, row)
    state.last = row
    state.changed = True
    partition.staged += 1

    cdef char* record = append(partition.rows, layout.width)
    if layout.copy_count == 0:
        record[0] = 0  # A row of mutable fields alone has one byte of padding.
    for k in range(layout.copy_count):
        part = layout.copies + k
        copy(record + part.offset, values[part.column].data + i * part.size, part.size)
    if layout.has_heap:
        store64(record, partition.heap.floor)
        differs = store_heap_values(partition, index, layout.heap_current, record, values, i)

    if not state.pending:
        if state.digested:
            differs = differs_from_digest(layout, streams, index, values, i)
        else:
            for k in range(layout.pair_count):
                pair = layout.pairs + k
                differs |= not equal(
                    expected + pair.offset, values[pair.current].data + i * pair.size, pair.size
                )
    for k in range(layout.pair_count):
        pair = layout.pairs + k
        copy(expected + pair.offset, values[pair.following].data + i * pair.size, pair.size)
    if layout.has_heap:
        store_heap_values(partition, index, layout.heap_following, record, values, i)
        if partition.heap.log.end - partition.heap.floor > REFERENCE_REACH:
            raise SchemaError("the row is too large: its values may take at most 16 GiB together")

    if layout.boundaries is None:
        flags = ending(layout, values, i)
    else:
        flags = (<Boundaries>layout.boundaries).judge(
            layout, streams.carried + index * layout.carried_bytes, values, i, differs
        )
        if flags & BEGINS:
            state.pending = state.pending & ~CUT | BEGINS
        differs, flags = flags & CUT, flags & (ENDS | TERMINATED)
    if differs and may_cut and not state.pending:
        state.pending = BEGINS | CUT
    store32(
        append(partition.steps, 4), <uint32_t>index << STEP_BITS | flags | (state.pending & (BEGINS | GAP))
    )
    if state.pending:
        table.episodes += 1
        table.cuts += (state.pending & CUT) != 0
    state.pending, state.digested = BEGINS if flags else 0, False
    if flags and layout.families:
        streams.memos[index] = None
    return 0


cdef int open_heap_row(Table table, Partition partition, int64_t row) except -1:
    cdef int64_t kept, frames, through_stacks
    if partition.staged == 0:
        partition.staged_heap, partition.staged_floor = partition.heap.log.end, partition.heap.floor
    if row >= partition.next_floor_row:
        # A row holds on to the heap of up to two generations before it: a quarter of the rows kept. But a
        # frame should pass through its stack within one, since sharing it saves more than that costs.
        kept, frames = rows_kept(table, partition), table.layout.most_frames
        through_stacks = min(len(partition.streams.holding) * frames, kept // 2) if frames > 1 else 0
        partition.heap.advance(row, max(kept // 10, through_stacks, 2 * (frames + 1)))
        partition.streams.raise_floor(partition.heap)
        partition.next_floor_row = row + max(min(len(partition.streams.holding), kept // 40), 4)
    if partition.heap.log.end - partition.heap.floor > REFERENCE_REACH // 2:
        partition.heap.floor = partition.heap.log.end
    return 0


cdef inline int64_t rows_kept(Table table, Partition partition) noexcept:
    """How many rows the partition holds, or can expect to hold before it loses one."""
    cdef int64_t share = partition.limit
    if not partition.exempt:
        share = min(share, (table.capacity - table.reserved) // len(table.partitions))
    return max(partition.end - partition.first, min(share, 1 << 20))


cdef int store_heap_values(
    Partition partition, Py_ssize_t index, list columns, char* record, Value* values, Py_ssize_t i
) except -1:
    """Returns whether a paired value differs from the one before it."""
    cdef Column column
    cdef bint differs = False
    cdef list memos = partition.streams.memos[index]
    if memos is None and partition.layout.families:
        memos = partition.streams.new_memos(index)
    for column in columns:
        differs |= partition.heap.store(record, column, memos, values + column.index, i) and column.is_paired
    return differs


cdef int differs_from_digest(
    Layout layout, Streams streams, Py_ssize_t index, Value* values, Py_ssize_t i
) except -1:
    cdef const Pair* pair
    cdef int k
    for k in range(layout.pair_count):
        pair = layout.pairs + k
        memcpy(
            streams.expected + index * layout.pair_bytes + pair.offset,
            values[pair.current].data + i * pair.size, pair.size,
        )
    streams.states[index].digested = False
    return streams.digest(index) != streams.digests[index]


cdef inline int ending(Layout layout, const Value* values, Py_ssize_t i) noexcept:
    """ENDS if the row ends its episode, and TERMINATED too if it does so by termination."""
    if layout.boundaries is not None:
        return (<Boundaries>layout.boundaries).ending(layout, values, i)
    cdef int raised = raised_in_row(layout, values, i)
    return 0 if not raised else ENDS | TERMINATED if is_termination(raised) else ENDS


cdef void take_back(Partition partition) noexcept:
    if partition.staged:
        partition.rows.truncate(partition.end * partition.layout.width)
        partition.steps.truncate(partition.end * 4)
        if partition.layout.has_heap:
            partition.heap.take_back(partition.staged_heap, partition.staged_floor)
        partition.streams.forget_since(partition.end)
        partition.staged = 0
