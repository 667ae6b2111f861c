"""Keeps valid starts in order of priority. The order is exact, so a reopened store has the same one."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

from replaydb._kernels.arrays cimport doubles, int64s, vector
from replaydb._kernels.index.order cimport Key, Order
from replaydb._kernels.index.pools cimport Pools, all_pools
from replaydb._kernels.index.starts cimport Starts, is_start, starts_of, touch_entry
from replaydb._kernels.memory.arena cimport Block
from replaydb._kernels.table.changes cimport Changes, first_since
from replaydb._kernels.table.partition cimport Partition
from replaydb._kernels.table.table cimport Table, id_of
from replaydb._kernels.table.tree cimport FAN

from replaydb._kernels.rule import ANY_ROW

cnp.import_array()


@cython.final
cdef class Member:
    """What a ranking holds of one partition."""

    cdef Block keys  # By slot, with 1 added to the id, so that zeros mean none.
    cdef int64_t slots, serial, touches


@cython.final
cdef class Ranking:
    cdef Order order
    cdef dict members  # By partition index.
    cdef int64_t round  # Of the changes that it has yet to see.

    def __cinit__(self):
        self.order, self.members = Order(), {}

    def __len__(self):
        return self.order.size

    def ids(self, cnp.ndarray positions):
        cdef cnp.ndarray ids = vector(cnp.PyArray_SIZE(positions), cnp.NPY_INT64)
        cdef const int64_t* wanted = int64s(positions)
        cdef Py_ssize_t i
        for i in range(cnp.PyArray_SIZE(ids)):
            if not 0 <= wanted[i] < self.order.size:
                raise IndexError(f"position {wanted[i]} is not among {self.order.size} rows")
            int64s(ids)[i] = self.order.id_at(wanted[i])
        return ids

    def count_before(self, cnp.ndarray priorities, cnp.ndarray ids):
        """How many rows come before one with each priority and id."""
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(ids)
        if cnp.PyArray_SIZE(priorities) != count:
            raise ValueError("each id needs a priority")
        cdef cnp.ndarray counts = vector(count, cnp.NPY_INT64)
        for i in range(count):
            int64s(counts)[i] = self.order.count_before(Key(doubles(priorities)[i], int64s(ids)[i]))
        return counts

    cdef int catch_up(self, Partition partition, Starts starts) except -1:
        cdef Member member = self.members.get(partition.index)
        cdef int64_t number, slot
        if starts.touched is None:
            starts.touched = partition.arena.side_block(8 * max(starts.slots // (2 * FAN), 1))
        if member is None or member.slots != starts.slots:
            for slot in range(0 if member is None else member.slots):
                self.set_key(member, slot, Key(0, -1))
            member = Member.__new__(Member)
            member.keys, member.slots = partition.arena.side_block(starts.slots * sizeof(Key)), starts.slots
            self.members[partition.index] = member
        if member.serial != starts.serial or starts.touches - member.touches > starts.touched.size // 8:
            self.compare(member, partition, starts, 0, starts.slots)
        else:
            for number in range(member.touches, starts.touches):
                slot = touch_entry(starts, number)[0] * FAN
                self.compare(member, partition, starts, slot, slot + FAN)
        member.serial, member.touches = starts.serial, starts.touches
        return 0

    cdef int compare(self, Member member, Partition partition, Starts starts, int64_t low, int64_t high) except -1:
        cdef int64_t slot, row
        for slot in range(low, high):
            if is_start(starts, slot):
                row = partition.first + ((slot - partition.first) & (starts.slots - 1))
                self.set_key(member, slot, Key(starts.priorities.levels[0][slot], id_of(partition, row)))
            else:
                self.set_key(member, slot, Key(0, -1))
        return 0

    cdef inline int set_key(self, Member member, int64_t slot, Key key) except -1:
        cdef Key* held = <Key*>member.keys.data + slot
        if held.id == key.id + 1 and held.priority == key.priority:
            return 0
        if held.id:
            self.order.remove(Key(held.priority, held.id - 1))
            held[0] = Key(0, 0)
        if key.id >= 0:
            self.order.insert(key)
            held[0] = Key(key.priority, key.id + 1)
        return 0


def ranking_of(Table table not None, rule, Partition partition):
    """Of one partition's starts, or with None of all. It holds until the table changes."""
    if not table.prioritized or rule.even:
        raise ValueError("a ranking needs priorities")
    cdef Starts starts
    if partition is not None:
        starts = starts_of(partition, rule)
        if starts.ranking is None:
            starts.ranking = Ranking()
        (<Ranking>starts.ranking).catch_up(partition, starts)
        return starts.ranking

    cdef Pools pools = all_pools(table, rule)
    cdef Changes changes = table.changes
    if pools.ranking is None:
        pools.ranking = Ranking()
    cdef Ranking ranking = <Ranking>pools.ranking
    cdef int k = first_since(changes, changes.newest, ranking.round)
    while k >= 0:
        if k < len(table.partitions):
            partition = <Partition>table.partitions[k]
            ranking.catch_up(partition, starts_of(partition, rule))
        k = first_since(changes, changes.entries[k].older, ranking.round)
    changes.round = ranking.round = changes.round + 1
    return ranking


def drop_rankings(Table table not None, rule):
    cdef Partition partition
    if rule in table.pools or rule == ANY_ROW:
        all_pools(table, rule).ranking = None
    for partition in table.partitions:
        if rule in partition.starts:
            (<Starts>partition.starts[rule]).ranking = None
