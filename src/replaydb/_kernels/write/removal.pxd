from libc.stdint cimport int64_t

from replaydb._kernels.table.partition cimport Partition
from replaydb._kernels.table.table cimport Table


cdef void drop_row(Table table, Partition partition, int64_t place, bint with_its_episode) noexcept
cdef void tidy_up(Table table) noexcept
