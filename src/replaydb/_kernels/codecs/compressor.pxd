cimport cython
from libc.stdint cimport int64_t

from replaydb._kernels.memory.layout cimport Column
from replaydb._kernels.memory.log cimport Log


@cython.final
cdef class Key:
    cdef bytes frame
    cdef bytes identity  # Of a lossy frame, whose payload is `frame`.
    cdef int64_t offset


# What one stream has learnt about compressing one family of frames.
@cython.final
cdef class Habit:
    cdef Key key
    cdef double spent, uses  # Bytes written and frames served since the key was chosen.
    cdef double recent  # A moving average of the differences' sizes.
    cdef int codec, until_trial


cdef struct Stored:
    int64_t offset
    int64_t oldest  # The lowest heap offset that reading it needs.


cdef int64_t store_raw(Log heap, const char* data, Py_ssize_t size) except -1
cdef int store_frame(Stored* stored, Log heap, int64_t floor, Habit habit, object frame) except -1
cdef int store_compressed(
    Stored* stored, Log heap, int64_t floor, Column column, Habit habit, Key borrowed,
    const char* frame, Py_ssize_t size, const char* previous,
) except -1
