"""Chooses ids: among partitions by mass or by share, then within one uniformly or from a tree."""

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport ceil, fabs, floor, pow, powf, round
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free
from numpy.random cimport bitgen_t

from .arrays cimport doubles, int64s, vector
from .memory cimport grow
from .native cimport multiply_high
from .partition cimport Partition, Starts
from .table cimport id_of
from .tree cimport Descent, Tree, descend, root, set_leaf

from replaydb.errors import NotEnoughRows

cnp.import_array()


# One partition's candidates.
cdef struct Pool:
    void* partition
    void* tree  # NULL where every live row is equally likely.
    int64_t first_id, count, drawable
    double mass, share, through  # `through` is the mass of this pool and of those before it.


@cython.final
cdef class Drawer:
    """Draws from a NumPy generator's stream, so that the generator's state is all the state there is."""

    cdef readonly object generator
    cdef bitgen_t* bits
    cdef uint64_t word  # Unused bits, which do not outlast a draw.
    cdef int halves

    def __cinit__(self, generator):
        self.generator = generator
        self.bits = <bitgen_t*>PyCapsule_GetPointer(generator.bit_generator.capsule, "BitGenerator")

    def draw(self, list partitions not None, Py_ssize_t size, list starts, list shares, bint replace, beta):
        """Returns ids, probabilities and weights; None for weights of 1, and a float for equal chances.

        `starts` restricts each partition to a view's starts. `shares` sum to 1. `beta` is None for a
        buffer without priorities.
        """
        cdef Pool* pools = NULL
        cdef Py_ssize_t i, count = len(partitions)
        if size < 0 or (starts is not None and len(starts) != count) or (shares and len(shares) != count):
            raise ValueError("a size is negative or does not match")
        cdef cnp.ndarray ids = vector(size, cnp.NPY_INT64), chosen = None
        grow(&pools, 0, count * sizeof(Pool))
        self.halves = 0
        try:
            describe(pools, partitions, starts, shares)
            require(pools, count, size, shares is not None, replace, starts is not None)
            if shares is None and pools[0].tree == NULL:
                self.uniform(pools, count, int64s(ids), size, replace)
                return ids, 1 / pools[count - 1].through, None
            chosen = vector(size, cnp.NPY_INT64)
            if shares is not None:
                self.allot(pools, count, int64s(chosen), size)
            if pools[0].tree == NULL:
                self.uniform_within(pools, chosen, ids, replace)
            elif replace:
                self.weighted(pools, count, int64s(chosen), int64s(ids), size, shares is not None)
            else:
                self.weighted_once(pools, count, int64s(chosen), int64s(ids), size, shares is not None)
            return (ids, *chances(pools, count, int64s(chosen), int64s(ids), size, shares is not None, beta))
        finally:
            free(pools)

    cdef inline double fraction(self) noexcept:
        return self.bits.next_double(self.bits.state)

    cdef inline int64_t below(self, uint64_t bound) noexcept:
        """Exactly uniform, by Lemire's multiply-and-reject."""
        cdef uint64_t bits, product
        if bound < 1 << 28:  # Half a word is enough, and the other half serves the next row.
            while True:
                if not self.halves:
                    self.word, self.halves = self.bits.next_uint64(self.bits.state), 2
                product = <uint32_t>self.word * bound
                self.word, self.halves = self.word >> 32, self.halves - 1
                if <uint32_t>product >= bound or <uint32_t>product >= (<uint64_t>1 << 32) % bound:
                    return product >> 32
        bits = self.bits.next_uint64(self.bits.state)
        while bits * bound < bound and bits * bound < -bound % bound:
            bits = self.bits.next_uint64(self.bits.state)
        return multiply_high(bits, bound)

    cdef int uniform(
        self, Pool* pools, Py_ssize_t count, int64_t* ids, Py_ssize_t size, bint replace
    ) except -1:
        cdef int64_t position, total = <int64_t>pools[count - 1].through
        cdef Py_ssize_t i
        cdef const Pool* pool
        cdef cnp.ndarray distinct = None if replace else self.generator.choice(total, size, replace=False)
        for i in range(size):
            position = self.below(total) if replace else int64s(distinct)[i]
            pool = pool_at(pools, count, position)
            ids[i] = pool.first_id + position - (<int64_t>pool.through - pool.count)
        return 0

    cdef void allot(self, const Pool* pools, Py_ssize_t count, int64_t* chosen, Py_ssize_t size) noexcept:
        """Each pool gets the whole part of its share. One systematic draw hands out the fractions."""
        cdef Py_ssize_t k, i, other, filled = 0, last_fractional = 0
        cdef double owed, credit = self.fraction()
        for k in range(count):
            owed = due(pools + k, size)
            credit += owed - floor(owed)
            if owed != floor(owed):
                last_fractional = k
            for i in range(min(<Py_ssize_t>owed + (credit >= 1), size - filled)):
                chosen[filled] = k
                filled += 1
            credit -= credit >= 1
        for i in range(filled, size):  # Only if rounding left the last fraction just short.
            chosen[i] = last_fractional
        for i in range(size - 1, 0, -1):
            other = self.below(i + 1)
            chosen[i], chosen[other] = chosen[other], chosen[i]

    cdef int uniform_within(
        self, const Pool* pools, cnp.ndarray chosen, cnp.ndarray ids, bint replace
    ) except -1:
        cdef Py_ssize_t i, k
        cdef const int64_t* pool_of = int64s(chosen)
        cdef int64_t* row_ids = int64s(ids)
        if replace:
            for i in range(cnp.PyArray_SIZE(ids)):
                row_ids[i] = pools[pool_of[i]].first_id + self.below(pools[pool_of[i]].count)
            return 0
        for k, size in zip(*np.unique(chosen, return_counts=True)):
            ids[chosen == k] = pools[k].first_id + self.generator.choice(pools[k].count, size, replace=False)
        return 0

    cdef int weighted(
        self, Pool* pools, Py_ssize_t count, int64_t* chosen, int64_t* ids, Py_ssize_t size, bint allotted
    ) except -1:
        cdef Descent* descents = NULL
        cdef Py_ssize_t i
        grow(&descents, 0, size * sizeof(Descent))
        for i in range(size):
            descents[i] = self.aim(pools, count, chosen + i, allotted)
        descend(descents, size)
        for i in range(size):
            ids[i] = id_in_slot(pools + chosen[i], descents[i].node)
        free(descents)
        return 0

    cdef int weighted_once(
        self, Pool* pools, Py_ssize_t count, int64_t* chosen, int64_t* ids, Py_ssize_t size, bint allotted
    ) except -1:
        """Each row drawn leaves its tree until the batch is complete."""
        cdef cnp.ndarray removed = vector(size, cnp.NPY_FLOAT64)
        cdef double* masses = doubles(removed)
        cdef Descent descent
        cdef Py_ssize_t i
        cdef Pool* pool
        for i in range(size):
            descent = self.aim(pools, count, chosen + i, allotted)
            descend(&descent, 1)
            pool = pools + chosen[i]
            ids[i], masses[i] = id_in_slot(pool, descent.node), descent.levels[0][descent.node]
            set_leaf(<Tree>pool.tree, descent.node, 0)
            pool.mass = root(<Tree>pool.tree)
            accumulate(pools, 0 if allotted else count)
        for i in range(size):
            pool = pools + chosen[i]
            set_leaf(<Tree>pool.tree, ids[i] & ((<Tree>pool.tree).slots - 1), masses[i])
        for i in range(count):
            pools[i].mass = root(<Tree>pools[i].tree)
        accumulate(pools, count)
        return 0

    cdef inline Descent aim(
        self, const Pool* pools, Py_ssize_t count, int64_t* chosen, bint allotted
    ) noexcept:
        cdef const Pool* pool = pools
        if allotted:
            pool += chosen[0]
        elif count > 1:
            pool = pool_at(pools, count, self.fraction() * pools[count - 1].through)
            while pool != pools and not pool.mass > 0:
                pool -= 1
        chosen[0] = pool - pools
        return Descent(&(<Tree>pool.tree).levels[0], (<Tree>pool.tree).depth, 0, self.fraction() * pool.mass)


