"""Reads rows with their n-step returns."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.plans.flags import endings, flag_columns
from replaydb._engine.plans.plan import Returns
from replaydb._engine.plans.rows import Ids, RowAccess, Values
from replaydb._engine.selection import Selection
from replaydb._kernels.read.gather import gather_named
from replaydb._kernels.read.returns import discounted_sums, packed_returns
from replaydb._store.format.plan import FLAG_NAMES
from replaydb.errors import SchemaError
from replaydb.schema import current_of

Attributes = dict[str, Any]

_STEPS_AT_ONCE = 1 << 16


class ReturnsReader:
    def __init__(self, returns: Returns, selection: Selection, indexes: Sequence[int]) -> None:
        self._n, self._gamma = returns.n, returns.gamma
        self._selection, self._sources = selection, _Sources(selection, indexes)

    def read(self, stored: RowAccess, ids: Ids) -> tuple[Values, Attributes]:
        """For flat, live ids. The values may be of more columns than were asked for."""
        sources, table = self._sources, stored.table
        if sources.packed_reward is not None and table is not None:
            reward = self._selection.layout.columns[sources.packed_reward]
            last_ids, returns, discount, steps = packed_returns(table, reward, ids, self._n, self._gamma)
            values = gather_named(table, sources.current, ids)
            values |= gather_named(table, sources.following, last_ids)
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
        sources, plan = self._sources, self._selection.plan
        step_ids, last_ids, lengths, _ = stored.follow(ids, steps, False, False)
        values, rewards = stored.gather(sources.current, ids), stored.gather(sources.rewards, step_ids, True)
        if plan.agents:
            lengths, terminated = self._per_agent(stored, step_ids, lengths, rewards, values)
        else:
            values |= stored.gather(sources.following, last_ids)
            terminated = endings(plan, values, ids.shape)[1][:, 0]
            values |= {index: self._summed(reward) for index, reward in rewards.items()}
        discount = (self._gamma ** lengths.astype(float)).astype(sources.dtype)
        discount[terminated] = 0
        return values, {"discount": discount, "steps": lengths}

    def _summed(self, rewards: NDArray[Any]) -> NDArray[Any]:
        dtype = _sum_dtype(rewards.dtype)
        return discounted_sums(np.ascontiguousarray(rewards, dtype), self._gamma)

    def _per_agent(
        self, stored: RowAccess, step_ids: Ids, lengths: Ids, rewards: Values, values: Values
    ) -> tuple[Ids, NDArray[np.bool_]]:
        """Fills in `values`. Returns each agent's number of steps, and whether it terminated."""
        sources, selection = self._sources, self._selection
        rows, steps = np.arange(len(step_ids)), np.arange(step_ids.shape[1])
        ended, terminated = endings(
            selection.plan, stored.gather(sources.flags, step_ids, True), step_ids.shape
        )
        ended[rows, lengths - 1] = True
        last = ended.argmax(axis=1)
        terminated = np.take_along_axis(terminated, last[:, None], axis=1)[:, 0]
        own_last_ids = np.take_along_axis(step_ids, last, axis=1)
        counted = steps[:, None] <= last[:, None, :]

        only = sources.only_agent
        common_last_ids = step_ids[rows, lengths - 1] if only is None else own_last_ids[:, only].copy()
        for index in sources.following:
            owner = sources.owner[index]
            last_ids = own_last_ids[:, owner].copy() if isinstance(owner, int) else common_last_ids
            values |= stored.gather({index: sources.following[index]}, last_ids)
            for agent in range(last.shape[1]) if owner == _AXIS and only is None else ():
                early = np.flatnonzero(own_last_ids[:, agent] != common_last_ids)
                own = stored.gather({index: sources.following[index]}, own_last_ids[early, agent])[index]
                for row, value in zip(early, own, strict=True):
                    if value.shape != values[index][row].shape:
                        raise SchemaError(
                            f"the agents end at different steps, where {selection.schema.names[index]!r} has "
                            "different shapes: sample each with agent=, or store the field as a dict by agent"
                        )
                    values[index][row][agent] = value[agent]
        for index, reward in rewards.items():
            owner = sources.owner[index] if sources.owner[index] is not None else only
            if owner is None:  # One reward for the team: each agent collects it until its own end.
                reward = reward if reward.shape[2:] == (1,) else reward[:, :, None]
            mask = counted[..., owner] if isinstance(owner, int) else counted
            mask = mask.reshape(mask.shape + (1,) * (reward.ndim - mask.ndim))
            values[index] = self._summed(np.where(mask, reward, np.zeros((), reward.dtype)))
        if only is None:
            return last + 1, terminated
        return last[:, only] + 1, terminated[:, only]


_AXIS = "axis"


class _Sources:
    """The step that each column is read from, and the agent that it belongs to."""

    def __init__(self, selection: Selection, indexes: Sequence[int]) -> None:
        schema, plan = selection.schema, selection.plan
        columns = selection.layout.columns
        rewards = selection.require("NStep", "reward")
        if any(schema.fields[index].dtype.kind == "c" for index in rewards):
            raise SchemaError("NStep needs a real 'reward', not a complex one")
        self.dtype = _sum_dtype(schema.fields[rewards[0]].dtype)
        self.flags = {index: columns[index] for index in flag_columns(plan)}
        self.rewards, self.following, self.current = {}, dict(self.flags), {}
        for index in indexes:
            if index in rewards:
                self.rewards[index] = columns[index]
            elif current_of(schema.paths[index]) or schema.paths[index][0] in FLAG_NAMES:
                self.following[index] = columns[index]
            else:
                self.current[index] = columns[index]

        # The usual case has a kernel of its own.
        used = [plan.columns[index] for index in (*rewards, *self.flags)]
        is_packed = not plan.agents and all(not c.in_heap and c.mutable_offset < 0 for c in used)
        is_float = len(rewards) == 1 and used[0].shape == () and used[0].dtype in (np.float32, np.float64)
        self.packed_reward = rewards[0] if is_packed and is_float else None

        # An agent's position among the flags; _AXIS for a field with all of them; None for one of no agent.
        self.owner: dict[int, int | str | None] = {}
        by_position = plan.agents == [(str(i),) for i in range(len(plan.agents))] and all(
            len(schema.paths[index]) == 1 for index in self.flags
        )
        for index in self.following | self.rewards:
            field, keys = schema.fields[index], schema.paths[index][1:]
            named = (i for i, agent in enumerate(plan.agents) if keys[: len(agent)] == agent)
            has_axis = by_position and field.shape and field.shape[0] == len(plan.agents)
            self.owner[index] = None if field.shared else _AXIS if has_axis else next(named, None)
        self.only_agent: int | None = None
        if isinstance(selection.agent, int) and by_position and plan.agents:
            if not -len(plan.agents) <= selection.agent < len(plan.agents):
                raise SchemaError(f"unknown agent {selection.agent}: the flags are for {len(plan.agents)}")
            self.only_agent = selection.agent % len(plan.agents)
        elif (selection.agent,) in plan.agents:
            self.only_agent = plan.agents.index((str(selection.agent),))


def _sum_dtype(dtype: np.dtype[Any]) -> str:
    return "float64" if dtype.kind == "f" and dtype.itemsize > 4 else "float32"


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
