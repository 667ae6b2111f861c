"""Keeps track of the rows that a rule lets a draw give.

Drawing from exactly those rows needs no rejection, so it is quick however few there are, and the chances
are known. Catching up costs only as much as has changed since the last batch. Each rule has a bit for
each row and a tree over groups of rows, which is small enough to keep for hundreds of rules.
"""

cimport cython
from libc.math cimport pow

from replaydb._kernels.codecs.codec cimport HEADER
from replaydb._kernels.index.episodes cimport EpisodeIndex, episodes_of
from replaydb._kernels.index.links cimport Links, StepCursor, distance, links_of, next_step, widened
from replaydb._kernels.memory.layout cimport RAGGED, Column, is_read_from_heap
from replaydb._kernels.native cimport BEGINS, ENDS, GAP, STEP_BITS, count_bits, load32, load64, lowest_bit
from replaydb._kernels.table.partition cimport NEXT_LOST, ORIGIN_BITS, is_hole, mutable_cell, origin_at, update_entry
from replaydb._kernels.table.tree cimport FAN, child_under, max_of, new_tree, set_leaf, set_peak_leaf, sum_of

cdef enum:
    # With priorities a group is one cache line of them; without, one word of bits.
    WEIGHTED_SHIFT = 3
    UNIFORM_SHIFT = 6

cdef int64_t serials = 0


# A stream's newest rows, which are not yet followed by enough others.
cdef struct Run:
    int64_t oldest, count
    int64_t candidate  # The last row that had all its steps, or -1.
    int64_t latest  # The last start, plus 1.


cdef Starts starts_of(Partition partition, object rule):
    """The partition's valid starts, up to date."""
    cdef Starts starts = partition.starts.get(rule)
    if starts is None or is_behind(starts, partition):
        partition.starts.pop(rule, None)  # It stays out if catching up fails, and returns as the newest.
        if starts is None or starts.end <= partition.first:
            make_room(partition)
            starts = new_starts(partition, rule)
        forget_evicted(starts, partition.first)
        starts.runs = widened(partition, starts.runs, sizeof(Run))
        if starts.whole_episodes:
            take_ended_episodes(starts, partition)
        else:
            take_new_rows(starts, partition)
        move_on(starts, -1)
        starts.end, starts.endings = partition.end, partition.streams.endings
        partition.starts[rule] = starts
    if starts.masses is not None and starts.updates != partition.updates:
        take_new_priorities(starts, partition)
    return starts


cdef inline bint is_behind(Starts starts, Partition partition) noexcept:
    if starts.whole_episodes and starts.endings != partition.streams.endings:
        return True
    return starts.first != partition.first or starts.end != partition.end


cdef int make_room(Partition partition) except -1:
    """Drops the rules that were last used before every live row, and the least recent of too many."""
    for rule, starts in list(partition.starts.items()):
        if (<Starts>starts).end <= partition.first or len(partition.starts) >= KEPT_RULES:
            del partition.starts[rule]
    return 0


