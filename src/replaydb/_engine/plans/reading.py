"""A plan that has been fitted to a buffer's fields, ready to be carried out."""

from typing import Any

import numpy as np

from replaydb._engine.plans.goals import GoalFunction, GoalReader
from replaydb._engine.plans.plan import Consecutive, Picks, ReadPlan, ToTheEnd
from replaydb._engine.plans.returns import Attributes, ReturnsReader
from replaydb._engine.plans.rows import Ids, RowAccess, TableRows
from replaydb._engine.plans.steps import ConsecutiveReader, PicksReader, ToTheEndReader, require_steps
from replaydb._engine.selection import Selection
from replaydb._kernels.memory.layout import Layout
from replaydb._kernels.read.gather import gather_named
from replaydb.batch import Batch, Parts
from replaydb.schema import Path

_STEP_READERS: dict[type, Any] = {
    Consecutive: ConsecutiveReader,
    Picks: PicksReader,
    ToTheEnd: ToTheEndReader,
}

Fields = dict[str, Any]


class Reading:
    def __init__(self, layout: Layout, plan: ReadPlan) -> None:
        self.selection = selection = Selection(layout, plan.fields, plan.agent)
        self.rule = plan.rule()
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
        self.flat = None if plan.steps or plan.returns or plan.goals else selection.flat

    def read(
        self, stored: TableRows, ids: Ids, rng: np.random.Generator | None, check: bool
    ) -> tuple[Fields, Attributes | None]:
        """With goals, these are only what `finish` needs. `check`: the ids need not be valid starts."""
        if self.flat is not None:
            return gather_named(stored.table, self.flat, ids), None
        if self._goals is None:
            return self._read(stored, stored, ids, check)
        assert rng is not None
        if check and self.rule.after + self.rule.before:
            require_steps(
                ids, stored.walk(ids, np.array([-self.rule.before, self.rule.after]), False, False)[1]
            )
        return self._goals.fetch(stored, ids, rng)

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
        if step_ids is None:
            fields, attributes = self.selection.assemble(values, parts.ids.shape), None
        else:
            rows = self._goals.as_rows(values, relabelled, parts.ids, step_ids, fetched.first)
            fields, attributes = self._read(*rows, False)
            if attributes and "step_ids" in attributes:
                attributes["step_ids"] = np.append(step_ids, -1)[attributes["step_ids"]]
        return parts.with_view(fields, self.selection.ragged, attributes or {})
