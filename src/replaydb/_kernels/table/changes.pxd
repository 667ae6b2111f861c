cimport cython
from libc.stdint cimport int64_t


cdef struct Entry:
    int64_t round  # In which the partition last changed.
    int older, newer  # Its neighbours in the list, or -1.


@cython.final
cdef class Changes:
    cdef Entry* entries  # By partition index.
    cdef int count, allocated, newest
    cdef int64_t round

    cdef int admit(self, int index) except -1
    cdef void move_to_front(self, int index) noexcept


cdef inline void note(Changes changes, int index) noexcept:
    if changes.entries[index].round != changes.round:
        changes.move_to_front(index)


cdef inline int first_since(Changes changes, int index, int64_t round) noexcept:
    """`index`, if that partition has changed in or after a round; or else -1."""
    return index if index >= 0 and changes.entries[index].round >= round else -1
