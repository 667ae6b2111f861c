from libc.stdint cimport int64_t

from .intake cimport Intake
from .staging cimport Placement
from .table cimport Table


cdef int append_rows(
    Table table, Intake* intake, const Placement* placement, object stream, list stream_names, int64_t* ids
) except -1
