"""Appends rows in two steps, so that a call that raises changes nothing.

Staging writes bytes past the ends of the logs, where nobody looks, and can fail. Committing evicts,
moves the ends and sets the side columns, and cannot.
"""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from .layout cimport Column, Copy, Flag, Layout, Pair, Value
from .log cimport append, find
from .native cimport BEGINS, ENDS, GAP, STEP_BITS, TERMINATED, copy, equal, load32, load64, store32, store64
from .partition cimport Partition, evict_oldest
from .side cimport cell
from .streams cimport CUT, Stream, Streams
from .table cimport id_of, item, mass_of

from replaydb.errors import CapacityError, SchemaError

cdef enum:
    FLAG_TERMINATED = 0
    FLAG_TRUNCATED = 1
    FLAG_DONE = 2  # Beside a `terminated` field.
    FLAG_DONE_ALONE = 3

cdef int64_t REFERENCE_REACH = <int64_t>8 << 32


cdef int append_rows(
    Table table, Intake* intake, const Placement* placement, object stream, list stream_names, int64_t* ids
) except -1:
    cdef int64_t episodes = table.episodes, cuts = table.cuts
    if table.reserved >= table.capacity:
        check_room(table, intake.rows, placement)
    if table.prioritized:
        table.find_highest()
    try:
        stage(table, intake, placement, stream, stream_names)
    except BaseException:
        table.episodes, table.cuts = episodes, cuts
        for partition in table.partitions:
            take_back(partition)
        raise
    commit(table, intake, placement, ids)
    return 0


cdef inline void* target(Table table, const Placement* placement, Py_ssize_t row) noexcept:
    return item(table.partitions, placement.partitions[row] if placement.partitions else placement.partition)


cdef int check_room(Table table, Py_ssize_t rows, const Placement* placement) except -1:
    """Exempt partitions may claim the whole capacity, and then no other row can be let in."""
    cdef Partition partition
    cdef Py_ssize_t i
    cdef dict room = {}
    for name in table.limits:
        room[name] = table.limits[name] - len(table.by_name.get(name, ()))
    cdef int64_t left = sum(room.values())
    for i in range(rows):
        partition = <Partition>target(table, placement, i)
        if partition.exempt:
            left -= room[partition.name] > 0
            room[partition.name] -= 1
        elif left <= 0:
            raise CapacityError(
                f"no room for a row in partition {partition.name!r}: the partitions named in "
                f"partition_capacity hold all {table.capacity:,} rows. Raise the capacity with resize()"
            )
    return 0


cdef int stage(
    Table table, Intake* intake, const Placement* placement, object stream, list stream_names
) except -1:
    cdef Py_ssize_t i, index = -1
    cdef int64_t name, needed, slots
    cdef Partition partition = None
    cdef void* found
    for i in range(intake.rows):
        found = target(table, placement, i)
        if found != <void*>partition:
            partition, index = <Partition>found, -1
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
        if placement.marks and placement.marks[i] & (BEGINS | GAP):
            partition.streams.states[index].pending &= ~CUT
            partition.streams.states[index].pending |= BEGINS | (placement.marks[i] & GAP)
        stage_row(table, table.layout, partition, partition.streams, index, intake.values, i)
        needed = partition.end - partition.first + partition.staged
        if needed > partition.slots and partition.slots < min(partition.limit, table.capacity):
            slots = 2 * partition.slots
            while not placement.partitions and slots < min(
                needed + intake.rows - i - 1, partition.limit, table.capacity
            ):
                slots *= 2
            partition.set_slots(slots)
    return 0


@cython.boundscheck(False)
cdef inline int stage_row(
    Table table, Layout layout, Partition partition, Streams streams, Py_ssize_t index,
    Value* values, Py_ssize_t i,
) except -1:
    cdef Stream* state = streams.states + index
    cdef int64_t row = partition.end + partition.staged
    cdef char* expected = streams.expected + index * layout.pair_bytes
    cdef const Copy* part
    cdef const Pair* pair
    cdef bint differs = False
    cdef int k, flags
    if layout.has_heap:
        open_heap_row(partition, row)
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
                differs |= not equal(expected + pair.offset, values[pair.current].data + i * pair.size, pair.size)
        if differs:
            state.pending = BEGINS | CUT
    for k in range(layout.pair_count):
        pair = layout.pairs + k
        copy(expected + pair.offset, values[pair.following].data + i * pair.size, pair.size)
    if layout.has_heap:
        store_heap_values(partition, index, layout.heap_following, record, values, i)
        if partition.heap.log.end - partition.heap.floor > REFERENCE_REACH:
            raise SchemaError("the row is too large: its values may take at most 16 GiB together")

    flags = ending(layout, values, i)
    store32(append(partition.steps, 4), <uint32_t>index << STEP_BITS | flags | (state.pending & (BEGINS | GAP)))
    if state.pending:
        table.episodes += 1
        table.cuts += (state.pending & CUT) != 0
    state.pending, state.digested = BEGINS if flags else 0, False
    if flags and layout.families:
        streams.memos[index] = None
    return 0


