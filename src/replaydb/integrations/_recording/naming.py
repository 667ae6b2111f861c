"""Writes an environment's steps under the names and roles that a buffer already has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from replaydb import _warnings
from replaydb._names import INFOS
from replaydb.formats._columns import find_roles, flatten, leaves, nest, renamed
from replaydb.formats._shapes.common import AT_END, IN_FILE
from replaydb.integrations._recording.declaring import declare
from replaydb.integrations._recording.spaces import varying_fields
from replaydb.schema import Field, has_default, is_object, path_of

_STANDARD = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_ENDINGS = ("terminated", "truncated", "done", "continues", "discount")


class Naming:
    """The buffer is looked at when the first step comes."""

    def __init__(self, buf: Any, spaces: Mapping[str, Space[Any] | None]) -> None:
        """`spaces` are those of `obs` and `action`."""
        self._buf, self._spaces = buf, {**spaces, "next_obs": spaces["obs"]}
        self._is_standard: bool | None = None
        self._fields: dict[str, Field] = {}
        self._names: dict[str, str] = {}
        self._episodes: dict[tuple[Any, Any], int] = {}
        self._next_episode: int | None = None
        self._said: set[str] = set()

    def is_standard(self) -> bool:
        if self._is_standard is None:
            self._fields, roles = dict(self._buf.fields), self._buf.roles
            if self._fields:
                self._names = find_roles(self._fields, roles)
            else:
                self._names = {name: name for name in _STANDARD} | _declared_names(roles)
                heads = {path_of(self._names[role]): space for role, space in self._spaces.items()}
                declare(self._buf, dict(each for head in heads for each in varying_fields(heads[head], head)))
            needed = [name for name, field in self._fields.items() if not has_default(field)]
            self._is_standard = all(self._names.get(name, name) == name for name in _STANDARD) and (
                all(leaves(self._fields, name) for name in _STANDARD) and leaves(needed, *_STANDARD) == needed
                if self._fields
                else len(self._names) == len(_STANDARD)
            )
        return self._is_standard

    def add(self, step: Mapping[str, Any], begins: bool, info: Any, stream: Any, partition: Any) -> None:
        """`step` has the standard names."""
        terminated, truncated = bool(step["terminated"]), bool(step["truncated"])
        names = self._names
        by_role = {**step, **self._other_flags(terminated, truncated), "first": bool(begins)}
        if "episode" in names:
            by_role["episode"] = self._episode_id((stream, partition), begins)
        row = self._observations(by_role.pop("obs"), by_role.pop("next_obs"))
        row |= flatten({names[role]: value for role, value in by_role.items() if role in names})
        for role in by_role.keys() & names.keys():  # The flags as an imported file had them.
            twins = {names[role].removesuffix(AT_END), names[role] + IN_FILE} - {names[role]}
            row |= {name: by_role[role] for name in twins if name in self._fields}
        self._buf.add(nest(self._completed(row, info)), stream=stream, partition=partition)
        if terminated or truncated:
            self._buf.end_episode(stream, partition)
        self._check_can_hold(terminated)

    def add_agents(self, step: Mapping[str, Any], begins: bool, stream: Any, partition: Any) -> None:
        """The standard fields of `step` are dicts by agent. Any other keeps its name."""
        self.is_standard()
        by_role: dict[str, Any] = {name: step[name] for name in _STANDARD} | {"first": begins}
        for agent, terminated in step["terminated"].items():
            for role, flag in self._other_flags(terminated, step["truncated"][agent]).items():
                by_role.setdefault(role, {})[agent] = flag
        if "episode" in self._names:
            by_role["episode"] = self._episode_id((stream, partition), begins)
        row = {self._names[role]: value for role, value in by_role.items() if role in self._names}
        for name in row.keys() & self._fields.keys() & set(map(self._names.get, _ENDINGS)):
            row[name] = self._for_all(name, step)
        row |= {name: value for name, value in step.items() if name not in _STANDARD}
        self._buf.add(nest(row), stream=stream, partition=partition)
        self._check_can_hold(any(step["terminated"].values()))

    def _for_all(self, name: str, step: Mapping[str, Any]) -> bool:
        """The value of a flag that the buffer has once for all agents."""
        terminated = all(step["terminated"].values())
        ended = all(own or step["truncated"][agent] for agent, own in step["terminated"].items())
        flags = {"terminated": terminated, "truncated": ended and not terminated}
        flags |= self._other_flags(**flags)
        return next(flag for role, flag in flags.items() if self._names.get(role) == name)

    def _other_flags(self, terminated: bool, truncated: bool) -> dict[str, bool]:
        tells_apart = self._names.keys() & {"terminated", "truncated", "continues", "discount"}
        return {
            "done": terminated or (truncated and bool(tells_apart)),  # Alone, it means a termination.
            "continues": not terminated,
            "discount": not terminated,
        }

    def _check_can_hold(self, terminated: bool) -> None:
        names = self._names
        if (
            terminated
            and "reward" in names
            and not names.keys() & {"terminated", "done", "continues", "discount"}
        ):
            self._warn(
                "The buffer has no field for terminations, so they are recorded as plain ends of episodes."
            )

    def _observations(self, obs: Any, following: Any) -> dict[str, Any]:
        """An import may have the parts of a dict side by side with its other fields, and no next ones."""
        head, after = self._names.get("obs", "obs"), self._names.get("next_obs")
        rows = flatten({head: obs})
        if (
            isinstance(obs, Mapping)
            and not rows.keys() & self._fields.keys()
            and flatten(obs).keys() & self._fields.keys()
        ):
            later = {f"next_{name}": value for name, value in flatten(following).items()}
            return flatten(obs) | {name: value for name, value in later.items() if name in self._fields}
        return rows | (flatten({after: following}) if after else {})

    def _completed(self, row: dict[str, Any], info: Any) -> dict[str, Any]:
        """Other fields come from `info`, if it has their names."""
        told = flatten(info) if isinstance(info, Mapping) else {}
        blank = []
        for name, field in self._fields.items():
            if name in row:
                if field.shape == (1,) and np.ndim(row[name]) == 0:
                    row[name] = [row[name]]
            elif any(name.startswith(f"{own}/") for own in row):
                continue  # The buffer will say how it differs from the environment's value.
            elif (key := renamed(name, dict.fromkeys(INFOS, "")).lstrip("/")) in told:
                row[name] = told[key]
            elif not has_default(field) and not leaves(
                [name], self._names.get("obs"), self._names.get("next_obs")
            ):
                row[name] = (
                    None if is_object(field) else np.zeros([n or 0 for n in field.shape or ()], field.dtype)
                )
                blank.append(name)
        if blank:
            self._warn(f"The environment gives no {', '.join(blank)}, so recorded rows hold zeros there.")
        return row

    def _episode_id(self, key: tuple[Any, Any], begins: bool) -> int:
        if self._next_episode is None:
            name, self._next_episode = self._names["episode"], 0
            if len(self._buf) and not is_object(self._fields[name]):
                self._next_episode = int(self._buf.field_stats([name])[name]["max"].max()) + 1
        if begins or key not in self._episodes:
            self._episodes[key] = self._next_episode
            self._next_episode += 1
        return self._episodes[key]

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            _warnings.warn(message)


def _declared_names(roles: Mapping[str, Any]) -> dict[str, str]:
    """For a buffer that has no row yet."""
    names = {role: name for role, name in roles.items() if isinstance(name, str)}
    following = [(name, after) for name, after in (roles.get("next") or {}).items() if after]
    return names | (dict(zip(("obs", "next_obs"), following[0], strict=True)) if len(following) == 1 else {})