def measure(list partitions not None, list starts):
    """Each partition's (candidates, those with a chance, total mass)."""
    cdef Pool* pools = NULL
    cdef Py_ssize_t k
    grow(&pools, 0, len(partitions) * sizeof(Pool))
    try:
        describe(pools, partitions, starts, None)
        return [(pools[k].count, pools[k].drawable, pools[k].mass) for k in range(len(partitions))]
    finally:
        free(pools)


def all_have_rows(list partitions not None):
    """Whether each has a row with a chance. Much quicker than `measure`."""
    cdef Partition partition
    for partition in partitions:
        if (partition.end - partition.first if partition.masses is None else partition.masses.positive) == 0:
            return False
    return True


cdef int describe(Pool* pools, list partitions, list starts, list shares) except -1:
    cdef Py_ssize_t k
    cdef Partition partition
    cdef Tree tree
    cdef Pool* pool
    for k in range(len(partitions)):
        partition, pool = <Partition?>partitions[k], pools + k
        pool.partition, pool.first_id = <void*>partition, id_of(partition, partition.first)
        if starts is None:
            tree, pool.count = partition.masses, partition.end - partition.first
        else:
            tree, pool.count = (<Starts?>starts[k]).tree, (<Starts>starts[k]).count
        if tree is None:
            pool.mass = pool.drawable = pool.count
        else:
            pool.tree, pool.mass, pool.drawable = <void*>tree, root(tree), tree.positive
        if shares is not None:
            pool.share = shares[k]
    accumulate(pools, len(partitions))
    return 0


