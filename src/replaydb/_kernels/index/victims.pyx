"""Finds the row, or the ended episode, that a partition should lose next.

Each has an *urgency* that follows from its id or its priority alone, so nothing here is saved. Giving every row a
random one, and keeping the lowest, is a reservoir. An episode's urgency is that of its least urgent row, and stands
at its last row. After an update it is only an upper bound, until `is_exact` has looked.
"""

cimport cython

from replaydb._kernels.index.links cimport StepCursor, next_step
from replaydb._kernels.native cimport BEGINS, ENDS, STEP_BITS, lowest_bit, prefetch
from replaydb._kernels.table.partition cimport is_hole, origin_at
from replaydb._kernels.table.tree cimport FAN

cdef enum:
    FAN_BITS = 3


@cython.final
cdef class Victims:
    cdef void set(self, int64_t place, uint64_t urgency) noexcept:
        cdef int64_t node = place & self.mask
        cdef int level
        cdef uint64_t old
        for level in range(self.depth):
            old, self.levels[level][node] = self.levels[level][node], urgency
            node >>= FAN_BITS
            if urgency < self.levels[level + 1][node]:
                if old < self.levels[level + 1][node]:
                    return
                urgency = highest(self.levels[level] + node * FAN)
        self.levels[self.depth][0] = urgency

    cdef int64_t most_urgent(self, Partition partition) noexcept:
        """Of equals, the oldest. There must be one."""
        cdef int64_t slot = self.foreseen, later
        if not has_no_equals(self) or self.levels[0][slot] != top(self):
            slot = first_highest(self)
        if not has_no_equals(self) and slot < partition.first & self.mask:
            later = leftmost(self, self.depth, 0, partition.first & self.mask)
            slot = slot if later < 0 else later
        return partition.first + ((slot - partition.first) & self.mask)

    cdef void look_ahead(self, Partition partition) noexcept:
        """Finds the next victim while other rows are being refused, so that its cache misses cost nothing."""
        if has_no_equals(self) and self.levels[0][self.foreseen] != top(self):
            self.foreseen = first_highest(self)
            prefetch(&origin_at(partition, partition.first + ((self.foreseen - partition.first) & self.mask)).step)

    cdef void enter(self, Partition partition, int64_t place, Course* course, bint ends) noexcept:
        """For a row with its origin and priority. Its stream's earlier episode has been closed."""
        if not self.policy.by_episode:
            self.set(place, urgency_at(self, partition, place))
            return
        self.kin[place & self.mask] = Kin(place - course.open_row if course.open_row >= partition.first else 0, 0)
        course.open_row = place
        if ends:
            self.close(partition, course)

    cdef void close(self, Partition partition, Course* course) noexcept:
        cdef int64_t last = course.open_row, place = last
        course.open_row = -1
        if last < partition.first:
            return
        while place >= 0:
            self.kin[place & self.mask].last = last - place + 1
            place = self.previous(partition, place)
        self.set(last, urgency_at(self, partition, last))

    cdef void rescore(self, Partition partition, int64_t place) noexcept:
        """For a row whose priority has changed."""
        cdef int64_t to_last = self.kin[place & self.mask].last if self.policy.by_episode else 1
        if self.policy.order == LOWEST_PRIORITY and to_last:
            self.set(place + to_last - 1, urgency_at(self, partition, place))

    cdef bint is_exact(self, Partition partition, int64_t last) noexcept:
        """If an episode's urgency is not, it is put right."""
        cdef uint64_t claimed = self.levels[0][last & self.mask], lowest = claimed
        cdef int64_t place = last if self.policy.by_episode and self.policy.order == LOWEST_PRIORITY else -1
        while place >= 0:
            lowest, place = min(lowest, urgency_at(self, partition, place)), self.previous(partition, place)
        self.set(last, lowest)
        return lowest == claimed

    cdef int64_t previous(self, Partition partition, int64_t place) noexcept:
        """The live row before it in its episode, or -1."""
        cdef int64_t gap = self.kin[place & self.mask].previous
        return place - gap if gap and place - gap >= partition.first else -1


cdef inline uint64_t urgency_at(Victims victims, Partition partition, int64_t place) noexcept:
    cdef double priority = 0 if partition.peaks is None else partition.peaks.levels[0][place & victims.mask]
    return urgency_of(&victims.policy, partition, origin_at(partition, place), priority)


cdef inline uint64_t highest(const uint64_t* c) noexcept:
    return max(max(max(c[0], c[1]), max(c[2], c[3])), max(max(c[4], c[5]), max(c[6], c[7])))


