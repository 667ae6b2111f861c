cimport cython
from libc.stdint cimport int64_t

from replaydb._kernels.table.changes cimport Changes
from replaydb._kernels.table.table cimport Table


# One partition's candidates. The pointers hold until it changes.
cdef struct Pool:
    void* partition
    void* starts  # NULL where any live row may be drawn.
    void* tree  # NULL where the rows are also equally likely.
    int64_t first_id, count, drawable, draw
    double share
    bint has_holes


@cython.final
cdef class Pools:
    cdef list partitions
    cdef Changes changes  # None for pools that serve one draw.
    cdef object rule
    cdef bint has_starts, is_even  # Whether the rule leaves rows out or weighs them anew; and ignores priorities.
    cdef object drawn_rule  # What a draw leaves in the table.
    cdef object shares, ranking
    cdef Pool* pools
    cdef Py_ssize_t count, leaves
    # Binary trees over the pools, with the root at 1: of mass, of how many have any, of highest priority.
    cdef double* masses
    cdef double* usable
    cdef double* peaks
    cdef int64_t candidates, drawable, draw
    cdef Py_ssize_t with_holes  # How many of the pools.
    cdef int64_t measured, peaked  # The round of changes that `masses` and `peaks` have yet to see.

    cdef int resize(self) except -1
    cdef int measure(self, Py_ssize_t k) except -1
    cdef void set_mass(self, Py_ssize_t k, double mass) noexcept
    cdef int catch_up(self) except -1
    cdef double highest(self) except -1


cpdef Pools all_pools(Table table, object rule)
cdef int set_window_priority(Table table) except -1
cdef int find_highest(Table table) except -1


cdef inline Pool* pool_of(Pools pools, Py_ssize_t k) except NULL:
    """A partition may have dropped its starts since it was measured, without having changed."""
    if pools.has_starts and pools.pools[k].draw != pools.draw:
        pools.measure(k)
    return pools.pools + k


cdef inline Py_ssize_t leaf_under(const double* sums, Py_ssize_t leaves, double* target) noexcept:
    """A positive leaf, whatever the rounding. Leaves in `target` how far into it the target falls."""
    cdef Py_ssize_t node = 1
    cdef int right
    cdef double rest = target[0]
    while node < leaves:
        right = (sums[2 * node] <= rest) & (sums[2 * node + 1] > 0)
        rest -= sums[2 * node] * right
        node = 2 * node + right
    target[0] = rest
    return node - leaves
