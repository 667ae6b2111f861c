from libc.stdint cimport int64_t

from replaydb._kernels.index.starts cimport Starts
from replaydb._kernels.table.partition cimport Partition


cdef Starts even_starts(Partition partition, rule)
cdef int64_t nth_oldest(Partition partition, Starts starts, int64_t position) noexcept
