"""Finds the agents among a buffer's fields, and the flags that end their steps."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from replaydb._names import ACTIONS, ALL_AGENTS, OBSERVATIONS, without_next
from replaydb._roles import ENDING_ROLES, Roles, flat
from replaydb.schema import PRESENCE, Path, Schema, Tree, has_default, is_ragged, path_of, plain_key

# `done` counts as termination only where no other flag speaks of that. These mirror layout.pxd.
TERMINATED_FLAG, TRUNCATED_FLAG, DONE_FLAG, DONE_ALONE, FIRST_FLAG = range(5)
# The bits of an agent's presence: it is in the row, and the row has its next values.
PRESENT, HAS_NEXT = 1, 2

_KINDS = {
    "terminated": TERMINATED_FLAG, "truncated": TRUNCATED_FLAG, "done": DONE_FLAG,
    "continues": TERMINATED_FLAG, "discount": TERMINATED_FLAG, "first": FIRST_FLAG,
}  # fmt: skip


class Flag(NamedTuple):
    """A flag field. An element is raised if its bits under `mask` are between 1 and `largest`."""

    column: int
    kind: int
    size: int  # Of one element.
    elements: int  # -1 if that varies by row.
    mask: int
    largest: int  # Above it are the NaNs.
    negated: bool  # It is raised if those bits are 0 instead.
    by_member: bool = False  # It has an element for each member of a team.


@dataclass(eq=False)
class Team:
    """One agent with a key of its own, or several along an axis.

    Attributes:
        key: () for agents that are told apart by their position alone.
        size: None if it varies by row.
        flags: Its own, and those of the whole row.
        presence: The column that says whether a row has it; -1 if every row has.
    """

    key: Path
    size: int | None = 1
    has_axis: bool = False
    flags: list[Flag] = field(default_factory=list)
    presence: int = -1


def dicts_in(tree: Tree) -> Iterator[tuple[Path, Tree]]:
    """Those whose keys could be agents: at the root, and right under `next`."""
    for key, child in tree.items():
        if isinstance(child, dict) and key.lower() == "next" and any(own in tree for own in child):
            yield from (((key, name), own) for name, own in child.items() if isinstance(own, dict))
        elif isinstance(child, dict) and key != PRESENCE:
            yield (key,), child


class Teams:
    """
    Attributes:
        names: The keys that stand for agents in dicts. A row may leave them out.
        dicts: The dicts that have such keys.
        all: Every team, in the order of a batch's agent axis.
        row_flags: Those that end the episode for everyone.
        row_kinds: A bit for each kind of flag of which the environment has one beside the agents'.
        first_flags: Those that begin an episode for everyone.
        end_apart: Whether one agent can end, or go missing, while others go on.
    """

    def __init__(self, schema: Schema, roles: Roles, added: Collection[int] = ()) -> None:
        """`added` are the columns that came after the first row."""
        self._schema, self._roles = schema, roles
        self.row_flags: list[Flag] = []
        self.first_flags: list[Flag] = []
        self.row_kinds = 0
        self._by_key: dict[Path, Team] = {}
        for key, flag in self._flags(*ENDING_ROLES):
            if key == (ALL_AGENTS,) or (not key and flag.elements == 1):
                if flag.elements > 0:
                    self.row_flags.append(flag)
                    self.row_kinds |= bool(key or roles.groups) << flag.kind
            else:
                self._by_key.setdefault(key, Team(key)).flags.append(flag._replace(by_member=True))
        has_own_flags = bool(self._by_key)
        order = [key for key, team in self._by_key.items() if team.flags[0].column not in added]
        self.names = self._find_names()
        self.dicts = self._find_dicts()
        for key in [(name,) for name in self.names] + [path_of(group) for group in roles.groups]:
            if not any(own[: len(key)] == key for own in self._by_key):
                self._by_key[key] = Team(key)
        self._owners = [self._owner_of(index) for index in range(len(schema.fields))]
        first_columns = {team: len(schema.fields) for team in self._by_key.values()}
        for index, team in reversed(list(enumerate(self._owners))):
            if team:
                first_columns[team] = index
        self._by_age = sorted(self._by_key.values(), key=first_columns.__getitem__)
        self.all = list(dict.fromkeys([*(self._by_key[key] for key in order), *self._by_age]))
        self._complete_teams()
        self.has_presence = any(team.presence >= 0 for team in self.all)
        self.end_apart = has_own_flags or self.has_presence or bool(self.names and self.row_kinds)

    def agent_keys(self) -> list[Any]:
        """The agents that have keys in dicts, as their user wrote them, in the order of `all`."""
        names = {name: plain_key(name) for name in self.names}
        return list(
            dict.fromkeys(names[team.key[0]] for team in self.all if team.key and team.key[0] in names)
        )

    def keyed_fields(self) -> set[str]:
        """The flat names of those that a row leaves out when it lacks an agent."""
        heads = ((*path, key) for path, node in self.dicts.items() for key in node if key in self.names)
        prefixes = tuple(f"{flat(head)}/" for head in heads)
        return {name for name in self._schema.names if f"{name}/".startswith(prefixes)}

    def tracked(self) -> list[Team]:
        """Those that episodes' boundaries depend on. An agent that comes later follows the others."""
        return self._by_age if self.end_apart or self.names else []

    def is_late(self, index: int) -> bool:
        """Whether a column is that of an agent which came after the first row."""
        team = self._owners[index]
        return bool(team and team.presence >= 0 and has_default(self._schema.fields[index]))

    def owner(self, index: int) -> tuple[Team | None, bool]:
        """Whose a column is, and whether its first axis is that of the team's members."""
        team, own = self._owners[index], self._schema.fields[index]
        if team is None or own.shared:
            return None, False
        has_axis = team.has_axis and bool(own.shape) and (own.shape or ())[0] == team.size
        return team if has_axis or team.key else None, has_axis

    def _flags(self, *roles: str) -> Iterator[tuple[Path, Flag]]:
        columns = self._roles.columns
        is_done_alone = not any(columns[role] for role in ENDING_ROLES if _KINDS[role] == TERMINATED_FLAG)
        for role in roles:
            for index in columns[role]:
                own = self._schema.fields[index]
                shape, size = own.shape or (), own.dtype.itemsize
                if is_ragged(own) and any(n != 1 for n in shape[1:]):
                    continue
                mask = largest = (1 << 8 * size - (own.dtype.kind == "f")) - 1  # -0.0 is false too.
                if own.dtype.kind == "f":
                    largest = int(np.array(np.inf, own.dtype).view(f"u{size}"))
                kind = DONE_ALONE if role == "done" and is_done_alone else _KINDS[role]
                elements = -1 if is_ragged(own) else math.prod(n or 0 for n in shape)
                negated = role in ("continues", "discount")
                yield self._roles.agent_of[index], Flag(index, kind, size, elements, mask, largest, negated)

    def _find_names(self) -> list[str]:
        roles, schema = self._roles, self._schema
        declared = roles.declared.get("agents", [])
        if declared is None or roles.groups or () in self._by_key:
            return []
        keys = {path: list(node) for path, node in self._unshared_dicts()}

        def of(names: Collection[str]) -> list[str]:
            return [key for path in keys if path[-1].lower() in names for key in keys[path]]

        # A reward may be a dict of its terms, and an action one of a robot's limbs.
        others = {key for path in keys if path not in roles.heads["reward"] for key in keys[path]}
        found = [key[0] for key in self._by_key if any(key[0] in own for own in keys.values())]
        found += [key for head in roles.heads["reward"] for key in keys.get(head, ()) if key in others]
        if set(found) & set(of(ACTIONS)) or set(of(ACTIONS)) <= set(of(OBSERVATIONS)):
            found += of(ACTIONS)
        hidden = schema.tree.get(PRESENCE)
        found += [*(hidden if isinstance(hidden, dict) else ()), *map(str, map(plain_key, declared))]
        return [name for name in dict.fromkeys(found) if not name.startswith("__")]

    def _unshared_dicts(self) -> Iterator[tuple[Path, Tree]]:
        shared = self._schema.shared_paths()
        return ((path, node) for path, node in dicts_in(self._schema.tree) if path not in shared)

    def _find_dicts(self) -> dict[Path, Tree]:
        keys = {*self.names, ALL_AGENTS}
        found = self._unshared_dicts() if self.names else ()
        return {path: node for path, node in found if not node or not keys.isdisjoint(node)}

    def _owner_of(self, index: int) -> Team | None:
        path = without_next(self._schema.paths[index])
        in_group = any(flat(path[:depth]) in self._roles.groups for depth in range(1, len(path)))
        keys = self._roles.agent_of.get(index, path if in_group else path[1:])
        return next(filter(None, (self._by_key.get(keys[:n]) for n in range(len(keys), -1, -1))), None)

    def _complete_teams(self) -> None:
        fields, hidden = self._schema.fields, self._schema.tree.get(PRESENCE)
        in_groups = any(flag.elements != 1 for team in self.all for flag in team.flags)
        for team in self.all:
            if team.flags:
                counts, shape = (
                    [flag.elements for flag in team.flags],
                    fields[team.flags[0].column].shape or (),
                )
                team.size = None if -1 in counts else max(counts)
                # A group of one keeps its axis, as in shape (1, 1), or (1,) beside larger groups.
                team.has_axis = team.size != 1 or (len(shape) > 1 and bool(self._roles.groups))
                team.has_axis |= in_groups and bool(shape)
                team.flags = [
                    flag._replace(by_member=flag.elements != 1 or team.size == 1) for flag in team.flags
                ]
            own_kinds = {flag.kind for flag in team.flags} if self._roles.groups else set()
            # TorchRL raises the root's flag as soon as one agent ends, and the others have not terminated.
            team.flags += [
                flag._replace(kind=DONE_FLAG) if flag.kind in own_kinds else flag for flag in self.row_flags
            ]
            column = hidden.get(team.key[0]) if team.key and isinstance(hidden, dict) else None
            team.presence = column if isinstance(column, int) else -1
        for key, flag in self._flags("first"):
            owner = self._by_key.get(key)
            if owner and flag.elements == (owner.size or -1):
                owner.flags.append(flag._replace(by_member=True))
            elif flag.elements > 0:
                self.first_flags.append(flag)