cdef int open_heap_row(Partition partition, int64_t row) except -1:
    if partition.staged == 0:
        partition.staged_heap, partition.staged_floor = partition.heap.log.end, partition.heap.floor
    if row >= partition.next_floor_row:
        partition.streams.raise_floor(partition.heap, row)
        partition.next_floor_row = row + partition.streams.count
    if partition.heap.log.end - partition.heap.floor > REFERENCE_REACH // 2:
        partition.heap.floor = partition.heap.log.end
    return 0


cdef int store_heap_values(
    Partition partition, Py_ssize_t index, list columns, char* record, Value* values, Py_ssize_t i
) except -1:
    """Returns whether a paired value differs from the one before it."""
    cdef Column column
    cdef bint differs = False
    cdef list memos = partition.streams.memos[index]
    if memos is None and partition.layout.families:
        memos = partition.streams.memos[index] = [None] * partition.layout.families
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
    """ENDS if every agent has ended, and TERMINATED too if every agent has terminated."""
    cdef int k = 0, raised, flags = ENDS | TERMINATED
    cdef Py_ssize_t agent
    cdef const Flag* flag
    cdef const char* source
    cdef uint64_t bits
    while k < layout.flag_count:
        agent, raised = layout.flags[k].agent, 0
        while k < layout.flag_count and layout.flags[k].agent == agent:
            flag = layout.flags + k
            source = values[flag.column].data + i * values[flag.column].size + flag.offset
            if flag.size == 1:
                bits = <uint8_t>source[0]
            elif flag.size == 2:
                bits = <uint8_t>source[0] | <uint8_t>source[1] << 8
            else:
                bits = load32(source) if flag.size == 4 else load64(source)
            raised |= ((bits & flag.mask) != 0) << flag.kind
            k += 1
        if not raised:
            return 0
        if not (raised & 1 << FLAG_TERMINATED or raised == 1 << FLAG_DONE_ALONE):
            flags = ENDS
    return flags if k else 0


cdef void take_back(Partition partition) noexcept:
    if partition.staged:
        partition.rows.truncate(partition.end * partition.layout.width)
        partition.steps.truncate(partition.end * 4)
        if partition.layout.has_heap:
            partition.heap.take_back(partition.staged_heap, partition.staged_floor)
        partition.streams.forget_since(partition.end)
        partition.staged = 0


cdef void commit(Table table, Intake* intake, const Placement* placement, int64_t* ids) noexcept:
    cdef Py_ssize_t i
    cdef Partition partition = None, victim
    cdef int64_t size
    cdef bint alone = len(table.partitions) == 1, has_mutable = table.layout.mutable_width
    cdef double priority = placement.priority, mass = table.highest_mass
    if table.prioritized:
        if placement.priorities or priority >= 0:
            table.highest_known = False
            mass = mass_of(table, priority) if priority >= 0 else 0
        else:
            priority = table.highest
    for i in range(intake.rows):
        if i == 0 or placement.partitions:
            partition = <Partition>target(table, placement, i)
        size = partition.end - partition.first
        if size >= partition.limit or (alone and size >= table.capacity):
            evict_oldest(partition)
        elif table.size < table.capacity:
            table.size += 1
        else:
            victim = table.largest()
            if not partition.exempt and size >= victim.end - victim.first:
                evict_oldest(partition)
            else:
                table.evict_from(victim)
                victim.release()
                table.size += 1
        if table.prioritized:
            if placement.priorities:
                priority = placement.priorities[i]
                mass = mass_of(table, priority)
            partition.set_priority(partition.end, priority, mass)
        if has_mutable:
            set_mutable(partition, intake.values, i)
        ids[i] = id_of(partition, partition.end)
        partition.end += 1
        partition.staged -= 1
        if partition.end - partition.first != size:
            table.rank(partition)
        if partition.staged == 0:
            partition.release()
    table.version += intake.rows


cdef void set_mutable(Partition partition, const Value* values, Py_ssize_t i) noexcept:
    cdef char* mutable = cell(partition.mutable, partition.end)
    cdef const char* record
    cdef Column column
    for column in partition.layout.mutable_columns:
        if column.in_heap:
            record = find(partition.rows, partition.end * partition.layout.width, partition.layout.width)
            store64(mutable + column.mutable_offset, load64(record) + 8 * <int64_t>load32(record + column.offset))
        else:
            copy(mutable + column.mutable_offset, values[column.index].data + i * column.size, column.size)
