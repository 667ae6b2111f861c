"""The `Source` of one of a connection's reads. Its calls go to the owner's `Reads`."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from replaydb._engine.episodes import EpisodeColumns
from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.plans.reading import Reading
from replaydb._engine.source import ByPartition, Floats, Ids, Name, Outdated, Shares, Totals
from replaydb._kernels.rule import StartRule
from replaydb._store.format.manifest import SamplerRecord
from replaydb.batch import Batch
from replaydb.distributed._processes.client import Client
from replaydb.distributed._processes.messages import random_state, set_random_state
from replaydb.errors import NotEnoughRows, StateError

T = TypeVar("T")

# By how often a read has been overtaken: the longest that the owner may keep new rows out for it.
_PAUSE_SECONDS = (0, 0.25, 0.5, 1, 2, 4, 8)


class RemoteSource:
    """Leaving it ends the read."""

    def __init__(self, client: Client, order: tuple[Any, ...] | None = None, lend: bool = True) -> None:
        """With an `order`, the owner starts each attempt by drawing it. `lend`: this side draws too."""
        self._client, self._order, self._lend = client, order, lend
        self._overtaken, self._paused = 0, False
        self._held: ExitStack  # Until the attempt ends.
        self._mark: Any = None  # Of the attempt under way.
        self._seen: Any = None  # What tells the owner whether rows have come or gone since that began.
        self._rng: Any = None
        self._readings: dict[ReadPlan, Reading] = {}
        self.started: tuple[Batch, Ids | None]  # As `pipeline.start` returns it.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._mark is not None and (kind is not None or self._lend or self._paused):
            self._end(kind is None)

    @property
    def stored_sampler(self) -> SamplerRecord | None:
        return self._client.options.sampler

    def has_fields(self) -> bool:
        return self._client.has_fields()

    def prepare(self, plan: ReadPlan) -> Reading:
        """The same each time, so that the halves of a read agree even if a field is added between them."""
        if plan not in self._readings:
            with self._client.lock:
                self.has_fields()
                self._readings[plan] = self._client.reader.prepare(plan)
        return self._readings[plan]

    def begin(self) -> tuple[np.random.Generator, Any]:
        if self._mark is not None:
            self._end(True)
        if self._overtaken >= len(_PAUSE_SECONDS):
            raise NotEnoughRows(
                f"this read's rows kept being evicted or given to others, though writers waited up to "
                f"{_PAUSE_SECONDS[-1]} s for it: raise the capacity, or make the view or sampler quicker"
            )
        seconds = _PAUSE_SECONDS[self._overtaken]
        with ExitStack() as held:
            if seconds:  # The owner does not hold up this connection's other threads.
                held.enter_context(self._client.lock)
            batch, (queued, self._mark, self._seen, state) = self._client.call_for_batch(
                "begin", seconds, threading.get_ident(), self._order, self._lend
            )
            self._paused, self._held = seconds > 0, held.pop_all()
        if batch is not None:
            self.started = batch, queued
        if self._lend:
            self._rng = self._rng or np.random.Generator(np.random.PCG64(0))
            set_random_state(self._rng, state)
        return self._rng, None

    def undo(self, mark: Any) -> None:
        self._end(False)

    def _end(self, succeeded: bool) -> None:
        mark, self._mark, self._seen = self._mark, None, None
        with self._held, suppress(StateError):  # If the owner has gone, the next call says so.
            state = random_state(self._rng) if succeeded and self._lend else None
            self._client.call("end", mark, succeeded, state, self._paused)

    def has_changed(self, mark: Any) -> bool:
        """The owner raises `Outdated` itself, in place of an error that new rows may have caused."""
        return False

    def _counting_overtakes(self, call: Callable[..., T], *request: Any) -> T:
        """Attempts would be the wrong count: an epoch makes a new one whenever it has left rows out."""
        try:
            return call(*request)
        except Outdated:
            self._overtaken += 1
            raise

    def _ask(self, name: str, *arguments: Any) -> Any:
        call = "ask" if self._mark is None else "ask_more"
        return self._counting_overtakes(self._client.call, call, self._seen, name, arguments)

    def _ask_for_batch(self, name: str, rng: np.random.Generator | None, *arguments: Any) -> Batch:
        call, state = "fetch" if self._mark is None else "fetch_more", rng and random_state(rng)
        batch, state = self._counting_overtakes(
            self._client.call_for_batch, call, self._seen, name, arguments, state
        )
        if rng is not None:
            set_random_state(rng, state)
        assert batch is not None
        return batch

    def draw(
        self, rule: StartRule, shares: Shares, size: int, replace: bool, beta: float | None,
        plan: ReadPlan, rng: np.random.Generator,
    ) -> Batch:  # fmt: skip
        return self._ask_for_batch("draw", rng, rule, shares, size, replace, beta, plan)

    def read(self, ids: Ids, plan: ReadPlan, rng: np.random.Generator | None) -> Batch:
        return self._ask_for_batch("read", rng if plan.goals else None, ids, plan)

    def id_ends(self) -> list[int]:
        return list(self._ask("id_ends"))

    def totals(self, rule: StartRule, partitions: Sequence[Name | None]) -> list[Totals]:
        return list(self._ask("totals", rule, tuple(partitions)))

    def by_partition(self, rule: StartRule) -> ByPartition:
        return ByPartition(*self._ask("by_partition", rule))

    def stamp(self) -> tuple[int, int]:
        rows, values = self._ask("stamp")
        return rows, values

    def episodes(self, partition: Name | None) -> EpisodeColumns:
        return EpisodeColumns(*self._ask("episodes", partition))

    def starts(self, rule: StartRule, partition: Name | None) -> Ids:
        return np.asarray(self._ask("starts", rule, partition))

    def are_starts(self, rule: StartRule, ids: Ids) -> NDArray[np.bool_]:
        return np.asarray(self._ask("are_starts", rule, ids))

    def oldest(self, rule: StartRule, partition: Name, positions: Ids) -> Ids:
        return np.asarray(self._ask("oldest", rule, partition, positions))

    def ages(self, rule: StartRule, ids: Ids) -> Ids:
        return np.asarray(self._ask("ages", rule, ids))

    def highest(self, rule: StartRule, partition: Name | None, positions: Ids) -> Ids:
        return np.asarray(self._ask("highest", rule, partition, positions))

    def ranks(self, rule: StartRule, partition: Name | None, ids: Ids) -> Ids:
        return np.asarray(self._ask("ranks", rule, partition, ids))

    def in_episode(self, ids: Ids, rule: StartRule, fractions: Floats) -> tuple[Ids, Ids]:
        found, counts = self._ask("in_episode", ids, rule, fractions)
        return found, counts

    def steps(self, ids: Ids, offsets: Ids) -> Ids:
        return np.asarray(self._ask("steps", ids, offsets))

    def places(self, ids: Ids) -> tuple[Ids, Ids]:
        numbers, left = self._ask("places", ids)
        return numbers, left

    def priorities(self, ids: Ids) -> Floats:
        return np.asarray(self._ask("priorities", ids))

    def give(self, ids: Ids, rule: StartRule) -> None:
        self._counting_overtakes(self._client.call, "give", ids, rule)
