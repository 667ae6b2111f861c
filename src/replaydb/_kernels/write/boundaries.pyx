"""Finds where episodes begin and end for rows with agents, a `first` flag or an episode's id.

While every agent is running, staging's comparison of whole values stands. Once one has stopped or gone, only
those that go on are compared, each by a hash of its own next values that the stream carries.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.list cimport PyList_GET_ITEM
from cpython.ref cimport PyObject
from libc.stdlib cimport free
from libc.string cimport memcpy

from replaydb._kernels.memory.arena cimport grow
from replaydb._kernels.memory.layout cimport (
    ENDING_KINDS, FIRST_KIND, FIXED, Column, align8, flag_of, is_raised, is_termination, raised_in_row
)
from replaydb._kernels.native cimport BEGINS, ENDS, TERMINATED, load32, load64, store32, store64
from replaydb._kernels.table.streams cimport CUT, Streams

cdef enum:
    PRESENT = 1
    HAS_NEXT = 2

    # Where things are in the carried bytes, after the episode's hash.
    STATUS = 8
    MEMBERS = 12
    UNOWNED = 16
    HASHES = 24

    # The status of the stream's last row.
    NO_HASHES = 0
    ALL_RUNNING = 1
    SOME_STOPPED = 2

    RAGGED_HEADER = 8  # Of a value with one length.


@cython.final
cdef class Boundaries:
    """`were_apart`: some row may have an agent that ended before its episode did."""

    def __cinit__(self, Layout layout not None, plan):
        cdef Squad* squad
        cdef int k
        self.row_kinds, self.may_vanish, self.were_apart = plan.row_kinds, plan.may_vanish, True
        self.compares = plan.carried_bytes >= HASHES
        grow(&self.episode, 0, len(plan.episode) * sizeof(Source))
        for column in plan.episode:
            self.episode[self.episode_count] = source_of(layout, column, None, False)
            self.episode_count += 1
        grow(&self.first_flags, 0, len(plan.first_flags) * sizeof(Flag))
        for flag in plan.first_flags:
            self.first_flags[self.first_count] = flag_of(flag)
            self.first_count += 1
        grow(&self.squads, 0, (len(plan.squads) + 1) * sizeof(Squad))
        self.squad_count = len(plan.squads)
        for k, (size, presence, flags, parts, hashes) in enumerate([*plan.squads, (1, -1, (), plan.unowned, 0)]):
            squad = self.squads + k
            squad.size, squad.presence, squad.hashes = size, presence, hashes
            grow(&squad.flags, 0, len(flags) * sizeof(Flag))
            grow(&squad.current, 0, len(parts) * sizeof(Source))
            grow(&squad.following, 0, len(parts) * sizeof(Source))
            for flag in flags:
                squad.flags[squad.flag_count] = flag_of(flag)
                squad.flag_count += 1
            for (current, following, dtype), has_axis in parts:
                squad.current[squad.part_count] = source_of(layout, current, dtype, has_axis)
                squad.following[squad.part_count] = source_of(layout, following, dtype, has_axis)
                squad.part_count += 1

    def __dealloc__(self):
        cdef int k
        for k in range(self.squad_count + 1 if self.squads else 0):
            free(self.squads[k].flags)
            free(self.squads[k].current)
            free(self.squads[k].following)
        free(self.squads)
        free(self.episode)
        free(self.first_flags)

    def remember(self, Streams streams not None, list names not None, list stored not None):
        """Carries on from these streams' last rows, which have been read back, a value for each column.

        So no row need be hashed until an agent first goes missing.
        """
        cdef Layout layout = streams.layout
        cdef Column column
        cdef Value* values = NULL
        cdef Census census
        cdef Py_ssize_t k, i, index, count = len(names)
        if layout.boundaries is not self or any([len(own) != count for own in stored]):
            raise ValueError("the values are not those of these streams")
        if not (self.compares and count):
            return
        kept = [column.convert(own, True) for column, own in zip(layout.columns, stored, strict=True)]
        kept += [kept[column.index].astype(dtype) for column, dtype in layout.casts]
        kept = [own if type(own) is list else own.tobytes() for own in kept]
        grow(&values, 0, len(kept) * sizeof(Value))
        try:
            for k, own in enumerate(kept):
                values[k].owner = <PyObject*>own
                if type(own) is bytes:
                    values[k].data, values[k].size = <bytes>own, len(own) // count
            for i in range(count):
                index, census = streams.indexes[names[i]], census_of(self, values, i)
                carry(self, streams.carried + index * layout.carried_bytes, &census, values, i)
                streams.states[index].changed = True
        finally:
            free(values)

    cdef int judge(self, Layout layout, char* carried, const Value* values, Py_ssize_t i, bint differs) noexcept:
        """The row's ENDS and TERMINATED, with BEGINS if it says so itself, and CUT if it does not follow on."""
        cdef Census census = census_of(self, values, i)
        cdef int found = ending_of(self, &census, raised_in_row(layout, values, i))
        cdef uint64_t episode
        if has_first_flag(self, values, i) or 0 < census.present == census.beginning:
            found |= BEGINS
        if self.episode_count:
            episode = episode_of(self, values, i)
            if load64(carried) != 0 and load64(carried) != episode:
                found |= BEGINS
            store64(carried, episode)
        if census.running < census.members and not found & ENDS:
            self.were_apart = True
        if self.compares:
            differs = agents_differ(self, carried, &census, values, i, differs)
            carried[STATUS] = NO_HASHES
            if not found & ENDS and (self.may_vanish or census.running < census.members):
                carry(self, carried, &census, values, i)
        return found | CUT * differs

    cdef bint is_ordinary(self, const char* carried, const Value* values, Py_ssize_t i) noexcept:
        """Whether `judge` would only repeat staging's comparison and `ending`, and change nothing."""
        if self.compares and (self.may_vanish or carried[STATUS] != NO_HASHES):
            return False
        if self.episode_count and load64(carried) != episode_of(self, values, i):
            return False
        cdef Census census = census_of(self, values, i)
        if census.beginning or has_first_flag(self, values, i):
            return False
        return census.running == census.members or (census.running == 0 and not self.row_kinds)

    cdef int ending(self, Layout layout, const Value* values, Py_ssize_t i) noexcept:
        cdef Census census = census_of(self, values, i)
        return ending_of(self, &census, raised_in_row(layout, values, i))