cdef Starts new_starts(Partition partition, object rule):
    global serials
    cdef Starts starts = Starts.__new__(Starts)
    starts.after, starts.before, starts.stride = rule.after, rule.before, rule.stride
    if not (0 <= starts.after < <int64_t>1 << 62 and 0 <= starts.before < <int64_t>1 << 62 and starts.stride > 0):
        raise ValueError(f"no row can follow {rule}")
    starts.cross_episodes, starts.whole_episodes = rule.cross_episodes, rule.whole_episodes
    starts.one_per_episode, starts.waiting = rule.one_per_episode, rule.waiting
    if rule.exponent is not None:
        starts.has_exponent, (starts.alpha, starts.eps) = True, rule.exponent
    starts.present = [checked_bits(partition, *bits) for bits in rule.present] or None
    serials += 1
    starts.slots, starts.updates, starts.serial = partition.slots, partition.updates, serials
    starts.first = starts.end = partition.first
    starts.behind = starts.endings = -1
    if not rule.even:
        starts.masses, starts.priorities = partition.masses, partition.peaks
    starts.shift = UNIFORM_SHIFT if starts.masses is None else WEIGHTED_SHIFT
    starts.tree = new_tree(partition.arena, max(partition.slots >> starts.shift, FAN), None, False)
    starts.valid = partition.arena.side_block(max(partition.slots // 8, 8))
    if starts.before:
        starts.dependents = partition.arena.side_block(partition.slots * sizeof(int64_t))
    if starts.masses is not None:
        starts.weighty = partition.arena.side_block(starts.valid.size)
        if partition.updated is None:
            partition.updated = partition.arena.side_block(8 * max(partition.slots // 16, 1))
    return starts


def checked_bits(Partition partition, Py_ssize_t index, Py_ssize_t byte, int mask):
    cdef Column column = partition.layout.columns[index]
    if mask == 0:
        if column.kind != RAGGED or column.compress or column.mutable_offset >= 0:
            raise ValueError(f"field {column.name!r} has no length to look at")
    elif is_read_from_heap(column) or not 0 <= byte < column.size:
        raise ValueError(f"field {column.name!r} has no byte {byte} to look at")
    return column, byte, mask


cdef int is_present(Starts starts, Partition partition, int64_t row) except -1:
    cdef Column column
    cdef Py_ssize_t byte, width = partition.layout.width
    cdef int mask
    cdef const char* value
    cdef int64_t blob
    for column, byte, mask in starts.present:
        if column.mutable_offset >= 0:
            value = mutable_cell(partition, column, row)
        else:
            value = partition.rows.checked(row * width, width) + column.offset
        if mask == 0:
            blob = load64(value - column.offset) + 8 * <int64_t>load32(value)
            if load32(partition.heap.log.checked(blob, HEADER + 4) + HEADER) > byte:
                return True
        elif value[byte] & mask:
            return True
    return False


cdef void forget_evicted(Starts starts, int64_t first) noexcept:
    cdef int64_t row
    cdef int64_t* dependent
    for row in range(starts.first, first):
        mark(starts, row, False)
        if starts.before:
            dependent = <int64_t*>starts.dependents.data + (row & (starts.slots - 1))
            mark(starts, row + dependent[0], False)
            dependent[0] = 0
    starts.first = first


cdef int take_new_rows(Starts starts, Partition partition) except -1:
    cdef Links links = links_of(partition)
    cdef EpisodeIndex episodes = None
    if partition.origins is None and (starts.stride > 1 or starts.one_per_episode):
        episodes = episodes_of(partition)
    cdef int64_t row, stream, gap, mask = starts.slots - 1, length = starts.before + 1 + starts.after
    cdef bint cross = starts.cross_episodes
    cdef StepCursor cursor = StepCursor(NULL, 0)
    cdef Run* run
    for row in range(starts.end, partition.end):
        stream = next_step(partition, &cursor, row) >> STEP_BITS
        if is_hole(partition, row):
            continue
        run = <Run*>starts.runs.data + stream
        gap = distance(links.ring[row & mask].before, cross)
        if gap and run.count and run.oldest >= partition.first:
            run.count += 1
        else:  # A run begins, or eviction has reached this one.
            run.oldest, run.count, run.candidate = row, 1, -1
            while run.count < length:
                gap = distance(links.ring[run.oldest & mask].before, cross)
                if gap == 0 or run.oldest - gap < partition.first:
                    break
                run.oldest, run.count = run.oldest - gap, run.count + 1
        if run.count < length:
            continue
        run.candidate = next_candidate(starts, links, run)
        if not starts.waiting or run.candidate >= partition.streams.progress[stream].given:
            if starts.present is None or is_present(starts, partition, run.candidate):
                admit(starts, partition, episodes, run)
        run.oldest, run.count = run.oldest + distance(links.ring[run.oldest & mask].after, cross), length - 1
    return 0


cdef inline int64_t next_candidate(Starts starts, Links links, const Run* run) noexcept:
    """The row of a full run that has `before` steps in front of it."""
    cdef int64_t row = run.oldest, steps = starts.before
    if steps and run.candidate >= 0:
        row, steps = run.candidate, 1
    for _ in range(steps):
        row += distance(links.ring[row & links.mask].after, starts.cross_episodes)
    return row


cdef inline int64_t step_of(Partition partition, EpisodeIndex episodes, int64_t row) noexcept:
    if episodes is None:
        return origin_at(partition, row).step >> ORIGIN_BITS
    return episodes.places[row & episodes.mask].step


cdef inline int64_t episode_of(Partition partition, EpisodeIndex episodes, int64_t row) noexcept:
    return origin_at(partition, row).episode if episodes is None else episodes.places[row & episodes.mask].episode


cdef inline void admit(Starts starts, Partition partition, EpisodeIndex episodes, Run* run) noexcept:
    cdef int64_t row = run.candidate, latest = run.latest - 1, mask = starts.slots - 1
    if starts.stride > 1 and step_of(partition, episodes, row) % starts.stride:
        return
    if starts.one_per_episode and latest >= starts.first:
        if episode_of(partition, episodes, latest) == episode_of(partition, episodes, row):
            mark(starts, latest, False)
    if starts.before:
        (<int64_t*>starts.dependents.data)[run.oldest & mask] = row - run.oldest
    mark(starts, row, True)
    run.latest = row + 1


cdef int take_ended_episodes(Starts starts, Partition partition) except -1:
    """A stream's run is its open episode, if that began with a live row and has lost none. `candidate` is its last."""
    cdef Run* runs = <Run*>starts.runs.data
    cdef StepCursor cursor = StepCursor(NULL, 0)
    cdef int64_t row, word, stream
    cdef bint is_curated = partition.origins is not None
    if is_curated:
        links_of(partition)  # `take_out` follows them.
    for row in range(starts.end, partition.end):
        word = next_step(partition, &cursor, row)
        stream = word >> STEP_BITS
        if word & BEGINS or (is_curated and has_moved_on(partition, runs + stream, origin_at(partition, row).episode)):
            end_episode(starts, partition, stream)
            runs[stream].oldest, runs[stream].count = row, word & BEGINS
        elif word & GAP:
            runs[stream].count = 0
        runs[stream].candidate = row
        if is_hole(partition, row):
            runs[stream].count = 0
        if word & ENDS:
            end_episode(starts, partition, stream)
    if starts.endings != partition.streams.endings:
        for stream in range(partition.streams.count):
            if partition.streams.states[stream].pending & BEGINS or (
                is_curated and has_moved_on(partition, runs + stream, partition.streams.courses[stream].episode)
            ):
                end_episode(starts, partition, stream)
    return 0


cdef inline bint has_moved_on(Partition partition, const Run* run, int64_t episode) noexcept:
    """Whether its stream is in another episode. The row that began that may have been given no place."""
    return run.count and run.oldest >= partition.first and origin_at(partition, run.oldest).episode != episode


cdef inline int end_episode(Starts starts, Partition partition, int64_t stream) except -1:
    cdef Run* run = <Run*>starts.runs.data + stream
    cdef int64_t oldest = max(starts.first, partition.streams.progress[stream].given if starts.waiting else 0)
    if run.count and run.oldest >= oldest:
        if partition.origins is None or not origin_at(partition, run.candidate).step & NEXT_LOST:
            if starts.present is None or is_present(starts, partition, run.oldest):
                mark(starts, run.oldest, True)
    run.count = 0
    return 0


cdef void take_out(Starts starts, Partition partition, int64_t row, int64_t stream, bint with_its_episode) noexcept:
    """Unmarks a row that becomes a hole, and the starts that need it. Its links must still be there."""
    if row >= starts.end:
        return
    cdef bint is_alone = with_its_episode and not starts.cross_episodes  # No start that stays can need it.
    if starts.one_per_episode and not is_alone:
        starts.end = -1  # It is made afresh.
        return
    cdef Links links = <Links>partition.links
    cdef Run* run = <Run*>starts.runs.data + stream
    cdef int64_t gap, at = row
    mark(starts, row, False)
    for _ in range(0 if is_alone else partition.slots if starts.whole_episodes else starts.after):
        gap = distance(links.ring[at & links.mask].before, starts.cross_episodes)
        if gap == 0 or at - gap < partition.first:
            break
        at -= gap
        mark(starts, at, False)
    if at == run.oldest or not starts.whole_episodes:
        run.count = 0
    at = row
    for _ in range(0 if is_alone else starts.before):
        gap = distance(links.ring[at & links.mask].after, starts.cross_episodes)
        if gap == 0 or at + gap >= starts.end:
            break
        at += gap
        mark(starts, at, False)
    move_on(starts, -1)


cdef void take_new_priorities(Starts starts, Partition partition) noexcept:
    cdef int64_t number
    if partition.updated is None or partition.updates - starts.updates > partition.updated.size // 8:
        sum_up_all(starts)
    else:
        for number in range(starts.updates, partition.updates):
            sum_up(starts, (update_entry(partition, number)[0] & (starts.slots - 1)) >> starts.shift)
    starts.updates = partition.updates


cdef inline bint flip(Block bits, int64_t slot, bint value) noexcept:
    """Sets a bit, and returns whether that changed it."""
    cdef uint64_t* word = <uint64_t*>bits.data + (slot >> 6)
    cdef bint changes = <int>(word[0] >> (slot & 63) & 1) != value
    word[0] ^= <uint64_t>changes << (slot & 63)
    return changes


cdef inline void mark(Starts starts, int64_t row, bint valid) noexcept:
    if flip(starts.valid, row & (starts.slots - 1), valid):
        starts.count += 1 if valid else -1
        move_on(starts, (row & (starts.slots - 1)) >> starts.shift)


cdef inline void move_on(Starts starts, int64_t group) noexcept:
    """Sums a group up once for each run of changes to it."""
    if starts.behind >= 0 and starts.behind != group:
        sum_up(starts, starts.behind)
    starts.behind = group


cdef inline void take_valid(double* taken, Block valid, Tree values, int64_t group) noexcept:
    """A group's values, with 0 for the rows that are no start."""
    cdef uint64_t bits = (<uint64_t*>valid.data)[group >> 3] >> (group & 7) * FAN
    cdef int i
    for i in range(FAN):
        taken[i] = values.levels[0][group * FAN + i] * (bits >> i & 1)


cdef inline void take_masses(double* taken, Starts starts, int64_t group) noexcept:
    cdef int i
    if not starts.has_exponent:
        take_valid(taken, starts.valid, starts.masses, group)
        return
    for i in range(FAN):
        taken[i] = starts.mass_at(group * FAN + i) if is_start(starts, group * FAN + i) else 0


cdef void sum_up(Starts starts, int64_t group) noexcept:
    cdef double[FAN] values
    cdef int i, bits = 0
    if starts.masses is None:
        bits = count_bits((<uint64_t*>starts.valid.data)[group])
        starts.drawable += bits - <int>starts.tree.levels[0][group]
        set_leaf(starts.tree, group, bits)
        return
    take_masses(values, starts, group)
    set_leaf(starts.tree, group, sum_of(values))
    for i in range(FAN):
        bits += values[i] > 0
    starts.drawable += bits - starts.weighty.data[group]
    starts.weighty.data[group] = bits
    if starts.peaks is not None:
        take_valid(values, starts.valid, starts.priorities, group)
        set_peak_leaf(starts.peaks, group, max_of(values))
    if starts.touched is not None:
        touch_entry(starts, starts.touches)[0] = group
        starts.touches += 1


cdef void sum_up_all(Starts starts) noexcept:
    cdef int64_t group
    for group in range(starts.slots >> starts.shift):
        sum_up(starts, group)


@cython.final
cdef class Starts:
    cdef int64_t slot_under(self, int64_t group, double target) noexcept:
        """Finishes a descent of `tree`."""
        cdef double[FAN] masses
        if self.masses is not None:
            take_masses(masses, self, group)
            return group * FAN + child_under(masses, &target)
        cdef uint64_t bits = (<uint64_t*>self.valid.data)[group]
        cdef int skip = min(<int>target, <int>self.tree.levels[0][group] - 1)
        if bits + 1 == 0:
            return group << UNIFORM_SHIFT | skip
        for _ in range(skip):
            bits &= bits - 1
        return group << UNIFORM_SHIFT | lowest_bit(bits)

    cdef double mass_at(self, int64_t slot) noexcept:
        if self.masses is None:
            return 1
        if self.has_exponent:
            return pow(self.priorities.levels[0][slot] + self.eps, self.alpha)
        return self.masses.levels[0][slot]

    cdef void set_drawn(self, int64_t slot, bint drawn) noexcept:
        """Takes a start out, or puts it back."""
        mark(self, slot, not drawn)
        move_on(self, -1)

    cdef double highest(self, Partition partition) except -1:
        """The highest priority of a start."""
        if self.peaks is None:
            self.peaks = new_tree(partition.arena, self.tree.slots, None, True)
            sum_up_all(self)
        return self.peaks.peak()
