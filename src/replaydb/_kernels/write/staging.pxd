from libc.stdint cimport int64_t

from replaydb._kernels.write.intake cimport Intake
from replaydb._kernels.table.partition cimport Partition, item
from replaydb._kernels.table.table cimport Table


# Where a call's rows go. Each array has one entry per row, or is NULL where one value serves all.
cdef struct Placement:
    const int64_t* partitions  # Indexes into the table's partitions.
    int64_t partition
    const int64_t* streams  # Int names; or, with a list of names, indexes into that.
    const double* priorities
    double priority  # Negative for the highest in the buffer.
    const int64_t* marks


cdef int stage(Table table, Intake* intake, const Placement* placement, stream, list stream_names) except -1
cdef void take_back(Partition partition) noexcept


cdef inline void* target(Table table, const Placement* placement, Py_ssize_t row) noexcept:
    return item(table.partitions, placement.partitions[row] if placement.partitions else placement.partition)