cdef Source source_of(Layout layout, int index, dtype, bint has_axis) except *:
    cdef Column column = layout.columns[index]
    if dtype is not None and column.kind == FIXED:
        index = layout._as(column, dtype)
    return Source(
        index, column.kind != FIXED, column.coder is not None, has_axis, has_axis and column.shape[0] < 0,
        align8(4 * column.ragged_dims),
    )


cdef inline const char* variable_value(const Value* value, Py_ssize_t i, Py_ssize_t* size) noexcept:
    size[0] = PyBytes_GET_SIZE(<object>PyList_GET_ITEM(<object>value.owner, i))
    return PyBytes_AS_STRING(<object>PyList_GET_ITEM(<object>value.owner, i))


cdef inline const char* elements_of(
    const Flag* flag, const Value* values, Py_ssize_t i, Py_ssize_t* count
) noexcept:
    cdef const char* data
    if flag.elements >= 0:
        count[0] = flag.elements
        return values[flag.column].data + i * values[flag.column].size
    data = variable_value(values + flag.column, i, count)
    count[0] = max(count[0] - RAGGED_HEADER, 0) // flag.size
    return data + RAGGED_HEADER


cdef inline Py_ssize_t size_of(const Squad* squad, const Value* values, Py_ssize_t i) noexcept:
    cdef Py_ssize_t count, size = squad.size
    cdef int k
    for k in range(squad.flag_count if size < 0 else 0):
        if squad.flags[k].elements < 0:
            elements_of(squad.flags + k, values, i, &count)
            size = max(size, count)
    return size


