"""Takes rows out from among others. Each leaves a hole, until there are enough to be worth a sweep."""

import numpy as np

cimport numpy as cnp

from replaydb._kernels.arrays cimport int64s
from replaydb._kernels.index.episodes cimport forget_row
from replaydb._kernels.index.links cimport cut_out
from replaydb._kernels.index.origins cimport curate
from replaydb._kernels.index.starts cimport Starts, take_out
from replaydb._kernels.index.victims cimport Victims
from replaydb._kernels.memory.log cimport find
from replaydb._kernels.memory.packing cimport packing_is_due
from replaydb._kernels.memory.side cimport note_change
from replaydb._kernels.native cimport STEP_BITS, load32, row_of
from replaydb._kernels.table.partition cimport HOLE, clear_priority, evict_oldest, is_hole, live_rows, origin_at
from replaydb._kernels.table.table cimport holder, note_untidy
from replaydb._kernels.write.sweep cimport heap_bytes, sweep

from replaydb.errors import CorruptionError

cnp.import_array()

cdef enum:
    FEW_HOLES = 16
    FEW_BYTES = 64 << 10


def remove(Table table not None, cnp.ndarray places):
    """Skips those that hold no row, and returns how many went."""
    cdef cnp.ndarray ordered = np.sort(places, axis=None)  # So that no walk goes back over an episode twice.
    cdef const int64_t* wanted = int64s(ordered)
    cdef cnp.ndarray sizes = np.zeros_like(ordered)
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ordered)
    cdef int64_t before = table.size
    cdef Partition partition
    table.check_not_reading()
    for i in range(count):  # All that can fail.
        if holder(table, wanted[i]) != NULL:
            partition = <Partition>holder(table, wanted[i])
            curate(table, partition)
            # Where frames are shared, the heap of a resumed run differs, and it must sweep at the same rows.
            if table.layout.has_heap and not table.layout.families:
                int64s(sizes)[i] = heap_bytes(partition, row_of(wanted[i]))
    for i in range(count):
        if holder(table, wanted[i]) != NULL:
            partition = <Partition>holder(table, wanted[i])
            if not is_hole(partition, row_of(wanted[i])):
                if partition.victims is not None and (<Victims>partition.victims).policy.by_episode:
                    partition.victims = None
                partition.hole_bytes += int64s(sizes)[i] * (row_of(wanted[i]) != partition.first)
                drop_row(table, partition, row_of(wanted[i]), False)
    table.version += before - table.size
    tidy_up(table)
    return before - table.size


cdef void drop_row(Table table, Partition partition, int64_t place, bint with_its_episode) noexcept:
    """For a live row with an origin. `tidy_up` must follow."""
    cdef const char* word
    if partition.victims is not None:
        (<Victims>partition.victims).set(place, 0)
    if place == partition.first and not with_its_episode:
        evict_oldest(partition)
    else:
        if partition.starts:
            word = find(partition.steps, 4 * place, 4)
            for starts in partition.starts.values():
                take_out(<Starts>starts, partition, place, load32(word) >> STEP_BITS, with_its_episode)
        forget_row(partition, place, with_its_episode)
        cut_out(partition, place)
        leave_hole(partition, place)
    table.size -= 1
    table.highest_known = False
    table.rank(partition)
    note_untidy(table, partition)


cdef inline void leave_hole(Partition partition, int64_t place) noexcept:
    if place == partition.first:
        evict_oldest(partition)
        return
    clear_priority(partition, place)
    origin_at(partition, place).step |= HOLE
    note_change(partition.origins, place)
    partition.holes += 1


cdef void tidy_up(Table table) noexcept:
    """Frees what dropped rows held. Nothing may be staged."""
    cdef Partition partition
    while table.untidy:
        partition = <Partition>table.untidy.pop()
        partition.is_untidy = False
        if is_due(partition):
            try:
                partition.sweep_at = 2 * partition.holes
                sweep(partition)
                partition.sweep_at = 0
            except (MemoryError, OSError, CorruptionError):
                pass  # The rows serve as well where they are, and a read reports any damage.
        partition.shrink_rings()
        partition.release()
    if packing_is_due(table.arena):
        table.pack()


cdef inline bint is_due(Partition partition) noexcept:
    if partition.holes <= partition.sweep_at:
        return False
    if partition.holes > live_rows(partition) // 4 + FEW_HOLES:
        return True
    return partition.hole_bytes > (partition.heap.log.end - partition.heap.log.start) // 4 + FEW_BYTES
