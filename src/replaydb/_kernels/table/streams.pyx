"""One partition's streams: where each stands in its episode, and what it expects to see next."""

import operator

import xxhash

cimport cython
from cpython.buffer cimport PyBUF_READ
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdlib cimport free
from libc.string cimport memcpy, memmove, memset

from replaydb._kernels.memory.layout cimport Column
from replaydb._kernels.memory.arena cimport grow
from replaydb._kernels.native cimport BEGINS, GAP, STEP_BITS, load32
from replaydb._kernels.table.changes cimport note
from replaydb._kernels.table.heap cimport Memo

from replaydb.errors import CapacityError, CorruptionError

cdef enum:
    MAX_STREAMS = 1 << 24
    MAX_NAME = 256
    FIRST_PRUNE = 1024


cdef object checked_name(object name, str role):
    """A stream's or partition's name as a plain int or str."""
    if getattr(name, "ndim", None) == 0 and hasattr(name, "item"):
        name = name.item()
    if isinstance(name, str):
        if len(name) > MAX_NAME:
            raise ValueError(f"a {role} name may have at most {MAX_NAME} characters, not {len(name)}")
        try:
            return str.encode(name).decode()
        except UnicodeEncodeError:
            raise ValueError(f"the {role} name {name!r} is not valid Unicode") from None
    if isinstance(name, bool) or not isinstance(name, int):
        raise TypeError(f"a {role} is named by an int or a str, not by {name!r}")
    if not -(1 << 63) <= name < 1 << 63:
        raise ValueError(f"the {role} number {name} does not fit in 64 bits")
    return int(operator.index(name))


def plain_name(name, role):
    return checked_name(name, role)