cdef inline int presence_of(const Squad* squad, const Value* values, Py_ssize_t i) noexcept:
    return PRESENT | HAS_NEXT if squad.presence < 0 else values[squad.presence].data[i]


cdef inline int raised_for(const Squad* squad, Py_ssize_t member, const Value* values, Py_ssize_t i) noexcept:
    cdef int k, raised = 0
    cdef Py_ssize_t count, at
    cdef const Flag* flag
    cdef const char* data
    for k in range(squad.flag_count):
        flag = squad.flags + k
        data, at = elements_of(flag, values, i, &count), member if flag.by_member else 0
        if at < count:
            raised |= is_raised(flag, data + at * flag.size) << flag.kind
    return raised


cdef inline Census census_of(Boundaries self, const Value* values, Py_ssize_t i) noexcept:
    """An agent that is only in the row's next values counts as running: it is about to enter."""
    cdef Census census = Census(0, 0, 0, 0, 0, 0)
    cdef const Squad* squad
    cdef Py_ssize_t member, size
    cdef int k, raised, presence
    for k in range(self.squad_count):
        squad = self.squads + k
        size, presence = size_of(squad, values, i), presence_of(squad, values, i)
        census.members += size
        for member in range(size if presence else 0):
            raised = raised_for(squad, member, values, i)
            census.running += not raised & ENDING_KINDS
            if presence & PRESENT:
                census.present += 1
                census.kinds |= raised & ENDING_KINDS
                census.terminated += is_termination(raised & ENDING_KINDS) != 0
                census.beginning += (raised & FIRST_KIND) != 0
    return census


cdef inline int ending_of(Boundaries self, const Census* census, int raised) noexcept:
    """Where the environment has a flag of its own, the agents' of that kind do not end the episode."""
    if not raised and (census.running or not census.kinds & ~self.row_kinds):
        return 0
    if (self.row_kinds or not census.present) and is_termination(raised):
        return ENDS | TERMINATED
    return ENDS | TERMINATED if 0 < census.present == census.terminated else ENDS


cdef inline bint has_first_flag(Boundaries self, const Value* values, Py_ssize_t i) noexcept:
    """Whether every element is raised. One agent's is only its own return."""
    cdef Py_ssize_t at, count
    cdef const char* data
    cdef int k
    for k in range(self.first_count):
        data = elements_of(self.first_flags + k, values, i, &count)
        for at in range(count):
            if not is_raised(self.first_flags + k, data + at * self.first_flags[k].size):
                return False
    return self.first_count > 0


cdef bint agents_differ(
    Boundaries self, const char* carried, const Census* census, const Value* values, Py_ssize_t i, bint differs
) noexcept:
    """`differs` is what the comparison of whole values found."""
    cdef bint all_here = census.present == census.members and not census.beginning, compared = False
    if carried[STATUS] == NO_HASHES:
        return differs and all_here
    if differs and all_here and carried[STATUS] == ALL_RUNNING and load32(carried + MEMBERS) == census.members:
        return True
    cdef const char* hashes = carried + HASHES
    cdef const Squad* squad
    cdef Py_ssize_t member, size
    cdef int k
    for k in range(self.squad_count):
        squad = self.squads + k
        size = size_of(squad, values, i) if presence_of(squad, values, i) & PRESENT else 0
        for member in range(min(size, squad.hashes)):
            if load64(hashes + 8 * member) and not raised_for(squad, member, values, i) & FIRST_KIND:
                if load64(hashes + 8 * member) != hash_of(squad, squad.current, member, values, i):
                    return True
                compared = True
        hashes += 8 * squad.hashes
    # What all agents share may show one's return, so it decides only where they have no values of their own.
    squad = self.squads + self.squad_count
    return (
        not compared and load64(carried + UNOWNED) != 0
        and load64(carried + UNOWNED) != hash_of(squad, squad.current, 0, values, i)
    )


