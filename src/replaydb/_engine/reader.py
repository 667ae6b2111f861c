"""Measures, draws and reads one table's rows. It is the `Source` that every other one ends at.

Its calls take and give ids. The kernels and the plans below it know rows by their places.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from replaydb._engine.draws import Context, Draw, Recency
from replaydb._engine.episodes import EpisodeColumns, episodes_of
from replaydb._engine.plans.plan import TO_COPY, ReadPlan
from replaydb._engine.plans.reading import Reading
from replaydb._engine.plans.steps import MissingSteps
from replaydb._engine.source import ByPartition, Floats, Ids, Name, Outdated, Shares, Totals
from replaydb._kernels import ROW_BITS
from replaydb._kernels.index import ages, queue
from replaydb._kernels.index.origins import first_place_from, number_at, to_ids, to_places
from replaydb._kernels.index.pools import Pools, all_pools, some_pools
from replaydb._kernels.index.ranking import Ranking, drop_rankings, ranking_of
from replaydb._kernels.index.within import places_of, starts_in_episode
from replaydb._kernels.read.draw import Drawer
from replaydb._kernels.read.gather import gather
from replaydb._kernels.refusals import no_row, too_few
from replaydb._kernels.rule import ANY_ROW, StartRule
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.write.update import read_priorities
from replaydb._store.contents import Contents
from replaydb._store.format.manifest import SamplerRecord
from replaydb.batch import Batch

Receipt = tuple[Ids, Ids]  # The rows that the queue gave, and where it stood in their streams.

_KEPT_READINGS = 64
_KEPT_RANKINGS = 4  # Each takes about 40 bytes a row.


class UsesQueue(Exception):
    pass


class Reader:
    """`Source` describes the calls. Hold the lock across those that must see the same rows."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._table, self._lock = contents, contents.table, contents.table.lock
        self._context = Context(contents)
        self._rows = self._context.rows
        self._readings: dict[ReadPlan, Reading] = {}
        self.draws: dict[object, Draw] = {}  # For the buffer's short-cuts.
        self._ranked_rules: dict[StartRule, None] = {}  # The latest last.
        self._is_tentative = False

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
        if reading.is_multi_step:
            self._context.warn_of_many_cuts()
        return reading

    def forget_readings(self) -> None:
        """For when the fields change."""
        self._readings.clear()
        self.draws.clear()

    def names(self) -> tuple[Name, ...]:
        return self._context.names()

    def chosen(self, partition: Name | None) -> list[Partition]:
        if partition is None:
            return self._table.partitions
        found = self._table.by_name.get(partition)
        return [] if found is None else [found]

    def id_ends(self) -> list[int]:
        with self._lock:
            return [partition.index << ROW_BITS | partition.added for partition in self._table.partitions]

    def _places(self, ids: Ids) -> Ids:
        return to_places(self._table, ids, True) if self._table.is_curated else ids

    def places_or_padding(self, ids: Ids) -> Ids:
        """For kernels that pass over what is not live. Hold the lock."""
        return to_places(self._table, ids, False) if self._table.is_curated else ids

    def _ids(self, places: Ids) -> Ids:
        return to_ids(self._table, places) if self._table.is_curated else places

    def stamp(self) -> tuple[int, int]:
        with self._lock:
            return self._table.version - self._table.rewrites, self._table.version

    def episodes(self, partition: Name | None) -> EpisodeColumns:
        with self._lock:
            return episodes_of(self._table, self.chosen(partition), self._contents.journals.attrs)

    def begin(self) -> tuple[np.random.Generator, Any]:
        drawer = self._contents.drawer
        return drawer.generator, (drawer, drawer.mark(self._table, False))

    def undo(self, mark: Any) -> None:
        mark[0].undo(self._table, mark[1])

    def has_changed(self, mark: Any) -> bool:
        return False

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """For batches that may never be used. One that would look in the queue raises `UsesQueue` instead."""
        with self._lock:
            before = self._is_tentative
            try:
                self._is_tentative = True
                yield
            finally:
                self._is_tentative = before

    def totals(self, rule: StartRule, partitions: Sequence[Name | None]) -> list[Totals]:
        with self._lock:
            return [Totals(*self._pools(rule, name).totals()) for name in partitions]

    def _pools(self, rule: StartRule, partition: Name | None) -> Pools:
        if rule.waiting and self._is_tentative:
            raise UsesQueue
        return all_pools(self._table, rule) if partition is None else some_pools(self.chosen(partition), rule)

    def by_partition(self, rule: StartRule) -> ByPartition:
        with self._lock:
            return ByPartition(self.names(), *self._pools(rule, None).each())

    def stored_draw(self, plan: ReadPlan, shares: Shares) -> Draw:
        """By the priorities, if the store keeps any, and else evenly."""
        reading, stored = self.prepare(plan), self._contents.options.sampler
        # Without priorities the two rules draw alike, and that of any row is quicker to look up.
        rule = reading.even_rule if stored is None and reading.rule is not ANY_ROW else reading.rule
        return Draw(self._context, reading, rule, shares, None, stored.beta if stored else None)

    def recent_draw(self, rule: StartRule, plan: ReadPlan, shares: Shares, recency: Recency) -> Draw:
        return Draw(self._context, self.prepare(plan), rule, shares, recency, None)

    def draw(
        self, rule: StartRule, shares: Shares, size: int, replace: bool, beta: float | None,
        plan: ReadPlan, rng: np.random.Generator,
    ) -> Batch:  # fmt: skip
        with self._lock:
            drawer = None if rng is self._contents.drawer.generator else Drawer(rng)
            return Draw(self._context, self.prepare(plan), rule, shares, None, beta).batch(
                size, replace, None, drawer
            )

    def starts(self, rule: StartRule, partition: Name | None) -> Ids:
        with self._lock:
            each = [
                ages.ids_at(found, rule, np.arange(some_pools([found], rule).totals()[0], dtype=np.int64))
                for found in self.chosen(partition)
            ]
            return self._ids(np.concatenate([np.empty(0, np.int64), *each]))

    def are_starts(self, rule: StartRule, ids: Ids) -> NDArray[np.bool_]:
        return self.ages(rule, ids) >= 0

    def oldest(self, rule: StartRule, partition: Name, positions: Ids) -> Ids:
        with self._lock:
            if partition not in self._table.by_name:
                raise IndexError(f"partition {partition!r} has no rows")
            return self._ids(ages.ids_at(self._table.by_name[partition], rule, positions))

    def ages(self, rule: StartRule, ids: Ids) -> Ids:
        with self._lock:
            return ages.positions_of(self._table, rule, self.places_or_padding(ids))

    def highest(self, rule: StartRule, partition: Name | None, positions: Ids) -> Ids:
        with self._lock:
            self._table.drawn_rule = None if rule == ANY_ROW else rule
            return self._ids(self.ranking(rule, partition).ids(positions))

    def ranks(self, rule: StartRule, partition: Name | None, ids: Ids) -> Ids:
        with self._lock:
            return self.ranking(rule, partition).count_before(self.priorities(ids), self._places(ids))

    def ranking(self, rule: StartRule, partition: Name | None) -> Ranking:
        """Of places. Hold the lock."""
        if partition is not None and partition not in self._table.by_name:
            return Ranking()
        self._ranked_rules[rule] = self._ranked_rules.pop(rule, None)
        if len(self._ranked_rules) > _KEPT_RANKINGS:
            drop_rankings(self._table, oldest := next(iter(self._ranked_rules)))
            del self._ranked_rules[oldest]
        return ranking_of(self._table, rule, None if partition is None else self._table.by_name[partition])

    def in_episode(self, ids: Ids, rule: StartRule, fractions: Floats) -> tuple[Ids, Ids]:
        with self._lock:
            found, counts = starts_in_episode(self._table, self._places(ids), rule, fractions)
            return self._ids(found), counts

    def steps(self, ids: Ids, offsets: Ids) -> Ids:
        with self._lock:
            return self._ids(self._rows.walk(self._places(ids), offsets, False, False)[0])

    def places(self, ids: Ids) -> tuple[Ids, Ids]:
        with self._lock:
            return places_of(self._table, self._places(ids))

    def give(self, ids: Ids, rule: StartRule) -> Receipt:
        with self._lock:
            before = queue.give(self._table, rule, self.places_or_padding(ids))
            if before is None:
                raise Outdated
            return ids, self._each_in_partition(number_at, ids, before)

    def take_back(self, receipt: Receipt) -> None:
        with self._lock:
            before = self._each_in_partition(first_place_from, *receipt)
            queue.take_back(self._table, self.places_or_padding(receipt[0]), before)

    def _each_in_partition(self, convert: Callable[[Partition, int], int], ids: Ids, rows: Ids) -> Ids:
        """A receipt holds row numbers, since places may change before it is used."""
        if not self._table.is_curated:
            return rows
        partitions = map(self._table.partitions.__getitem__, (ids >> ROW_BITS).tolist())
        return np.array(list(map(convert, partitions, rows.tolist())), np.int64)

    def priorities(self, ids: Ids) -> Floats:
        with self._lock:
            return read_priorities(self._table, self._places(ids))

    def read(self, ids: Ids, plan: ReadPlan, rng: np.random.Generator | None) -> Batch:
        with self._lock:
            if self._table.layout is None:
                gather(self._table, [], ids)  # Raises for any id.
                return Batch({}, ids)
            reading = self._readings.get(plan) or self.prepare(plan)
            if plan.steps is not None and ids.size and ids.min() < 0:
                raise no_row(int(ids.min()))  # Or -1 would be taken for padding.
            places, chance = self._places(ids), 1 / max(self._table.size, 1)
            try:
                fields, attributes = reading.read(self._rows, places, rng, True)
            except MissingSteps as error:
                raise MissingSteps(int(self._ids(np.array(error.row_id, np.int64)))) from None
            batch = Batch(fields, places, self.names(), chance, None, reading.selection.ragged, attributes)
            return self._context.for_users(batch, plan.with_attrs) if self._table.is_curated else batch

    def read_checked(self, places: Ids, plan: ReadPlan = TO_COPY) -> dict[str, Any]:
        """Every field, with blocks that `verify=False` left unchecked verified first. Hold the lock."""
        selection = self.prepare(plan).selection
        values = gather(self._table, list(selection.columns.values()), places, False, True)
        return selection.assemble(dict(zip(selection.indexes, values, strict=True)), places.shape)
