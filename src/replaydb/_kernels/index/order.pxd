cimport cython
from libc.stdint cimport int64_t

cdef enum:
    WIDTH = 64


cdef struct Key:
    double priority
    int64_t id


# A leaf is allocated without the last two arrays.
cdef struct Node:
    int count
    Key keys[WIDTH]  # Above the leaves: no key of a child comes before this one. The first is not used.
    int64_t sizes[WIDTH]
    Node* children[WIDTH]


@cython.final
cdef class Order:
    cdef Node* root
    cdef int depth  # Levels above the leaves.
    cdef int64_t size

    cdef int insert(self, Key key) except -1
    cdef void remove(self, Key key) noexcept
    cdef int64_t id_at(self, int64_t position) noexcept
    cdef int64_t count_before(self, Key key) noexcept