cdef void carry(Boundaries self, char* carried, const Census* census, const Value* values, Py_ssize_t i) noexcept:
    cdef char* hashes = carried + HASHES
    cdef const Squad* squad
    cdef Py_ssize_t member, size
    cdef bint goes_on, has_own = False, all_running = census.running == census.members
    cdef int k
    for k in range(self.squad_count):
        squad = self.squads + k
        size = size_of(squad, values, i) if presence_of(squad, values, i) & HAS_NEXT else 0
        has_own |= squad.part_count > 0
        all_running &= presence_of(squad, values, i) == PRESENT | HAS_NEXT
        for member in range(squad.hashes):
            goes_on = member < size and squad.part_count and not raised_for(squad, member, values, i) & ENDING_KINDS
            store64(hashes + 8 * member, hash_of(squad, squad.following, member, values, i) if goes_on else 0)
        hashes += 8 * squad.hashes
    squad = self.squads + self.squad_count
    store64(carried + UNOWNED, 0 if has_own else hash_of(squad, squad.following, 0, values, i))
    store32(carried + MEMBERS, census.members)
    carried[STATUS] = ALL_RUNNING if all_running else SOME_STOPPED


cdef inline uint64_t episode_of(Boundaries self, const Value* values, Py_ssize_t i) noexcept:
    cdef Squad whole = Squad(1, 0, -1, 0, self.episode_count, NULL, NULL, NULL)
    return hash_of(&whole, self.episode, 0, values, i)


cdef uint64_t hash_of(
    const Squad* squad, const Source* sources, Py_ssize_t member, const Value* values, Py_ssize_t i
) noexcept:
    """Of one member's bytes in these columns. It is never 0."""
    cdef uint64_t state = 0
    cdef const Source* source
    cdef const char* data
    cdef Py_ssize_t size, members
    cdef int k
    for k in range(squad.part_count):
        source, members = sources + k, squad.size
        if source.is_lossy:
            state = with_frames(state, (<list>values[source.column].owner)[i], source.has_axis, member)
            continue
        if source.is_variable:
            data = variable_value(values + source.column, i, &size)
            if source.has_ragged_axis:
                members = load32(data)
            data, size = data + source.header, size - source.header
        else:
            size = values[source.column].size
            data = values[source.column].data + i * size
        if source.has_axis:
            size = size // members if member < members else 0
            data += member * size
        state = hashed(state, data, size)
    return state or 1


cdef uint64_t with_frames(uint64_t state, tuple frames, bint has_axis, Py_ssize_t member) noexcept:
    """Lossy frames are compared by what they were made from. Along an axis, each member has one."""
    cdef bytes identity
    cdef Py_ssize_t at
    for at in range(len(frames)):
        if at == member or not has_axis:
            identity = frames[at].identity
            state = hashed(state, identity, len(identity))
    return state


cdef inline uint64_t mixed(uint64_t state, uint64_t word) noexcept:
    """One to one in each argument, so a change to a single word always shows."""
    state = (state ^ word) * 0x9E3779B97F4A7C15ULL
    state = (state ^ state >> 32) * 0xD6E8FEB86659FD93ULL
    return state ^ state >> 29


cdef inline uint64_t hashed(uint64_t state, const char* data, Py_ssize_t size) noexcept:
    cdef uint64_t b = 1, c = 2, d = 3, tail = 0
    cdef Py_ssize_t at = 0
    state = mixed(state, size + 1)
    while at + 32 <= size:  # In four lanes, which the processor overlaps.
        state, b = mixed(state, load64(data + at)), mixed(b, load64(data + at + 8))
        c, d = mixed(c, load64(data + at + 16)), mixed(d, load64(data + at + 24))
        at += 32
    if at:
        state = mixed(mixed(mixed(state, b), c), d)
    while at + 8 <= size:
        state = mixed(state, load64(data + at))
        at += 8
    memcpy(&tail, data + at, size - at)
    return mixed(state, tail)
