from libc.stdint cimport int64_t

cdef extern from "clock.h" nogil:
    int64_t nanoseconds "rdb_nanoseconds" ()
    void sleep_microseconds "rdb_sleep_microseconds" (int count)
