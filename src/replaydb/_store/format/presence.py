"""Completes rows from which agents are missing, and notes which agents each row has."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replaydb._agents import NewAgents
from replaydb._names import ACTIONS, ALL_AGENTS, INFOS, OBSERVATIONS
from replaydb._roles import FIELD_ROLES, Roles, flat
from replaydb._store.format.teams import HAS_NEXT, PRESENT, Teams
from replaydb._values import as_dict, as_rows, is_dict
from replaydb.errors import SchemaError
from replaydb.schema import (
    PRESENCE,
    Path,
    Schema,
    Tree,
    default_of,
    has_default,
    is_object,
    is_ragged,
    key_of,
    leaves,
    padding_of,
)

WHOLE = PRESENT | HAS_NEXT


class _Signs(NamedTuple):
    """The dicts that tell whether a row has one agent."""

    all_of: list[Path]
    any_of: list[Path]
    following: list[Path]


def is_list_of_dicts(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(is_dict, value))


def by_key(rows: Sequence[Any]) -> dict[Any, Any]:
    """A list of dicts as a dict of lists, to infer fields from. A key's first value fills its gaps."""
    firsts: dict[Any, Any] = {}
    for row in rows:
        firsts |= {key: value for key, value in row.items() if key not in firsts}
    lists = {key: [row.get(key, first) for row in rows] for key, first in firsts.items()}
    return {key: by_key(values) if is_list_of_dicts(values) else values for key, values in lists.items()}


