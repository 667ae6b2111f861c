"""What datasets call the parts of a step, and the way between nested rows and flat names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels import ROW_BITS
from replaydb.buffer import Buffer

# replaydb's name for each role, and the names that files give it, likeliest first.
_OBSERVATIONS = ("obs", "observations", "observation", "obses", "states", "state")
ALIASES = {
    "obs": _OBSERVATIONS,
    "next_obs": (*(f"next_{name}" for name in _OBSERVATIONS), "obs_next", "obs2", "new_obs"),
    "action": ("action", "actions", "act", "acts"),
    "reward": ("reward", "rewards", "rew", "rews"),
    "terminated": ("terminated", "terminals", "terminations", "terminal", "is_terminal"),
    "truncated": ("truncated", "timeouts", "truncations", "timeout"),
    "done": ("done", "dones"),
}
FLAGS = ("terminated", "truncated", "done")

Flags = NDArray[np.bool_]


def row_number(row_id: int) -> int:
    """A row's place among all that its partition ever took."""
    return int(row_id) & ((1 << ROW_BITS) - 1)


def top(name: str) -> str:
    return name.partition("/")[0]


def find_roles(names: Iterable[str]) -> dict[str, str]:
    """For each role that one of these flat names plays, the top-level name that plays it."""
    tops = {top(name) for name in names}
    roles: dict[str, str] = {}
    for role, aliases in ALIASES.items():
        for alias in aliases:
            follows = alias.removeprefix("next_")
            # `next_state` is not the next observation where `state` is a field apart from `obs`.
            if alias in tops and (follows == alias or follows not in tops or follows == roles.get("obs")):
                roles[role] = alias
                break
    return roles


def leaves(names: Iterable[str], *tops: str | None) -> list[str]:
    return [name for name in names if top(name) in tops]


def renamed(name: str, new_tops: Mapping[str, str]) -> str:
    first, slash, rest = name.partition("/")
    return new_tops.get(first, first) + slash + rest


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `flatten`. Where "a" and "a/b" both exist, "a/b" stays one key."""
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        parts = name.split("/")
        node, depth = tree, 1
        while depth < len(parts) and "/".join(parts[:depth]) not in flat:
            node = node.setdefault(parts[depth - 1], {})
            depth += 1
        node["/".join(parts[depth - 1 :])] = value
    return tree


def read_flat(buf: Buffer, ids: NDArray[np.int64], names: Sequence[str]) -> dict[str, Any]:
    flat = flatten(buf.get(ids, fields=list(names)))
    return {name: flat[name] for name in names}


def step_endings(rows: Mapping[str, Any], roles: Mapping[str, str], count: int) -> tuple[Flags, Flags]:
    """Whether each row terminates its episode, and whether it truncates it, by the buffer's own rules.

    With flags for each agent, an episode ends once all have ended, and terminates if all terminated.
    """
    flags: dict[str, Any] = {
        role: np.hstack([np.reshape(rows[name], (count, -1)) != 0 for name in names])
        for role in FLAGS
        if (names := leaves(rows, roles.get(role)))
    }
    if len({flag.shape[1] for flag in flags.values()}) > 1:
        flags = {role: flag.all(axis=1, keepdims=True) for role, flag in flags.items()}
    never: Any = np.zeros((count, 1), np.bool_)
    truncated, done = flags.get("truncated", never), flags.get("done", never)
    terminated = flags.get("terminated", done & ~truncated)
    ended = (terminated | truncated | done).all(axis=1)
    terminal = terminated.all(axis=1)
    return terminal, (ended & ~terminal) | truncated.all(axis=1)


def stored_endings(buf: Buffer, ids: NDArray[np.int64]) -> tuple[Flags, Flags]:
    """`step_endings` of stored rows, whatever their flags are called."""
    names = numeric_fields(buf, *FLAGS)
    rows = read_flat(buf, ids, names) if names and len(ids) else {}
    return step_endings(rows, find_roles(buf.fields), len(ids))


def numeric_fields(buf: Buffer, *wanted_roles: str) -> list[str]:
    """The flat names of the fields in these roles that hold real numbers in a fixed shape."""
    fields = buf.fields
    roles = find_roles(fields)
    return [
        name
        for name in leaves(fields, *(roles.get(role) for role in wanted_roles))
        if np.dtype(fields[name].dtype).kind in "biuf" and all(fields[name].shape or ())
    ]
