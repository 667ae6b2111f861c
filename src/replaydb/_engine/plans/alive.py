"""Tells which agents are alive at each row."""

from typing import Any

import numpy as np

from replaydb._engine.members import Members
from replaydb._engine.plans.flags import all_ended, ending_teams, state_columns, states_of
from replaydb._engine.plans.rows import Flags, Ids, TableRows
from replaydb._engine.selection import Selection
from replaydb._store.format.teams import Team

_PREVIOUS = np.array([-1], np.int64)


class AliveReader:
    """An agent is alive up to the step at which it ends. If its flag is still raised in the next row, that
    is a placeholder; and if not, it has respawned."""

    def __init__(self, selection: Selection, of_field: bool = False) -> None:
        self._selection, self._plan, self._members = selection, selection.plan, selection.members
        if of_field:
            self._members = Members(self._plan, None, self._plan.teams.owner(selection.indexes[0])[0])
        self._columns = selection.columns_at(state_columns(ending_teams(self._plan)))
        fields, teams = selection.schema.fields, self._plan.teams
        self._boundaries = selection.layout.boundaries if teams.end_apart else None
        self._may_lack = teams.has_presence or any(
            fields[index].mutable or None in fields[index].shape for index in self._columns if teams.end_apart
        )
        self._sized_by = selection.columns_at(self._members.sized_by)

    def read(self, stored: TableRows, ids: Ids, padded: bool) -> Any:
        """For ids of any shape. With `padded`, some may be -1."""
        members = self._members
        if self._sized_by:
            values = next(iter(stored.gather(self._sized_by, ids, True).values()))
            sizes = np.array([len(value) for value in values], np.int64).reshape(*ids.shape, 1)
            alive = np.array(members.indexes, np.int64) < sizes
            return alive if members.has_axis else alive[..., 0]
        were_apart = self._boundaries is not None and self._boundaries.were_apart
        if not (members.teams and (self._may_lack or were_apart)):
            alive = np.ones(ids.shape + members.shape, bool)
            if padded:
                alive[ids < 0] = False
            return alive
        flat = ids.reshape(-1)
        alive_by_team, present = self._by_team(stored, flat)
        return members.shaped(members.joined(alive_by_team), members.joined(present), ids.shape)

    def _by_team(self, stored: TableRows, ids: Ids) -> tuple[list[Flags], list[Flags]]:
        values, members = stored.gather(self._columns, ids, True), self._members
        states = [states_of(team, values, ids.shape, members.least_of(team)) for team in members.teams]
        present = [each.present & (ids >= 0)[:, None] for each in states]
        ended = [each.ended() & own & ~each.begins() for each, own in zip(states, present, strict=True)]
        at = np.flatnonzero(np.logical_or.reduce([each.any(axis=1) for each in ended]))
        if not len(at):
            return present, present
        earlier = stored.walk(ids[at], _PREVIOUS, False, False)[0][:, 0]
        before = stored.gather(self._columns, earlier, True)
        lost = np.flatnonzero((earlier < 0) & ~stored.begins(ids[at]))
        alive = [each.copy() for each in present]
        for team, own, own_ended in zip(members.teams, alive, ended, strict=True):
            was = states_of(team, before, at.shape, own.shape[1])
            had_ended = (was.ended() & was.present)[:, : own.shape[1]] & (earlier >= 0)[:, None]
            if len(lost) and team.presence < 0:
                had_ended[lost] = self._look_like_placeholders(stored, team, ids[at[lost]], own.shape[1])
            own[at] &= ~(own_ended[at] & had_ended)
        return alive, present

    def _look_like_placeholders(self, stored: TableRows, team: Team, ids: Ids, width: int) -> Flags:
        """For rows whose step before has gone: a placeholder's next values are the same as its values.

        Without any, an end that all share is taken for a real one.
        """
        teams = self._plan.teams
        pairs = [pair for pair in self._plan.roles.pairs if teams.owner(pair[1])[0] is team]
        if not pairs:
            ended = all_ended(self._plan, stored.gather(self._columns, ids), ids.shape)
            return np.repeat(~ended[:, None], width, axis=1) & (not teams.has_presence)
        same = np.ones((len(ids), width), bool)
        for pair in pairs:
            values = stored.gather(self._selection.columns_at(pair), ids)
            same &= _are_same(values[pair[0]], values[pair[1]], width, teams.owner(pair[1])[1])
        return same


def _are_same(values: Any, following: Any, width: int, has_axis: bool) -> Flags:
    """As `[rows, width]`. NaN equals NaN."""
    same = np.zeros((len(values), width), bool)
    if isinstance(values, list) or isinstance(following, list):
        for row, a, b in zip(same, values, following, strict=True):
            row[:] = _are_same(np.asarray(a)[None], np.asarray(b)[None], width, has_axis)[0]
    elif values.shape == following.shape and values.size:
        equal = (values == following) | ((values != values) & (following != following))
        equal = equal.reshape(len(values), values.shape[1] if has_axis else 1, -1).all(axis=2)
        same[:, : equal.shape[1] if has_axis else width] = equal[:, :width]
    return same