class Completer:
    def __init__(self, schema: Schema, roles: Roles, teams: Teams) -> None:
        self._schema, self._dicts, self._names = schema, teams.dicts, teams.names
        self._columns = {team.key[0]: team.presence for team in teams.all if team.presence >= 0}
        self._optional = {*self._names, ALL_AGENTS}
        self._blanks = [
            default_of(name, field) if has_default(field) else padding_of(field)
            for name, field in zip(schema.names, schema.fields, strict=True)
        ]
        heads = {head for role in FIELD_ROLES for head in roles.heads[role]}
        self._outcomes = [path for path in self._dicts if path in heads]
        self._following = [
            path
            for path, node in self._dicts.items()
            if path not in heads
            and path[-1].lower().removeprefix("next_") not in INFOS
            and any(index in roles.following for _, index in leaves(node, path))
        ]
        others = (*self._outcomes, *self._following)
        current = [path for path, node in self._dicts.items() if node and path not in others]
        self._actions = [path for path in current if path[-1].lower() in ACTIONS]
        self._observations = self._find_observations(current)[:1]
        self._signs = {name: self._signs_of(name) for name in self._names}

    def _find_observations(self, current: list[Path]) -> list[Path]:
        """By name. Failing that, where actions do not tell who is there, a dict of nothing but agents."""
        named = [path for name in OBSERVATIONS for path in current if path[-1].lower() == name]
        if named or self._actions:
            return named
        return [p for p in current if p[-1].lower() not in INFOS and self._optional >= self._dicts[p].keys()]

    def _signs_of(self, name: str) -> _Signs:
        def having(paths: list[Path]) -> list[Path]:
            return [path for path in paths if name in self._dicts[path]]

        following, actions = having(self._following), having(self._actions)
        is_late = name in self._columns and not np.any(self._blanks[self._columns[name]])
        observations = self._observations if following or is_late else having(self._observations)
        # An agent's last observation is passed on to the next row, in which it no longer acts.
        return _Signs(
            observations + actions, [] if actions else following + having(self._outcomes), following
        )

    def __call__(self, row: Mapping[str, Any], many: bool) -> dict[str, Any]:
        """Rows that are copied from another buffer bring their presences along."""
        row = as_dict(row)
        states = {str(key): state for key, state in row.pop(PRESENCE, {}).items()}
        count = _count(row) if many else None
        given: dict[Path, dict[str, Any]] = {}  # Whether each key is there: a bool, or one for each row.
        new: dict[Path, Any] = {}
        for path, node in self._dicts.items():
            parent = row
            if len(path) > 1 and is_dict(row.get(path[0])):
                parent = row[path[0]] = as_dict(row[path[0]])
            values = parent.get(path[-1])
            if is_dict(values):
                parent[path[-1]], given[path] = self._filled(path, node, values, count, new)
            elif many and is_list_of_dicts(values):
                parent[path[-1]], given[path] = self._from_rows(path, node, values or (), new)
        if new:
            raise self._new_agents(new)
        for name, signs in self._signs.items():
            if name not in states:
                states[name] = _state(name, signs, given)
        lacking = [name for name, state in states.items() if name not in self._columns and _is_partial(state)]
        if lacking:
            raise NewAgents({}, dict.fromkeys(lacking, WHOLE))
        if self._columns:
            row[PRESENCE] = {
                name: states[name] if count is None else np.full(count, states[name], np.uint8)
                for name in self._columns
            }
        return row

    def _new_agents(self, new: dict[Path, Any]) -> SchemaError:
        telling = (*self._outcomes, *self._following, *self._actions)
        late = {path[-1]: 0 for path in new if path[:-1] in telling and path[-1] not in self._optional}
        for path in new:
            if path[-1] not in self._optional and (path[-1] not in late or path[-1].startswith("__")):
                return SchemaError(
                    f"unknown field {flat(path)!r}. The first row fixed the fields, and a new agent needs an "
                    f"action, a reward or a flag. The agents so far are {self._names}"
                )
        return NewAgents(new, late)

    def _filled(
        self, path: Path, node: Tree, values: Any, count: int | None, new: dict[Path, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        own = {key if type(key) is str else key_of(key, path): value for key, value in values.items()}
        if len(own) < len(values.keys()):
            raise SchemaError(f"field {flat(path)!r} has a key both as an int and as a str")
        given = dict.fromkeys(own, True)
        if own.keys() != node.keys():
            for key in [key for key in own if key not in node]:
                if not _is_empty(value := own.pop(key)):
                    new[(*path, key)] = value
            for key in node:
                if key not in own and key in self._optional:
                    own[key] = self._blank(node[key], count)
        return own, given

    def _blank(self, child: int | Tree, count: int | None) -> Any:
        if isinstance(child, dict):
            return {key: self._blank(own, count) for key, own in child.items()}
        field, blank = self._schema.fields[child], self._blanks[child]
        if count is None:
            return blank
        if is_object(field) or is_ragged(field):
            return [blank] * count
        return np.broadcast_to(blank, (count, *blank.shape))

    def _from_rows(
        self, path: Path, node: Tree, rows: Sequence[Any], new: dict[Path, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        found: dict[Path, Any] = {}
        filled = [self._filled(path, node, row, None, found) for row in rows]
        if found:
            examples = {key_of(key, path): values for key, values in by_key(rows).items()}
            new |= {own: examples[own[-1]] for own in found}
        given = {key: np.array([key in keys for _, keys in filled]) for key in node}
        return _stacked(path, node, [own for own, _ in filled]), given


def _stacked(path: Path, child: int | Tree, items: list[Any]) -> Any:
    if not isinstance(child, dict):
        return items
    rows = [{str(key): value for key, value in item.items()} if is_dict(item) else None for item in items]
    if any(row is None or row.keys() != child.keys() for row in rows):
        raise SchemaError(f"field {flat(path)!r} must be a dict with keys {list(child)} in every row")
    return {key: _stacked((*path, key), own, [row[key] for row in rows if row]) for key, own in child.items()}


def _state(name: str, signs: _Signs, given: dict[Path, dict[str, Any]]) -> Any:
    """A dict that is left out altogether says nothing: it has defaults, or the row is refused."""

    def found(paths: list[Path]) -> list[Any]:
        return [given[path].get(name, False) for path in paths if path in given]

    present: Any = True
    for each in found(signs.all_of):
        present = present & each
    if others := found(signs.any_of):
        present = present & (sum(others) > 0)
    following = found(signs.following)
    return present * PRESENT + (sum(following) == len(following) if following else present) * HAS_NEXT


def _is_partial(state: Any) -> bool:
    return state != WHOLE if type(state) is int else bool(np.any(np.not_equal(state, WHOLE)))


def _is_empty(value: Any) -> bool:
    return is_dict(value) and all(_is_empty(child) for _, child in value.items())


def _count(row: Mapping[Any, Any]) -> int:
    """How many rows an `extend` has; 0 if nothing tells."""
    for name, value in row.items():
        if count := _count(value) if is_dict(value) else len(as_rows(value, str(name))):
            return count
    return 0