cdef inline bint has_no_equals(Victims victims) noexcept:
    return victims.policy.order != LOWEST_PRIORITY


cdef inline int64_t first_highest(Victims victims) noexcept:
    """Without a branch that the processor would have to guess."""
    cdef uint64_t wanted = top(victims), matches
    cdef int64_t node = 0
    cdef int level, child
    cdef const uint64_t* children
    for level in range(victims.depth - 1, -1, -1):
        matches, children = 1 << FAN - 1, victims.levels[level] + node * FAN
        for child in range(FAN if level == 1 else 0):  # The leaves are the least likely to be in the cache.
            prefetch(victims.levels[0] + (node * FAN + child) * FAN)
        for child in range(FAN - 1):
            matches |= <uint64_t>(children[child] == wanted) << child
        node = node * FAN + lowest_bit(matches)
    return node


cdef int64_t leftmost(Victims victims, int level, int64_t node, int64_t from_slot) noexcept:
    """The first slot under a node, at or after `from_slot`, that has the highest urgency of all; or -1."""
    cdef int64_t child, found
    if level == 0:
        return node
    for child in range(max(node * FAN, from_slot >> FAN_BITS * (level - 1)), (node + 1) * FAN):
        if victims.levels[level - 1][child] == top(victims):
            found = leftmost(victims, level - 1, child, from_slot)
            if found >= 0:
                return found
    return -1


cdef Victims victims_of(Partition partition, Policy policy):
    """The partition's index, up to date. It has origins, and nothing staged."""
    cdef Victims victims = <Victims>partition.victims
    cdef Py_ssize_t stream, low = 0, high = partition.streams.count
    if victims is None:
        victims = partition.victims = new_victims(partition, policy)
    elif victims.endings == partition.streams.endings:
        return victims
    elif victims.endings + 1 == partition.streams.endings and partition.streams.last_ended >= 0:
        low, high = partition.streams.last_ended, partition.streams.last_ended + 1
    for stream in range(low, high if policy.by_episode else low):
        if partition.streams.states[stream].pending & BEGINS:
            victims.close(partition, partition.streams.courses + stream)
    victims.endings = partition.streams.endings
    return victims


cdef Victims new_victims(Partition partition, Policy policy):
    cdef Victims victims = Victims.__new__(Victims)
    cdef int64_t[MAX_LEVELS] offsets
    cdef int64_t place, stream, width = partition.slots, total = 0
    cdef int level
    while width > 1:
        offsets[victims.depth], total = total, total + max(width, FAN)
        victims.depth, width = victims.depth + 1, (width + FAN - 1) // FAN
    offsets[victims.depth] = total
    victims.policy, victims.mask = policy, partition.slots - 1
    victims.nodes = partition.arena.side_block((total + 1) * sizeof(uint64_t))
    for level in range(victims.depth + 1):
        victims.levels[level] = <uint64_t*>victims.nodes.data + offsets[level]
    for stream in range(partition.streams.count):
        partition.streams.courses[stream].open_row = -1
    if policy.by_episode:
        enter_episodes(victims, partition)
        return victims
    for place in range(partition.first, partition.end):
        if not is_hole(partition, place):
            victims.levels[0][place & victims.mask] = urgency_at(victims, partition, place)
    width = partition.slots
    for level in range(victims.depth):
        width = (width + FAN - 1) // FAN
        for place in range(width):
            victims.levels[level + 1][place] = highest(victims.levels[level] + place * FAN)
    return victims


cdef int enter_episodes(Victims victims, Partition partition) except -1:
    cdef StepCursor cursor = StepCursor(NULL, 0)
    cdef Course* courses = partition.streams.courses
    cdef int64_t place, word, stream
    victims.kin_block = partition.arena.side_block(partition.slots * sizeof(Kin))
    victims.kin = <Kin*>victims.kin_block.data
    for place in range(partition.first, partition.end):
        word = next_step(partition, &cursor, place)
        if not is_hole(partition, place):
            close_unless(victims, partition, courses + (word >> STEP_BITS), origin_at(partition, place).episode)
            victims.enter(partition, place, courses + (word >> STEP_BITS), word & ENDS)
    for stream in range(partition.streams.count):
        close_unless(victims, partition, courses + stream, courses[stream].episode)
    return 0


cdef inline void close_unless(Victims victims, Partition partition, Course* course, int64_t episode) noexcept:
    if course.open_row >= 0 and origin_at(partition, course.open_row).episode != episode:
        victims.close(partition, course)
