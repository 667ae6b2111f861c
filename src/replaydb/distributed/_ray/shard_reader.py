"""A shard's answers to a handle that reads. Ids are public on the way in and out, and local in between."""

from collections.abc import Sequence

import numpy as np

from replaydb._engine.engine import Engine
from replaydb._engine.episodes import EpisodeColumns
from replaydb._engine.plans.plan import NO_FIELD
from replaydb._engine.plans.rows import Flags
from replaydb._engine.plans.steps import MissingSteps
from replaydb._engine.source import Floats, Ids, Name, Outdated, Shares
from replaydb._kernels import ROW_BITS
from replaydb._kernels.rule import ANY_ROW_EVENLY, StartRule
from replaydb._store.origins import live_ids
from replaydb.batch import Parts
from replaydb.distributed._ray.capacity import Spans, span_of
from replaydb.distributed._ray.drawing import FittedPlan, Runners, arrival_times
from replaydb.distributed._ray.fields import FieldsChanged
from replaydb.distributed._ray.giving import QueueMoves, Setbacks
from replaydb.distributed._ray.ids import Numbering, no_such_row
from replaydb.distributed._ray.sorted_lists import ByAge, ByPriority, Extent, Keys, Sorting
from replaydb.distributed._ray.times import WriteTimes, ids_by_age

Wanted = Sequence[tuple[Name | None, int]]  # Rows by partition; None is all partitions together.


