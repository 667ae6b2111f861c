"""Eviction in any order but row by row from the oldest: which partition loses what."""

import numpy as np

cimport cython
from libc.stdlib cimport free

from replaydb._kernels.index.origins cimport curate
from replaydb._kernels.index.victims cimport LOWEST_PRIORITY, OLDEST, RESERVOIR, Victims, top, victims_of
from replaydb._kernels.memory.arena cimport grow
from replaydb._kernels.table.changes cimport first_since
from replaydb._kernels.table.partition cimport item, live_rows, origin_at
from replaydb._kernels.table.table cimport id_of
from replaydb._kernels.write.removal cimport drop_row, tidy_up

_ORDERS = {"oldest": OLDEST, "reservoir": RESERVOIR, "lowest_priority": LOWEST_PRIORITY}


@cython.final
cdef class Eviction:
    def __cinit__(self, Table table not None, str order, bint by_episode, uint64_t lottery):
        """It takes the place of any that the table had."""
        cdef Partition partition
        self.policy = Policy(_ORDERS[order], by_episode, lottery)
        if self.policy.order == LOWEST_PRIORITY and not table.prioritized:
            raise ValueError("eviction by priority needs priorities")
        forget_victims(table)

    def __dealloc__(self):
        free(self.leaders)

    def trim(self, Table table not None):
        """After the limits have changed."""
        cdef Partition partition
        cdef int64_t before = table.size
        self.round = 0
        if table.size <= table.capacity and all([len(partition) <= partition.limit for partition in table.partitions]):
            return
        self.catch_up(table)
        for partition in table.partitions:
            while live_rows(partition) > partition.limit:
                self._evict_from(table, partition)
        while table.size > table.capacity and table.largest() is not None:
            self.make_room(table, None)
        table.version += before - table.size
        tidy_up(table)

    def next_victims(self, Table table not None, Partition partition not None, Py_ssize_t most):
        """Its most urgent first: their urgencies, and each one's id or, for an episode, that of its last row."""
        self.catch_up(table)
        cdef Victims victims = <Victims?>partition.victims
        cdef list found = []
        cdef int64_t place
        cdef uint64_t urgency
        try:
            while len(found) < most and top(victims):
                place = victims.most_urgent(partition)
                if victims.is_exact(partition, place):
                    found.append((top(victims), place))
                    victims.set(place, 0)
        finally:
            for urgency, place in found:
                victims.set(place, urgency)
        return (
            np.array([urgency for urgency, _ in found], np.uint64),
            np.array([id_of(partition, origin_at(partition, place).number) for _, place in found], np.int64),
        )

    cdef int catch_up(self, Table table) except -1:
        """Gives every partition an index that is up to date. Nothing may be staged."""
        cdef Py_ssize_t leaves = max(self.leaves, 1)
        cdef Partition partition
        while leaves < len(table.partitions):
            leaves *= 2
        if leaves != self.leaves:
            grow(&self.leaders, 0, 2 * leaves * sizeof(Leader))
            self.leaves, self.round = leaves, 0
        cdef int older, k = first_since(table.changes, table.changes.newest, self.round)
        while k >= 0:
            older = table.changes.entries[k].older  # Curating it would move it to the front.
            if k < len(table.partitions):
                partition = <Partition>item(table.partitions, k)
                curate(table, partition)
                victims_of(partition, self.policy)
                self.rank(partition)
            k = first_since(table.changes, older, self.round)
        table.changes.round = self.round = table.changes.round + 1
        return 0

    cdef void rank(self, Partition partition) noexcept:
        cdef Py_ssize_t node = self.leaves + partition.index
        cdef const Leader* left
        self.leaders[node] = Leader(
            0 if partition.exempt else top(<Victims>partition.victims), live_rows(partition), partition.index
        )
        while node > 1:
            left, node = self.leaders + (node & ~1), node >> 1
            self.leaders[node] = left[
                left[1].urgency > left.urgency or (left[1].urgency == left.urgency and left[1].size > left.size)
            ]

    cdef uint64_t bar(self, Table table, Partition partition) noexcept:
        """A new row that is more urgent than this is itself the one to go."""
        if not self.policy.by_episode:
            if live_rows(partition) >= partition.limit:
                return top(<Victims>partition.victims)
            if table.size >= table.capacity and not partition.exempt:
                return self.leaders[1].urgency
        return ~<uint64_t>0

    cdef void make_room(self, Table table, Partition partition) noexcept:
        """For one more row in a partition, if there is none; with None, in any case."""
        cdef Partition victim
        if partition is not None and live_rows(partition) >= partition.limit:
            self._evict_from(table, partition)
            return
        if partition is not None and table.size < table.capacity:
            return
        while self.policy.order != OLDEST and self.leaders[1].urgency:
            victim = <Partition>item(table.partitions, self.leaders[1].index)
            if not self.policy.by_episode or (<Victims>victim.victims).is_exact(
                victim, (<Victims>victim.victims).most_urgent(victim)
            ):
                self._evict_from(table, victim)
                return
            self.rank(victim)
        victim = table.largest()
        if partition is not None and not partition.exempt and live_rows(partition) >= live_rows(victim):
            victim = partition
        self._evict_from(table, victim)

    cdef void _evict_from(self, Table table, Partition partition) noexcept:
        cdef Victims victims = <Victims>partition.victims
        cdef int64_t previous, place = partition.first  # Where no episode has ended.
        cdef bint is_episode = self.policy.by_episode and top(victims)
        if top(victims):
            place = victims.most_urgent(partition)
        while is_episode and not victims.is_exact(partition, place):
            place = victims.most_urgent(partition)
        while place >= 0:
            previous = victims.previous(partition, place) if is_episode else -1
            drop_row(table, partition, place, is_episode)
            place = previous
        self.rank(partition)


def forget_victims(Table table not None):
    cdef Partition partition
    for partition in table.partitions:
        partition.victims = None
