"""Indexes over a list of chosen rows, such as a subset's. Like the table's, they depend only on its values."""

cimport cython
cimport numpy as cnp
from libc.math cimport pow
from libc.stdint cimport int64_t

from replaydb._kernels.arrays cimport doubles, int64s, vector
from replaydb._kernels.index.order cimport Key, Order
from replaydb._kernels.memory.arena cimport Arena
from replaydb._kernels.table.partition cimport Partition, origin_at, update_entry
from replaydb._kernels.table.table cimport id_of
from replaydb._kernels.table.tree cimport FAN, Descent, Tree, descend, new_tree, root, set_leaf

cnp.import_array()

cdef enum:
    TOGETHER = 128  # Descents whose cache misses overlap.


cdef int check_positions(cnp.ndarray positions, int64_t count) except -1:
    cdef const int64_t* wanted = int64s(positions)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(positions)):
        if not 0 <= wanted[i] < count:
            raise IndexError(f"position {wanted[i]} is not among {count} rows")
    return 0


cdef Py_ssize_t common_size(cnp.ndarray rows, cnp.ndarray priorities) except -1:
    if cnp.PyArray_SIZE(rows) != cnp.PyArray_SIZE(priorities):
        raise ValueError("each row needs a priority")
    return cnp.PyArray_SIZE(rows)


@cython.final
cdef class Masses:
    """Draws positions by (priority + eps)^alpha."""

    cdef Tree tree
    cdef int64_t count
    cdef double alpha, eps

    def __cinit__(self, cnp.ndarray priorities not None, double alpha, double eps):
        cdef const double* values = doubles(priorities)
        cdef int64_t i, slots = FAN
        self.count, self.alpha, self.eps = cnp.PyArray_SIZE(priorities), alpha, eps
        while slots < self.count:
            slots *= 2
        self.tree = new_tree(Arena(0), slots, None, False)
        for i in range(self.count):
            self.tree.levels[0][i] = pow(values[i] + eps, alpha)
        self.tree.rebuild()

    def totals(self):
        """Rows, those with a chance, and their mass."""
        return self.count, self.tree.positive, root(self.tree)

    def update(self, cnp.ndarray positions not None, cnp.ndarray priorities not None):
        cdef Py_ssize_t i
        check_positions(positions, self.count)
        for i in range(common_size(positions, priorities)):
            set_leaf(self.tree, int64s(positions)[i], pow(doubles(priorities)[i] + self.eps, self.alpha))

    def draw(self, cnp.ndarray fractions not None, bint replace):
        """For each random number from [0, 1): a position, and its mass."""
        cdef const double* fraction = doubles(fractions)
        cdef Py_ssize_t i, together, done = 0, size = cnp.PyArray_SIZE(fractions)
        cdef cnp.ndarray positions = vector(size, cnp.NPY_INT64), masses = vector(size, cnp.NPY_FLOAT64)
        cdef int64_t* position = int64s(positions)
        cdef double* mass = doubles(masses)
        cdef Descent[TOGETHER] descents
        cdef Tree tree = self.tree
        if tree.positive < (1 if replace else size) or not root(tree) < 1e308:
            raise ValueError("the masses cannot give that many rows")
        while done < size:
            together = min(size - done, TOGETHER) if replace else 1
            for i in range(together):
                descents[i] = Descent(&tree.levels[0], tree.depth, 0, fraction[done + i] * root(tree))
            descend(descents, together)
            for i in range(together):
                position[done + i], mass[done + i] = descents[i].node, tree.levels[0][descents[i].node]
            if not replace:
                set_leaf(tree, position[done], 0)
            done += together
        for i in range(0 if replace else size):
            set_leaf(tree, position[i], mass[i])
        return positions, masses


@cython.final
cdef class Ranks:
    """Ids from the highest priority down."""

    cdef Order order
    cdef cnp.ndarray ids, priorities

    def __cinit__(self, cnp.ndarray ids not None, cnp.ndarray priorities not None):
        cdef Py_ssize_t i
        self.order, self.ids, self.priorities = Order(), ids.copy(), priorities.copy()
        for i in range(common_size(ids, priorities)):
            self.order.insert(Key(doubles(self.priorities)[i], int64s(self.ids)[i]))

    def update(self, cnp.ndarray positions not None, cnp.ndarray priorities not None):
        cdef const int64_t* ids = int64s(self.ids)
        cdef double* held = doubles(self.priorities)
        cdef Py_ssize_t i, at
        check_positions(positions, cnp.PyArray_SIZE(self.ids))
        for i in range(common_size(positions, priorities)):
            at = int64s(positions)[i]
            if held[at] != doubles(priorities)[i]:
                self.order.insert(Key(doubles(priorities)[i], ids[at]))  # First, since it can fail.
                self.order.remove(Key(held[at], ids[at]))
                held[at] = doubles(priorities)[i]

    def ids_at(self, cnp.ndarray ranks not None):
        cdef cnp.ndarray ids = vector(cnp.PyArray_SIZE(ranks), cnp.NPY_INT64)
        cdef Py_ssize_t i
        check_positions(ranks, self.order.size)
        for i in range(cnp.PyArray_SIZE(ranks)):
            int64s(ids)[i] = self.order.id_at(int64s(ranks)[i])
        return ids

    def count_before(self, cnp.ndarray ids not None, cnp.ndarray priorities not None):
        cdef cnp.ndarray counts = vector(common_size(ids, priorities), cnp.NPY_INT64)
        cdef Py_ssize_t i
        for i in range(cnp.PyArray_SIZE(ids)):
            int64s(counts)[i] = self.order.count_before(Key(doubles(priorities)[i], int64s(ids)[i]))
        return counts


def reprioritized(Partition partition not None, tuple mark):
    """The ids whose priorities were set since `mark`, or None if that is not known; and the next mark.

    A sweep, which moves rows to other places, also drops the ring of updates.
    """
    if partition.updated is None:
        partition.updated = partition.arena.side_block(8 * max(partition.slots // 16, 1))
    now = partition.updated, partition.updates
    if mark is None or mark[0] is not partition.updated:
        return None, now
    cdef int64_t i, place, since = mark[1], count = partition.updates - since
    if not 0 <= count <= partition.updated.size // 8:
        return None, now
    cdef cnp.ndarray ids = vector(count, cnp.NPY_INT64)
    for i in range(count):
        place = update_entry(partition, since + i)[0]
        if not partition.first <= place < partition.end:
            int64s(ids)[i] = -1
        else:
            int64s(ids)[i] = id_of(partition, place if partition.origins is None else origin_at(partition, place).number)
    return ids, now
