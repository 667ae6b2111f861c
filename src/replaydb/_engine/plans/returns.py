"""Reads rows with their n-step returns."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from replaydb._engine.plans.flags import lone_team, states_of
from replaydb._engine.plans.plan import Returns
from replaydb._engine.plans.rows import Ids, RowAccess, Values
from replaydb._engine.plans.sums import Sources, Sums
from replaydb._engine.selection import Selection
from replaydb._kernels.read.returns import packed_returns

Attributes = dict[str, Any]

_STEPS_AT_ONCE = 1 << 16
_CACHED_BYTES = 256 << 10  # Of rows that are still in the cache once their rewards have been summed.


class ReturnsReader:
    def __init__(self, returns: Returns, selection: Selection, indexes: Sequence[int]) -> None:
        self._n, self._gamma = returns.n, returns.gamma
        self._selection, self._sources = selection, Sources(selection, indexes)
        self._sums = Sums(selection, self._sources, returns.gamma)
        self._most_at_once = _CACHED_BYTES // selection.layout.width if self._are_in_records() else -1

    def _are_in_records(self) -> bool:
        layout, read = self._selection.layout, self._sources.current | self._sources.following
        placed = [layout.plan.columns[index] for index in read]
        are_as_stored = all(column is layout.columns[index] for index, column in read.items())
        return are_as_stored and all(not each.in_heap and each.mutable_offset < 0 for each in placed)

    def read(self, stored: RowAccess, ids: Ids) -> tuple[Values, Attributes]:
        """For flat, live ids. The values may be of more columns than were asked for."""
        sources, table = self._sources, stored.table
        if sources.packed_reward is not None and table is not None:
            reward = self._selection.layout.columns[sources.packed_reward]
            at_once = len(ids) <= self._most_at_once and not stored.has_stand_ins
            first, last = (sources.current, sources.following) if at_once else ({}, {})
            values, last_ids, returns, discount, steps = packed_returns(
                table, reward, ids, self._n, self._gamma, sources.stops_at_flags, first, last
            )
            if not at_once:
                values = stored.gather(sources.current, ids) | stored.gather(sources.following, last_ids)
            values[sources.packed_reward] = returns
            return values, {"discount": discount, "steps": steps}
        if self._n * len(ids) <= _STEPS_AT_ONCE:
            return self._read_steps(stored, ids, self._n if len(ids) else 1)
        lengths = stored.count_steps(ids, self._n)
        groups = _by_length(lengths)
        parts = [self._read_steps(stored, ids[rows], int(lengths[rows[0]])) for rows in groups]
        order = np.argsort(np.concatenate(groups))
        return (
            {index: _joined([part[0][index] for part in parts], order) for index in parts[0][0]},
            {name: _joined([part[1][name] for part in parts], order) for name in parts[0][1]},
        )

    def _read_steps(self, stored: RowAccess, ids: Ids, steps: int) -> tuple[Values, Attributes]:
        """Reads `steps` rewards for every id, padding those that have fewer."""
        sources = self._sources
        step_ids, last_ids, lengths, _ = stored.follow(ids, steps, False, False)
        values, rewards = stored.gather(sources.current, ids), stored.gather(sources.rewards, step_ids, True)
        if not sources.ends_with_the_episode:
            return values, self._sums.fill(stored, step_ids, lengths, rewards, values)
        values |= stored.gather(sources.following, last_ids)
        terminated = states_of(lone_team(self._selection.plan), values, ids.shape).terminated()[:, 0]
        values |= {index: self._sums.summed(reward) for index, reward in rewards.items()}
        discount = (self._gamma ** lengths.astype(float)).astype(sources.dtype)
        discount[terminated] = 0
        return values, {"discount": discount, "steps": lengths}


def _by_length(lengths: Ids) -> list[Ids]:
    """Groups of rows, longest first, each small enough to pad to its first row's length."""
    rows, groups = np.argsort(-lengths, kind="stable"), []
    while len(rows):
        count = max(_STEPS_AT_ONCE // int(lengths[rows[0]]), 1)
        groups.append(rows[:count])
        rows = rows[count:]
    return groups


def _joined(parts: Sequence[Any], order: Ids) -> Any:
    if isinstance(parts[0], list):
        items = list(chain(*parts))
        return [items[position] for position in order]
    return np.concatenate(parts)[order]
