"""What each partition has to draw from, summed up so that a draw or an add need not visit them all.

As in `tree.pyx`, the sums are a pure function of the rows, so a reopened store draws the same.
"""

cimport cython
cimport numpy as cnp
from libc.stdlib cimport free

from replaydb._kernels.arrays cimport doubles, int64s, vector
from replaydb._kernels.table.changes cimport first_since
from replaydb._kernels.memory.arena cimport grow
from replaydb._kernels.table.partition cimport Partition, live_rows
from replaydb._kernels.table.table cimport id_of, mass_of
from replaydb._kernels.table.tree cimport Tree, root
from replaydb._kernels.index.starts cimport KEPT_RULES, Starts, starts_of

from replaydb._kernels.rule import ANY_ROW, ANY_ROW_EVENLY

cnp.import_array()


@cython.final
cdef class Pools:
    def __dealloc__(self):
        free(self.pools)
        free(self.masses)

    def totals(self):
        """Candidates, those with a chance, and their mass."""
        self.catch_up()
        return self.candidates, self.drawable, self.masses[1]

    def each(self):
        """The same as three arrays, by partition."""
        self.catch_up()
        cdef Py_ssize_t k
        candidates, drawable = vector(self.count, cnp.NPY_INT64), vector(self.count, cnp.NPY_INT64)
        masses = vector(self.count, cnp.NPY_FLOAT64)
        for k in range(self.count):
            int64s(candidates)[k], int64s(drawable)[k] = self.pools[k].count, self.pools[k].drawable
            doubles(masses)[k] = self.masses[self.leaves + k]
        return candidates, drawable, masses

    cdef int resize(self) except -1:
        """Takes in new partitions. Where the trees must grow, everything is measured again."""
        cdef Py_ssize_t leaves = max(self.leaves, 1)
        while leaves < len(self.partitions):
            leaves *= 2
        if leaves != self.leaves:
            self.leaves = self.count = self.candidates = self.drawable = self.measured = self.peaked = 0
            self.with_holes = 0
            grow(&self.pools, 0, leaves * sizeof(Pool))
            grow(&self.masses, 0, 6 * leaves * sizeof(double))
            self.usable, self.peaks, self.leaves = self.masses + 2 * leaves, self.masses + 4 * leaves, leaves
        self.count = len(self.partitions)
        self.draw += 1
        return 0

    cdef int measure(self, Py_ssize_t k) except -1:
        cdef Partition partition = <Partition?>self.partitions[k]
        cdef Starts starts = starts_of(partition, self.rule) if self.has_starts else None
        cdef Tree tree = starts.tree if self.has_starts else None if self.is_even else partition.masses
        cdef Pool* pool = self.pools + k
        cdef int64_t count = live_rows(partition), drawable = count
        if starts is not None:
            count, drawable = starts.count, starts.drawable
        elif tree is not None:
            drawable = tree.positive
        self.with_holes += (partition.holes > 0) - pool.has_holes
        pool.has_holes = partition.holes > 0
        self.candidates += count - pool.count
        self.drawable += drawable - pool.drawable
        set_sum(self.usable, self.leaves + k, drawable > 0)
        self.set_mass(k, count if tree is None else root(tree))
        pool.partition, pool.starts, pool.tree = <void*>partition, or_null(starts), or_null(tree)
        pool.first_id, pool.count, pool.drawable = id_of(partition, partition.first), count, drawable
        pool.draw = self.draw
        return 0

    cdef void set_mass(self, Py_ssize_t k, double mass) noexcept:
        set_sum(self.masses, self.leaves + k, mass)

    cdef int catch_up(self) except -1:
        cdef int k
        self.resize()
        if self.changes is None:
            for k in range(self.count):
                self.measure(k)
            return 0
        k = first_since(self.changes, self.changes.newest, self.measured)
        while k >= 0:
            if k < self.count:
                self.measure(k)
            k = first_since(self.changes, self.changes.entries[k].older, self.measured)
        self.changes.round = self.measured = self.changes.round + 1
        return 0

    cdef double highest(self) except -1:
        """The highest priority among the candidates, or 0."""
        cdef Partition partition
        cdef Py_ssize_t node
        self.resize()
        cdef int k = first_since(self.changes, self.changes.newest, self.peaked)
        while k >= 0:
            if k < self.count:
                partition, node = <Partition>self.partitions[k], self.leaves + k
                if self.has_starts:
                    self.peaks[node] = starts_of(partition, self.rule).highest(partition)
                else:
                    self.peaks[node] = partition.peaks.peak()
                while node > 1:
                    self.peaks[node >> 1] = max(self.peaks[node], self.peaks[node ^ 1])
                    node >>= 1
            k = first_since(self.changes, self.changes.entries[k].older, self.peaked)
        self.changes.round = self.peaked = self.changes.round + 1
        return self.peaks[1]


