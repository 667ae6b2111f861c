"""Hindsight in two halves: fetching goals and steps where the rows are, and relabelling in the caller."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.plans.flags import all_ended, ending_teams, state_columns
from replaydb._engine.plans.plan import Goals, ReadPlan
from replaydb._engine.plans.returns import Attributes
from replaydb._engine.plans.rows import FetchedRows, Ids, TableRows, Values
from replaydb._engine.selection import Selection
from replaydb._kernels.index.links import pick_in_episode
from replaydb._roles import ENDING_ROLES, Roles, flat
from replaydb._values import as_array, conform
from replaydb.batch import Batch, nested
from replaydb.errors import SchemaError
from replaydb.schema import Path, padding_of, value_bytes

GoalFunction = Callable[..., Any]

_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"


class GoalReader:
    def __init__(self, goals: Goals, plan: ReadPlan, selection: Selection) -> None:
        self._achieved, self._desired, self._reward = _checked_columns(goals, selection)
        self._goals, self._selection = goals, selection
        self._info = None if goals.info is None else Selection(selection.layout, (goals.info,), None)
        before, after = plan.steps.reach() if plan.steps else (0, 0)
        self.is_alone = plan.steps is None and plan.returns is None
        self._before, self._after = before, after + (plan.returns.n - 1 if plan.returns else 0)
        needed = [*selection.indexes, self._achieved, *(self._info.indexes if self._info else ())]
        if plan.returns or goals.terminates:
            needed += state_columns(ending_teams(selection.plan))
        self._columns = selection.columns_at(needed)
        self.inputs = [self._achieved, *self._desired, *(self._info.indexes if self._info else ())]

    def fetch(
        self, stored: TableRows, ids: Ids, rng: np.random.Generator
    ) -> tuple[dict[str, Any], Attributes]:
        """Each row's goal, and every step that the rest of the plan may read, with a first axis of rows."""
        goals, sources = self._goals, np.full(len(ids), -1, np.int64)
        chosen = rng.random(len(ids)) < goals.ratio
        if count := np.count_nonzero(chosen):
            fractions = np.ones(count) if goals.strategy == "final" else rng.random(count)
            sources[chosen] = pick_in_episode(
                stored.table, ids[chosen], fractions, goals.strategy == "episode"
            )
        achieved = self._achieved
        goal = stored.gather({achieved: self._columns[achieved]}, sources, True)[achieved]
        step_ids, attributes = ids[:, None], {}
        if not self.is_alone:
            after = int(stored.count_steps(ids, min(self._after + 1, 1 << 62)).max(initial=1))
            earliest = stored.walk(ids, np.array([-self._before], np.int64), False, True)[0][:, 0]
            before = min(self._before, int((ids - earliest).max(initial=0)))  # Steps are rows apart at least.
            step_ids = stored.walk(ids, np.arange(-before, after, dtype=np.int64), False, False)[0]
            attributes = {"step_ids": step_ids, "first": stored.begins(step_ids)}
        steps = {
            str(index): nested(values, step_ids.shape) if isinstance(values, list) else values
            for index, values in stored.gather(self._columns, step_ids, not self.is_alone).items()
        }
        return {"chosen": chosen, "goal": goal, "steps": steps}, attributes

    def step_paddings(self) -> dict[Path, Any]:
        fields = self._selection.schema.fields
        return {("steps", str(index)): padding_of(fields[index]) for index in self._columns}

    def relabel(
        self,
        fetched: dict[str, Any],
        step_ids: Ids | None,
        reward_fn: GoalFunction,
        terminated_fn: GoalFunction | None,
    ) -> tuple[Values, Ids]:
        """The fetched steps end to end, and the positions of those that have been given a goal."""
        values: Values = {
            int(key): list(chain(*steps))
            if isinstance(steps, list)
            else steps.reshape(steps.shape[0] * steps.shape[1], *steps.shape[2:])
            for key, steps in fetched["steps"].items()
        }
        width = 1 if step_ids is None else step_ids.shape[1]
        at = np.flatnonzero(
            fetched["chosen"] if step_ids is None else fetched["chosen"][:, None] & (step_ids >= 0)
        )
        if len(at) == 0:
            return values, at

        def arguments() -> list[Any]:
            """Copies, since a function may work in place."""
            return [
                values[self._achieved][at],
                fetched["goal"][at // width],
                *self._info_at(values, at),
            ]

        def put(index: int, result: Any) -> None:
            if index in values:
                _put(values[index], at, self._selection.schema.names[index], result)

        rewards = reward_fn(*arguments())
        reached = terminated_fn and as_array(terminated_fn(*arguments()), "terminated").astype(bool)
        for index in self._desired:
            put(index, fetched["goal"][at // width])
        put(self._reward, rewards)
        if reached is not None:
            columns = {role: _lone_column(self._selection.plan.roles, role) for role in ENDING_ROLES}
            put(columns["terminated"], reached)
            put(columns["done"], reached)
            put(columns["continues"], ~reached)
            if (factors := values.get(columns["discount"])) is not None:
                kept = np.where(factors[at] == 0, 1, factors[at])  # The factor of a terminal step is lost.
                put(columns["discount"], ~reached)
                factors[at] = factors[at] * kept
            if columns["done"] in values and columns["truncated"] in values:
                done, truncated = values[columns["done"]], values[columns["truncated"]]
                done[at] = np.logical_or(done[at].T, truncated[at].T).T
        return values, at

    def _info_at(self, values: Values, at: Ids) -> list[Any]:
        if self._info is None or self._goals.info is None:
            return []
        own = {
            index: [values[index][i] for i in at] if isinstance(values[index], list) else values[index][at]
            for index in self._info.indexes
        }
        return [Batch(self._info.assemble(own, at.shape), at)[self._goals.info]]

    def as_rows(
        self, values: Values, relabelled: Ids, ids: Ids, step_ids: Ids, first: Any
    ) -> tuple[FetchedRows, FetchedRows, Ids]:
        """The steps for the rest of the plan; the same, with episodes that end where a goal is reached; and
        where the drawn rows are."""
        count, width = step_ids.shape
        starts, real = np.arange(count, dtype=np.int64) * width, step_ids >= 0
        drawn, lowest = starts + (step_ids == ids[:, None]).argmax(axis=1), starts + real.argmax(axis=1)
        lowest, highest = np.repeat(lowest, width), np.repeat(lowest + real.sum(axis=1) - 1, width)
        stops = highest
        if self._goals.terminates:
            ends = relabelled[all_ended(self._selection.plan, values, (count * width,))[relabelled]]
            stops = highest.copy()
            stops[ends] = ends
            stops = np.minimum.accumulate(stops[::-1])[::-1]
        padded = {index: self._with_padding(index, own) for index, own in values.items()}
        first = np.append(first, False)
        return FetchedRows(padded, first, lowest, highest), FetchedRows(padded, first, lowest, stops), drawn

    def _with_padding(self, index: int, values: Any) -> Any:
        if isinstance(values, list):
            return [*values, padding_of(self._selection.schema.fields[index])]
        return np.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)])


