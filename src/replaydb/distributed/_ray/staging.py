"""A writer's rows until they are sent. A local engine checks and copies them, as a `Buffer` would."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from replaydb._engine.plans.plan import TO_COPY
from replaydb._engine.source import Floats, Ids
from replaydb.batch import Parts
from replaydb.distributed._ray.frames import take_families
from replaydb.distributed._ray.ids import positions_by_shard
from replaydb.distributed._ray.parcels import End, Lane, Rows
from replaydb.distributed._ray.rows import Checker

# For each shard that the rows go to, so that a call to one carries as much however many there are.
_PARCEL_ROWS, _PARCEL_BYTES = 8192, 8 << 20
_MOST_BYTES = 32 << 20


class Stage:
    """For one set of fields. Lanes are given by their numbers.

    Attributes:
        size: How many rows and ends of episodes wait.
    """

    def __init__(self, checker: Checker) -> None:
        assert checker.plan is not None
        self.checker, self._plan, self.engine = checker, checker.plan, checker.staging_engine()
        self.has_agents = self._plan.completer is not None
        self._row_bytes = 1 + sum(column.size for column in self._plan.columns if column.coder is None)
        self._arena = self.engine.table.arena
        self._calls: list[tuple[Any, Any, Any]] = []  # Ids in the engine, lanes and priorities.
        self._ends: list[tuple[int, int, bool, Any]] = []  # Each begins with how many calls came before it.
        self.spread_over(1)
        self.clear()

    def spread_over(self, shards: int) -> None:
        room = min(_PARCEL_BYTES * shards, _MOST_BYTES)
        self._most = min(_PARCEL_ROWS * shards, max(room // self._row_bytes, 1))

    @property
    def is_full(self) -> bool:
        return self.size >= self._most or self._arena.log_bytes > self._most_bytes

    def clear(self) -> None:
        self._calls, self._ends, self.size = [], [], 0
        self.engine.clear()
        self._most_bytes = self._arena.log_bytes + _MOST_BYTES

    def note(self, ids: int | Ids, count: int, lanes: int | Ids, priorities: float | Floats) -> None:
        """Of rows that the engine has just taken."""
        self._calls.append((ids, lanes, priorities))
        self.size += count

    def end_episode(self, lane: int, gap: bool, attrs: dict[str, Any] | None) -> None:
        self._ends.append((len(self._calls), lane, gap, attrs))
        self.size += 1

    def _by_row(self) -> Iterator[Sequence[Any]]:
        for is_add, calls in itertools.groupby(self._calls, lambda call: type(call[0]) is int):
            if is_add:
                yield list(zip(*calls, strict=True))
            else:
                yield from ([np.full(len(call[0]), values) for values in call] for call in calls)

    def by_shard(
        self, lanes: Sequence[tuple[Lane, int]], first_time: int, is_prioritized: bool
    ) -> dict[int, tuple[Rows | None, list[End]]]:
        """`lanes` has each one's shard. The rows' times count up from `first_time`."""
        found: dict[int, tuple[Rows | None, list[End]]] = {}
        split = {}
        if self._calls:
            ids, lane_of, priorities = map(np.concatenate, zip(*self._by_row(), strict=True))
            split = positions_by_shard(np.array([shard for _, shard in lanes], np.int64)[lane_of])
        for shard, at in split.items():
            fields = Parts.of(self.engine.reader.read(ids[at], TO_COPY, None)).fields
            own = lane_of[at]
            is_used = np.bincount(own) > 0
            rows = Rows(
                fields, take_families(self._plan, fields, own),
                [lanes[lane][0] for lane in np.flatnonzero(is_used).tolist()],
                (is_used.cumsum(dtype=np.int32) - 1)[own], priorities[at] if is_prioritized else None,
                first_time + at,
            )  # fmt: skip
            found[shard] = rows, []
        counts = (1 if type(call[0]) is int else len(call[0]) for call in self._calls)
        rows_before = [0, *itertools.accumulate(counts)] if self._ends else []
        for calls, lane, gap, attrs in self._ends:
            shard, position = lanes[lane][1], rows_before[calls]
            after = int(split[shard].searchsorted(position)) if shard in split else 0
            found.setdefault(shard, (None, []))[1].append(End(after, lanes[lane][0], gap, attrs))
        return found
