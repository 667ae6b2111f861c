"""Lists the partitions by when they last changed, so that a summary of all can visit only those that did.

A summary walks the list from `newest`, then starts a new round and remembers its number for next time.
"""

cimport cython
from libc.stdlib cimport free

from replaydb._kernels.memory.arena cimport grow


@cython.final
cdef class Changes:
    def __cinit__(self):
        self.newest = -1

    def __dealloc__(self):
        free(self.entries)

    cdef int admit(self, int index) except -1:
        """For a new partition, which may take the index of one that a failed call made."""
        if not 0 <= index <= self.count:
            raise ValueError("partitions are numbered in order")
        if index == self.count:
            if self.count == self.allocated:
                grow(&self.entries, self.count * sizeof(Entry), (2 * self.count + 1) * sizeof(Entry))
                self.allocated = 2 * self.count + 1
            self.entries[index] = Entry(0, -1, -1)
            self.count += 1
        self.move_to_front(index)
        return 0

    cdef void move_to_front(self, int index) noexcept:
        cdef Entry* entry = self.entries + index
        entry.round = self.round
        if index == self.newest:
            return
        if entry.newer >= 0:
            self.entries[entry.newer].older = entry.older
        if entry.older >= 0:
            self.entries[entry.older].newer = entry.newer
        if self.newest >= 0:
            self.entries[self.newest].newer = index
        entry.older, entry.newer, self.newest = self.newest, -1, index
