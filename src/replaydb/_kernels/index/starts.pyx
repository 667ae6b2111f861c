"""Keeps track of the rows that a full window can start from.

Drawing from exactly those rows needs no rejection, so it is quick however few there are, and the chances
are known. Catching up costs only as much as has changed since the last batch. Each length has a bit for
each row and a tree over groups of rows, which is small enough to keep for hundreds of lengths.
"""

cimport cython
from libc.stdint cimport uint64_t

from replaydb._kernels.index.links cimport Links, StepCursor, distance, links_of, next_step, widened
from replaydb._kernels.native cimport STEP_BITS, lowest_bit
from replaydb._kernels.table.partition cimport update_entry
from replaydb._kernels.table.tree cimport FAN, child_under, max_of, new_tree, set_leaf, set_peak_leaf, sum_of

cdef extern from *:
    int count_bits "__builtin_popcountll" (uint64_t word) nogil

cdef enum:
    # With priorities a group is one cache line of them; without, one word of bits.
    WEIGHTED_SHIFT = 3
    UNIFORM_SHIFT = 6


# A stream's newest rows, which are not yet followed by enough others.
cdef struct Waiting:
    int64_t oldest, count


cdef Starts starts_of(Partition partition, tuple window):
    """The partition's valid starts, up to date."""
    cdef Starts starts = partition.starts.get(window)
    if starts is None or starts.first != partition.first or starts.end != partition.end:
        partition.starts.pop(window, None)  # It stays out if catching up fails, and returns as the newest.
        if starts is None or starts.end <= partition.first:
            make_room(partition)
            starts = new_starts(partition, window)
        starts._catch_up_rows(partition)
        partition.starts[window] = starts
    starts._catch_up_priorities(partition)
    return starts


cdef int make_room(Partition partition) except -1:
    """Drops the lengths that were last used before every live row, and the least recent of too many."""
    for window, starts in list(partition.starts.items()):
        if (<Starts>starts).end <= partition.first or len(partition.starts) >= KEPT_WINDOWS:
            del partition.starts[window]
    return 0


