"""What `agent=` chooses: which fields, which rows, and which places on a batch's agent axis."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._names import ALL_AGENTS, without_next
from replaydb._store.format.plan import Plan
from replaydb._store.format.teams import PRESENT, Team, dicts_in
from replaydb.batch import nested
from replaydb.errors import SchemaError
from replaydb.schema import IntKey, Path, Tree, leaves, path_of, plain_key

Agent = int | str | tuple[int | str, ...] | None


def checked_agent(agent: Any) -> Agent:
    if isinstance(agent, list | tuple | range) or getattr(agent, "ndim", 0) == 1:
        agents = tuple(map(_one_agent, agent))
        if not agents or len(set(agents)) < len(agents):
            raise ValueError(f"agent lists at least one agent, and each only once, not {agent!r}")
        return agents
    return None if agent is None else _one_agent(agent)


def _one_agent(agent: Any) -> int | str:
    if isinstance(agent, str):
        return str(agent)
    if isinstance(agent, bool) or not hasattr(agent, "__index__"):
        raise TypeError(f"agent is an index, a key or a list of them, not {agent!r}")
    return operator.index(agent)


class Members:
    """
    Attributes:
        keys: The chosen keys of dicts or groups, if agents are chosen so.
        indexes: The chosen places on the agent axis, if they are chosen so.
        teams: Those that have a chosen agent, in the batch's order.
        has_axis: Whether `discount` and `alive` have an axis of agents.
        shape: That axis, if it has a fixed length.
        least: How wide a team whose size varies has to be read.
        sized_by: A ragged column that tells a row's number of agents, if no flag does.
    """

    def __init__(self, plan: Plan, agent: Agent, only: Team | None = None) -> None:
        """`only` stands for all teams."""
        self._plan, self._agent, self.is_list = plan, agent, isinstance(agent, tuple)
        chosen = agent if isinstance(agent, tuple) else () if agent is None else (agent,)
        self._given = chosen
        known = {key for _, node in self._dicts() for key in node}
        by_key = any(isinstance(one, str) or str(one) in known for one in chosen)
        by_key |= any(isinstance(name, IntKey) for name in plan.teams.names)
        self.keys = [str(one) for one in chosen] if by_key else []
        self.indexes = [] if by_key else [int(one) for one in chosen]
        self.teams: list[Team] = [only] if only else plan.teams.all
        self.sized_by: list[int] = []
        if self.keys:
            paths = [(key,) if key in known else path_of(key) for key in self.keys]
            self.teams = [team for path in paths for team in self.teams if team.key[: len(path)] == path]
        elif self.indexes:
            with_axis = [team for team in self.teams if team.has_axis]
            self.teams = with_axis or (self.teams if plan.teams.end_apart else [])
            self._check_indexes()
        self._picks = [self.indexes if self.indexes and team.has_axis else None for team in self.teams]
        self.least = max(self.indexes, default=-1) + 1
        self.is_ragged = not self.indexes and any(team.size is None for team in self.teams)
        count = sum(len(picks or ()) or team.size or 0 for team, picks in self._chosen()) or len(chosen)
        self.has_axis = count != 1 or self.is_list or agent is None or self.is_ragged
        self.has_axis |= bool(self.keys) and any(team.has_axis for team in self.teams)
        self.shape = (count,) if self.has_axis else ()

    def least_of(self, team: Team) -> int:
        return self.least if team.size is None else 0

    def _chosen(self) -> Any:
        return zip(self.teams, self._picks, strict=True)

    def _dicts(self) -> list[tuple[Path, Tree]]:
        """Those that could be by agent."""
        if self._agent is None or self._plan.roles.groups:
            return []
        shared = self._plan.schema.shared_paths()
        return [(path, node) for path, node in dicts_in(self._plan.tree) if node and path not in shared]

    def _check_indexes(self) -> None:
        for team in self.teams:
            for index in self.indexes:
                if team.size is None and index < 0:
                    raise SchemaError(f"agent {index} counts from the end, but the team's size varies by row")
                if team.has_axis and team.size is not None and not -team.size <= index < team.size:
                    raise SchemaError(f"unknown agent {index}: the flags are for {team.size}")

    def joined(self, by_team: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """The chosen agents, side by side on the last axis."""
        chosen = [
            own if picks is None else own[..., picks] for own, picks in zip(by_team, self._picks, strict=True)
        ]
        return chosen[0] if len(chosen) == 1 else np.concatenate(chosen, axis=-1)

    def shaped(self, values: NDArray[Any], present: NDArray[np.bool_], lead: tuple[int, ...]) -> Any:
        """What `joined` gave for flat ids, as the batch has it."""
        if self.is_ragged:
            return nested(self.listed(values, present), lead)
        return values.reshape(lead + self.shape)

    @staticmethod
    def listed(values: NDArray[Any], present: NDArray[np.bool_]) -> list[NDArray[Any]]:
        return [row[own] for row, own in zip(values, present, strict=True)]

    def start_bits(self) -> tuple[tuple[int, int, int], ...]:
        """As `StartRule.present`."""
        if self.keys and self.teams and all(team.presence >= 0 for team in self.teams):
            return tuple({(team.presence, 0, PRESENT) for team in self.teams})
        if self.sized_by:
            return ((self.sized_by[0], min(self.indexes), 0),)
        if self.indexes and self.teams and all(team.size is None for team in self.teams):
            return tuple((self._sizing(self._ragged_of(team)), min(self.indexes), 0) for team in self.teams)
        return ()

    def _ragged_of(self, team: Team) -> list[int]:
        teams = self._plan.teams
        owned = [index for index in range(len(self._plan.columns)) if teams.owner(index) == (team, True)]
        return [flag.column for flag in team.flags if flag.elements < 0] + owned

    def _sizing(self, ragged: list[int]) -> int:
        """The first of these columns whose lengths an index of the rows can go by."""
        for index in ragged:
            if not self._plan.columns[index].compress and not self._plan.schema.fields[index].mutable:
                return index
        raise SchemaError(
            f"agent= needs the team's size in each row, but {self._plan.schema.names[ragged[0]]!r} is "
            "compressed or mutable. Store a flag or a reward for each agent that is neither"
        )

    def sliced(self, indexes: Sequence[int]) -> list[int]:
        """Those of the columns whose first axis the chosen places are taken from."""
        if not self.indexes:
            return []
        schema, teams = self._plan.schema, self._plan.teams
        with_axis = [
            index
            for index, field in enumerate(schema.fields)
            if field.shape and not field.shared and (not self._plan.roles.groups or teams.owner(index)[0])
        ]
        if not with_axis:
            raise SchemaError(f"unknown agent {self.indexes[0]}: no field has an agent axis")
        ragged = [index for index in with_axis if (schema.fields[index].shape or ())[0] is None]
        sliced = [index for index in indexes if index in set(with_axis)]
        if len(ragged) == len(with_axis) and not any(team.has_axis for team in self.teams):
            ragged.sort(key=lambda index: index not in self._plan.roles.reward)
            self.sized_by = [self._sizing(ragged)]
        for index in sliced:
            shape = schema.fields[index].shape or ()
            varies = shape[0] is None and (self.sized_by or teams.owner(index)[1])
            for agent in self.indexes:
                if not (agent >= 0 if varies else -(shape[0] or 0) <= agent < (shape[0] or 0)):
                    raise SchemaError(
                        f"unknown agent {agent}: field {schema.names[index]!r} has shape {shape}. "
                        "If that field has no agent axis, declare it with Field(shared=True)"
                    )
        return sliced

    def tree(self, tree: Tree) -> Tree:
        """The part of `tree` that the chosen keys leave, nested as the batch is."""
        if not self.keys:
            return tree
        if self._plan.roles.groups:
            return self._of_groups(tree)
        dicts, names = self._dicts(), self._plan.teams.names
        if not dicts:
            raise SchemaError(
                f"unknown agent {self.keys[0]!r}: no field is a dict by agent name. For arrays, pass an index"
            )
        are_known = set(self.keys) <= set(names)
        chosen = {key: dict(child) if isinstance(child, dict) else child for key, child in tree.items()}
        for path, whole in dicts:
            parent: Any = chosen if len(path) == 1 else chosen.get(path[0], {})
            if path[-1] not in parent or (are_known and path not in self._plan.teams.dicts):
                continue
            if not are_known and (lacking := [one for one in self._given if str(one) not in whole]):
                raise SchemaError(
                    f"unknown agent {lacking[0]!r}: field {'/'.join(path)!r} has "
                    f"{list(map(plain_key, whole))}. If that field is not by agent, declare it with "
                    "Field(shared=True)"
                )
            node = parent[path[-1]]
            spelt = {key: key for key in node}
            keys = self.keys if not whole.keys().isdisjoint(self.keys) else [ALL_AGENTS]
            own = {spelt[key]: node[key] for key in keys if key in node}
            if own:
                parent[path[-1]] = own if self.is_list else next(iter(own.values()))
            else:
                del parent[path[-1]]
        return chosen

    def _of_groups(self, tree: Tree) -> Tree:
        """A group's fields take the place of the root's of the same names."""
        groups = list(map(path_of, self._plan.roles.groups))
        wanted = list(map(path_of, self.keys))
        if unknown := [path for path in wanted if not any(group[: len(path)] == path for group in groups)]:
            raise SchemaError(
                f"unknown agent {'/'.join(unknown[0])!r}: the groups are {self._plan.roles.groups}"
            )
        common, own = [], []
        for path, index in leaves(tree):
            rest = without_next(path)
            if head := next((head for head in wanted if rest[: len(head)] == head), None):
                start = len(path) - len(rest)
                own.append((path if self.is_list else path[:start] + rest[len(head) :], index))
            elif not any(rest[: len(group)] == group for group in groups):
                common.append((path, index))
        chosen: Tree = {}
        for path, index in (*common, *own):
            node = chosen
            for key in path[:-1]:
                child = node.get(key)
                node[key] = node = child if isinstance(child, dict) else {}
            node[path[-1]] = index
        return chosen
