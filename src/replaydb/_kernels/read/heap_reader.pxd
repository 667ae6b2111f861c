from libc.stdint cimport int64_t

from replaydb._kernels.memory.arena cimport Span
from replaydb._kernels.table.table cimport Table


cdef int read_heap_columns(
    Table table, list columns, list results, const int64_t* ids, const Span* records, Py_ssize_t count,
    bint check,
) except -1
