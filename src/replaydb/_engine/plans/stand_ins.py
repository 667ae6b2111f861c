"""Carries out a plan without the values of columns that are held elsewhere, such as on a device.

Such a column is read as its rows' ids plus 1, so that padding is 0, as it is for values. The views move these
*stand-ins* about just as they would the values, and what comes out says which row belongs where.
"""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np

from replaydb._engine.plans.flags import ending_teams, state_columns
from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.plans.rows import Columns, Ids, TableRows, Values
from replaydb._engine.selection import Selection
from replaydb._kernels.index.origins import to_ids
from replaydb._kernels.read.gather import gather_named
from replaydb._kernels.table.table import Table
from replaydb._roles import ENDING_ROLES


class Wanted(NamedTuple):
    """What belongs in place of a stand-in: the column's values at `ids`, with zeros at -1.

    Attributes:
        agents: If given, it broadcasts with the ids, and is an index on each value's first axis.
    """

    column: int
    ids: Ids
    agents: Ids | None


class StandIns:
    def __init__(self, plan: ReadPlan, selection: Selection, of_goals: list[int]) -> None:
        """Columns that the views compute with, such as those `of_goals`, are read in any case."""
        stored, needed = selection.plan, set(of_goals)
        if plan.returns or plan.goals:
            needed |= {*stored.roles.under("reward", *ENDING_ROLES), *state_columns(ending_teams(stored))}
        indexes = sorted(set(plan.elsewhere).intersection(selection.indexes) - needed)
        self._members, self._sliced = selection.members, set(selection.members.sliced(indexes))
        each_to_its_end = plan.returns and stored.teams.end_apart
        # By column: the length of its axis of agents, if the plan may choose along that; or else 0.
        self._agents = {
            index: _shape_of(selection, index)[0]
            if index in self._sliced or (each_to_its_end and stored.teams.owner(index)[1])
            else 0
            for index in indexes
        }
        self._paths = {index: selection.paths[index] for index in indexes}

    def over(self, stored: TableRows) -> TableRows:
        return TableRows(stored.table, self._gather)

    def _gather(self, table: Table, columns: Columns, places: Ids, pad: bool = False) -> Values:
        here = {index: column for index, column in columns.items() if index not in self._agents}
        values = gather_named(table, here, places, pad)
        ids = np.asarray((to_ids(table, places) if table.is_curated else places) + 1)
        for index in columns.keys() - here.keys():
            agents = self._agents[index]
            values[index] = np.repeat(ids[..., None], agents, axis=-1) if agents else ids
        return values

    def found_in(self, fields: dict[Any, Any]) -> Iterator[tuple[dict[Any, Any], Any, Wanted]]:
        """For a finished batch: the dict and the key of each stand-in, and what belongs there."""
        for index, (*parents, key) in self._paths.items():
            holder = reduce(getitem, parents, fields)
            yield holder, key, self._wanted(index, np.asarray(holder[key] - 1))

    def _wanted(self, index: int, ids: Ids) -> Wanted:
        if not self._agents[index]:
            return Wanted(index, ids, None)
        agents: Ids = np.arange(self._agents[index], dtype=np.int64)
        if index in self._sliced:
            agents = agents[self._members.indexes].reshape(-1 if self._members.is_list else ())
        return Wanted(index, ids, agents)


def _shape_of(selection: Selection, index: int) -> Any:
    """As the column is read."""
    form = selection.columns[index].form
    return form.shown.shape if form else selection.schema.fields[index].shape
