from libc.stdint cimport int64_t, uint8_t

from .intake cimport Intake
from .table cimport Table


# Where a call's rows go. Each array has one entry per row, or is NULL where one value serves all.
cdef struct Placement:
    const int64_t* partitions  # Indexes into the table's partitions.
    int64_t partition
    const int64_t* streams  # Int names; or, with a list of names, indexes into that.
    const double* priorities
    double priority  # Negative for the highest in the buffer.
    const uint8_t* marks


cdef int append_rows(
    Table table, Intake* intake, const Placement* placement, object stream, list stream_names, int64_t* ids
) except -1
