cimport numpy as cnp

from replaydb._kernels.memory.layout cimport Layout


cdef int pick_columns(Layout layout, dict columns, cnp.ndarray ids, const char** records, dict values) except -1
