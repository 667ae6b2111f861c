"""Measures, draws and reads one table's rows. It is the `Source` that every other one ends at."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.plans.plan import EVERY_FIELD, ReadPlan
from replaydb._engine.plans.reading import Reading
from replaydb._engine.plans.rows import TableRows
from replaydb._engine.source import ByPartition, Floats, Ids, Name, Outdated, Shares, Totals
from replaydb._kernels import ROW_BITS
from replaydb._kernels.index import ages, queue
from replaydb._kernels.index.episodes import places_of, starts_in_episode
from replaydb._kernels.index.pools import Pools, all_pools, some_pools
from replaydb._kernels.index.ranking import Ranking, ranking_of
from replaydb._kernels.read.draw import Drawer
from replaydb._kernels.read.gather import gather, gather_named
from replaydb._kernels.refusals import no_partition, too_few
from replaydb._kernels.rule import ANY_ROW, StartRule
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.write.update import read_priorities
from replaydb._store.contents import Contents
from replaydb._store.format.manifest import SamplerRecord
from replaydb._warnings import warn
from replaydb.batch import Batch

Receipt = tuple[Ids, Ids]  # The rows that the queue gave, and where it stood in their streams.
Recency = tuple[int, float]

_KEPT_READINGS = 64


class Reader:
    """`Source` describes the calls. Hold the lock across those that must see the same rows."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._table, self._lock = contents, contents.table, contents.table.lock
        self._rows = TableRows(contents.table)
        self._readings: dict[ReadPlan, Reading] = {}
        self._plain: dict[str, Any] | None = None
        self._names: tuple[Name, ...] = ()
        self._warned_of_cuts = False
        self.receipts: list[Receipt] | None = None  # Set by whoever may have to take a batch back.

    def __enter__(self) -> Self:
        """Holds the lock."""
        self._lock.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.__exit__(None, None, None)

    @property
    def stored_sampler(self) -> SamplerRecord | None:
        return self._contents.options.sampler

    def has_fields(self) -> bool:
        return self._table.layout is not None

    def prepare(self, plan: ReadPlan) -> Reading:
        reading = self._readings.get(plan)
        if reading is None:
            if self._table.layout is None:
                raise too_few(None, ANY_ROW, 0, 0, 1)
            if len(self._readings) == _KEPT_READINGS:
                self._readings.clear()
            reading = self._readings[plan] = Reading(self._table.layout, plan)
            if plan == EVERY_FIELD:
                self._plain = reading.selection.flat
        if self._table.cuts and reading.is_multi_step and not self._warned_of_cuts:
            self._warn_of_many_cuts()
        return reading

    def _warn_of_many_cuts(self) -> None:
        cuts = self._table.cuts
        if 2 * cuts > self._table.size and 2 * cuts > (added := self._contents.rows_added()):
            self._warned_of_cuts = True
            warn(
                f"{cuts:,} of {added:,} rows cut their episode, because a field such as obs differed from "
                "the previous row's next_obs, so a view of several steps will see short runs. If several "
                "environments are interleaved, give each its own stream="
            )

    def names(self) -> tuple[Name, ...]:
        """The partitions' names, by index."""
        if len(self._names) != len(self._table.partitions):
            self._names += tuple(partition.name for partition in self._table.partitions[len(self._names) :])
        return self._names

    def chosen(self, partition: Name | None) -> list[Partition]:
        if partition is None:
            return self._table.partitions
        found = self._table.by_name.get(partition)
        return [] if found is None else [found]

    def id_ends(self) -> list[int]:
        with self._lock:
            return [partition.index << ROW_BITS | partition.end for partition in self._table.partitions]

    def begin(self) -> tuple[np.random.Generator, Any]:
        drawer = self._contents.drawer
        return drawer.generator, (drawer, drawer.mark(self._table, False))

    def undo(self, mark: Any) -> None:
        mark[0].undo(self._table, mark[1])

    def has_changed(self, mark: Any) -> bool:
        return False

    def totals(self, rule: StartRule, partitions: Sequence[Name | None]) -> list[Totals]:
        with self._lock:
            return [Totals(*self._pools(rule, name).totals()) for name in partitions]

    def _pools(self, rule: StartRule, partition: Name | None) -> Pools:
        return all_pools(self._table, rule) if partition is None else some_pools(self.chosen(partition), rule)

    def by_partition(self, rule: StartRule) -> ByPartition:
        with self._lock:
            return ByPartition(self.names(), *all_pools(self._table, rule).each())

    def plain(self, size: int, replace: bool) -> Batch | None:
        """A sample with no options, in as few steps as possible; or None if it needs more. Hold the lock."""
        table, columns, contents = self._table, self._plain, self._contents
        if columns is None or len(self._names) != len(table.partitions):
            return None
        drawer, sampler = contents.drawer, contents.options.sampler
        mark = drawer.mark(table, replace)
        try:
            ids, probabilities, weights = drawer.draw(
                table, all_pools(table, ANY_ROW), size, replace, sampler.beta if sampler else None
            )
            return Batch(gather_named(table, columns, ids), ids, self._names, probabilities, weights)
        except BaseException:
            drawer.undo(table, mark)
            raise

    def sample(
        self,
        plan: ReadPlan,
        shares: Shares,
        size: int,
        replace: bool,
        beta: float | None,
        recency: Recency | None,
    ) -> Batch:
        """The short-cut for a plan with no goals, by the stored sampler or by recency. Hold the lock."""
        table, drawer, stored = self._table, self._contents.drawer, self._contents.options.sampler
        reading = self.prepare(plan)
        if recency is not None or stored is None:
            rule, beta = reading.even_rule, beta if recency else None
        else:
            rule, beta = reading.rule, stored.beta if beta is None else beta
        mark = drawer.mark(table, replace)
        try:
            return self._draw(reading, rule, shares, size, replace, beta, drawer, recency)
        except BaseException:
            drawer.undo(table, mark)
            raise

    def draw(
        self, rule: StartRule, shares: Shares, size: int, replace: bool, beta: float | None,
        plan: ReadPlan, rng: np.random.Generator, recency: Recency | None = None,
    ) -> Batch:  # fmt: skip
        with self._lock:
            drawer = self._contents.drawer if rng is self._contents.drawer.generator else Drawer(rng)
            return self._draw(self.prepare(plan), rule, shares, size, replace, beta, drawer, recency)

    def _draw(
        self, reading: Reading, rule: StartRule, shares: Shares, size: int, replace: bool, beta: float | None,
        drawer: Drawer, recency: Recency | None,
    ) -> Batch:  # fmt: skip
        table, (names, fractions, equally) = self._table, shares
        if names is None:
            pools = all_pools(table, rule)
        else:
            pools = some_pools(list(map(self._filled, names)), rule, fractions)
        ids, probabilities, weights = drawer.draw(table, pools, size, replace, beta, equally, recency)
        fields, attributes = reading.read(self._rows, ids, drawer.generator, False)
        return Batch(fields, ids, self.names(), probabilities, weights, reading.selection.ragged, attributes)

    def _filled(self, name: Name) -> Partition:
        partition = self._table.by_name.get(name)
        if partition is None or not len(partition):
            filled = [p.name for p in self._table.partitions if len(p)]
            raise no_partition(name, "unknown" if partition is None else "empty", filled)
        return partition

    def starts(self, rule: StartRule, partition: Name | None) -> Ids:
        with self._lock:
            each = [
                ages.ids_at(found, rule, np.arange(some_pools([found], rule).totals()[0]))
                for found in self.chosen(partition)
            ]
            return np.concatenate([np.empty(0, np.int64), *each])

    def are_starts(self, rule: StartRule, ids: Ids) -> NDArray[np.bool_]:
        return self.ages(rule, ids) >= 0

    def oldest(self, rule: StartRule, partition: Name, positions: Ids) -> Ids:
        with self._lock:
            if partition not in self._table.by_name:
                raise IndexError(f"partition {partition!r} has no rows")
            return ages.ids_at(self._table.by_name[partition], rule, positions)

    def ages(self, rule: StartRule, ids: Ids) -> Ids:
        with self._lock:
            return ages.positions_of(self._table, rule, ids)

    def highest(self, rule: StartRule, partition: Name | None, positions: Ids) -> Ids:
        with self._lock:
            self._table.drawn_rule = None if rule == ANY_ROW else rule
            return self.ranking(rule, partition).ids(positions)

    def ranks(self, rule: StartRule, partition: Name | None, ids: Ids) -> Ids:
        with self._lock:
            return self.ranking(rule, partition).count_before(self.priorities(ids), ids)

    def ranking(self, rule: StartRule, partition: Name | None) -> Ranking:
        """Hold the lock."""
        if partition is not None and partition not in self._table.by_name:
            return Ranking()
        return ranking_of(self._table, rule, None if partition is None else self._table.by_name[partition])

    def in_episode(self, ids: Ids, rule: StartRule, fractions: Floats) -> tuple[Ids, Ids]:
        with self._lock:
            return starts_in_episode(self._table, ids, rule, fractions)

    def steps(self, ids: Ids, offsets: Ids) -> Ids:
        with self._lock:
            return self._rows.walk(ids, offsets, False, False)[0]

    def places(self, ids: Ids) -> tuple[Ids, Ids]:
        with self._lock:
            return places_of(self._table, ids)

    def give(self, ids: Ids, rule: StartRule) -> Receipt:
        with self._lock:
            before = queue.give(self._table, rule, ids)
            if before is None:
                raise Outdated
            if self.receipts is not None:
                self.receipts.append((ids, before))
            return ids, before

    def take_back(self, receipt: Receipt) -> None:
        with self._lock:
            queue.take_back(self._table, *receipt)

    def priorities(self, ids: Ids) -> Floats:
        with self._lock:
            return read_priorities(self._table, ids)

    def read(self, ids: Ids, plan: ReadPlan, rng: np.random.Generator | None) -> Batch:
        with self._lock:
            if self._table.layout is None:
                gather(self._table, [], ids)  # Raises for any id.
                return Batch({}, ids)
            reading = self._readings.get(plan) or self.prepare(plan)
            if plan.steps is not None and ids.size and ids.min() < 0:
                gather(self._table, [], ids)  # Or -1 would be taken for padding.
            fields, attributes = reading.read(self._rows, ids, rng, True)
            chance = 1 / max(self._table.size, 1)
            return Batch(fields, ids, self.names(), chance, None, reading.selection.ragged, attributes)

    def read_checked(self, ids: Ids) -> dict[str, Any]:
        """Every field, with blocks that `verify=False` left unchecked verified first. Hold the lock."""
        selection = self.prepare(EVERY_FIELD).selection
        values = gather(self._table, list(selection.columns.values()), ids, False, True)
        return selection.assemble(dict(zip(selection.indexes, values, strict=True)), ids.shape)
