# What makes a staged row a live one, whichever way room was made for it.
from libc.stdint cimport int64_t

from replaydb._kernels.memory.layout cimport FIXED, Column, Value
from replaydb._kernels.memory.log cimport find
from replaydb._kernels.native cimport copy, load32, load64, store64
from replaydb._kernels.table.partition cimport Partition, evict_oldest, live_rows, mutable_cell
from replaydb._kernels.table.table cimport Table


cdef inline void evict_oldest_for(Table table, Partition partition, bint alone) noexcept:
    """Makes room for one row, and counts it."""
    cdef int64_t size = live_rows(partition)
    cdef Partition victim
    if size >= partition.limit or (alone and size >= table.capacity):
        evict_oldest(partition)
    elif table.size < table.capacity:
        table.size += 1
    else:
        victim = table.largest()
        if not partition.exempt and size >= live_rows(victim):
            evict_oldest(partition)
        else:
            table.evict_from(victim)
            victim.release()
            table.size += 1


cdef inline void set_mutable(Partition partition, const Value* values, Py_ssize_t i) noexcept:
    cdef char* mutable
    cdef const char* record
    cdef Column column
    for column in partition.layout.mutable_columns:
        mutable = mutable_cell(partition, column, partition.end)
        if column.kind != FIXED:
            record = find(partition.rows, partition.end * partition.layout.width, partition.layout.width)
            store64(mutable, load64(record) + 8 * <int64_t>load32(record + column.offset))
        else:
            copy(mutable, values[column.index].data + i * column.size, column.size)