def _put(target: NDArray[Any], at: Ids, name: str, result: Any) -> None:
    result = as_array(result, name)
    if result.size == len(at) * target[0].size:
        result = result.reshape(len(at), *target.shape[1:])
    elif result.shape == at.shape:  # One value for all of a row's agents.
        result = np.broadcast_to(result, (*target.shape[:0:-1], len(at))).T
    else:
        raise SchemaError(f"Hindsight needs a {name} for each of {len(at)} rows, not {result.shape}")
    target[at] = conform(result, name, target.shape[1:], target.dtype, many=True)


def _lone_column(roles: Roles, role: str) -> int:
    """The field with that role, unless it is a dict or there is none: then -1."""
    return next((index for index in roles.columns[role] if not roles.agent_of[index]), -1)


def _checked_columns(goals: Goals, selection: Selection) -> tuple[int, list[int], int]:
    """The next observation's achieved goal, both observations' desired goals, and the reward."""
    schema, roles = selection.schema, selection.plan.roles
    index_of = {name: index for index, name in enumerate(schema.names)}
    pairs = [(path[:-1], roles.paths[partner][:-1]) for index, partner in roles.following.items()
             if partner >= 0 and (path := roles.paths[index])[-1] == _DESIRED]  # fmt: skip
    if pairs and (("next_obs",), ("obs",)) not in pairs:
        following, current = map(flat, pairs[0])
    else:
        following, current = "next_obs", "obs"
    # TorchRL has the goals at the root.
    names = [
        f"{head}/{key}".lstrip("/")
        for head, key in ((following, _ACHIEVED), (current, _DESIRED), (following, _DESIRED))
    ]
    reward = _lone_column(roles, "reward")
    found = [*(index_of.get(name, -1) for name in names), reward]
    for name, index in zip([*names, "reward"], found, strict=True):
        if index < 0 or not value_bytes(schema.fields[index]):
            raise SchemaError(
                f"Hindsight needs a field {name!r} of numbers; the buffer has {list(schema.by_name())}"
            )
        if index != reward and schema.fields[index].shape != schema.fields[found[0]].shape:
            raise SchemaError(f"Hindsight needs {name!r} to have the shape of {names[0]!r}")
    if goals.terminates and all(
        _lone_column(roles, role) < 0 for role in ENDING_ROLES if role != "truncated"
    ):
        raise SchemaError("Hindsight's terminated_fn needs a field 'terminated' or 'done' to set")
    return found[0], found[1:3], reward
