cimport cython
from libc.stdint cimport int64_t

from replaydb._kernels.memory.arena cimport Arena, Block

cdef enum:
    FAN = 8  # Children per node: one cache line of float64.
    MAX_LEVELS = 18
    MAX_STALE = 32


@cython.final
cdef class Tree:
    cdef Block leaves, nodes
    cdef double* levels[MAX_LEVELS]  # From the leaves, at 0, to the root, at `depth`.
    cdef int depth, stale_count
    cdef int64_t slots, positive
    cdef int64_t stale[MAX_STALE]
    cdef bint takes_max

    cdef void refresh(self) noexcept
    cdef double peak(self) noexcept
    cdef void rebuild(self) noexcept


cdef struct Descent:
    double** levels
    int level
    int64_t node
    double target


cdef Tree new_tree(Arena arena, int64_t slots, Block leaves, bint takes_max)
cdef void descend(Descent* descents, Py_ssize_t count) noexcept nogil


cdef inline double sum_of(const double* c) noexcept nogil:
    return ((c[0] + c[4]) + (c[2] + c[6])) + ((c[1] + c[5]) + (c[3] + c[7]))


cdef inline double max_of(const double* c) noexcept nogil:
    return max(max(max(c[0], c[4]), max(c[2], c[6])), max(max(c[1], c[5]), max(c[3], c[7])))


cdef inline int child_under(const double* children, double* target) noexcept nogil:
    """The child that a target falls in. Leaves in `target` how far into that child it falls."""
    cdef double left = (children[0] + children[1]) + (children[2] + children[3]), rest = target[0]
    cdef int right = left <= rest, child = 4 * right
    rest -= left * right
    left = children[child] + children[child + 1]
    right = left <= rest
    rest, child = rest - left * right, child + 2 * right
    left = children[child]
    right = left <= rest
    target[0], child = rest - left * right, child + right
    if not children[child] > 0:  # Rounding led past the last positive child.
        while child and not children[child] > 0:
            child -= 1
        target[0] = children[child]
    return child


cdef inline void set_leaf(Tree tree, int64_t slot, double value) noexcept:
    """Ancestors are brought up to date when the root is next needed, once for each run of neighbours."""
    cdef int64_t parent = slot // FAN
    cdef int n = tree.stale_count
    tree.positive += (value > 0) - (tree.levels[0][slot] > 0)
    tree.levels[0][slot] = value
    if (n and tree.stale[n - 1] == parent) or (n > 1 and tree.stale[n - 2] == parent):
        return
    tree.stale[n] = parent
    tree.stale_count = n + 1
    if n + 1 == MAX_STALE:
        tree.refresh()


cdef inline void set_peak_leaf(Tree tree, int64_t slot, double value) noexcept:
    """Raises the nodes above if need be. Lowering them is left to `peak`."""
    cdef int level
    tree.levels[0][slot] = value
    for level in range(1, tree.depth + 1):
        slot //= FAN
        if tree.levels[level][slot] >= value:
            break
        tree.levels[level][slot] = value


cdef inline double root(Tree tree) noexcept:
    if tree.stale_count:
        tree.refresh()
    return tree.levels[tree.depth][0]