cdef Starts new_starts(Partition partition, tuple window):
    if window[0] < 1:
        raise ValueError("length must be at least 1")
    cdef Starts starts = Starts.__new__(Starts)
    starts.window, starts.slots, starts.updates = window, partition.slots, partition.updates
    starts.first = starts.end = partition.first
    starts.masses, starts.priorities = partition.masses, partition.peaks
    starts.shift = UNIFORM_SHIFT if partition.masses is None else WEIGHTED_SHIFT
    starts.tree = new_tree(partition.arena, max(partition.slots >> starts.shift, FAN), None, False)
    starts.valid = partition.arena.side_block(max(partition.slots // 8, 8))
    if partition.masses is not None:
        starts.weighty = partition.arena.side_block(starts.valid.size)
        if partition.updated is None:
            partition.updated = partition.arena.side_block(8 * max(partition.slots // 16, 1))
    return starts


cdef inline bint flip(Block bits, int64_t slot, bint value) noexcept:
    """Sets a bit, and returns whether that changed it."""
    cdef uint64_t* word = <uint64_t*>bits.data + (slot >> 6)
    cdef bint changes = <int>(word[0] >> (slot & 63) & 1) != value
    word[0] ^= <uint64_t>changes << (slot & 63)
    return changes


cdef inline void take_valid(double* taken, Block valid, Tree values, int64_t group) noexcept:
    """A group's values, with 0 for the rows that start no window."""
    cdef uint64_t bits = (<uint64_t*>valid.data)[group >> 3] >> (group & 7) * FAN
    cdef int i
    for i in range(FAN):
        taken[i] = values.levels[0][group * FAN + i] * (bits >> i & 1)


@cython.final
cdef class Starts:
    cdef int64_t slot_under(self, int64_t group, double target) noexcept:
        """Finishes a descent of `tree`."""
        cdef double[FAN] masses
        if self.masses is not None:
            take_valid(masses, self.valid, self.masses, group)
            return group * FAN + child_under(masses, &target)
        cdef uint64_t bits = (<uint64_t*>self.valid.data)[group]
        cdef int skip = min(<int>target, <int>self.tree.levels[0][group] - 1)
        if bits + 1 == 0:
            return group << UNIFORM_SHIFT | skip
        for _ in range(skip):
            bits &= bits - 1
        return group << UNIFORM_SHIFT | lowest_bit(bits)

    cdef void set_drawn(self, int64_t slot, bint drawn) noexcept:
        """Takes a start out for the rest of a batch, or puts it back."""
        flip(self.valid, slot, not drawn)
        self._sum_up(slot >> self.shift)

    cdef double highest(self, Partition partition) except -1:
        """The highest priority of a start."""
        if self.peaks is None:
            self.peaks = new_tree(partition.arena, self.tree.slots, None, True)
            self._sum_up_all()
        return self.peaks.peak()

    cdef void _sum_up(self, int64_t group) noexcept:
        cdef double[FAN] values
        cdef int i, bits = 0
        if self.masses is None:
            bits = count_bits((<uint64_t*>self.valid.data)[group])
            self.drawable += bits - <int>self.tree.levels[0][group]
            set_leaf(self.tree, group, bits)
            return
        take_valid(values, self.valid, self.masses, group)
        set_leaf(self.tree, group, sum_of(values))
        for i in range(FAN):
            bits += values[i] > 0
        self.drawable += bits - self.weighty.data[group]
        self.weighty.data[group] = bits
        if self.peaks is not None:
            take_valid(values, self.valid, self.priorities, group)
            set_peak_leaf(self.peaks, group, max_of(values))

    cdef void _sum_up_all(self) noexcept:
        cdef int64_t group
        for group in range(self.slots >> self.shift):
            self._sum_up(group)

    cdef void _catch_up_priorities(self, Partition partition) noexcept:
        cdef int64_t number
        if self.updates == partition.updates:
            return
        if partition.updated is None or partition.updates - self.updates > partition.updated.size // 8:
            self._sum_up_all()
        else:
            for number in range(self.updates, partition.updates):
                self._sum_up((update_entry(partition, number)[0] & (self.slots - 1)) >> self.shift)
        self.updates = partition.updates

    cdef int _catch_up_rows(self, Partition partition) except -1:
        cdef Links links = links_of(partition)
        cdef int64_t row, slot, gap, mask = self.slots - 1, length = self.window[0]
        cdef int64_t behind = -1  # A group that has yet to be summed up.
        cdef bint cross = self.window[1]
        cdef StepCursor cursor = StepCursor(NULL, 0)
        cdef Waiting* waiting
        for row in range(self.first, partition.first):
            if flip(self.valid, row & mask, False):
                self.count -= 1
                behind = move_on(self, behind, (row & mask) >> self.shift)
        self.first = partition.first

        self.waiting = widened(partition, self.waiting, sizeof(Waiting))
        for row in range(self.end, partition.end):
            waiting = <Waiting*>self.waiting.data + (next_step(partition, &cursor, row) >> STEP_BITS)
            gap = distance(links.ring[row & mask].before, cross)
            if gap and waiting.count and waiting.oldest >= partition.first:
                waiting.count += 1
            else:  # A run begins, or eviction has reached this one.
                waiting[0] = Waiting(row, 1)
                while waiting.count < length:
                    gap = distance(links.ring[waiting.oldest & mask].before, cross)
                    if gap == 0 or waiting.oldest - gap < partition.first:
                        break
                    waiting[0] = Waiting(waiting.oldest - gap, waiting.count + 1)
            if waiting.count == length:
                slot = waiting.oldest & mask
                self.count += flip(self.valid, slot, True)
                behind = move_on(self, behind, slot >> self.shift)
                waiting[0] = Waiting(waiting.oldest + distance(links.ring[slot].after, cross), length - 1)
        move_on(self, behind, -1)
        self.end = partition.end
        return 0


cdef inline int64_t move_on(Starts starts, int64_t behind, int64_t group) noexcept:
    """Sums a group up once for each run of changes to it."""
    if behind >= 0 and behind != group:
        starts._sum_up(behind)
    return group
