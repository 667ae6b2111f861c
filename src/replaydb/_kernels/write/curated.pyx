"""Commits staged rows to a table in which rows have origins, or may be refused.

A refused row has been staged like any other, so its stream has moved on. It takes a number but no place: the rows
behind it move up, and the logs get their room back.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport uint32_t, uint64_t

from replaydb._kernels.index.origins cimport curate, lose_next_step, next_origin
from replaydb._kernels.index.victims cimport RESERVOIR, Policy, Victims, urgency_of
from replaydb._kernels.memory.log cimport Extent, find, search
from replaydb._kernels.native cimport BEGINS, CONTINUES, ENDS, GAP, LOSES_NEXT, STEP_BITS, copy, load32, store32
from replaydb._kernels.table.partition cimport NEXT_LOST, ORIGIN_BITS, Origin, Partition, origin_at
from replaydb._kernels.table.streams cimport Course, Stream
from replaydb._kernels.table.table cimport id_of, mass_of
from replaydb._kernels.write.entering cimport evict_oldest_for, set_mutable
from replaydb._kernels.write.eviction cimport Eviction
from replaydb._kernels.write.removal cimport drop_row, tidy_up
from replaydb._kernels.write.staging cimport target


cdef bytes prepare(Table table, Py_ssize_t rows, const Placement* placement):
    """Does all that could fail in the commit. Returns which rows are not worth their bytes in a heap, or None."""
    cdef Py_ssize_t i, runs = rows if placement.partitions else min(rows, 1)
    cdef Partition partition
    for i in range(runs):
        (<Partition>target(table, placement, i)).sifted = 0
    for i in range(runs):
        (<Partition>target(table, placement, i)).sifted += 1 if placement.partitions else rows
    for i in range(runs):
        partition = <Partition>target(table, placement, i)
        if table.curates:
            curate(table, partition)
        if partition.origins is not None:
            reserve(partition, partition.end - partition.first + partition.sifted)
    cdef bytes refused = None
    if table.eviction is not None:
        (<Eviction>table.eviction).catch_up(table)
        if table.layout.has_heap:
            refused = surely_refused(table, rows, placement)
    for i in range(runs):
        partition = <Partition>target(table, placement, i)
        partition.sifted = partition.end
        partition.heap.refused = NULL if refused is None else <char*>refused
    return refused


cdef inline int reserve(Partition partition, int64_t needed) except -1:
    """Holes keep their slots, so the capacity is no bound."""
    cdef int64_t slots = partition.slots
    while slots < needed:
        slots *= 2
    if slots != partition.slots:
        partition.set_slots(slots)
    if partition.ring_slots < needed:
        partition.set_ring_slots(max(needed, partition.ring_slots * 4 // 3))
    return 0


cdef bytes surely_refused(Table table, Py_ssize_t rows, const Placement* placement):
    """The rows before one can only lower the bar that it has to pass."""
    cdef Eviction eviction = <Eviction>table.eviction
    cdef bytes refused = PyBytes_FromStringAndSize(NULL, rows + 2)  # Python shares shorter ones.
    cdef Partition partition
    cdef Origin origin = Origin(0, 0, 0)
    cdef Py_ssize_t i
    for i in range(rows):
        (<Partition>target(table, placement, i)).sifted = 0
    for i in range(rows):
        partition = <Partition>target(table, placement, i)
        origin.number, partition.sifted = partition.numbered + partition.sifted, partition.sifted + 1
        (<char*>refused)[i] = (
            urgency_of(&eviction.policy, partition, &origin, priority_of(table, placement, i))
            > eviction.bar(table, partition)
        )
    return refused


cdef void stop_refusing(Table table, Py_ssize_t rows, const Placement* placement) noexcept:
    cdef Py_ssize_t i
    for i in range(rows if placement.partitions else min(rows, 1)):
        (<Partition>target(table, placement, i)).heap.refused = NULL


cdef inline double priority_of(Table table, const Placement* placement, Py_ssize_t i) noexcept:
    if placement.priorities:
        return placement.priorities[i]
    return placement.priority if placement.priority >= 0 else table.highest


cdef void commit_curated(Table table, Intake* intake, const Placement* placement, bytes refused, int64_t* ids) noexcept:
    cdef Eviction eviction = <Eviction>table.eviction
    cdef Partition partition = None
    cdef const char* words = NULL
    cdef Py_ssize_t i = 0, words_left = 0, run
    cdef uint32_t word
    cdef uint64_t bar = ~<uint64_t>0
    cdef Course* course
    cdef Origin origin
    cdef bint goes, knows_bar = False
    cdef bint refuses_runs = (
        eviction is not None and eviction.policy.order == RESERVOIR and not eviction.policy.by_episode
        and refused is None and not placement.marks and not placement.partitions
    )
    if placement.priorities or placement.priority >= 0:
        table.highest_known = False
    while i < intake.rows:
        if <void*>partition != target(table, placement, i):
            partition, words_left, knows_bar = <Partition>target(table, placement, i), 0, False
        if words_left == 0:
            words_left = staged_words(partition, &words)
        if refuses_runs and words_left > 1:
            bar, knows_bar = eviction.bar(table, partition), True
            run = refuse_run(partition, eviction.policy, bar, words, words_left - 1, ids + i)
            i, words, words_left = i + run, words + 4 * run, words_left - run
        word, words, words_left = load32(words), words + 4, words_left - 1
        if partition.origins is None:
            evict_oldest_for(table, partition, False)
            ids[i] = id_of(partition, partition.end)
            enter(table, partition, intake, placement, i)
        else:
            course = partition.streams.courses + (word >> STEP_BITS)
            origin = give_origin(table, partition, course, &word, placement.marks[i] if placement.marks else 0)
            ids[i] = id_of(partition, origin.number)
            if eviction is not None and not knows_bar:
                bar, knows_bar = eviction.bar(table, partition), True
            goes = eviction is not None and (
                urgency_of(&eviction.policy, partition, &origin, priority_of(table, placement, i)) > bar
            )
            if goes if refused is None else (<char*>refused)[i]:
                refuse(partition, course, word)
            else:
                admit(table, partition, course, word, origin, intake, placement, i, goes)
                knows_bar = False
            partition.streams.states[word >> STEP_BITS].last = course.placed
        partition.sifted += 1
        partition.staged -= 1
        if partition.staged == 0:
            partition.rows.give_back(partition.end * table.layout.width)
            partition.steps.give_back(partition.end * 4)
            partition.release()
        i += 1
    table.version += intake.rows
    tidy_up(table)


cdef inline Py_ssize_t staged_words(Partition partition, const char** words) noexcept:
    """Points at the next row's step word, and returns how many lie together there."""
    cdef const Extent* extent = search(partition.steps.extents, partition.steps.count, 4 * partition.sifted)
    words[0] = extent.data + (4 * partition.sifted - extent.start)
    return extent.end // 4 - partition.sifted