@cython.final
cdef class Streams:
    def __cinit__(self, Layout layout not None, Changes changes not None, int partition):
        changes.admit(partition)
        self.layout, self.changes, self.partition, self.prune_at = layout, changes, partition, FIRST_PRUNE
        self.names, self.memos, self.digests, self.unused, self.indexes = [], [], [], [], {}
        self.holding = set()

    def __dealloc__(self):
        free(self.states)
        free(self.progress)
        free(self.courses)
        free(self.evicted)
        free(self.expected)
        free(self.carried)
        free(self.numbered)

    def __len__(self):
        return len(self.indexes)

    def end(self, name, bint gap):
        """Returns whether there is such a stream."""
        cdef Py_ssize_t index = self.indexes.get(name, -1)
        if index >= 0:
            self.states[index].pending = BEGINS | (GAP if gap else self.states[index].pending & GAP)
            self.states[index].changed = True
            self.memos[index] = None
            self.endings, self.last_ended = self.endings + 1, index
            note(self.changes, self.partition)
        return index >= 0

    def running(self, int64_t first_live):
        """The names of the streams whose episodes go on from a row that still has its place, and those places."""
        cdef Py_ssize_t i
        found = [
            i for i in self.indexes.values()
            if self.states[i].last >= first_live and not (self.states[i].pending or self.courses[i].lost)
        ]
        return [self.names[i] for i in found], [self.states[i].last for i in found]

    def has_rows(self, name):
        """Or has had."""
        cdef Py_ssize_t index = self.indexes.get(name, -1)
        return index >= 0 and (self.states[index].last >= 0 or self.courses[index].episode >= 0)

    def latest_episode(self, name):
        """Its key, or -1 if it has ended and no row of it was there to be given an origin."""
        return self.courses[<Py_ssize_t>self.indexes[name]].episode

    def latest_episodes(self):
        cdef Py_ssize_t i
        return [self.courses[i].episode for i in range(self.count)]

    def evicted_steps(self):
        """By index: how many steps the episode of each stream's oldest row has lost, unless that row begins it."""
        cdef Py_ssize_t i
        return [self.evicted[i] for i in range(self.count)]

    def interrupted(self):
        """The last places of the streams whose episodes nothing ended but a cut, such as that of reopening."""
        cdef Py_ssize_t i
        return [self.states[i].last for i in range(self.count) if self.states[i].pending & CUT and self.states[i].last >= 0]

    def end_all(self):
        for name in self.indexes:
            self.end(name, True)

    def unsaved(self, bint everything):
        """For the journal, as `_saved` gives them."""
        cdef Py_ssize_t i
        return [
            self._saved(i)
            for i in range(self.count)
            if everything or self.states[i].changed or self.evicted[i] != self.progress[i].saved_evicted
        ]

    cdef tuple _saved(self, Py_ssize_t i):
        """Index, name, last row, pending flags, digest, evicted steps and queue's row; then what it carries, and its course."""
        cdef Py_ssize_t size = self.layout.carried_bytes
        cdef tuple saved = (
            i, self.names[i], self.states[i].last, self.states[i].pending,
            self.digest(i).hex() if self.layout.has_pairs and not self.states[i].pending else "",
            self.evicted[i], self.progress[i].given,
        )
        if size or self.has_courses:
            saved += ((self.carried + i * size)[:size].hex(),)
        if self.has_courses:
            saved += ((self.courses[i].episode, self.courses[i].steps, self.courses[i].lost),)
        return saved

    def given(self):
        """By index: the row before which the queue gives none of a stream's."""
        cdef Py_ssize_t i
        return [self.progress[i].given for i in range(self.count)]

    def set_given(self, name, int64_t row):
        cdef Py_ssize_t index = self.indexes[name]
        self.progress[index].given, self.states[index].changed = row, True

    def mark_saved(self):
        cdef Py_ssize_t i
        for i in range(self.count):
            self.states[i].changed, self.progress[i].saved_evicted = False, self.evicted[i]

    def restore(
        self, Py_ssize_t index, name, int64_t last, int pending, bytes digest, int64_t evicted, int64_t given,
        bytes carried not None, tuple course not None,
    ):
        if not 0 <= index <= self.count:
            raise CorruptionError(f"the journal names stream {index} of {self.count}")
        if index == self.count:
            self._create(None)
        elif self.indexes.get(self.names[index]) == index:
            self._register(self.names[index], -1)
        self.names[index], self.digests[index] = name, digest
        # The name may also stand in a slot that was given up, where its last row is older.
        if name not in self.indexes or self.states[<Py_ssize_t>self.indexes[name]].last <= last:
            self._register(name, index)
        pending &= BEGINS | GAP | CUT
        if not pending and not self.layout.has_pairs:
            pending = BEGINS | CUT  # Nothing will show whether the environment was reset meanwhile.
        self.states[index] = Stream(last, pending, False, not pending)
        self.progress[index], self.evicted[index] = Progress(given, evicted), evicted
        self.courses[index] = Course(course[0], course[1], last, -1, course[2])
        cdef Py_ssize_t size = self.layout.carried_bytes
        if size:
            carried = carried.ljust(size, b"\0")
            memcpy(self.carried + index * size, <char*>carried, size)

    cdef Py_ssize_t index_of(self, object name, int64_t first_live) except -1:
        cdef int overflow
        cdef int64_t number = PyLong_AsLongLongAndOverflow(name, &overflow) if type(name) is int else -1
        if 0 <= number < self.numbered_count and self.numbered[number]:
            return self.numbered[number] - 1
        if type(name) is not int and type(name) is not str:
            name = checked_name(name, "stream")
        found = self.indexes.get(name)
        if found is not None:
            return found
        name = checked_name(name, "stream")
        if not self.unused and self.count >= self.prune_at:
            self._prune(first_live)
        return self._create(name)

    cdef Py_ssize_t _create(self, object name) except -1:
        cdef Py_ssize_t index, wanted = max(1, 2 * self.allocated), pair_bytes = self.layout.pair_bytes
        cdef Py_ssize_t carried_bytes = self.layout.carried_bytes
        if self.unused:
            index = self.unused.pop()
            self.names[index] = name
        else:
            if self.count == MAX_STREAMS:
                raise CapacityError(f"a partition may have at most {MAX_STREAMS:,} streams")
            if self.count == self.allocated:
                grow(&self.states, self.allocated * sizeof(Stream), wanted * sizeof(Stream))
                grow(&self.progress, self.allocated * sizeof(Progress), wanted * sizeof(Progress))
                grow(&self.courses, self.allocated * sizeof(Course), wanted * sizeof(Course))
                grow(&self.evicted, self.allocated * sizeof(int64_t), wanted * sizeof(int64_t))
                grow(&self.expected, self.allocated * pair_bytes, wanted * pair_bytes)
                grow(&self.carried, self.allocated * carried_bytes, wanted * carried_bytes)
                self.allocated = wanted
            self.names.append(name)
            self.memos.append(None)
            self.digests.append(None)
            index = self.count
            self.count += 1
        self.states[index] = Stream(-1, BEGINS | GAP, True, False)
        self.progress[index], self.evicted[index] = Progress(0, 0), 0
        self.courses[index] = Course(-1, 0, -1, -1, False)
        memset(self.carried + index * carried_bytes, 0, carried_bytes)
        if name is not None:
            self._register(name, index)
        return index

    cdef int _register(self, object name, Py_ssize_t index) except -1:
        """An index of -1 removes the name."""
        cdef Py_ssize_t wanted
        if type(name) is int and 0 <= name < NUMBERED:
            if name >= self.numbered_count:
                wanted = min(2 * <Py_ssize_t>name + 1, NUMBERED)
                grow(&self.numbered, self.numbered_count * sizeof(int), wanted * sizeof(int))
                self.numbered_count = wanted
            self.numbered[<Py_ssize_t>name] = index + 1
        if index < 0:
            del self.indexes[name]
        else:
            self.indexes[name] = index
        return 0

    cdef int _prune(self, int64_t first_live) except -1:
        """Gives up finished streams with no live row, for users who name a new one for each episode."""
        cdef Py_ssize_t i
        for i in range(self.count):
            if self.states[i].pending & BEGINS and self.states[i].last < first_live:
                if self.indexes.get(self.names[i]) == i:
                    self._register(self.names[i], -1)
                self.unused.append(i)
        if len(self.unused) < self.count // 4:
            self.prune_at = 2 * self.count
        return 0

    cdef int make_room_for(self, Layout layout) except -1:
        cdef Py_ssize_t pair_bytes = self.layout.pair_bytes, carried_bytes = self.layout.carried_bytes
        grow(&self.expected, self.allocated * pair_bytes, self.allocated * max(pair_bytes, layout.pair_bytes))
        grow(
            &self.carried, self.allocated * carried_bytes, self.allocated * max(carried_bytes, layout.carried_bytes)
        )
        return 0

    cdef void change_layout(self, Layout layout, bint compares_alike) noexcept:
        """After `make_room_for`. Carried bytes keep their positions, unless there are now fewer."""
        cdef Py_ssize_t i, old = self.layout.carried_bytes, new = layout.carried_bytes
        cdef Py_ssize_t kept = old if old <= new else 0
        for i in range(self.count - 1, -1, -1):
            memmove(self.carried + i * new, self.carried + i * old, kept)
            memset(self.carried + i * new + kept, 0, new - kept)
            self.states[i].changed |= old != new
            if not compares_alike and not self.states[i].pending:
                self.states[i] = Stream(self.states[i].last, BEGINS | CUT, True, False)
                self.memos[i] = None
                self.endings, self.last_ended = self.endings + 1, -1
        self.layout = layout

    cdef bytes digest(self, Py_ssize_t index):
        """Of the stream's latest paired values. It stands in for them in checkpoints."""
        cdef Py_ssize_t size = self.layout.pair_bytes
        cdef Column column
        if self.states[index].digested:
            return self.digests[index]
        digest = xxhash.xxh3_64(PyMemoryView_FromMemory(self.expected + index * size, size, PyBUF_READ))
        for column in self.layout.heap_following:
            (<Memo?>self.memos[index][column.family]).feed(digest)
        return digest.digest()

    cdef list new_memos(self, Py_ssize_t index):
        self.holding.add(index)
        self.memos[index] = [None] * self.layout.families
        return self.memos[index]

    cdef int raise_floor(self, Heap heap) except -1:
        """Sets the floor to the oldest blob that a stream may still share, and drops idle streams' frames."""
        cdef Py_ssize_t i
        cdef int64_t lowest = heap.log.end, held = 0, horizon = max(heap.horizon, heap.floor)
        cdef list idle = []
        for i in self.holding:
            if self.memos[i] is not None and self.states[i].last < heap.horizon_row:
                if self.layout.has_pairs and not self.states[i].pending:
                    self.digests[i] = self.digest(i)
                    self.states[i].digested = True
                self.memos[i] = None
            if self.memos[i] is None:
                idle.append(i)
                continue
            for memo in <list>self.memos[i]:
                if memo is not None:
                    lowest = (<Memo>memo).oldest(horizon, lowest)
                    held += (<Memo>memo).size()
        if idle:
            self.holding.difference_update(idle)
        heap.floor, heap.held = lowest, held
        return 0

    cdef void count_evicted(self, const char* words, int64_t count) noexcept:
        """From the step words of rows that have just been evicted, which may be of an unverified file."""
        cdef int64_t* evicted = self.evicted
        cdef int64_t i, word, stream, streams = self.count
        for i in range(count):
            word = load32(words + 4 * i)
            stream = word >> STEP_BITS
            if stream < streams:
                evicted[stream] = (evicted[stream] & ((word & BEGINS) - 1)) + 1

    cdef void end_abandoned(self, int64_t first_live) noexcept:
        """Ends the longest idle of the open episodes that have no live row, so that `_prune` can take them."""
        cdef Py_ssize_t i
        try:
            idle = [
                (self.states[i].last, i)
                for i in range(self.count)
                if not self.states[i].pending and self.states[i].last < first_live
            ]
            for _, i in sorted(idle)[:-MOST_IDLE]:
                self.states[i] = Stream(self.states[i].last, BEGINS | GAP, True, False)
                self.memos[i] = None
        except MemoryError:
            pass  # They are ended next time.

    cdef void forget_since(self, int64_t row) noexcept:
        """After a failed call: the rows from `row` on never were, so nothing may follow on from them."""
        cdef Py_ssize_t i
        for i in range(self.count):
            if self.states[i].last >= row:
                self.states[i] = Stream(row - 1, BEGINS | GAP, True, False)
                self.endings, self.last_ended = self.endings + 1, -1
                note(self.changes, self.partition)
                self.memos[i] = None
