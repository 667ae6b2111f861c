cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from replaydb._kernels.memory.arena cimport Block
from replaydb._kernels.table.partition cimport Origin, Partition
from replaydb._kernels.table.streams cimport Course
from replaydb._kernels.table.table cimport id_of
from replaydb._kernels.table.tree cimport MAX_LEVELS

cdef enum Order:
    OLDEST
    RESERVOIR
    LOWEST_PRIORITY


cdef struct Policy:
    Order order
    bint by_episode
    uint64_t lottery


# How far a row is from others of its episode, or 0.
cdef struct Kin:
    uint32_t previous
    uint32_t last  # Plus 1, once the episode has ended.


@cython.final
cdef class Victims:
    cdef Policy policy
    cdef Block nodes, kin_block
    cdef uint64_t* levels[MAX_LEVELS]  # A tree of the highest urgency, from the leaves to the root.
    cdef Kin* kin
    cdef int depth
    cdef int64_t mask, endings
    cdef int64_t foreseen  # The slot that `look_ahead` found, which may since have changed.

    cdef void set(self, int64_t place, uint64_t urgency) noexcept
    cdef int64_t most_urgent(self, Partition partition) noexcept
    cdef void look_ahead(self, Partition partition) noexcept
    cdef void enter(self, Partition partition, int64_t place, Course* course, bint ends) noexcept
    cdef void close(self, Partition partition, Course* course) noexcept
    cdef void rescore(self, Partition partition, int64_t place) noexcept
    cdef bint is_exact(self, Partition partition, int64_t last) noexcept
    cdef int64_t previous(self, Partition partition, int64_t place) noexcept


cdef Victims victims_of(Partition partition, Policy policy)


cdef inline uint64_t top(Victims victims) noexcept:
    return victims.levels[victims.depth][0]


cdef inline uint64_t urgency_of(const Policy* policy, Partition partition, const Origin* origin, double priority) noexcept:
    """Above 0. The highest goes first."""
    cdef int64_t number = origin.episode if policy.by_episode else origin.number
    cdef uint64_t bits
    if policy.order == RESERVOIR:  # SplitMix64, by Steele, Lea and Flood.
        bits = policy.lottery + <uint64_t>id_of(partition, number) * 0x9E3779B97F4A7C15ULL
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
        return bits ^ bits >> 31 or 1
    if policy.order == OLDEST:
        return ~<uint64_t>number
    priority += 0.0  # Or -0.0 would be the largest of all.
    memcpy(&bits, &priority, 8)
    return ~bits
