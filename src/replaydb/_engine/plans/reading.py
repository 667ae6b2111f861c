"""A plan that has been fitted to a buffer's fields, ready to be carried out."""

from itertools import chain
from typing import Any

import numpy as np

from replaydb._engine.plans.alive import AliveReader
from replaydb._engine.plans.goals import GoalFunction, GoalReader
from replaydb._engine.plans.pictures import picture_columns
from replaydb._engine.plans.plan import Consecutive, Picks, ReadPlan, ToTheEnd
from replaydb._engine.plans.returns import Attributes, ReturnsReader
from replaydb._engine.plans.rows import Ids, RowAccess, TableRows
from replaydb._engine.plans.stand_ins import StandIns
from replaydb._engine.plans.steps import ConsecutiveReader, PicksReader, ToTheEndReader, require_steps
from replaydb._engine.selection import Selection
from replaydb._kernels.memory.layout import Layout
from replaydb._kernels.read.gather import gather_named
from replaydb._store.format.plan import Plan
from replaydb._warnings import warn
from replaydb.batch import Batch, Parts, nested
from replaydb.schema import Path

_STEP_READERS: dict[type, Any] = {
    Consecutive: ConsecutiveReader,
    Picks: PicksReader,
    ToTheEnd: ToTheEndReader,
}

Fields = dict[str, Any]


class Reading:
    def __init__(self, layout: Layout, plan: ReadPlan) -> None:
        self.selection = selection = Selection(
            layout, plan.fields, plan.agent, plan.with_presence, picture_columns(layout, plan)
        )
        self.rule = plan.rule()
        if present := selection.members.start_bits():
            self.rule = self.rule._replace(present=present)
        self.even_rule = self.rule.evenly()
        self.is_multi_step = bool(
            plan.goals or (plan.returns and plan.returns.n > 1) or (plan.steps and any(plan.steps.reach()))
        )
        self._goals = None if plan.goals is None else GoalReader(plan.goals, plan, selection)
        self._steps: ConsecutiveReader | PicksReader | ToTheEndReader | None = None
        self._returns = None
        if plan.steps is not None:
            self._steps = _STEP_READERS[type(plan.steps)](plan.steps, selection, plan.returns)
        elif plan.returns is not None:
            self._returns = ReturnsReader(plan.returns, selection, selection.indexes)
        teams = layout.plan.teams
        has_agents = plan.agent is not None or teams.end_apart or teams.names
        self._alive = (
            AliveReader(selection, plan.alive_of_field) if has_agents and selection.indexes else None
        )
        self.stand_ins = (
            StandIns(plan, selection, self._goals.inputs if self._goals else []) if plan.elsewhere else None
        )
        self._plain = None if plan.steps or plan.returns or plan.goals or plan.elsewhere else selection.flat
        self.flat = None if self._alive else self._plain
        if self.is_multi_step or plan.returns:
            warn_of_doubts(layout.plan)

    def read(
        self, stored: TableRows, ids: Ids, rng: np.random.Generator | None, check: bool
    ) -> tuple[Fields, Attributes | None]:
        """With goals, these are only what `finish` needs. `check`: the ids need not be valid starts."""
        if self.flat is not None:
            return gather_named(stored.table, self.flat, ids), None
        rows = stored if self.stand_ins is None else self.stand_ins.over(stored)
        if self._goals is None:
            if self._plain is not None:
                fields, attributes = gather_named(stored.table, self._plain, ids), None
            else:
                fields, attributes = self._read(rows, rows, ids, check)
            return fields, attributes if self._alive is None else self._with_alive(stored, ids, attributes)
        assert rng is not None
        if check and self.rule.after + self.rule.before:
            require_steps(
                ids,
                stored.walk(ids, np.array([-self.rule.before, self.rule.after], np.int64), False, False)[1],
            )
        fields, attributes = self._goals.fetch(rows, ids, rng)
        return fields, attributes if self._alive is None else self._with_alive(stored, ids, attributes)

    def _with_alive(self, stored: TableRows, ids: Ids, attributes: Attributes | None) -> Attributes:
        assert self._alive is not None
        attributes = attributes or {}
        attributes["alive"] = self._alive.read(
            stored, attributes.get("step_ids", ids), "step_ids" in attributes
        )
        return attributes

    def _read(
        self, stored: RowAccess, for_values: RowAccess, ids: Ids, check: bool
    ) -> tuple[Fields, Attributes | None]:
        selection = self.selection
        if self._steps is not None:
            values, lead, attributes = self._steps.read(stored, for_values, ids, check)
            return selection.assemble(values, lead), attributes
        if self._returns is not None:
            values, attributes = self._returns.read(for_values, ids)
            return selection.assemble(values, ids.shape), attributes
        return selection.assemble(stored.gather(selection.columns, ids), ids.shape), None

    def step_paddings(self) -> dict[Path, Any]:
        """For whole episodes or goals: the fields of `read` with a step axis, and what pads their lists."""
        return self.selection.paddings() if self._goals is None else self._goals.step_paddings()

    def finish(self, fetched: Batch, reward_fn: GoalFunction, terminated_fn: GoalFunction | None) -> Batch:
        """Relabels what was read for a plan with goals, and carries out the rest of the plan on that."""
        assert self._goals is not None
        parts, step_ids = Parts.of(fetched), fetched.step_ids
        values, relabelled = self._goals.relabel(parts.fields, step_ids, reward_fn, terminated_fn)
        attributes: Attributes = {}
        alive = fetched.alive
        if step_ids is None:
            fields = self.selection.assemble(values, parts.ids.shape)
        else:
            rows = self._goals.as_rows(values, relabelled, parts.ids, step_ids, fetched.first)
            fields, found = self._read(*rows, False)
            attributes = found or {}
            at = attributes.get("step_ids", rows[2])
            alive = None if alive is None else _at_positions(alive, at)
            if "step_ids" in attributes:
                attributes["step_ids"] = np.append(step_ids, -1)[at]
        if alive is not None:
            attributes["alive"] = alive
        return parts.with_view(fields, self.selection.ragged, attributes)


def _at_positions(steps: Any, at: Ids) -> Any:
    """From `[rows, steps, ...]`, at positions in its steps laid end to end. -1 gives false."""
    if isinstance(steps, list):
        items = [*chain(*steps), np.zeros(0, bool)]
        return nested([items[position] for position in at.flat], at.shape)
    flat = steps.reshape(steps.shape[0] * steps.shape[1], *steps.shape[2:])
    return np.concatenate([flat, np.zeros((1, *flat.shape[1:]), bool)])[at]


def warn_of_doubts(plan: Plan) -> None:
    if plan.warned_of_doubts or not (doubts := plan.roles.doubts()):
        return
    plan.warned_of_doubts = True
    name, role = next(iter(doubts.items()))
    meaning = "is 0 at a terminal step" if role == "continues" else "is each step's discount factor"
    warn(
        f"views of several steps ignore the field {name!r}, since its meaning varies between libraries. "
        f'If it {meaning}, pass roles={{"{role}": "{name}"}} to the buffer; if not, roles={{"{role}": None}}'
    )
