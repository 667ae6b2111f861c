"""All of a buffer's partitions, and the rules that span them: capacity, fair eviction and priorities."""

cimport cython
from libc.math cimport isfinite
from libc.stdlib cimport free
from libc.string cimport memset

from replaydb._kernels.memory.log cimport Log, drop_before
from replaydb._kernels.memory.arena cimport grow
from replaydb._kernels.memory.packing cimport is_stranded, pack_logs, packing_is_due
from replaydb._kernels.table.partition cimport Origin, evict_oldest, is_hole, live_rows
from replaydb._kernels.table.heap cimport Heap
from replaydb._kernels.memory.side cimport SideColumn, cell, new_side_column
from replaydb._kernels.table.streams cimport Course, checked_name
from replaydb._kernels.table.tree cimport FAN, new_tree

from replaydb.errors import CapacityError, CorruptionError, StateError

cdef enum:
    INDEX_BITS = 16

MAX_PARTITIONS = 1 << INDEX_BITS
UNLIMITED = (<int64_t>1 << ROW_BITS) - 1
cdef double LARGEST_MASS = 1e290  # Sums of any number of these stay finite.


@cython.final
cdef class Table:
    def __cinit__(self, Arena arena not None):
        self.lock, self.arena = Lock(), arena
        self.partitions, self.by_name, self.limits = [], {}, {}
        self.journals, self.changes, self.pools = [], Changes(), {}
        self.untidy = []
        self.capacity = self.default_limit = UNLIMITED

    def __dealloc__(self):
        free(self.ranks)

    def set_layout(self, Layout layout):
        if self.partitions:
            raise ValueError("the fields are fixed once there are rows")
        self.layout = layout

    def change_layout(self, Layout layout not None, list new_groups not None):
        """For a table with rows, whose records stay as they are. `new_groups` has a list for each partition."""
        cdef Partition partition
        cdef Layout old = self.layout
        self.check_not_reading()
        if old is None or not layout.plan.keeps_records_of(old.plan) or len(new_groups) != len(self.partitions):
            raise ValueError("the new layout would move stored bytes")
        cdef list groups = [partition.groups + new for partition, new in zip(self.partitions, new_groups)]
        for partition, own in zip(self.partitions, groups):
            sizes = [((<SideColumn?>group).width, (<SideColumn>group).slots) if group else None for group in own]
            slots = partition.ring_slots or max(partition.end - partition.first, 1)
            if sizes != [(width, slots) if width else None for width in layout.group_widths]:
                raise ValueError("the groups do not fit the new layout")
            partition.streams.make_room_for(layout)
        cdef bint compares_alike = layout.plan.compares_like(old.plan)
        for partition, own in zip(self.partitions, groups):
            partition.layout, partition.groups = layout, own
            if layout.mutable_width:
                partition.ring_slots = partition.ring_slots or max(partition.end - partition.first, 1)
            partition.streams.change_layout(layout, compares_alike)
            partition.forget_starts()
        self.layout = layout
        self.version += 1

    def set_limits(self, int64_t capacity, int64_t default_limit, dict limits not None):
        """Evicts what no longer fits. The limits by name must not add up to more than the capacity."""
        cdef Partition partition
        self.check_not_reading()
        smallest = min(capacity, default_limit, *limits.values())
        if smallest < 1 or min(sum(limits.values()), UNLIMITED) > capacity:
            raise ValueError("the limits do not fit the capacity")
        self.capacity, self.default_limit, self.limits = capacity, default_limit, limits
        self.reserved = sum(limits.values()) if capacity < UNLIMITED else 0
        for partition in self.partitions:
            self._set_limit(partition)
        if self.eviction is not None:
            self.eviction.trim(self)
        for partition in self.partitions:
            if len(partition) > partition.limit:
                self.evict(len(partition) - partition.limit, partition)
        if self.size > capacity:
            self.evict(self.size - capacity)

    def clear(self, list partitions not None):
        cdef Partition partition
        self.check_not_reading()
        self.window_priority = None
        for partition in partitions:
            partition.streams.end_all()
            self.evict(len(partition), partition)

    def pass_over(self, Partition partition not None, int64_t count):
        """Empties a partition, as if `count` more rows had come and gone. Its streams begin afresh."""
        cdef Log log
        cdef Py_ssize_t i
        cdef int64_t width = self.layout.width
        if not 0 <= count <= min(UNLIMITED, (1 << 61) // width) - partition.added:
            raise CapacityError(f"a partition can take at most {UNLIMITED:,} rows in all")
        self.clear([partition])
        if partition.origins is None:
            partition.first = partition.end = partition.released_end = partition.end + count
            for log, offset in ((partition.rows, partition.end * width), (partition.steps, partition.end * 4)):
                drop_before(log, offset)
                log.end = offset
            if partition.ring_slots:
                partition.lap = partition.first - partition.first % partition.ring_slots
        else:
            partition.numbered += count
        for i in range(partition.streams.count):
            partition.streams.states[i].last, partition.streams.courses[i] = -1, Course(-1, 0, -1, -1, False)
        if partition.streams.count and self.layout.carried_bytes:
            memset(partition.streams.carried, 0, partition.streams.count * self.layout.carried_bytes)
        partition.links = partition.episodes = partition.victims = None
        partition.forget_starts()
        self.version += 1

    def set_sampler(self, double alpha, double eps):
        """Rows that have no priority yet get 1."""
        self.prioritized, self.alpha, self.eps, self.highest_known = True, alpha, eps, False
        for partition in self.partitions:
            self._build_trees(partition)

    def restore(
        self, name, int64_t first, int64_t end, int64_t slots, heap_start, heap_end, bint priorities, curation
    ):
        """Adds a saved partition, whose logs and side columns the caller then fills."""
        cdef int64_t width = self.layout.width
        if not (0 <= first <= end <= min(UNLIMITED, (1 << 61) // width)) or name in self.by_name:
            raise CorruptionError(f"partition {name!r} cannot hold rows {first} to {end}")
        if slots & (slots - 1) or slots < max(FAN, end - first):
            raise CorruptionError(f"partition {name!r} cannot have {slots} slots for {end - first} rows")
        while slots > max(8 * (end - first), 1024):
            slots //= 2
        cdef Partition partition = self.partition_named(name)
        partition.set_slots(slots)
        partition.first = partition.end = first
        if curation is not None:
            if curation.added > UNLIMITED or curation.holes > end - first:
                raise CorruptionError(f"partition {name!r} cannot have {curation.holes} holes")
            partition.origins = new_side_column(self.arena, sizeof(Origin), 1)
            partition.numbered, partition.holes, partition.hole_bytes = curation.added, curation.holes, curation.hole_bytes
            self.is_curated = partition.streams.has_courses = True
        if partition.ring_slots or curation is not None:
            partition.set_ring_slots(max(end - first, 1))
        partition.end = partition.released_end = end
        partition.rows = Log(self.arena, first * width, end * width)
        partition.steps = Log(self.arena, first * 4, end * 4)
        partition.heap = Heap(Log(self.arena, heap_start, heap_end), self.layout.families)
        if priorities:
            partition.priorities = new_side_column(self.arena, sizeof(double), slots)
        self.size += live_rows(partition)
        self.rank(partition)
        return partition

    def evict(self, int64_t count, Partition partition=None):
        """Evicts the oldest rows of one partition, or else each time of the largest that is not exempt."""
        cdef Partition victim
        self.check_not_reading()
        for _ in range(count):
            victim = self.largest() if partition is None else partition
            if victim is None or victim.first == victim.end:
                break
            victim.victims = None
            self.evict_from(victim)
            self.version += 1
        self.highest_known = False
        for victim in self.partitions if partition is None else [partition]:
            victim.release()
        if packing_is_due(self.arena):
            self.pack()

    def close(self):
        """Frees the rows. Only the counts remain."""
        if not self.reading:
            self.partitions, self.by_name, self.pools, self.untidy = [], {}, {}, []

    def highest_priority(self):
        cdef Partition partition
        return max([partition.peaks.peak() for partition in self.partitions if self.prioritized], default=0)

    cpdef int check_writable(self) except -1:
        if self.write_refusal is not None:
            raise StateError(self.write_refusal)
        return 0

    cdef int check_not_reading(self) except -1:
        """The lock is re-entrant, so a signal handler can get here in the middle of a read."""
        if self.reading:
            raise StateError("rows cannot be added or evicted from a signal handler that interrupted a read")
        return 0

    cdef Partition partition_named(self, object name):
        """Finds a partition, or creates it."""
        if self.partitions and (<Partition>item(self.partitions, 0)).name is name:
            return <Partition>item(self.partitions, 0)
        if type(name) is not int and type(name) is not str:
            name = checked_name(name, "partition")
        found = self.by_name.get(name)
        if found is not None:
            return <Partition>found
        cdef Py_ssize_t index = len(self.partitions), leaves = max(1, 2 * self.rank_leaves)
        if index == MAX_PARTITIONS:
            raise CapacityError(f"a buffer may have at most {MAX_PARTITIONS:,} partitions")
        cdef Partition partition = Partition(
            checked_name(name, "partition"), index, self.layout, self.arena, self.changes
        )
        if self.prioritized:
            self._build_trees(partition)
        if index == self.rank_leaves:
            grow(&self.ranks, 0, 2 * leaves * sizeof(int64_t))
            self.rank_leaves = leaves
            for other in self.partitions:
                self.rank(other)
        self._set_limit(partition)
        self.partitions.append(partition)
        self.by_name[name] = partition
        return partition

    cdef int forget_partitions(self, Py_ssize_t keep) except -1:
        """Removes the empty partitions that a failed call created."""
        while len(self.partitions) > keep:
            del self.by_name[self.partitions.pop().name]
            self.pools.clear()
        return 0

    cdef void rank(self, Partition partition) noexcept:
        cdef Py_ssize_t node = self.rank_leaves + partition.index
        cdef int64_t size = 0 if partition.exempt else live_rows(partition)
        self.ranks[node] = size << INDEX_BITS | ((1 << INDEX_BITS) - 1 - partition.index) if size else 0
        while node > 1:
            self.ranks[node >> 1] = max(self.ranks[node], self.ranks[node ^ 1])
            node >>= 1

    cdef Partition largest(self):
        """Of equals, the one first used. None if every row is exempt."""
        if self.rank_leaves == 0 or self.ranks[1] == 0:
            return None
        return <Partition>item(self.partitions, ~self.ranks[1] & ((1 << INDEX_BITS) - 1))

    cdef void evict_from(self, Partition partition) noexcept:
        evict_oldest(partition)
        self.size -= 1
        self.rank(partition)
        if partition.holes:
            note_untidy(self, partition)

    cdef void pack(self) noexcept:
        """Moves what is live out of blocks that are mostly not. Nothing may be staged, or being read."""
        cdef Partition partition
        try:
            logs = list(self.journals)
            for partition in self.partitions:
                logs += (partition.rows, partition.steps, partition.heap.log)
                if self.layout.families:
                    partition.drop_idle_frames(self.version, self.size)
                if any([ring and is_stranded((<SideColumn>ring).values) for ring in (*partition.groups, partition.origins)]):
                    partition.set_ring_slots(partition.ring_slots)
                if partition.priorities is not None and is_stranded(partition.priorities.values):
                    partition.set_slots(partition.slots)
            pack_logs(self.arena, logs)
        except (MemoryError, OSError):
            pass  # The rows serve as well where they are.
        self.arena.turnover = 0

    cpdef int check_priority(self, double priority) except -1:
        if not self.prioritized:
            raise ValueError("priorities need a sampler that uses them: pass sampler=rdb.Prioritized()")
        if not isfinite(priority) or priority < 0:
            raise ValueError(f"a priority must be finite and not negative, but one is {priority}")
        if (priority > 1e30 or self.alpha > 9 or self.eps > 1) and mass_of(self, priority) > LARGEST_MASS:
            raise ValueError(f"the priority {priority} is too large to raise to the power {self.alpha}")
        return 0

    cdef int _set_limit(self, Partition partition) except -1:
        partition.exempt = partition.name in self.limits
        partition.limit = self.limits.get(partition.name, self.default_limit)
        self.rank(partition)
        return 0

    cdef int _build_trees(self, Partition partition) except -1:
        cdef int64_t row
        cdef double priority, previous = -1, mass = 0
        if partition.priorities is None:
            partition.priorities = new_side_column(self.arena, sizeof(double), partition.slots)
            for row in range(partition.first, partition.end):
                (<double*>cell(partition.priorities, row))[0] = 1
        partition.peaks = new_tree(self.arena, partition.slots, partition.priorities.values, True)
        partition.masses = new_tree(self.arena, partition.slots, None, False)
        for row in range(partition.first, partition.end):
            if is_hole(partition, row):
                (<double*>cell(partition.priorities, row))[0] = 0
                continue
            priority = (<double*>cell(partition.priorities, row))[0]
            if priority != previous or row == partition.first:
                self.check_priority(priority)
                previous, mass = priority, mass_of(self, priority)
            partition.masses.levels[0][row & (partition.slots - 1)] = mass
        partition.peaks.rebuild()
        partition.masses.rebuild()
        partition.forget_starts()
        return 0
