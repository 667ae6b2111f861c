"""A partition: the live rows `first` to `end` of its logs, and the side columns that go with them."""

cimport cython

from .log cimport drop_before, find
from .native cimport load64
from .side cimport copy_ring, new_side_column
from .tree cimport FAN, new_tree, set_peak_leaf


cdef class Starts:
    pass


@cython.final
cdef class Partition:
    def __cinit__(self, name, int index, Layout layout not None, Arena arena not None):
        self.name, self.index, self.layout, self.arena = name, index, layout, arena
        self.rows, self.steps, self.heap = Log(arena), Log(arena), Heap(Log(arena), layout.families)
        self.streams, self.starts = Streams(layout), {}
        self.slots = FAN
        if layout.mutable_width:
            self.mutable = new_side_column(arena, layout.mutable_width, self.slots)

    def __len__(self):
        return self.end - self.first

    cdef int set_slots(self, int64_t slots) except -1:
        """Resizes every ring. The size decides the trees' shape, so checkpoints record it."""
        cdef SideColumn mutable = None, priorities = None
        cdef Tree masses = None, peaks = None
        if self.mutable is not None:
            mutable = self.mutable.resized(self.arena, slots, self.first, self.end)
        if self.priorities is not None:
            priorities = self.priorities.resized(self.arena, slots, self.first, self.end)
            peaks = new_tree(self.arena, slots, priorities.values, True)
            masses = new_tree(self.arena, slots, None, False)
            copy_ring(
                masses.leaves.data, slots - 1, self.masses.leaves.data, self.slots - 1,
                sizeof(double), self.first, self.end,
            )
            peaks.rebuild()
            masses.rebuild()
        self.mutable, self.priorities, self.masses, self.peaks = mutable, priorities, masses, peaks
        self.slots, self.links = slots, None
        self.starts.clear()
        return 0

    cdef void release(self) noexcept:
        """Lets go of the memory that only evicted rows need."""
        cdef const char* record
        cdef int64_t floor = self.heap.floor, slots = self.slots
        while slots > 512 and self.end - self.first < slots // 4 and self.staged == 0:
            slots //= 2
        if slots != self.slots:
            try:
                self.set_slots(slots)
            except (MemoryError, OSError):
                pass  # The larger rings serve as well.
        drop_before(self.rows, self.first * self.layout.width)
        drop_before(self.steps, self.first * 4)
        if self.layout.has_heap:
            if self.first < self.end + self.staged:
                record = find(self.rows, self.rows.start, 8)
                floor = -1 if record == NULL else <int64_t>load64(record)
            if self.heap.log.start < floor <= self.heap.floor:
                drop_before(self.heap.log, floor)

    cdef void set_priority(self, int64_t row, double priority, double mass) noexcept:
        cdef int64_t slot = row & (self.slots - 1)
        cdef Starts starts
        set_peak_leaf(self.peaks, slot, priority)
        set_leaf(self.masses, slot, mass)
        if len(self.starts):
            for starts in self.starts.values():
                if row < starts.end and (<uint8_t*>starts.valid.data)[slot]:
                    set_leaf(starts.tree, slot, mass)
