from libc.stdint cimport int64_t

from replaydb._kernels.table.table cimport Table
from replaydb._kernels.write.intake cimport Intake
from replaydb._kernels.write.staging cimport Placement


cdef bytes prepare(Table table, Py_ssize_t rows, const Placement* placement)
cdef void stop_refusing(Table table, Py_ssize_t rows, const Placement* placement) noexcept
cdef void commit_curated(Table table, Intake* intake, const Placement* placement, bytes refused, int64_t* ids) noexcept
