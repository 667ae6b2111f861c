"""Appends rows in two steps, so that a call that raises changes nothing.

Staging writes bytes past the ends of the logs, where nobody looks, and can fail. Committing evicts,
moves the ends and sets the side columns, and cannot.
"""

from replaydb._kernels.index.pools cimport find_highest
from replaydb._kernels.memory.packing cimport packing_is_due
from replaydb._kernels.table.partition cimport Partition, item
from replaydb._kernels.table.table cimport id_of, mass_of
from replaydb._kernels.write.curated cimport commit_curated, prepare, stop_refusing
from replaydb._kernels.write.entering cimport evict_oldest_for, set_mutable
from replaydb._kernels.write.staging cimport stage, take_back, target

from replaydb._kernels.refusals import no_room


cdef int append_rows(
    Table table, Intake* intake, const Placement* placement, object stream, list stream_names, int64_t* ids
) except -1:
    cdef int64_t episodes = table.episodes, cuts = table.cuts
    cdef bint is_curated = table.is_curated or table.curates
    cdef bytes refused = None
    table.check_not_reading()
    if table.reserved >= table.capacity and not all_exempt(table, intake.rows, placement):
        check_room(table, intake.rows, placement)
    if table.prioritized and not placement.priorities and placement.priority < 0:
        find_highest(table)
    try:
        if is_curated:
            refused = prepare(table, intake.rows, placement)
        stage(table, intake, placement, stream, stream_names)
    except BaseException:
        table.episodes, table.cuts = episodes, cuts
        for partition in table.partitions:
            take_back(partition)
        raise
    finally:
        if refused is not None:
            stop_refusing(table, intake.rows, placement)
    if is_curated:
        commit_curated(table, intake, placement, refused, ids)
        return 0
    commit(table, intake, placement, ids)
    if packing_is_due(table.arena):
        table.pack()
    return 0


cdef bint all_exempt(Table table, Py_ssize_t rows, const Placement* placement) noexcept:
    cdef Py_ssize_t i
    for i in range(rows):
        if not (<Partition>target(table, placement, i)).exempt:
            return False
    return True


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
            raise no_room(partition.name, table.capacity)
    return 0


cdef void commit(Table table, Intake* intake, const Placement* placement, int64_t* ids) noexcept:
    cdef Py_ssize_t i
    cdef Partition partition = None
    cdef int64_t size
    cdef bint alone = len(table.partitions) == 1, has_mutable = table.layout.mutable_width
    cdef double priority = placement.priority, mass = table.highest_mass
    if alone and intake.rows and not table.prioritized and not has_mutable:
        commit_alone(table, <Partition>item(table.partitions, 0), intake.rows, ids)
        return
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
        evict_oldest_for(table, partition, alone)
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


cdef inline void commit_alone(Table table, Partition partition, Py_ssize_t rows, int64_t* ids) noexcept:
    """With one partition and no side columns there is nothing to decide row by row."""
    cdef int64_t i, first_id = partition.end
    for i in range(rows):
        ids[i] = first_id + i
    partition.end, partition.staged = partition.end + rows, 0
    partition.first = max(partition.first, partition.end - min(partition.limit, table.capacity))
    if table.size != partition.end - partition.first:
        table.size = partition.end - partition.first
        table.rank(partition)
    partition.release()
    table.version += rows
