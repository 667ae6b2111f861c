from replaydb._kernels.memory.layout cimport Layout
from replaydb._kernels.table.table cimport Table
from replaydb._kernels.write.intake cimport Intake


cdef int encode_frames(Table table, Layout layout, Intake* intake, list places) except -1
