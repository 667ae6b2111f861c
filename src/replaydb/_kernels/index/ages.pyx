"""A partition's valid starts, oldest first: the id at a position, and the position of an id."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from replaydb._kernels.arrays cimport int64s, vector
from replaydb._kernels.index.starts cimport Starts, is_start, starts_of
from replaydb._kernels.native cimport count_bits, row_of
from replaydb._kernels.table.partition cimport Partition
from replaydb._kernels.table.table cimport Table, holder, id_of
from replaydb._kernels.table.tree cimport FAN, Descent, descend, root

from replaydb._kernels.rule import ANY_ROW_EVENLY

cnp.import_array()


cdef Starts even_starts(Partition partition, rule):
    """None where every place is one."""
    if not rule.even:
        raise ValueError("positions need an even rule")
    return None if rule == ANY_ROW_EVENLY and not partition.holes else starts_of(partition, rule)


cdef int64_t starts_below(Starts starts, int64_t slot) noexcept:
    cdef int64_t k, node = slot >> 6
    cdef int64_t count = count_bits((<uint64_t*>starts.valid.data)[node] & ((<uint64_t>1 << (slot & 63)) - 1))
    cdef int level
    root(starts.tree)
    for level in range(starts.tree.depth):
        for k in range(node - node % FAN, node):
            count += <int64_t>starts.tree.levels[level][k]
        node //= FAN
    return count


cdef int64_t nth_oldest(Partition partition, Starts starts, int64_t position) noexcept:
    """The id at a position below the number of starts, which are even; None where every row is one."""
    cdef int64_t first_id = id_of(partition, partition.first), mask = partition.slots - 1
    if starts is None:
        return first_id + position
    # Those below the first row's slot have gone round the ring, and are the newest.
    position = (starts_below(starts, first_id & mask) + position) % starts.count
    cdef Descent descent = Descent(&starts.tree.levels[0], starts.tree.depth, 0, position)
    descend(&descent, 1)
    return first_id + ((starts.slot_under(descent.node, descent.target) - first_id) & mask)


def ids_at(Partition partition not None, rule, cnp.ndarray positions):
    cdef Starts starts = even_starts(partition, rule)
    cdef const int64_t* wanted = int64s(positions)
    cdef Py_ssize_t i, size = cnp.PyArray_SIZE(positions)
    cdef cnp.ndarray result = vector(size, cnp.NPY_INT64)
    cdef int64_t* ids = int64s(result)
    cdef int64_t count = partition.end - partition.first if starts is None else starts.count
    for i in range(size):
        if not 0 <= wanted[i] < count:
            raise IndexError(f"position {wanted[i]} is not among {count} rows")
        ids[i] = nth_oldest(partition, starts, wanted[i])
    return result


def positions_of(Table table not None, rule, cnp.ndarray ids):
    """Each within its own partition; -1 for an id that is no valid start."""
    cdef cnp.ndarray result = vector(cnp.PyArray_SIZE(ids), cnp.NPY_INT64)
    cdef const int64_t* row_ids = int64s(ids)
    cdef int64_t* positions = int64s(result)
    cdef Partition partition = None
    cdef Starts starts = None
    cdef Py_ssize_t i
    cdef int64_t slot, skipped = 0
    cdef void* found
    for i in range(cnp.PyArray_SIZE(ids)):
        found, positions[i] = holder(table, row_ids[i]), -1
        if found == NULL:
            continue
        if found != <void*>partition:
            partition = <Partition>found
            starts = even_starts(partition, rule)
            skipped = 0 if starts is None else starts_below(starts, partition.first & (partition.slots - 1))
        slot = row_ids[i] & (partition.slots - 1)
        if starts is None:
            positions[i] = row_of(row_ids[i]) - partition.first
        elif is_start(starts, slot):
            positions[i] = (starts_below(starts, slot) - skipped + starts.count) % starts.count
    return result
