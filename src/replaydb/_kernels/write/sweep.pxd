from libc.stdint cimport int64_t

from replaydb._kernels.table.partition cimport Partition


cdef int sweep(Partition partition) except -1
cdef int64_t heap_bytes(Partition partition, int64_t place) except -1