cdef inline void* or_null(object value) noexcept:
    if value is None:
        return NULL
    return <void*>value


cdef inline void set_sum(double* sums, Py_ssize_t node, double value) noexcept:
    if sums[node] != value:
        sums[node] = value
        while node > 1:
            sums[node >> 1] = sums[node] + sums[node ^ 1]
            node >>= 1


cdef Pools new_pools(list partitions, object rule):
    cdef Pools pools = Pools.__new__(Pools)
    pools.partitions, pools.rule = partitions, rule
    if rule is not ANY_ROW:
        pools.has_starts, pools.is_even = rule != ANY_ROW and rule != ANY_ROW_EVENLY, rule.even
        if pools.has_starts and not pools.is_even:
            pools.drawn_rule = rule if rule.exponent is None else rule.of_view()
            pools.drawn_rule = None if pools.drawn_rule == ANY_ROW else pools.drawn_rule
    return pools


cpdef Pools all_pools(Table table, object rule):
    """Every partition's valid starts."""
    if table is None:
        raise TypeError("pools need a table")
    key = None if rule is ANY_ROW else rule  # Quicker to look up.
    cdef Pools pools = table.pools.get(key)
    if pools is None:
        if len(table.pools) > KEPT_RULES:
            table.pools.clear()
        pools = table.pools[key] = new_pools(table.partitions, rule)
        pools.changes = table.changes
    return pools


def some_pools(list partitions not None, rule, shares=None):
    """For one draw from a few partitions, by mass or by shares that sum to 1."""
    cdef Pools pools = new_pools(partitions, rule)
    cdef Py_ssize_t k
    pools.resize()
    if shares is not None:
        pools.shares = vector(pools.count, cnp.NPY_FLOAT64)
        for k in range(pools.count):
            pools.pools[k].share = doubles(pools.shares)[k] = shares[k]
    return pools


cdef int set_window_priority(Table table) except -1:
    """After an update. Where that follows a draw of windows, new rows get the highest priority of a start.

    An episode's last rows are never drawn, so never updated, and would hand the priority that they were born
    with on to every later row. So would the newest starts, if they counted before a draw could reach them.
    """
    cdef Pools pools
    table.window_priority = None
    if table.drawn_rule is not None:
        try:
            pools = all_pools(table, table.drawn_rule)
            pools.catch_up()
            if pools.candidates:
                table.window_priority = pools.highest()
        except (MemoryError, OSError):
            pass  # The update has been made, and the next sample will say what is lacking.
    return 0


cdef int find_highest(Table table) except -1:
    """Sets `table.highest` to the priority of a row that is given none."""
    if not table.highest_known:
        if table.window_priority is not None:
            table.highest = table.window_priority
        else:
            table.highest = all_pools(table, ANY_ROW).highest() if table.size else 1
        table.highest_mass, table.highest_known = mass_of(table, table.highest), True
    return 0


def default_priority(Table table not None):
    """What a row that is given no priority would get now; 0 in a buffer without priorities."""
    if table.prioritized:
        find_highest(table)
    return table.highest
