cimport cython
from cpython.pythread cimport PyThread_type_lock


@cython.final
cdef class Lock:
    cdef PyThread_type_lock gate
    cdef unsigned long owner
    cdef int depth, waiting, overtaken, forks
    cdef bint gate_open, handed_over
    cdef public str refusal, refusal_after_fork

    cdef int acquire(self) except -1
    cdef void release(self) noexcept
    cdef int _wait(self) except -1
    cdef int _notice_fork(self) except -1
