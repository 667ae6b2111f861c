"""Reads the flags and presences of a team's members."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.plans.rows import Flags, Ids, Values
from replaydb._kernels.read.gather import gather_named
from replaydb._kernels.read.returns import terminations
from replaydb._kernels.table.table import Table
from replaydb._store.format.plan import Plan
from replaydb._store.format.teams import FIRST_FLAG, PRESENT, TRUNCATED_FLAG, Team

Lead = tuple[int, ...]

_ENDING_KINDS = (1 << FIRST_FLAG) - 1
_TERMINATES = np.array(terminations() * 2, bool)


class States(NamedTuple):
    """Each is `[*lead, members]`. A team whose size varies is as wide as its largest row."""

    raised: NDArray[np.uint8]
    present: Flags

    def ended(self) -> Flags:
        found: Flags = self.raised & _ENDING_KINDS != 0
        return found

    def terminated(self) -> Flags:
        return _TERMINATES.take(self.raised)

    def begins(self) -> Flags:
        return self.raised > _ENDING_KINDS


def lone_team(plan: Plan) -> Team:
    """Stands for the whole row, where agents cannot end apart."""
    return Team((), flags=plan.teams.row_flags)


def ending_teams(plan: Plan) -> list[Team]:
    return plan.teams.all if plan.teams.end_apart else [lone_team(plan)]


def state_columns(teams: Iterable[Team]) -> list[int]:
    found = {column for team in teams for column in (team.presence, *(flag.column for flag in team.flags))}
    return sorted(found - {-1})


def may_hide_endings(plan: Plan) -> bool:
    """Whether rows may have been recorded under other roles, by which their flags ended no episode."""
    if plan.roles.has_released_flags():
        return False
    return not any(plan.schema.fields[index].mutable for index in state_columns(ending_teams(plan)))


def endings_at(table: Table, places: Ids) -> tuple[Flags, Flags]:
    """`endings` of stored rows."""
    layout = table.layout
    assert layout is not None
    columns = {index: layout.columns[index] for index in state_columns(ending_teams(layout.plan))}
    return endings(layout.plan, gather_named(table, columns, places), places.shape)


def dense(items: list[NDArray[Any]], lead: Lead, least: int = 0) -> tuple[NDArray[Any], Ids]:
    """Ragged values as one zero-padded array, and the length of each one's first axis."""
    shapes = np.array([item.shape for item in items], np.int64).reshape(len(items), -1 if items else 1)
    longest = shapes.max(axis=0, initial=0)
    longest[0] = max(longest[0], least)
    padded = np.zeros((len(items), *longest), items[0].dtype if items else bool)
    if items and (shapes[:, 1:] == longest[1:]).all():
        padded[np.arange(longest[0], dtype=np.int64) < shapes[:, :1]] = np.concatenate(items)
    else:
        for row, item in zip(padded, items, strict=True):
            row[tuple(map(slice, item.shape))] = item
    return padded.reshape(*lead, *longest), shapes[:, 0].reshape(lead)


def by_member(value: Any, elements: int, lead: Lead, width: int) -> tuple[NDArray[Any], Any]:
    """A flag's elements as `[*lead, width]`, and which of them exist."""
    if isinstance(value, list):
        value, lengths = dense(value, lead, width)
        return value.reshape(*lead, width), np.arange(width, dtype=np.int64) < lengths[..., None]
    value = value.reshape(*lead, elements)
    if elements == width:
        return value, True
    padded = np.pad(value, [(0, 0)] * len(lead) + [(0, width - elements)])
    return padded, np.arange(width, dtype=np.int64) < elements


def width_of(team: Team, values: Values) -> int:
    if team.size is not None:
        return team.size
    lengths = (len(item) for flag in team.flags if flag.elements < 0 for item in values[flag.column])
    return max(max(lengths, default=0), *(flag.elements for flag in team.flags if flag.by_member))


def states_of(team: Team, values: Values, lead: Lead, least: int = 0) -> States:
    """From the values of its `state_columns`."""
    width = max(width_of(team, values), least)
    raised, present = np.zeros((*lead, width), np.uint8), np.full((*lead, width), team.size is not None)
    for flag in team.flags:
        if flag.by_member:
            own, exists = by_member(values[flag.column], flag.elements, lead, width)
            present |= exists
        else:
            own, exists = values[flag.column].reshape(*lead, flag.elements)[..., :1], True
        if flag.negated:
            own = (own == 0) & exists
        elif own.dtype.kind != "b":
            own = (own != 0) & (own == own)
        raised |= own.astype(np.uint8) << flag.kind
    if team.presence >= 0:
        present &= (values[team.presence] & PRESENT != 0).reshape(*lead, 1)
    return States(raised, present)


def endings(plan: Plan, values: Values, lead: Lead) -> tuple[Flags, Flags]:
    """Whether each row's flags terminate its episode, and whether they truncate it. Both may hold."""
    each = [states_of(team, values, lead) for team in ending_teams(plan)]
    raised, present = (np.concatenate(parts, axis=-1) for parts in zip(*each, strict=True))
    agents, row = States(raised, present), states_of(lone_team(plan), values, lead)

    def of_all(flags: Flags) -> Any:
        return (flags | ~present).all(axis=-1) & present.any(axis=-1)

    own_kinds = np.bitwise_or.reduce(raised * present, axis=-1) & (_ENDING_KINDS & ~plan.teams.row_kinds)
    ended = row.ended()[..., 0] | (of_all(agents.ended()) & (own_kinds != 0))
    terminal = ended & (of_all(agents.terminated()) | (row.terminated()[..., 0] & bool(plan.teams.row_kinds)))
    return terminal, ended & (~terminal | of_all(raised & 1 << TRUNCATED_FLAG != 0))


def all_ended(plan: Plan, values: Values, lead: Lead) -> Flags:
    terminal, truncated = endings(plan, values, lead)
    return terminal | truncated
