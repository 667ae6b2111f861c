"""A tree of sums, or of maxima, over non-negative leaves.

A sum is always recomputed from its children, never adjusted by a difference. So the tree is a pure
function of its leaves: it cannot drift, and a reopened store draws exactly what the saved one would.
"""

cimport cython

from replaydb._kernels.native cimport prefetch


cdef inline int64_t padded_parents(int64_t nodes) noexcept nogil:
    return (nodes // FAN + FAN - 1) // FAN * FAN


@cython.final
cdef class Tree:
    cdef void refresh(self) noexcept:
        cdef int level, i, kept, count = self.stale_count
        cdef int64_t node
        cdef double* children
        cdef double* parents
        for level in range(1, self.depth + 1):
            children, parents, kept = self.levels[level - 1], self.levels[level], 0
            for i in range(count):
                node = self.stale[i]
                parents[node] = sum_of(children + node * FAN)
                self.stale[kept] = node // FAN
                kept += kept == 0 or self.stale[kept - 1] != node // FAN
            count = kept
        self.stale_count = 0

    cdef double peak(self) noexcept:
        """The largest leaf. Nodes are upper bounds: this lowers those in the way until the root is true."""
        cdef int level, child
        cdef int64_t node
        cdef double claimed
        while True:
            node, claimed = 0, self.levels[self.depth][0]
            for level in range(self.depth - 1, -1, -1):
                child = 0
                while child < FAN - 1 and self.levels[level][node * FAN + child] < claimed:
                    child += 1
                node = node * FAN + child
            if self.levels[0][node] >= claimed:
                return claimed
            for level in range(1, self.depth + 1):
                node //= FAN
                self.levels[level][node] = max_of(self.levels[level - 1] + node * FAN)

    cdef void rebuild(self) noexcept:
        """For after the leaves have been written directly."""
        cdef int level
        cdef int64_t node, width = self.slots
        cdef double* children
        self.positive = self.stale_count = 0
        for node in range(width):
            self.positive += self.levels[0][node] > 0
        for level in range(1, self.depth + 1):
            for node in range(width // FAN):
                children = self.levels[level - 1] + node * FAN
                self.levels[level][node] = max_of(children) if self.takes_max else sum_of(children)
            width = padded_parents(width)


cdef Tree new_tree(Arena arena, int64_t slots, Block leaves, bint takes_max):
    """`slots` is a power of two, at least FAN. The leaves are zeros unless given."""
    cdef Tree tree = Tree.__new__(Tree)
    cdef int64_t width = slots, total = 0
    cdef int64_t[MAX_LEVELS] offsets
    cdef int level
    while True:
        tree.depth += 1
        offsets[tree.depth] = total
        total += padded_parents(width)
        if width == FAN:
            break
        width = padded_parents(width)
    tree.slots, tree.takes_max = slots, takes_max
    tree.leaves = arena.side_block(slots * sizeof(double)) if leaves is None else leaves
    tree.nodes = arena.side_block(total * sizeof(double))
    tree.levels[0] = <double*>tree.leaves.data
    for level in range(1, tree.depth + 1):
        tree.levels[level] = <double*>tree.nodes.data + offsets[level]
    return tree


cdef void descend(Descent* descents, Py_ssize_t count) noexcept nogil:
    """Finds the leaf under each target, a level at a time for the whole batch so that misses overlap.

    Whatever the rounding, the leaf found is positive, provided that the root is.
    """
    cdef Py_ssize_t i
    cdef int level, top = 0
    cdef Descent* d
    for i in range(count):
        top = max(top, descents[i].level)
    for level in range(top, 0, -1):
        for i in range(count):
            d = descents + i
            if d.level < level:
                continue
            d.node = d.node * FAN + child_under(d.levels[level - 1] + d.node * FAN, &d.target)
            if level > 1:
                prefetch(d.levels[level - 2] + d.node * FAN)
