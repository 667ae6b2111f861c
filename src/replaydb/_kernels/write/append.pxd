from libc.stdint cimport int64_t

from replaydb._kernels.write.intake cimport Intake
from replaydb._kernels.write.staging cimport Placement
from replaydb._kernels.table.table cimport Table


cdef int append_rows(
    Table table, Intake* intake, const Placement* placement, object stream, list stream_names, int64_t* ids
) except -1
