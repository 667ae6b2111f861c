"""Chooses ids: among partitions by mass or by share, then within one uniformly or from a tree."""

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport ceil, fabs, floor, isfinite, pow, powf, round
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy
from numpy.random cimport bitgen_t

from replaydb._kernels.arrays cimport doubles, int64s, vector
from replaydb._kernels.memory.arena cimport grow
from replaydb._kernels.native cimport ROW_BITS, multiply_high, prefetch, row_of
from replaydb._kernels.read.recency cimport Recency, falling_age, law_of, mass_of_age, recent_mass
from replaydb._kernels.table.partition cimport Partition, is_hole, item, origin_at
from replaydb._kernels.index.ages cimport even_starts, nth_oldest
from replaydb._kernels.index.pools cimport Pool, Pools, leaf_under, pool_of
from replaydb._kernels.table.table cimport Table
from replaydb._kernels.table.tree cimport Descent, Tree, descend, root, set_leaf
from replaydb._kernels.index.starts cimport Starts, ask_for_group

from replaydb._kernels.refusals import too_few, too_heavy
from replaydb._kernels.rule import ANY_ROW_EVENLY

cnp.import_array()

# How a batch is split between the pools.
cdef enum Split:
    BY_MASS
    BY_SHARE
    EQUALLY


@cython.final
cdef class Drawer:
    """Draws from a NumPy generator's stream, so that the generator's state is all the state there is."""

    cdef readonly object generator
    cdef bitgen_t* bits
    cdef uint64_t word  # Unused bits, which do not outlast a draw.
    cdef int halves
    cdef int64_t words  # How many it has taken from the generator.

    def __cinit__(self, generator):
        self.generator = generator
        self.bits = <bitgen_t*>PyCapsule_GetPointer(generator.bit_generator.capsule, "BitGenerator")

    def draw(
        self, Table table not None, Pools pools not None, Py_ssize_t size, bint replace, beta,
        bint equally=False, tuple recency=None,
    ):
        """Returns ids, probabilities and weights; None for weights of 1, and a float for equal chances.

        `beta` is None for no weights. `equally` gives the same share to each pool that has
        a row to draw. `recency` is the (newest, rate) of a `Recent` sampler, for even pools with replacement.
        """
        table.reading += 1  # The pools point into the partitions' trees.
        try:
            pools.catch_up()
            drawn = self.draw_from(table, pools, size, replace, beta, equally, recency)
        finally:
            table.reading -= 1
        if table.is_curated:
            ask_for_numbers(table, drawn[0])
        if not pools.is_even:
            table.drawn_rule = pools.drawn_rule
        return drawn

    def mark(self, Table table not None, bint only_draws):
        """For `undo`. It is far quicker if the generator will serve `only_draws`, all with replacement."""
        return self.words if only_draws else self.generator.bit_generator.state, table.drawn_rule

    def undo(self, Table table not None, tuple mark not None):
        """Takes back the random numbers that have been used since."""
        bits, (state, table.drawn_rule) = self.generator.bit_generator, mark
        if type(state) is int:
            held = bits.state  # Advancing forgets a half-used word.
            bits.advance((state - self.words) % (<object>1 << 128))
            self.words, state = state, held | {"state": bits.state["state"]}
        bits.state = state

    def ages(self, tuple recency, int64_t count, Py_ssize_t size):
        """Of rows drawn by recency from among this many."""
        cdef Recency law = law_of(recency)
        if size < 0 or count < 1:
            raise ValueError("there is nothing to draw from")
        cdef cnp.ndarray ages = vector(size, cnp.NPY_INT64)
        cdef double mass = recent_mass(law, count)
        cdef Py_ssize_t i
        self.halves = 0
        for i in range(size):
            int64s(ages)[i] = self.age(law, mass, count)
        return ages

    def split(self, cnp.ndarray shares, Py_ssize_t size):
        """How many of `size` rows each of these shares, which sum to 1, gets."""
        if size < 0 or cnp.PyArray_SIZE(shares) == 0 or not ((shares >= 0) & (shares <= 1.5)).all():
            raise ValueError("a size or a share is out of range")
        cdef cnp.ndarray chosen = vector(size, cnp.NPY_INT64)
        self.allot(doubles(shares), cnp.PyArray_SIZE(shares), int64s(chosen), size)
        return np.bincount(chosen, minlength=len(shares))

    cdef tuple draw_from(
        self, Table table, Pools pools, Py_ssize_t size, bint replace, object beta, bint equally, tuple recency
    ):
        cdef Split split = EQUALLY if equally and pools.drawable else BY_MASS
        if pools.shares is not None:
            split = BY_SHARE
        if size < 0:
            raise ValueError("a size is negative")
        require(pools, size, split, replace)
        cdef cnp.ndarray ids = vector(size, cnp.NPY_INT64), chosen = None
        cdef bint is_even = pool_of(pools, 0).tree == NULL
        self.halves = 0
        if recency is not None and not (pools.is_even and replace):
            raise ValueError("recent rows are drawn evenly by age, with replacement")
        if split == BY_MASS and is_even and recency is None:
            self.uniform(pools, int64s(ids), size, replace)
            if pools.with_holes:
                self.avoid_holes(table, int64s(ids), size, replace)
            return ids, 1 / pools.masses[1], None
        chosen = vector(size, cnp.NPY_INT64)
        if split == BY_SHARE:
            self.allot(doubles(pools.shares), pools.count, int64s(chosen), size)
            self.shuffle(int64s(chosen), size)
        elif split == EQUALLY:
            self.allot_equally(pools, int64s(chosen), size)
        if recency is not None:
            return (ids, *self.recent(pools, law_of(recency), int64s(chosen), int64s(ids), size, split, beta))
        if is_even:
            self.uniform_within(pools.pools, chosen, ids, replace)
            if pools.with_holes:
                self.avoid_holes(table, int64s(ids), size, replace)
        elif replace:
            self.weighted(pools, int64s(chosen), int64s(ids), size, split != BY_MASS)
        else:
            self.weighted_once(pools, int64s(chosen), int64s(ids), size, split != BY_MASS)
        return (ids, *chances(pools, int64s(chosen), int64s(ids), size, split != BY_MASS, beta))

    cdef inline double fraction(self) noexcept:
        self.words += 1
        return self.bits.next_double(self.bits.state)

    cdef inline uint64_t next_word(self) noexcept:
        self.words += 1
        return self.bits.next_uint64(self.bits.state)

    cdef inline int64_t below(self, uint64_t bound) noexcept:
        """Exactly uniform, by Lemire's multiply-and-reject."""
        cdef uint64_t bits, product
        if bound < 1 << 28:  # Half a word is enough, and the other half serves the next row.
            while True:
                if not self.halves:
                    self.word, self.halves = self.next_word(), 2
                product = <uint32_t>self.word * bound
                self.word, self.halves = self.word >> 32, self.halves - 1
                if <uint32_t>product >= bound or <uint32_t>product >= (<uint64_t>1 << 32) % bound:
                    return product >> 32
        bits = self.next_word()
        while bits * bound < bound and bits * bound < -bound % bound:
            bits = self.next_word()
        return multiply_high(bits, bound)

    cdef int uniform(self, Pools pools, int64_t* ids, Py_ssize_t size, bint replace) except -1:
        cdef int64_t total = pools.candidates
        cdef Py_ssize_t i
        cdef double position
        if replace:
            for i in range(size):
                ids[i] = self.below(total)
        else:
            distinct = self.generator.choice(total, size, replace=False)
            memcpy(ids, int64s(distinct), size * sizeof(int64_t))
        if pools.count == 1:
            for i in range(size):
                ids[i] += pools.pools.first_id
            return 0
        for i in range(size):
            position = ids[i]
            ids[i] = pools.pools[leaf_under(pools.masses, pools.leaves, &position)].first_id
            ids[i] += <int64_t>position
        return 0

    cdef int avoid_holes(self, Table table, int64_t* ids, Py_ssize_t size, bint replace) except -1:
        """For ids that were drawn as if each partition's rows had its first places.

        With replacement, one that hits a hole is drawn again among the places that those left out. There are as
        many live rows there as there are holes here, so every row has the same chance.
        """
        cdef cnp.ndarray held = vector(size, cnp.NPY_INT64)
        cdef int64_t* unsure = int64s(held)  # Positions in the batch.
        cdef Py_ssize_t i, k, count = 0, again
        cdef Partition partition
        for i in range(size):
            partition = <Partition>item(table.partitions, ids[i] >> ROW_BITS)
            if partition.holes and not replace:
                ids[i] = nth_oldest(partition, even_starts(partition, ANY_ROW_EVENLY), row_of(ids[i]) - partition.first)
            elif partition.holes:
                ask_for_origin(partition, row_of(ids[i]))
                unsure[count], count = i, count + 1
        while count:  # In rounds, so that the cache misses overlap.
            again = 0
            for k in range(count):
                i = unsure[k]
                unsure[again] = i
                again += is_hole(<Partition>item(table.partitions, ids[i] >> ROW_BITS), row_of(ids[i])) != 0
            count = again
            for k in range(count):
                i = unsure[k]
                partition = <Partition>item(table.partitions, ids[i] >> ROW_BITS)
                ids[i] += partition.end - 1 - self.below(partition.holes) - row_of(ids[i])
                ask_for_origin(partition, row_of(ids[i]))
        return 0

    cdef inline int64_t age(self, Recency law, double mass, int64_t count) noexcept:
        return self.below(<uint64_t>mass) if law.newest else falling_age(law, mass, count, self.fraction())

    cdef tuple recent(
        self, Pools pools, Recency law, int64_t* chosen, int64_t* ids, Py_ssize_t size, Split split, object beta
    ):
        """Fills in `ids`, and returns their probabilities and weights."""
        cdef cnp.ndarray sums = cnp.PyArray_ZEROS(1, [2 * pools.leaves], cnp.NPY_FLOAT64, 0), weights = None
        cdef cnp.ndarray probabilities = vector(size, cnp.NPY_FLOAT64)
        cdef double* masses = doubles(sums)  # A binary tree, as the pools' own is.
        cdef double* chance = doubles(probabilities)
        cdef double target, mass, newest_mass = recent_mass(law, 1)
        cdef Py_ssize_t i, k = 0
        cdef const Pool* pool
        for i in range(pools.count):
            masses[pools.leaves + i] = recent_mass(law, pools.pools[i].count)
        for i in range(pools.leaves - 1, 0, -1):
            masses[i] = masses[2 * i] + masses[2 * i + 1]
        for i in range(size):
            if split != BY_MASS:
                k = chosen[i]
            elif pools.count > 1:
                target = self.fraction() * masses[1]
                k = leaf_under(masses, pools.leaves, &target)
            pool, mass = pool_of(pools, k), masses[pools.leaves + k]
            ids[i] = self.age(law, mass, pool.count)
            chosen[i], chance[i] = k, 1 / masses[1] if split == BY_MASS else pool.count / mass
        for i in range(size):  # In a loop of their own, the exponentials do not wait for each other.
            chance[i] *= mass_of_age(law, newest_mass, ids[i])
        for i in range(size):
            pool = pools.pools + chosen[i]
            if pool.starts == NULL and pool.has_holes:
                starts = even_starts(<Partition>pool.partition, ANY_ROW_EVENLY)
                ids[i] = nth_oldest(<Partition>pool.partition, starts, pool.count - 1 - ids[i])
            elif pool.starts == NULL:
                ids[i] = pool.first_id + pool.count - 1 - ids[i]
            else:
                ids[i] = nth_oldest(<Partition>pool.partition, <Starts>pool.starts, pool.count - 1 - ids[i])
        if beta is not None:
            weights = importance_weights(probabilities, beta)
        for i in range(0 if split == BY_MASS else size):
            chance[i] *= pools.pools[chosen[i]].share / pools.pools[chosen[i]].count
        return probabilities, weights

    cdef void allot(self, const double* shares, Py_ssize_t count, int64_t* chosen, Py_ssize_t size) noexcept:
        """Each pool gets the whole part of its share. One systematic draw hands out the fractions."""
        cdef Py_ssize_t k, i, filled = 0, last_fractional = 0
        cdef double owed, credit = self.fraction()
        for k in range(count):
            owed = due(shares[k], size)
            credit += owed - floor(owed)
            if owed != floor(owed):
                last_fractional = k
            for i in range(min(<Py_ssize_t>owed + (credit >= 1), size - filled)):
                chosen[filled] = k
                filled += 1
            credit -= credit >= 1
        for i in range(filled, size):  # Only if rounding left the last fraction just short.
            chosen[i] = last_fractional

    cdef int allot_equally(self, Pools pools, int64_t* chosen, Py_ssize_t size) except -1:
        """`allot`, without a visit to the pools that get no row."""
        cdef int64_t usable = <int64_t>pools.usable[1], credit = <int64_t>(self.fraction() * usable)
        cdef int64_t rank, stop
        cdef Py_ssize_t k, filled = 0
        while filled < size:
            rank = ((filled + 1) * usable - credit - 1) // size
            k, stop = nth_usable(pools, rank), ((rank + 1) * size + credit) // usable
            pool_of(pools, k).share = 1.0 / usable
            while filled < stop:
                chosen[filled] = k
                filled += 1
        self.shuffle(chosen, size)
        return 0

    cdef void shuffle(self, int64_t* values, Py_ssize_t size) noexcept:
        cdef Py_ssize_t i, other
        for i in range(size - 1, 0, -1):
            other = self.below(i + 1)
            values[i], values[other] = values[other], values[i]

    cdef int uniform_within(
        self, const Pool* pools, cnp.ndarray chosen, cnp.ndarray ids, bint replace
    ) except -1:
        cdef Py_ssize_t i, k
        cdef const int64_t* homes = int64s(chosen)
        cdef int64_t* row_ids = int64s(ids)
        if replace:
            for i in range(cnp.PyArray_SIZE(ids)):
                row_ids[i] = pools[homes[i]].first_id + self.below(pools[homes[i]].count)
            return 0
        for k, size in zip(*np.unique(chosen, return_counts=True)):
            ids[chosen == k] = pools[k].first_id + self.generator.choice(pools[k].count, size, replace=False)
        return 0

    cdef int weighted(self, Pools pools, int64_t* chosen, int64_t* ids, Py_ssize_t size, bint allotted) except -1:
        cdef Descent* descents = NULL
        cdef Py_ssize_t i
        grow(&descents, 0, size * sizeof(Descent))
        try:
            for i in range(size):
                self.aim(descents + i, pools, chosen + i, allotted)
            descend(descents, size)
            for i in range(size if pools.has_starts else 0):
                ask_for_group(<Starts>pools.pools[chosen[i]].starts, descents[i].node)
            for i in range(size):
                ids[i] = id_reached(pools.pools + chosen[i], descents + i)
        finally:
            free(descents)
        return 0

    cdef int weighted_once(
        self, Pools pools, int64_t* chosen, int64_t* ids, Py_ssize_t size, bint allotted
    ) except -1:
        """Each row drawn leaves its tree until the batch is complete."""
        cdef cnp.ndarray removed = vector(size, cnp.NPY_FLOAT64)
        cdef double* masses = doubles(removed)
        cdef Descent descent
        cdef Py_ssize_t i, drawn = 0
        try:
            for i in range(size):
                self.aim(&descent, pools, chosen + i, allotted)
                descend(&descent, 1)
                ids[i] = id_reached(pools.pools + chosen[i], &descent)
                masses[i] = mass_at(pools.pools + chosen[i], ids[i])
                set_mass_at(pools, chosen[i], ids[i], 0)
                drawn += 1
        finally:
            for i in range(drawn):
                set_mass_at(pools, chosen[i], ids[i], masses[i])
        return 0

    cdef inline int aim(self, Descent* descent, Pools pools, int64_t* chosen, bint allotted) except -1:
        cdef double target
        if not allotted:
            target = self.fraction() * pools.masses[1] if pools.count > 1 else 0
            chosen[0] = leaf_under(pools.masses, pools.leaves, &target)
        cdef void* tree = pool_of(pools, chosen[0]).tree
        target = self.fraction() * pools.masses[pools.leaves + chosen[0]]
        descent[0] = Descent(&(<Tree>tree).levels[0], (<Tree>tree).depth, 0, target)
        return 0