cdef inline void accumulate(Pool* pools, Py_ssize_t count) noexcept:
    cdef Py_ssize_t k
    cdef double total = 0
    for k in range(count):
        total += pools[k].mass
        pools[k].through = total


cdef inline double due(const Pool* pool, Py_ssize_t size) noexcept:
    cdef double owed = pool.share * size
    return round(owed) if fabs(owed - round(owed)) < 1e-12 * size else owed


cdef int require(
    const Pool* pools, Py_ssize_t count, Py_ssize_t size, bint by_share, bint replace, bint windows
) except -1:
    cdef Py_ssize_t k
    cdef int64_t drawable = 0, candidates = 0, needed
    for k in range(count):
        drawable += pools[k].drawable
        candidates += pools[k].count
        needed = 1 if replace else max(<int64_t>ceil(due(pools + k, size)), 1)
        if by_share and pools[k].drawable < needed:
            refuse(pools + k, pools[k].count, pools[k].drawable, needed, windows)
    needed = 1 if replace else max(size, 1)
    if drawable < needed:
        refuse(pools if count == 1 else NULL, candidates, drawable, needed, windows)
    return 0


cdef int refuse(
    const Pool* pool, int64_t candidates, int64_t drawable, int64_t needed, bint windows
) except -1:
    where = "the buffer"
    if pool != NULL and ((<Partition>pool.partition).name != 0 or (<Partition>pool.partition).index):
        where = f"partition {(<Partition>pool.partition).name!r}"
    what = "valid window starts" if windows else "rows"
    if candidates == 0 and windows:
        raise NotEnoughRows(
            f"{where} has no valid window start: no stream has that many consecutive steps in one episode. "
            "Add rows, or use a shorter Window, pad=True or cross_episodes=True"
        )
    if candidates == 0:
        raise NotEnoughRows(f"{where} is empty: add rows before sampling")
    if drawable < candidates:
        what += " with a priority above 0"
    if drawable == 0:
        raise NotEnoughRows(f"{where} has no {what}: raise a priority, or the sampler's eps")
    raise NotEnoughRows(f"{where} has {drawable:,} {what}, and drawing without replacement needs {needed:,}")


cdef inline const Pool* pool_at(const Pool* pools, Py_ssize_t count, double position) noexcept:
    """The first pool that reaches past `position`, or else the last."""
    cdef Py_ssize_t half
    while count > 1:
        half = count >> 1
        pools = pools + half if pools[half - 1].through <= position else pools
        count -= half
    return pools


cdef inline int64_t id_in_slot(const Pool* pool, int64_t slot) noexcept:
    return pool.first_id + ((slot - (<Partition>pool.partition).first) & ((<Tree>pool.tree).slots - 1))


cdef tuple chances(
    const Pool* pools, Py_ssize_t count, const int64_t* chosen, const int64_t* ids, Py_ssize_t size,
    bint by_share, object beta,
):
    cdef cnp.ndarray probabilities = vector(size, cnp.NPY_FLOAT64), weights = None
    cdef double* chance = doubles(probabilities)
    cdef double ratio, lowest = 1e308, exponent = 0 if beta is None else beta
    cdef const Pool* pool
    cdef Py_ssize_t i
    for i in range(size):
        pool = pools + chosen[i]
        chance[i] = 1
        if pool.tree != NULL:
            chance[i] = (<Tree>pool.tree).levels[0][ids[i] & ((<Tree>pool.tree).slots - 1)]
        if by_share:  # N times P, within the partition.
            chance[i] = chance[i] / pool.mass * pool.count
        lowest = min(lowest, chance[i])
    if beta is not None:
        weights = vector(size, cnp.NPY_FLOAT32)
        for i in range(size):
            ratio = lowest / chance[i] if chance[i] else 1
            (<float*>cnp.PyArray_DATA(weights))[i] = (
                powf(ratio, exponent) if ratio > 1e-30 else pow(ratio, exponent)
            )
    for i in range(size):
        pool = pools + chosen[i]
        chance[i] = chance[i] * pool.share / pool.count if by_share else chance[i] / pools[count - 1].through
    return probabilities, weights
