"""Another `Source`, with only a subset's rows to draw from. What is read around them is that source's."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from replaydb._engine.episodes import EpisodeColumns
from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.plans.reading import Reading
from replaydb._engine.source import ByPartition, Floats, Ids, Name, Shares, Source, Totals
from replaydb._kernels.index.chosen import Masses, Ranks
from replaydb._kernels.lock import Lock
from replaydb._kernels.read.draw import importance_weights
from replaydb._kernels.refusals import no_row, too_few, too_heavy
from replaydb._kernels.rule import ANY_ROW_EVENLY, StartRule
from replaydb._store.format.manifest import SamplerRecord
from replaydb.batch import Batch, set_chances
from replaydb.errors import NotEnoughRows
from replaydb.sampling import pipeline
from replaydb.sampling.episode_table import with_rows
from replaydb.sampling.listing import Listing
from replaydb.sampling.members import Members, Priorities, Starts
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.mixture import Mixture, components
from replaydb.sampling.samplers.queue import Queue
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.shares import allot

Rng = np.random.Generator


def _queue_refusal() -> ValueError:
    return ValueError(
        "a Queue cannot draw from a subset: it has one position in each stream of the buffer, and moving "
        "that would pass over the rows outside the subset. Use subset.epoch() for every row once, or pass "
        "another sampler="
    )


class SubsetSource:
    """For one call. `Source` describes the methods."""

    def __init__(self, opening: AbstractContextManager[Source], members: Members, lock: Lock) -> None:
        """`lock` guards the members."""
        self._opening, self._members, self._lock = opening, members, lock
        # Each attempt at a read sees one state of the rows, so that its answers agree.
        self._stamp: tuple[int, int] | None = None

    def __enter__(self) -> Self:
        self._whole = self._opening.__enter__()
        try:
            self._lock.__enter__()
        except BaseException as error:
            self._opening.__exit__(type(error), error, error.__traceback__)
            raise
        return self

    def __exit__(self, *outcome: Any) -> None:
        try:
            self._opening.__exit__(*outcome)
        finally:
            self._lock.__exit__(None, None, None)

    def sample(self, request: Request, default: Sampler | None) -> Batch:
        sampler = pipeline.sampler_for(self, request, default)
        if isinstance(sampler, Queue | Mixture) and any(
            isinstance(part, Queue) for part, _ in components(sampler)
        ):
            raise _queue_refusal()
        try:
            return pipeline.sample(self, request, sampler)
        except NotEnoughRows as error:
            if len(self.listing().ids):
                raise NotEnoughRows(f"among the subset's rows, {error}") from None
            why = (
                "its rows have all been evicted or removed"
                if len(self._members.chosen.ids)
                else "no row was selected"
            )
            raise NotEnoughRows(f"the subset is empty: {why}") from None

    def own(self, ids: Ids) -> Ids:
        """Raises unless they were all chosen."""
        outside = ids[self._members.chosen.positions(ids) < 0]
        if outside.size:
            if outside[0] == -1:
                raise no_row(-1)
            raise KeyError(f"the subset has no row with id {outside[0]}. subset.buffer reads every row")
        return ids

    def evenly_likely(self, batch: Batch) -> Batch:
        """For a batch that was not drawn."""
        set_chances(batch, 1 / max(len(self.listing().ids), 1), None)
        return batch

    @property
    def stored_sampler(self) -> SamplerRecord | None:
        return self._whole.stored_sampler

    def prepare(self, plan: ReadPlan) -> Reading:
        return self._whole.prepare(plan)

    def has_fields(self) -> bool:
        return self._whole.has_fields()

    def id_ends(self) -> list[int]:
        return self._whole.id_ends()

    def begin(self) -> tuple[Rng, Any]:
        self._stamp = None
        return self._whole.begin()

    def undo(self, mark: Any) -> None:
        self._whole.undo(mark)

    def has_changed(self, mark: Any) -> bool:
        return self._whole.has_changed(mark)

    def stamp(self) -> tuple[int, int]:
        if self._stamp is None:
            self._stamp = self._whole.stamp()
        return self._stamp

    # What is known of the rows.

    def _starts(self, rule: StartRule) -> Starts:
        return self._members.starts(self._whole, rule.evenly(waiting=rule.waiting), self.stamp()[0])

    def listing(self, rule: StartRule = ANY_ROW_EVENLY) -> Listing:
        starts = self._starts(rule)
        return starts.grouping(self._whole).lasts if rule.one_per_episode else starts.listing

    def _priorities(self, rule: StartRule) -> Priorities:
        priorities = self._starts(rule).priorities
        priorities.catch_up(self._whole, self.stamp()[1])
        return priorities

    def _masses(self, rule: StartRule, partition: Name | None) -> Masses | None:
        """None where all rows are alike."""
        if rule.even or (stored := self.stored_sampler) is None:
            return None
        span = self.listing(rule).span(partition)
        return self._priorities(rule).masses(span, rule.exponent or (stored.alpha, stored.eps))

    def _ranks(self, rule: StartRule, partition: Name | None) -> Ranks:
        return self._priorities(rule).ranks(self.listing(rule).span(partition))

    # Measuring.

    def totals(self, rule: StartRule, partitions: Sequence[Name | None]) -> list[Totals]:
        if rule.even or self.stored_sampler is None:
            spans = map(self.listing(rule).span, partitions)
            return [Totals(high - low, high - low, float(high - low)) for low, high in spans]
        return [Totals(*masses.totals()) for name in partitions if (masses := self._masses(rule, name))]

    def by_partition(self, rule: StartRule) -> ByPartition:
        listing = self.listing(rule)
        counts = np.diff(listing.bounds)
        if rule.even:
            return ByPartition(listing.names, counts, counts, counts.astype(np.float64))
        _, drawable, masses = np.array(self.totals(rule, listing.names), np.float64).reshape(-1, 3).T
        return ByPartition(listing.names, counts, drawable.astype(np.int64), masses)

    # Finding rows.

    def draw(
        self, rule: StartRule, shares: Shares, size: int, replace: bool, beta: float | None,
        plan: ReadPlan, rng: Rng,
    ) -> Batch:  # fmt: skip
        if shares.names is None and not shares.equally:
            ids, chances = self._draw_from(rule, None, size, replace, rng)
            odds = chances
        else:
            pools = allot(self, shares, rule, size, replace, rng)
            drawn = [self._draw_from(rule, pool.name, pool.size, replace, rng) for pool in pools]
            sizes, order = [pool.size for pool in pools], rng.permutation(size)
            ids = np.concatenate([own for own, _ in drawn])[order]
            within = np.concatenate([np.full(len(own), chances) for own, chances in drawn])
            chances = (within * np.repeat([pool.share for pool in pools], sizes))[order]
            odds = (within * np.repeat([pool.totals.candidates for pool in pools], sizes))[order]
        batch = self._whole.read(ids, plan, rng)
        set_chances(batch, chances, None if beta is None else importance_weights(np.full(size, odds), beta))
        return batch

    def _draw_from(
        self, rule: StartRule, partition: Name | None, size: int, replace: bool, rng: Rng
    ) -> tuple[Ids, Floats | float]:
        """Ids, and their chances within this pool."""
        ids, masses, needed = (
            self.listing(rule).of(partition),
            self._masses(rule, partition),
            1 if replace else size,
        )
        count, drawable, total = masses.totals() if masses else (len(ids), len(ids), len(ids))
        if drawable < needed:
            raise too_few(partition, rule, count, drawable, needed)
        if masses is None:
            return ids[
                rng.integers(count, size=size) if replace else rng.choice(count, size, False)
            ], 1 / count
        if not total < 1e308:
            raise too_heavy()
        positions, own = masses.draw(rng.random(size), replace)
        return ids[positions], own / total

    def starts(self, rule: StartRule, partition: Name | None) -> Ids:
        return self.listing(rule).of(partition).copy()

    def are_starts(self, rule: StartRule, ids: Ids) -> NDArray[np.bool_]:
        is_chosen: NDArray[np.bool_] = self._members.chosen.positions(ids) >= 0
        return is_chosen & self._whole.are_starts(rule, ids)

    def oldest(self, rule: StartRule, partition: Name, positions: Ids) -> Ids:
        return self.listing(rule).of(partition)[positions]

    def ages(self, rule: StartRule, ids: Ids) -> Ids:
        listing = self.listing(rule)
        positions = listing.positions(ids)
        firsts = listing.bounds[listing.bounds.searchsorted(positions, "right") - 1]
        return np.where(positions < 0, -1, positions - firsts)

    def highest(self, rule: StartRule, partition: Name | None, positions: Ids) -> Ids:
        return self._ranks(rule, partition).ids_at(positions)

    def ranks(self, rule: StartRule, partition: Name | None, ids: Ids) -> Ids:
        return self._ranks(rule, partition).count_before(ids, self._whole.priorities(ids))

    def in_episode(self, ids: Ids, rule: StartRule, fractions: Floats) -> tuple[Ids, Ids]:
        """For ids that are starts."""
        starts = self._starts(rule)
        grouping = starts.grouping(self._whole)
        episodes = grouping.episode_of[starts.listing.positions(ids)]
        counts = grouping.counts[episodes]
        within = np.minimum((fractions * counts).astype(np.int64), counts - 1)
        return grouping.ids[grouping.firsts[episodes] + within], counts

    def steps(self, ids: Ids, offsets: Ids) -> Ids:
        return self._whole.steps(ids, offsets)

    def places(self, ids: Ids) -> tuple[Ids, Ids]:
        return self._whole.places(ids)

    def give(self, ids: Ids, rule: StartRule) -> Any:
        raise _queue_refusal()

    # Reading.

    def episodes(self, partition: Name | None) -> EpisodeColumns:
        columns = self._whole.episodes(partition)
        return with_rows(columns, self._members.chosen.positions(columns.ids) >= 0)

    def priorities(self, ids: Ids) -> Floats:
        return self._whole.priorities(ids)

    def read(self, ids: Ids, plan: ReadPlan, rng: Rng | None) -> Batch:
        return self._whole.read(ids, plan, rng)
