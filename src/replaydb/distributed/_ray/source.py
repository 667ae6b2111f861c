"""All the shards as one `Source`, for the length of one call."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self
from xxhash import xxh3_64_intdigest

from replaydb._engine.episodes import EpisodeColumns
from replaydb._engine.plans.plan import NO_FIELD, ReadPlan
from replaydb._engine.plans.reading import Reading
from replaydb._engine.plans.rows import Flags
from replaydb._engine.plans.steps import MissingSteps
from replaydb._engine.source import ByPartition, Floats, Ids, Name, Outdated, Shares, Totals
from replaydb._kernels.read.draw import importance_weights
from replaydb._kernels.rule import ANY_ROW, StartRule
from replaydb._store.format.manifest import SamplerRecord
from replaydb.batch import Batch
from replaydb.distributed._ray.batches import join
from replaydb.distributed._ray.drawing import Draw, FittedPlan, seeds_for
from replaydb.distributed._ray.episodes import joined_episodes
from replaydb.distributed._ray.fields import FieldsChanged
from replaydb.distributed._ray.ids import holders
from replaydb.distributed._ray.ledger import Overview
from replaydb.distributed._ray.link import Link
from replaydb.distributed._ray.measuring import Measures
from replaydb.distributed._ray.merging import Merged
from replaydb.distributed._ray.rows import Checker
from replaydb.distributed._ray.sorted_lists import Sorting
from replaydb.errors import SchemaError
from replaydb.sampling import pipeline
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.shares import allot


class ShardSource:
    """`Source` describes the calls."""

    def __init__(self, link: Link, measures_first: bool = False) -> None:
        """`measures_first`: the read will measure before it needs a random number, as a sample does.

        Such a read spares itself a call by trusting the fields that the handle knows. Its caller starts again
        after `FieldsChanged`.
        """
        self._link, self._measures_first = link, measures_first
        self._measures = Measures(link)
        self._found: list[Overview] | None = None
        self._read_from: list[Overview] | None = None
        self._checker = link.checker() if measures_first else None
        self._missed_a_row, self._failures = False, 0
        self._complaints: set[str] = set()  # Of missing rows, in any attempt. Each names its row.

    def __enter__(self) -> Self:
        self._link.check_open()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self._read_from is not None:
            self._link.seen = self._read_from

    @property
    def stored_sampler(self) -> SamplerRecord | None:
        return self._link.address.options.sampler

    def prepare(self, plan: ReadPlan) -> Reading:
        checker = self._fields()
        try:
            return checker.prepare(plan)
        except SchemaError:
            if self._measures_first and self._link.current_checker() is not checker:
                raise FieldsChanged from None
            raise

    def _fields(self) -> Checker:
        if self._checker is None:
            known = self._link.checker()
            is_current = all(shard.fields == known.digest for shard in self._shards())
            self._checker = known if is_current else self._link.newest_checker()
        return self._checker

    def _fitted(self, plan: ReadPlan) -> FittedPlan:
        return self._fields().for_shards(plan), self._fields().digest

    def has_fields(self) -> bool:
        return self._link.checker().plan is not None

    def id_ends(self) -> list[int]:
        return self._link.id_ends()

    def begin(self) -> tuple[np.random.Generator, Measures]:
        """The generator is seeded once the ticket is known, which spares a sample a call to the shards."""
        bits, entropy = np.random.PCG64(0), self._link.address.entropy
        unused = bits.state

        def seed(era: int, ticket: int) -> None:
            assert bits.state == unused, "a random number was used before the shards were measured"
            # With the same numbers, another attempt would again pick the rows that are next to be evicted.
            bits.state = np.random.PCG64(
                [entropy, era, ticket, *[self._failures] * bool(self._failures)]
            ).state

        self._measures, self._read_from, self._missed_a_row = Measures(self._link, seed), None, False
        self._found = None
        if not self._measures_first:
            self._measures.ask(ANY_ROW, ())
        return np.random.Generator(bits), self._measures

    def undo(self, mark: Measures) -> None:
        self._failures += 1
        if mark.ticket is None:
            return
        calls: dict[int, tuple[Any, ...]] = {0: (mark.ticket, None)}
        if self.stored_sampler is not None:
            calls |= {k: (None if k else mark.ticket, shard.drawn_rule) for k, shard in enumerate(mark.first)}
        self._link.group.some("undo", calls)

    def has_changed(self, mark: Measures) -> bool:
        """Not unless a shard has lacked a row, so that an error in a user's own code is raised at once."""
        if not self._missed_a_row:
            return False
        now, then = self._link.group.all("overview"), [shard.overview for shard in mark.first]
        return [(own.era, own.added - own.rows) for own in now] != [
            (own.era, own.added - own.rows) for own in then
        ]

    def _ask_holders(self, method: str, calls: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        try:
            return self._link.group.read(method, calls)
        except (KeyError, MissingSteps) as error:
            # If an earlier attempt lacked the same row, another will too, whatever else is evicted.
            self._missed_a_row = str(error) not in self._complaints
            self._complaints.add(str(error))
            raise

    def _shards(self) -> list[Overview]:
        """As they were before any row was read."""
        if self._found is None:
            self._found = [shard.overview for shard in self._measures.first] or self._link.overviews()
        return self._found

    def _overviews(self) -> list[Overview]:
        """`_shards`, for a call that gives the user rows."""
        self._read_from = self._read_from or self._shards()
        return self._read_from

    # Measuring.

    def totals(self, rule: StartRule, partitions: Sequence[Name | None]) -> list[Totals]:
        return self._measures.totals(rule, partitions)

    def by_partition(self, rule: StartRule) -> ByPartition:
        names = self._measures.names(rule)
        candidates, drawable, masses = np.array(self.totals(rule, names), np.float64).reshape(-1, 3).T
        return ByPartition(names, candidates.astype(np.int64), drawable.astype(np.int64), masses)

    def stamp(self) -> tuple[int, int]:
        """Digests, since a shard that restarts counts its changes afresh."""
        rows, values = (
            xxh3_64_intdigest(repr([(shard.era, shard.stamp[k]) for shard in self._shards()]).encode()) >> 1
            for k in range(2)
        )
        return rows, values

    def episodes(self, partition: Name | None) -> EpisodeColumns:
        self._read_from = self._link.trimmed()
        calls = dict.fromkeys(range(self._link.shards), (partition,))
        return joined_episodes([*self._link.group.read("episodes_and_times", calls).values()])

    # Finding rows.

    def draw(
        self, rule: StartRule, shares: Shares, size: int, replace: bool, beta: float | None,
        plan: ReadPlan, rng: np.random.Generator,
    ) -> Batch:  # fmt: skip
        reading, pools = self.prepare(plan), allot(self, shares, rule, size, replace, rng)
        extents = self._measures.extents(rule, [pool.name for pool in pools])
        masses = np.array([[extent.totals.mass for extent in own] for own in extents])
        draw, fractions = Draw(self._link.group, rule, pools, masses, rng), [pool.share for pool in pools]
        drawing = draw.with_replacement if replace else draw.without_replacement
        parts, pool_of, within = drawing(
            np.array([pool.size for pool in pools], np.int64), self._fitted(plan)
        )

        order = rng.permutation(size)
        pool_of, within = pool_of[order], within[order]
        odds = within * np.array([pool.totals.candidates for pool in pools], np.int64)[pool_of]
        joined = join(parts, order, reading, self._overviews(), plan.with_attrs)
        return joined._replace(
            probabilities=within * np.array(fractions)[pool_of],
            weights=None if beta is None else importance_weights(odds, beta),
        ).batch()

    def starts(self, rule: StartRule, partition: Name | None) -> Ids:
        self._link.trim_own_writes()
        calls = dict.fromkeys(range(self._link.shards), (rule, partition))
        return np.concatenate([*self._link.group.read("starts", calls).values()])

    def are_starts(self, rule: StartRule, ids: Ids) -> Flags:
        return self._by_id(np.zeros(len(ids), bool), "are_starts", ids, (), rule)

    def oldest(self, rule: StartRule, partition: Name, positions: Ids) -> Ids:
        return self._ids_at(Sorting(rule, partition, False), positions)

    def ages(self, rule: StartRule, ids: Ids) -> Ids:
        if not len(ids):
            return np.empty(0, np.int64)
        (partition,) = self.read(ids[:1], NO_FIELD, None).partitions.tolist()
        return self._merged(Sorting(rule, partition, False)).positions_of(ids)

    def highest(self, rule: StartRule, partition: Name | None, positions: Ids) -> Ids:
        return self._ids_at(Sorting(rule, partition, True), positions)

    def ranks(self, rule: StartRule, partition: Name | None, ids: Ids) -> Ids:
        if not len(ids):
            return np.empty(0, np.int64)
        return self._merged(Sorting(rule, partition, True)).positions_of(ids)

    def _merged(self, sorting: Sorting) -> Merged:
        (extents,) = self._measures.extents(_counted(sorting), [sorting.partition])
        return Merged(self._link.group, sorting, extents)

    def _ids_at(self, sorting: Sorting, positions: Ids) -> Ids:
        try:
            return self._merged(sorting).ids_at(positions)
        except Outdated:
            # A sampler may always be slower than the trims. Its positions then count in what there is now.
            self._measures.forget(_counted(sorting), sorting.partition)
            return self._merged(sorting).ids_at(positions)

    def in_episode(self, ids: Ids, rule: StartRule, fractions: Floats) -> tuple[Ids, Ids]:
        picked, counts = self._by_id(
            np.full((len(ids), 2), -1, np.int64), "in_episode", ids, (fractions,), rule
        ).T.copy()
        return picked, counts

    def places(self, ids: Ids) -> tuple[Ids, Ids]:
        numbers, left = self._by_id(np.full((len(ids), 2), -1, np.int64), "places", ids, ()).T.copy()
        return numbers, left

    def steps(self, ids: Ids, offsets: Ids) -> Ids:
        found = np.full((len(ids), offsets.shape[-1]), -1, np.int64)
        if offsets.ndim == 1:
            return self._by_id(found, "steps", ids, (), offsets)
        return self._by_id(found, "steps", ids, (offsets,))

    def _by_id(
        self, found: NDArray[Any], method: str, ids: Ids, own: tuple[Any, ...], *common: Any
    ) -> NDArray[Any]:
        """Fills in each id's answer, but not for -1. `own` are arguments with an entry for each id."""
        self._link.trim_own_writes()
        real = np.flatnonzero(ids != -1)
        held = {shard: real[at] for shard, at in holders(ids[real], self._link.shards).items()}
        calls = {shard: (*(values[at] for values in (ids, *own)), *common) for shard, at in held.items()}
        for shard, answer in self._ask_holders(method, calls).items():
            found[held[shard]] = answer
        return found

    def give(self, ids: Ids, rule: StartRule) -> None:
        first = self._measures.first
        rows = {k: (ids[at], first[k].setbacks) for k, at in holders(ids, self._link.shards).items()}
        self._link.coordinate("give", secrets.token_hex(8), rule, rows)

    # Reading.

    def priorities(self, ids: Ids) -> Floats:
        flat = ids.ravel()
        self._link.checker().blank.reader.priorities(flat[flat == -1])  # It raises what a `Buffer` would.
        return self._by_id(np.empty(len(flat)), "priorities", flat, ()).reshape(ids.shape)

    def read(self, ids: Ids, plan: ReadPlan, rng: np.random.Generator | None) -> Batch:
        while True:
            try:
                return self._read(ids, plan, rng)
            except FieldsChanged:
                if self._measures_first:
                    raise
                self._checker = self._link.newest_checker()

    def _read(self, ids: Ids, plan: ReadPlan, rng: np.random.Generator | None) -> Batch:
        checker, group, flat = self._fields(), self._link.group, ids.ravel()
        if checker.plan is None or not len(flat):
            return checker.read_nothing(ids, plan, rng)
        reading, overviews, held = self.prepare(plan), self._overviews(), holders(flat, len(group))
        seeds = seeds_for(group, rng) if plan.goals and rng is not None else [None] * len(group)
        parts = self._ask_holders(
            "read", {shard: (flat[at], self._fitted(plan), seeds[shard]) for shard, at in held.items()}
        )
        order = np.argsort(np.concatenate([*held.values()])).reshape(ids.shape)
        joined = join([*parts.values()], order, reading, overviews, plan.with_attrs)
        return joined._replace(probabilities=1 / max(sum(shard.rows for shard in overviews), 1)).batch()

    def ids(self, partition: Name | None) -> Ids:
        """The live ids, oldest first within each partition."""
        self._read_from = self._link.trimmed()
        answers = self._link.group.read(
            "ids_and_times", dict.fromkeys(range(self._link.shards), (partition,))
        )
        ordered = [np.empty(0, np.int64)]
        for name in dict.fromkeys(name for held in answers.values() for name in held):
            each = (held[name] for held in answers.values() if name in held)
            ids, times = map(np.concatenate, zip(*each, strict=True))
            ordered.append(ids[np.argsort(times, kind="stable")])
        return np.concatenate(ordered)


def sample(link: Link, request: Request, default: Sampler | None) -> Batch:
    """From all the shards, as they are now."""
    while True:
        try:
            with ShardSource(link, measures_first=True) as source:
                return pipeline.sample(source, request, default)
        except FieldsChanged:
            link.newest_checker()


def _counted(sorting: Sorting) -> StartRule:
    """The rule by which a sampler has counted the list's rows."""
    return sorting.rule.evenly() if sorting.by_priority else sorting.rule
