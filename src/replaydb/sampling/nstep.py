"""N-step returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.index.links import count_steps, follow
from replaydb._kernels.read.gather import gather_named
from replaydb._kernels.read.returns import discounted_sums, packed_returns
from replaydb._kernels.table.table import Table
from replaydb._store.format.plan import FLAG_NAMES
from replaydb._values import as_count, as_real
from replaydb.errors import SchemaError
from replaydb.sampling.flags import endings, flag_columns, terminated_rows
from replaydb.sampling.selection import Selection
from replaydb.sampling.view import Built, View
from replaydb.schema import current_of

__all__ = ["NStep"]

Ids = NDArray[np.int64]

_STEPS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class NStep(View):
    """`reward` becomes r(t) + gamma·r(t+1) + ... over k ≤ n steps, to the episode's end or its newest row.

    `next_*` and the flags come from the last of those steps. `batch.discount` is gamma^k, or 0 if the episode
    terminated. With flags per agent, each agent stops at its own end, and `discount` is `[batch, agents]`.
    """

    n: int
    gamma: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", as_count(self.n, "n"))
        object.__setattr__(self, "gamma", as_real(self.gamma, "gamma", 1))

    def _check(self, selection: Selection) -> None:
        if NStep not in selection.cache:
            selection.cache[NStep] = _Roles(self, selection)

    def _is_multi_step(self) -> bool:
        return self.n > 1

    def _build(self, table: Table, selection: Selection, ids: Ids, generator: np.random.Generator) -> Built:
        roles: _Roles = selection.cache[NStep]
        if roles.packed_reward is not None:
            reward = selection.layout.columns[roles.packed_reward]
            last_ids, returns, discount = packed_returns(table, reward, ids, self.n, self.gamma)
            values = gather_named(table, roles.current, ids) | gather_named(table, roles.following, last_ids)
            values[roles.packed_reward] = returns
            return Built([values[index] for index in selection.indexes], ids.shape, {"discount": discount})
        if self.n * len(ids) <= _STEPS_AT_ONCE:
            return self._build_from_steps(table, selection, ids, self.n)
        lengths = count_steps(table, ids, self.n)
        groups = _by_length(lengths)
        parts = [
            self._build_from_steps(table, selection, ids[rows], int(lengths[rows[0]])) for rows in groups
        ]
        order = np.argsort(np.concatenate(groups))
        joined = [_joined(columns, order) for columns in zip(*(part.values for part in parts), strict=True)]
        return Built(
            joined, ids.shape, {"discount": _joined([p.attributes["discount"] for p in parts], order)}
        )

    def _build_from_steps(self, table: Table, selection: Selection, ids: Ids, steps: int) -> Built:
        """Reads `steps` rewards for every id, padding those that have fewer."""
        roles: _Roles = selection.cache[NStep]
        step_ids, last_ids, lengths, _ = follow(table, ids, steps, False, False)
        values = gather_named(table, roles.current, ids)
        rewards = gather_named(table, roles.rewards, step_ids, True)
        terminated: NDArray[np.bool_] | None
        if selection.plan.agents:
            lengths, terminated = self._per_agent(table, selection, step_ids, lengths, rewards, values)
        else:
            values |= gather_named(table, roles.following, last_ids)
            terminated = terminated_rows(selection.plan, values)
            values |= {index: self._summed(reward) for index, reward in rewards.items()}
        discount = (self.gamma ** lengths.astype(float)).astype(roles.dtype)
        if terminated is not None:
            discount[terminated] = 0
        return Built([values[index] for index in selection.indexes], ids.shape, {"discount": discount})

    def _summed(self, rewards: NDArray[Any]) -> NDArray[Any]:
        dtype = _sum_dtype(rewards.dtype)
        return discounted_sums(np.ascontiguousarray(rewards, dtype), self.gamma)

    def _per_agent(
        self, table: Table, selection: Selection, step_ids: Ids, lengths: Ids,
        rewards: dict[int, Any], values: dict[int, Any],
    ) -> tuple[Ids, NDArray[np.bool_]]:  # fmt: skip
        """Fills in `values`. Returns each agent's number of steps, and whether it terminated."""
        roles: _Roles = selection.cache[NStep]
        rows, steps = np.arange(len(step_ids)), np.arange(step_ids.shape[1])
        ended, terminated = endings(
            selection.plan, gather_named(table, roles.flags, step_ids, True), step_ids.shape
        )
        ended[rows, lengths - 1] = True
        last = ended.argmax(axis=1)
        terminated = np.take_along_axis(terminated, last[:, None], axis=1)[:, 0]
        own_last_ids = np.take_along_axis(step_ids, last, axis=1)
        counted = steps[:, None] <= last[:, None, :]

        only = roles.only_agent
        common_last_ids = step_ids[rows, lengths - 1] if only is None else own_last_ids[:, only].copy()
        for index in roles.following:
            owner = roles.owner[index]
            last_ids = own_last_ids[:, owner].copy() if isinstance(owner, int) else common_last_ids
            values |= gather_named(table, {index: roles.following[index]}, last_ids)
            for agent in range(last.shape[1]) if owner == _AXIS and only is None else ():
                early = np.flatnonzero(own_last_ids[:, agent] != common_last_ids)
                own = gather_named(table, {index: roles.following[index]}, own_last_ids[early, agent])[index]
                for row, value in zip(early, own, strict=True):
                    if value.shape != values[index][row].shape:
                        raise SchemaError(
                            f"the agents end at different steps, where {selection.schema.names[index]!r} has "
                            "different shapes: sample each with agent=, or store the field as a dict by agent"
                        )
                    values[index][row][agent] = value[agent]
        for index, reward in rewards.items():
            owner = roles.owner[index] if roles.owner[index] is not None else only
            if owner is None:  # One reward for the team: each agent collects it until its own end.
                reward = reward if reward.shape[2:] == (1,) else reward[:, :, None]
            mask = counted[..., owner] if isinstance(owner, int) else counted
            mask = mask.reshape(mask.shape + (1,) * (reward.ndim - mask.ndim))
            values[index] = self._summed(np.where(mask, reward, np.zeros((), reward.dtype)))
        if only is None:
            return last + 1, terminated
        return last[:, only] + 1, terminated[:, only]


_AXIS = "axis"


class _Roles:
    """The step that each selected column is read from, and the agent that it belongs to."""

    def __init__(self, view: NStep, selection: Selection) -> None:
        schema, plan = selection.schema, selection.plan
        columns = selection.layout.columns
        rewards = selection.require(view, "reward")
        if any(schema.fields[index].dtype.kind == "c" for index in rewards):
            raise SchemaError("NStep needs a real 'reward', not a complex one")
        self.dtype = _sum_dtype(schema.fields[rewards[0]].dtype)
        self.flags = {index: columns[index] for index in flag_columns(plan)}
        self.rewards, self.following, self.current = {}, dict(self.flags), {}
        for index in selection.indexes:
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
