"""The roles of a dataset's columns, and the way between nested rows and flat names."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.plans.flags import ending_teams, endings, state_columns
from replaydb._engine.plans.plan import EVERY_FIELD, ReadPlan
from replaydb._kernels import ROW_BITS
from replaydb._names import ACTIONS, ALL_AGENTS, NEXT_OBSERVATIONS, OBSERVATIONS, ROLE_NAMES
from replaydb._roles import ENDING_ROLES, Declared, Roles, flat
from replaydb._store.format.plan import Plan
from replaydb.buffer import Buffer, engine_of
from replaydb.sampling.readable import Readable, source_of
from replaydb.schema import PRESENCE, Field, path_of

FLAGS = ("terminated", "truncated", "done")
STANDARD_NAMES = ("obs", "next_obs", "action", "reward", *FLAGS)
# Imports have always taken arrays of these names as they are, so they are neither reshaped nor refused.
_UNCHECKED = ("terminateds", "termination", "truncateds", "truncation", "is_last", "episode_terminals")

Flags = NDArray[np.bool_]


def row_number(row_id: int) -> int:
    """A row's place among all that its partition ever took."""
    return int(row_id) & ((1 << ROW_BITS) - 1)


def top(name: str) -> str:
    """The field or dict that a flat name lies in: one at the root, or right under `next/`."""
    parts = name.split("/")
    return "/".join(parts[: 2 if parts[0] == "next" else 1])


def find_roles(names: Iterable[str], declared: Declared | None = None) -> dict[str, str]:
    """The name that plays each role among these flat names; also `obs`, `next_obs` and `action`."""
    names = list(names)
    tops, declared = set(map(top, names)), declared or {}
    named = Roles(dict.fromkeys(map(path_of, names), Field()), declared)
    roles = {role: flat(heads[0]) for role, heads in named.heads.items() if len(heads) == 1}
    followers = declared.get("next") or {}
    observations = (*OBSERVATIONS, *followers) if len(followers) == 1 else OBSERVATIONS
    for role, aliases in (("obs", observations), ("action", ACTIONS)):
        if found := [alias for alias in aliases if alias in tops]:
            roles[role] = found[0]
    # `next_state` is not the next observation where `state` is a field apart from `obs`.
    apart = [f"next_{name}" for name in OBSERVATIONS if name not in tops]
    recognised = named.shown().get("next") or {}
    if "obs" in roles and roles["obs"] in recognised:
        following = recognised[roles["obs"]]
    else:
        following = next((name for name in (*apart, *NEXT_OBSERVATIONS) if name in tops), None)
    return roles | ({"next_obs": following} if following and declared.get("next", True) else {})


def strict_roles(roles: Mapping[str, str], declared: Declared) -> dict[str, str]:
    """Those whose arrays have to be as the role needs them."""

    def is_checked(role: str, name: str) -> bool:
        if role in declared or role not in ROLE_NAMES:
            return role in declared or "/" not in name
        return name in ROLE_NAMES[role] and name not in _UNCHECKED

    return {role: name for role, name in roles.items() if role in STANDARD_NAMES and is_checked(role, name)}


def leaves(names: Iterable[str], *heads: str | None) -> list[str]:
    prefixes = tuple(f"{head}/" for head in heads if head is not None)
    return [name for name in names if f"{name}/".startswith(prefixes)]


def renamed(name: str, new_heads: Mapping[str, str]) -> str:
    head = next((head for head in new_heads if f"{name}/".startswith(f"{head}/")), None)
    return name if head is None else new_heads[head] + name[len(head) :]


def raised(values: Any, count: int) -> Flags:
    """Flags as `[count, elements]`. NaN is false."""
    values = np.reshape(values, (count, -1))
    return np.asarray((values != 0) & (values == values))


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


def raised_by_role(rows: Mapping[str, Any], roles: Mapping[str, str], count: int) -> dict[str, Flags]:
    """For each role that ends episodes, where its flags do so, as `[count, elements]`."""
    flags = {}
    for role in ENDING_ROLES:
        arrays = [rows[name] for name in leaves(rows, roles.get(role)) if isinstance(rows[name], np.ndarray)]
        if arrays:
            flags[role] = np.hstack([raised(own if role in FLAGS else own == 0, count) for own in arrays])
    return flags


def step_endings(rows: Mapping[str, Any], roles: Mapping[str, str], count: int) -> tuple[Flags, Flags]:
    """Whether each row terminates its episode, and whether it truncates it, by the buffer's own rules.

    With flags for each agent, an episode ends once all have ended, and terminates if all terminated.
    """
    of_all = {role: f"{name}/{ALL_AGENTS}" for role, name in roles.items() if f"{name}/{ALL_AGENTS}" in rows}
    flags: dict[str, Any] = raised_by_role(rows, {**roles, **of_all}, count)
    if len({flag.shape[1] for flag in flags.values()}) > 1:
        flags = {role: flag.all(axis=1, keepdims=True) for role, flag in flags.items()}
    never: Any = np.zeros((count, 1), np.bool_)
    truncated, done = flags.get("truncated", never), flags.get("done", never)
    terminations = [flag for role, flag in flags.items() if role not in ("truncated", "done")]
    terminated = np.logical_or.reduce(terminations) if terminations else done & ~truncated
    ended = (terminated | truncated | done).all(axis=1)
    terminal = terminated.all(axis=1)
    return terminal, (ended & ~terminal) | truncated.all(axis=1)


def plan_of(buf: Readable) -> Plan:
    """For a buffer that has fields."""
    with source_of(buf) as source:
        plan: Plan = source.prepare(EVERY_FIELD).selection.plan
    return plan


def stored_endings(buf: Readable, ids: NDArray[np.int64]) -> tuple[Flags, Flags]:
    """`step_endings` of stored rows, by the buffer's roles."""
    if not len(ids):
        return np.zeros(0, np.bool_), np.zeros(0, np.bool_)
    plan = plan_of(buf)
    columns = state_columns(ending_teams(plan))
    names = tuple(plan.schema.names[index] for index in columns if plan.schema.paths[index][0] != PRESENCE)
    with source_of(buf) as source:
        read = flatten(source.read(ids, ReadPlan(names, with_presence=True, with_attrs=False), None))
    return endings(plan, {index: read[plan.schema.names[index]] for index in columns}, ids.shape)


def numeric_fields(buf: Buffer, *wanted_roles: str) -> list[str]:
    """The flat names of the fields in these roles that hold real numbers in a fixed shape."""
    fields, layout = buf.fields, engine_of(buf).table.layout
    return [
        name
        for name in (layout.plan.roles.names(*wanted_roles) if layout else ())
        if np.dtype(fields[name].dtype).kind in "biuf" and all(fields[name].shape or ())
    ]
