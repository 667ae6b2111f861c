"""A partition: the *places* `first` to `end` of its logs, and the side columns that go with them.

The kernels know a row by its place. That is also its number, and so its id, until rows leave out of order. From
then on the partition is *curated*: each place has an origin, which may say that it is a hole.
"""

cimport cython

from replaydb._kernels.table.changes cimport note
from replaydb._kernels.memory.log cimport Extent, drop_before, find
from replaydb._kernels.native cimport load64
from replaydb._kernels.memory.side cimport copy_ring, new_side_column
from replaydb._kernels.table.streams cimport MOST_IDLE
from replaydb._kernels.table.tree cimport FAN, new_tree, set_peak_leaf


@cython.final
cdef class Partition:
    def __cinit__(self, name, int index, Layout layout not None, Arena arena not None, Changes changes not None):
        self.name, self.index, self.layout, self.arena, self.changes = name, index, layout, arena, changes
        self.rows, self.steps, self.heap = Log(arena), Log(arena), Heap(Log(arena), layout.families)
        self.streams, self.starts = Streams(layout, changes, index), {}
        self.slots = FAN
        self.groups = [new_side_column(arena, width, 1) if width else None for width in layout.group_widths]
        self.ring_slots = layout.mutable_width > 0

    def __len__(self):
        return live_rows(self)

    @property
    def added(self):
        """The number of its next row."""
        return self.end if self.origins is None else self.numbered

    def new_group(self, Py_ssize_t width):
        """Zeros, for `Table.change_layout`."""
        if width < 1:
            raise ValueError("a group has no bytes")
        return new_side_column(self.arena, width, self.ring_slots or max(self.end - self.first, 1))

    cdef int set_slots(self, int64_t slots) except -1:
        """Resizes the priorities and indexes. The size decides the trees' shape, so checkpoints record it."""
        cdef SideColumn priorities = None
        cdef Tree masses = None, peaks = None
        if self.priorities is not None:
            priorities = self.priorities.resized(self.arena, slots, self.first, self.end)
            peaks = new_tree(self.arena, slots, priorities.values, True)
            masses = new_tree(self.arena, slots, None, False)
            copy_ring(
                masses.leaves.data, slots, self.masses.leaves.data, self.slots,
                sizeof(double), self.first, self.end,
            )
            peaks.rebuild()
            masses.rebuild()
        self.priorities, self.masses, self.peaks = priorities, masses, peaks
        self.slots, self.links, self.episodes, self.victims = slots, None, None, None
        self.forget_starts()
        return 0

    cdef int set_ring_slots(self, int64_t slots) except -1:
        """Mutable values can be wide, so their rings are not held to powers of two."""
        *self.groups, self.origins = [
            ring and (<SideColumn>ring).resized(self.arena, slots, self.first, self.end)
            for ring in (*self.groups, self.origins)
        ]
        self.ring_slots, self.lap = slots, self.first - self.first % slots
        return 0

    cdef void forget_starts(self) noexcept:
        self.starts.clear()
        self.updated = None
        note(self.changes, self.index)

    cdef int drop_idle_frames(self, int64_t version, int64_t lap) except -1:
        """A partition's own rows make its idle streams let go. This is for one that gets none for a lap."""
        if self.end != self.seen_end:
            self.seen_end, self.seen_version = self.end, version
        elif version - self.seen_version > lap:
            self.heap.horizon_row = self.end
            self.heap.keys = [None] * self.layout.families
            self.streams.raise_floor(self.heap)
        return 0

    cdef void release(self) noexcept:
        """Lets go of the memory that only evicted rows need. It follows every add and eviction."""
        cdef const char* record
        cdef int64_t floor = self.heap.floor
        note(self.changes, self.index)
        if self.staged == 0 and self.victims is None:  # Eviction needs that index until its call ends.
            self.shrink_rings()
        drop_before(self.rows, self.first * self.layout.width)
        self._count_evicted_steps()
        drop_before(self.steps, self.first * 4)
        if self.layout.has_heap:
            if self.first < self.end + self.staged:
                record = find(self.rows, self.rows.start, 8)
                floor = -1 if record == NULL else <int64_t>load64(record)
            if self.heap.log.start < floor <= self.heap.floor:
                drop_before(self.heap.log, floor)
        # At row numbers that a resumed run reaches too, so that it ends the same episodes.
        if self.streams.count > MOST_IDLE:
            if self.end ^ self.released_end >= max(self.slots, MOST_IDLE):
                self.streams.end_abandoned(self.first)
        self.released_end = self.end

    cdef void _count_evicted_steps(self) noexcept:
        """So that the rows that remain keep their step numbers."""
        cdef int64_t stop, at = self.steps.start
        cdef Py_ssize_t k = 0
        cdef const Extent* extent
        while at < self.first * 4 and k < self.steps.count:
            extent, k = self.steps.extents + k, k + 1
            at, stop = max(at, extent.start), min(extent.end, self.first * 4)
            if at < stop:
                self.streams.count_evicted(extent.data + (at - extent.start), (stop - at) >> 2)
                at = stop

    cdef void shrink_rings(self) noexcept:
        cdef int64_t size = self.end - self.first, slots = self.slots
        while slots > 512 and size < slots // 4:
            slots //= 2
        cdef bint rings_are_loose = self.ring_slots > size * 7 // 4 + 2
        if slots != self.slots or rings_are_loose:
            try:
                if slots != self.slots:
                    self.set_slots(slots)
                if rings_are_loose:
                    self.set_ring_slots(size * 5 // 4 + 1)
            except (MemoryError, OSError):
                pass  # The larger rings serve as well.

    cdef void set_priority(self, int64_t row, double priority, double mass) noexcept:
        set_peak_leaf(self.peaks, row & (self.slots - 1), priority)
        set_leaf(self.masses, row & (self.slots - 1), mass)
        note(self.changes, self.index)
        if self.updated is not None and row < self.end:
            update_entry(self, self.updates)[0] = row
            self.updates += 1