cdef inline Origin give_origin(Table table, Partition partition, Course* course, uint32_t* word, int64_t mark) noexcept:
    cdef int64_t earlier = course.episode
    cdef Origin origin = next_origin(course, word[0], partition.numbered)
    partition.numbered += 1
    if mark & CONTINUES:
        if origin.episode == earlier:
            table.episodes -= 1  # Staging took the gap for a beginning.
        word[0] = word[0] & ~BEGINS | GAP
        origin.step, course.steps = mark >> STEP_BITS << ORIGIN_BITS, (mark >> STEP_BITS) + 1
    if mark & LOSES_NEXT:
        origin.step |= NEXT_LOST
    if origin.episode != earlier and course.open_row >= 0 and partition.victims is not None:
        (<Victims>partition.victims).close(partition, course)
        (<Eviction>table.eviction).rank(partition)
    return origin


cdef inline Py_ssize_t refuse_run(
    Partition partition, Policy policy, uint64_t bar, const char* words, Py_ssize_t most, int64_t* ids
) noexcept:
    """The short way for most of the rows that a reservoir is offered. Returns how many it refused."""
    cdef Origin origin = Origin(partition.numbered, 0, 0)
    cdef Course* courses = partition.streams.courses
    cdef Stream* states = partition.streams.states
    cdef Py_ssize_t count = 0
    cdef uint32_t word
    while count < most and urgency_of(&policy, partition, &origin, 0) > bar:
        word = load32(words + 4 * count)
        next_origin(courses + (word >> STEP_BITS), word, origin.number)
        refuse(partition, courses + (word >> STEP_BITS), word)
        states[word >> STEP_BITS].last = courses[word >> STEP_BITS].placed
        ids[count] = id_of(partition, origin.number)
        count, origin.number = count + 1, origin.number + 1
    partition.numbered, partition.sifted, partition.staged = origin.number, partition.sifted + count, partition.staged - count
    return count


cdef inline void refuse(Partition partition, Course* course, uint32_t word) noexcept:
    if not course.lost:
        if course.placed >= partition.first and origin_at(partition, course.placed).episode == course.episode:
            lose_next_step(partition, course.placed)
        else:  # The episode before this one has ended, with no row to show it.
            partition.streams.endings, partition.streams.last_ended = partition.streams.endings + 1, -1
    course.lost = True


cdef void admit(
    Table table, Partition partition, Course* course, uint32_t word, Origin origin, Intake* intake,
    const Placement* placement, Py_ssize_t i, bint goes,
) noexcept:
    """`goes`: it is the one to go after all, but its values are in the heap. So it is counted as a hole."""
    cdef Eviction eviction = <Eviction>table.eviction
    cdef int64_t place = partition.end, width = table.layout.width
    if eviction is None:
        evict_oldest_for(table, partition, False)
    else:
        if not goes:
            eviction.make_room(table, partition)
        table.size += 1
    if partition.sifted != place:
        copy(<char*>find(partition.rows, place * width, width), find(partition.rows, partition.sifted * width, width), width)
    store32(<char*>find(partition.steps, 4 * place, 4), word | GAP * course.lost)
    origin_at(partition, place)[0], course.placed, course.lost = origin, place, False
    enter(table, partition, intake, placement, i)
    if goes:
        drop_row(table, partition, place, False)
    elif eviction is not None:
        (<Victims>partition.victims).enter(partition, place, course, word & ENDS)
        (<Victims>partition.victims).look_ahead(partition)
        eviction.rank(partition)


cdef inline void enter(Table table, Partition partition, Intake* intake, const Placement* placement, Py_ssize_t i) noexcept:
    cdef double priority = priority_of(table, placement, i)
    if table.prioritized:
        partition.set_priority(partition.end, priority, mass_of(table, priority))
    if table.layout.mutable_width:
        set_mutable(partition, intake.values, i)
    partition.end += 1
    table.rank(partition)
