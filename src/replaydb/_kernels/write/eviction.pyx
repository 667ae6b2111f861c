"""Eviction in any order but row by row from the oldest: which partition loses what."""

import numpy as np

cimport cython
cimport numpy as cnp
from libc.stdlib cimport free

from replaydb._kernels.arrays cimport int64s
from replaydb._kernels.index.origins cimport curate
from replaydb._kernels.index.victims cimport LOWEST_PRIORITY, OLDEST, RESERVOIR, Victims, top, victims_of
from replaydb._kernels.memory.arena cimport grow
from replaydb._kernels.native cimport row_of
from replaydb._kernels.table.changes cimport first_since
from replaydb._kernels.table.partition cimport is_hole, item, live_rows
from replaydb._kernels.table.table cimport holder, id_of
from replaydb._kernels.write.removal cimport drop_row, tidy_up

cnp.import_array()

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

    def next_victims(self, Table table not None, Partition partition not None, int64_t rows):
        """Enough of its rows or ended episodes to free that many rows, for a caller that weighs several tables.

        Returns their urgencies, highest first; and for each its first place, its last, and its number of rows.
        """
        self.catch_up(table)
        cdef Victims victims = victims_of(partition, self.policy)
        cdef list urgencies = [], spans = []
        cdef int64_t first, last, length
        try:
            while rows > 0 and top(victims):
                first = last = victims.most_urgent(partition)
                if victims.is_exact(partition, last):
                    length = 1
                    while self.policy.by_episode and victims.previous(partition, first) >= 0:
                        first, length = victims.previous(partition, first), length + 1
                    spans += (id_of(partition, first), id_of(partition, last), length)
                    urgencies.append(top(victims))
                    victims.set(last, 0)
                    rows -= length
        finally:
            for urgency, place in zip(urgencies, spans[1::3]):
                victims.set(place, urgency)
        return np.array(urgencies, np.uint64), *np.array(spans, np.int64).reshape(-1, 3).T.copy()

    def evict(self, Table table not None, cnp.ndarray places, bint are_episodes):
        """Those last places that `next_victims` gave, or partitions' oldest rows. It skips what is neither."""
        cdef const int64_t* wanted = int64s(places)
        cdef int64_t place, before = table.size
        cdef Py_ssize_t i
        cdef Partition partition
        cdef Victims victims
        table.check_not_reading()
        if are_episodes and not self.policy.by_episode:
            raise ValueError("this eviction does not go by episodes")
        self.catch_up(table)
        try:
            for i in range(cnp.PyArray_SIZE(places)):
                if holder(table, wanted[i]) == NULL:
                    continue
                partition, place = <Partition>holder(table, wanted[i]), row_of(wanted[i])
                victims = victims_of(partition, self.policy)
                if is_hole(partition, place):
                    continue
                if victims.levels[0][place & victims.mask] if are_episodes == self.policy.by_episode else place == partition.first:
                    drop_victim(table, partition, place, are_episodes)
                    self.rank(partition)
        finally:
            table.version += before - table.size
            tidy_up(table)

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
        cdef int64_t place = partition.first  # Where no episode has ended.
        cdef bint is_episode = self.policy.by_episode and top(victims)
        if top(victims):
            place = victims.most_urgent(partition)
        while is_episode and not victims.is_exact(partition, place):
            place = victims.most_urgent(partition)
        drop_victim(table, partition, place, is_episode)
        self.rank(partition)


cdef inline void drop_victim(Table table, Partition partition, int64_t place, bint is_episode) noexcept:
    cdef int64_t previous
    while place >= 0:
        previous = (<Victims>partition.victims).previous(partition, place) if is_episode else -1
        drop_row(table, partition, place, is_episode)
        place = previous


def forget_victims(Table table not None):
    cdef Partition partition
    for partition in table.partitions:
        partition.victims = None