class ShardReader:
    """Calls that `Source` has too are described there."""

    def __init__(self, engine: Engine, numbering: Numbering, times: WriteTimes, queue: QueueMoves) -> None:
        self._engine, self._reader = engine, engine.reader
        self._numbering, self._times, self._queue = numbering, times, queue
        self.fields = 0  # Their digest.

    def _live(self, ids: Ids) -> Ids:
        local = self._numbering.local(ids)
        if len(missing := ids[~self._reader.are_starts(ANY_ROW_EVENLY, local)]):
            raise no_such_row(missing[0])
        return local

    # Measuring.

    def extents(self, rule: StartRule, names: Sequence[Name | None] | None) -> dict[Name | None, Extent]:
        """Of these partitions, or else of each."""
        names, by_name = self._reader.names() if names is None else names, self._engine.table.by_name
        return {
            name: Extent(totals) if name is None else Extent(totals, *span_of(by_name[name]))
            for name, totals in zip(names, self._reader.totals(rule, names), strict=True)
            if name is None or name in by_name
        }

    def times(self, spans: Spans) -> dict[Name, Ids]:
        """When these rows were written; 0 for those evicted meanwhile."""
        found = {}
        for name, (first, end) in spans.items():
            times = np.zeros(end - first, np.int64)
            for partition in self._reader.chosen(name):
                lost, added = span_of(partition)
                rows = np.arange(max(first, lost), min(end, added), dtype=np.int64)
                times[rows - first] = self._times.of(
                    partition, ids_by_age(self._reader, partition, rows - lost)
                )
            found[name] = np.maximum.accumulate(times)
        return found

    def ids_and_times(self, partition: Name | None) -> dict[Name, tuple[Ids, Ids]]:
        held = {found: live_ids(found) for found in self._reader.chosen(partition) if len(found)}
        return {p.name: (self._numbering.public(ids), self._times.of(p, ids)) for p, ids in held.items()}

    def episodes_and_times(self, partition: Name | None) -> tuple[EpisodeColumns, dict[Name, Ids]]:
        """The times are those of their first rows, by partition."""
        columns = self._reader.episodes(partition)
        firsts = columns.ids[columns.lengths.cumsum() - columns.lengths]
        filled = [found for found in self._reader.chosen(partition) if len(found)]
        each = np.split(firsts, (firsts >> ROW_BITS).searchsorted([found.index for found in filled[1:]]))
        times = {found.name: self._times.of(found, ids) for found, ids in zip(filled, each, strict=False)}
        return columns._replace(ids=self._numbering.public(columns.ids)), times

    # Drawing by mass.

    def _draw(
        self, rule: StartRule, name: Name | None, count: int, with_repeats: bool, rng: np.random.Generator
    ) -> tuple[Ids, Floats, float, bool]:
        """Local ids, their chances, the mass they were drawn from, and whether no other row had a chance."""
        _, drawable, mass = self._reader.totals(rule, [name])[0]
        if not drawable:
            raise Outdated
        count, shares = (
            count if with_repeats else min(count, drawable),
            Shares(None if name is None else (name,)),
        )
        drawn = self._reader.draw(rule, shares, count, with_repeats, None, NO_FIELD, rng)
        return drawn.ids, drawn.probabilities, mass, count == drawable

    def draw(self, wanted: Wanted, rule: StartRule, plan: FittedPlan, seed: int) -> Parts:
        """The probabilities are within this shard's part of each pool."""
        rng = np.random.default_rng(seed)
        ids, chances, _, _ = zip(*(self._draw(rule, *each, True, rng) for each in wanted), strict=True)
        return self._read(np.concatenate(ids), plan, rng)._replace(probabilities=np.concatenate(chances))

    def race(self, wanted: Wanted, rule: StartRule, seed: int) -> list[Runners]:
        rng = np.random.default_rng(seed)
        return [
            Runners(self._numbering.public(ids), chances, arrival_times(chances, mass, all_in, rng))
            for ids, chances, mass, all_in in [self._draw(rule, *each, False, rng) for each in wanted]
        ]

    # Sorted lists.

    def _sorted(self, sorting: Sorting, then: Extent) -> ByAge | ByPriority:
        if sorting.by_priority:
            return ByPriority(self._reader, sorting)
        return ByAge(self._reader, self._times, sorting, then)

    def entries(self, sorting: Sorting, then: Extent, positions: Ids) -> tuple[Ids, Keys]:
        ids, keys = self._sorted(sorting, then).entries(positions)
        return self._numbering.public(ids), keys

    def count_before(self, sorting: Sorting, then: Extent, keys: Keys, or_equal: Flags) -> Ids:
        return self._sorted(sorting, then).count_before(keys, or_equal)

    def locate(self, sorting: Sorting, then: Extent, ids: Ids) -> tuple[Ids, Keys]:
        local, rows = self._numbering.local(ids), self._sorted(sorting, then)
        if not self._reader.are_starts(ANY_ROW_EVENLY, local).all():
            raise Outdated
        return rows.positions_of(local), rows.keys_of(local)

    # By id.

    def starts(self, rule: StartRule, partition: Name | None) -> Ids:
        return self._numbering.public(self._reader.starts(rule, partition))

    def are_starts(self, ids: Ids, rule: StartRule) -> Flags:
        return self._reader.are_starts(rule, self._numbering.local(ids))

    def in_episode(self, ids: Ids, fractions: Floats, rule: StartRule) -> Ids:
        picked, counts = self._reader.in_episode(self._live(ids), rule, fractions.copy())
        return np.stack([self._numbering.public(picked), counts], axis=1)

    def places(self, ids: Ids) -> Ids:
        return np.stack(self._reader.places(self._live(ids)), axis=1)

    def steps(self, ids: Ids, offsets: Ids) -> Ids:
        return self._numbering.public(self._reader.steps(self._live(ids), offsets.copy()))

    def priorities(self, ids: Ids) -> Floats:
        return self._reader.priorities(self._live(ids))

    def give(self, batch: str, rule: StartRule, ids: Ids, seen: Setbacks) -> None:
        self._queue.give(batch, rule, self._numbering.local(ids), seen)

    def take_back(self, batch: str) -> None:
        self._queue.take_back(batch)

    def read(self, ids: Ids, plan: FittedPlan, seed: int | None) -> Parts:
        return self._read(self._live(ids), plan, None if seed is None else np.random.default_rng(seed))

    def _read(self, local: Ids, fitted: FittedPlan, rng: np.random.Generator | None) -> Parts:
        public, (plan, fields), layout = self._numbering.public, fitted, self._engine.table.layout
        if fields != self.fields and plan.fields != ():
            raise FieldsChanged
        assert layout is not None
        layout.plan.warned_of_doubts = True  # The handle warns.
        self._reader.prepare(plan)  # It may warn.
        try:
            parts = Parts.of(self._reader.read(local, plan, rng))
        except MissingSteps as error:
            raise MissingSteps(int(public(np.array(error.row_id, np.int64)))) from None
        if "step_ids" in parts.attributes:
            parts.attributes["step_ids"] = public(parts.attributes["step_ids"])
        indexes, index_of = np.zeros(1, np.int64), local >> ROW_BITS
        if index_of.any():
            indexes, index_of = np.unique(index_of, return_inverse=True)
        names = [parts.partitions[index] for index in indexes.tolist()]
        dtype = np.int64 if all(isinstance(name, int) for name in names) else object
        return parts._replace(ids=public(local), partitions=np.array(names, dtype)[index_of], ragged=None)
