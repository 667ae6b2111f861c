cimport cython
from libc.stdint cimport int64_t, uint64_t

from replaydb._kernels.memory.arena cimport Block
from replaydb._kernels.native cimport prefetch
from replaydb._kernels.table.partition cimport Partition
from replaydb._kernels.table.tree cimport Tree


@cython.final
cdef class Starts:
    # From the rule.
    cdef int64_t after, before, stride
    cdef bint cross_episodes, whole_episodes, one_per_episode, waiting, has_exponent
    cdef double alpha, eps
    cdef list present

    cdef Block valid  # A bit for each slot that is a start.
    cdef Block weighty  # A byte for each group: how many of its starts have a mass above 0.
    cdef Block runs  # For each stream: its newest rows.
    cdef Block dependents  # For each slot: how far ahead is the start whose history begins there.
    cdef Tree tree, peaks  # Over groups of slots: their starts' total mass, and highest priority.
    cdef Tree masses, priorities  # The partition's, or None where all starts are equally likely.
    cdef int shift  # From a slot to its group.
    cdef int64_t slots, first, end, updates, endings, count, drawable
    cdef int64_t behind  # A group that has yet to be summed up, or -1.

    # For rankings to catch up from: a ring of the groups that last changed.
    cdef Block touched
    cdef int64_t touches, serial
    cdef object ranking

    cdef int64_t slot_under(self, int64_t group, double target) noexcept
    cdef double mass_at(self, int64_t slot) noexcept
    cdef void set_drawn(self, int64_t slot, bint drawn) noexcept
    cdef double highest(self, Partition partition) except -1


cdef enum:
    KEPT_RULES = 256


cdef Starts starts_of(Partition partition, object rule)
cdef void take_out(Starts starts, Partition partition, int64_t row, int64_t stream, bint with_its_episode) noexcept


cdef inline bint is_start(Starts starts, int64_t slot) noexcept:
    return (<uint64_t*>starts.valid.data)[slot >> 6] >> (slot & 63) & 1


cdef inline int64_t* touch_entry(Starts starts, int64_t number) noexcept:
    return <int64_t*>starts.touched.data + (number & (starts.touched.size // 8 - 1))


cdef inline void ask_for_group(Starts starts, int64_t group) noexcept:
    """Prefetches what `slot_under` reads."""
    prefetch(starts.valid.data + (group << starts.shift >> 3))
    if starts.masses is not None:
        prefetch(starts.masses.levels[0] + (group << starts.shift))