cdef inline void ask_for_origin(Partition partition, int64_t place) noexcept:
    prefetch(&origin_at(partition, place).number)
    prefetch(&origin_at(partition, place).step)


cdef int ask_for_numbers(Table table, cnp.ndarray places) except -1:
    """They arrive while the rows are being copied."""
    cdef const int64_t* drawn = int64s(places)
    cdef Py_ssize_t i
    cdef void* partition
    for i in range(min(cnp.PyArray_SIZE(places), 4096)):
        partition = item(table.partitions, drawn[i] >> ROW_BITS)
        if (<Partition>partition).origins is not None:
            prefetch(origin_at(<Partition>partition, row_of(drawn[i])))
    return 0


cdef inline Py_ssize_t nth_usable(Pools pools, double rank) noexcept:
    return leaf_under(pools.usable, pools.leaves, &rank)


cdef inline double due(double share, Py_ssize_t size) noexcept:
    cdef double owed = share * size
    return round(owed) if fabs(owed - round(owed)) < 1e-12 * size else owed


cpdef int64_t rows_needed(double share, Py_ssize_t size, bint replace) noexcept:
    """How many rows with a chance a share of a batch must have, whatever its luck."""
    return 1 if replace else max(<int64_t>ceil(due(share, size)), 1)


cdef int require(Pools pools, Py_ssize_t size, Split split, bint replace) except -1:
    cdef Py_ssize_t k, usable = <Py_ssize_t>pools.usable[1]
    cdef int64_t needed = 1 if replace else max(size, 1)
    if split == BY_SHARE:
        for k in range(pools.count):
            require_of(pools, k, rows_needed(pools.pools[k].share, size, replace))
    elif split == EQUALLY and needed > usable:
        for k in range(usable):
            require_of(pools, nth_usable(pools, k), (size + usable - 1) // usable)
    if pools.drawable < needed:
        partition = pools.partitions[0] if pools.count == 1 else None
        refuse(partition, pools.rule, pools.candidates, pools.drawable, needed)
    if not isfinite(pools.masses[1]):
        raise too_heavy()
    return 0


cdef inline int require_of(Pools pools, Py_ssize_t k, int64_t needed) except -1:
    cdef const Pool* pool = pools.pools + k
    if pool.drawable < needed:
        refuse(pools.partitions[k], pools.rule, pool.count, pool.drawable, needed)
    return 0


cdef int refuse(Partition partition, rule, int64_t candidates, int64_t drawable, int64_t needed) except -1:
    is_named = partition is not None and (partition.name != 0 or partition.index)
    raise too_few(partition.name if is_named else None, rule, candidates, drawable, needed)


cdef inline int64_t id_reached(const Pool* pool, const Descent* descent) noexcept:
    cdef int64_t slot = descent.node
    if pool.starts != NULL:
        slot = (<Starts>pool.starts).slot_under(descent.node, descent.target)
    return pool.first_id + ((slot - pool.first_id) & ((<Partition>pool.partition).slots - 1))


cdef inline double mass_at(const Pool* pool, int64_t row_id) noexcept:
    cdef int64_t slot = row_id & ((<Partition>pool.partition).slots - 1)
    if pool.starts != NULL:
        return (<Starts>pool.starts).mass_at(slot)
    return 1 if pool.tree == NULL else (<Tree>pool.tree).levels[0][slot]


cdef inline void set_mass_at(Pools pools, Py_ssize_t k, int64_t row_id, double mass) noexcept:
    cdef const Pool* pool = pools.pools + k
    cdef int64_t slot = row_id & ((<Partition>pool.partition).slots - 1)
    if pool.starts != NULL:
        (<Starts>pool.starts).set_drawn(slot, mass == 0)
    else:
        set_leaf(<Tree>pool.tree, slot, mass)
    pools.set_mass(k, root(<Tree>pool.tree))


cdef tuple chances(
    Pools pools, const int64_t* chosen, const int64_t* ids, Py_ssize_t size, bint by_share, object beta
):
    cdef cnp.ndarray probabilities = vector(size, cnp.NPY_FLOAT64), weights = None
    cdef double* chance = doubles(probabilities)
    cdef const Pool* pool
    cdef Py_ssize_t i
    for i in range(size):
        pool = pools.pools + chosen[i]
        chance[i] = mass_at(pool, ids[i])
        if by_share:  # N times P, within the partition.
            chance[i] = chance[i] / pools.masses[pools.leaves + chosen[i]] * pool.count
    if beta is not None:
        weights = importance_weights(probabilities, beta)
    for i in range(size):
        pool = pools.pools + chosen[i]
        chance[i] = chance[i] * pool.share / pool.count if by_share else chance[i] / pools.masses[1]
    return probabilities, weights


cpdef cnp.ndarray importance_weights(cnp.ndarray odds, double beta):
    """odds^-beta over the largest, as float32. `odds` are N times P, or any multiple of that."""
    cdef Py_ssize_t i, size = cnp.PyArray_SIZE(odds)
    cdef cnp.ndarray result = vector(size, cnp.NPY_FLOAT32)
    cdef const double* chance = doubles(odds)
    cdef float* weights = <float*>cnp.PyArray_DATA(result)
    cdef double ratio, lowest = 1e308
    for i in range(size):
        lowest = min(lowest, chance[i])
    for i in range(size):
        ratio = lowest / chance[i] if chance[i] else 1
        weights[i] = powf(ratio, beta) if ratio > 1e-30 else pow(ratio, beta)
    return result
