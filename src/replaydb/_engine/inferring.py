"""Works out a buffer's fields and roles from its first row, and the fields of agents that come later."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from replaydb import schema
from replaydb._agents import NewAgents
from replaydb._roles import Declared, Roles, flat, holds_flags
from replaydb._store.format.plan import Plan, convert, roles_of
from replaydb._store.format.presence import by_key, is_list_of_dicts
from replaydb._store.format.teams import Teams
from replaydb._values import as_array, as_dict, is_dict, is_python_number
from replaydb.errors import SchemaError
from replaydb.schema import PRESENCE, Field, Path, Schema, declaration_for, is_object, is_ragged, key_of

Row = Mapping[Any, Any]
Declarations = Mapping[str, Field]


def first_plan(row: Row, many: bool, declared: Declarations, roles: Declared) -> Plan | None:
    """None if there are no rows."""
    example = _example(row, many, declared, roles)
    values = dict(_leaves(example, (), declared))
    found = _schema(example, values, many, declared, roles)
    if found is None:
        return None
    roles = _without_false_flags(found, values, many, roles)
    plan = Plan(_with_float_rewards(found, values, declared, roles), roles=roles)
    if roles.get("agents") and not plan.teams.dicts:
        raise SchemaError(
            f"the role 'agents' names {roles['agents']}, but no field is a dict with any of those keys"
        )
    lists = [key for key, value in row.items() if many and is_list_of_dicts(value) and is_dict(example[key])]
    if any((key,) not in plan.teams.dicts for key in lists):
        schema.infer(row, declared, many)  # Says that a list of dicts is no array.
    while (added := _fields_for_agents(plan, row, many, declared)) is not None:
        plan = Plan(plan.schema.with_fields(added), roles=roles)
    return plan


def with_agents(plan: Plan, row: Row, many: bool, declared: Declarations) -> Plan:
    """With the columns that a filled buffer needs for these rows."""
    while (added := _fields_for_agents(plan, row, many, declared)) is not None:
        for path, field in added.items():
            if is_object(field) or is_ragged(field):
                raise SchemaError(
                    f"agent {path[1]!r} is new, and a filled buffer cannot gain its ragged or object field "
                    f"{flat(path)!r}. List every agent when the buffer is created: roles={{'agents': [...]}}"
                )
        plan = plan.with_fields(
            {path: replace(schema.as_plain_array(field), mutable=True) for path, field in added.items()}
        )
    return plan


def with_added_field(plan: Plan, path: Path, field: Field) -> Plan:
    """Its default stands for a first row's value, in telling whether it is a flag."""
    plan = plan.with_fields({path: field})
    return plan.with_roles(
        _without_false_flags(plan.schema, {path: field.default}, False, plan.roles.declared)
    )


def _example(row: Row, many: bool, declared: Declarations, roles: Declared) -> dict[Any, Any]:
    """The row with lists of dicts turned into dicts, and a stand-in for each declared agent that it lacks."""
    example = {key: value for key, value in row.items() if key != PRESENCE}
    agents = roles.get("agents") or []
    for key, value in example.items():
        field = declaration_for(declared, (key_of(key, ()),))[1]
        if is_object(field):
            continue
        if many and is_list_of_dicts(value):
            value = example[key] = by_key(value)
        if agents and is_dict(value) and not field.shared:
            own = {str(name): item for name, item in value.items()}
            if model := next((str(agent) for agent in agents if str(agent) in own), None):
                example[key] = as_dict(value) | {a: own[model] for a in agents if str(a) not in own}
    return example


def _leaves(node: Row, prefix: Path, declared: Declarations) -> Iterator[tuple[Path, Any]]:
    for key, value in node.items():
        path = (*prefix, key_of(key, prefix))
        if (
            is_dict(value)
            and len(path) <= schema.MAX_NESTING
            and not is_object(declaration_for(declared, path)[1])
        ):
            yield from _leaves(as_dict(value), path, declared)
        else:
            yield path, value


def _schema(
    row: Row, values: dict[Path, Any], many: bool, declared: Declarations, roles: Declared
) -> Schema | None:
    """A next value takes the declaration of the field that it follows, however it is spelt, if that fits."""
    inherited = {}
    if declared:
        absent = [path for path in map(schema.path_of, declared) if _is_absent(path, values)]
        paths = dict.fromkeys([*values, *absent], Field())
        named = Roles(paths, {"next": roles["next"]} if "next" in roles else {})
        for index, partner in named.following.items():
            path = named.paths[index]
            if partner >= 0 and path in values and declaration_for(declared, path)[0] is None:
                source, field = declaration_for(declared, named.paths[partner])
                if source is not None and _fits(path, field, values[path], many):
                    inherited[flat(path)] = field
    return schema.infer(row, {**declared, **inherited}, many)


def _is_absent(path: Path, values: dict[Path, Any]) -> bool:
    return not any(f"{flat(own)}/".startswith(f"{flat(path)}/") for own in values)


def _fits(path: Path, field: Field, value: Any, many: bool) -> bool:
    try:
        found = schema.infer({"value": value}, {"value": field}, many)
        return found is not None and convert(flat(path), found.fields[0], value, many) is not None
    except SchemaError:
        return False


def _without_false_flags(found: Schema, values: dict[Path, Any], many: bool, roles: Declared) -> Declared:
    """A `timeout` of 30 is no flag. The role is then fixed as it is without that field."""
    named, ignored = roles_of(found, roles), set[Path]()

    def is_flag(index: int) -> bool:
        value = values.get(found.paths[index], 0)
        items = value if many and is_ragged(found.fields[index]) and found.paths[index] in values else [value]
        return all(holds_flags(as_array(item, found.names[index])) for item in items)

    while wrong := {
        found.paths[i] for i in roles_of(found, roles, ignored).guessed_flags() if not is_flag(i)
    }:
        ignored |= wrong
    return roles_of(found, roles, ignored).declared_against(named)


def _with_float_rewards(
    found: Schema, values: dict[Path, Any], declared: Declarations, roles: Declared
) -> Schema:
    """A first reward of 0 must not fix an integer dtype. One that is only guessed is never narrowed."""
    fields = list(found.fields)
    for index in roles_of(found, roles).reward:
        path, field = found.paths[index], fields[index]
        is_open = is_python_number(values.get(path)) and declaration_for(declared, path)[1].dtype is None
        if is_open and ("reward" in roles or field.dtype.kind == "i"):
            fields[index] = replace(field, dtype=np.float32 if "reward" in roles else np.float64)
    return Schema(found.tree, fields)


def _fields_for_agents(plan: Plan, row: Row, many: bool, declared: Declarations) -> dict[Path, Field] | None:
    try:
        if plan.completer is not None:
            plan.completer(row, many)
        return None
    except NewAgents as new:
        values, presences = new.values, new.presences
    added: dict[Path, Field] = {
        (PRESENCE, str(agent)): Field(shape=(), dtype=np.uint8, default=before)
        for agent, before in presences.items()
    }
    for head, given in values.items():
        for path, value in _leaves({head[-1]: given}, head[:-1], declared):
            added[path] = _late_field(plan.schema, plan.teams, len(head) - 1, path, value, many, declared)
    return added


def _late_field(
    found: Schema, teams: Teams, depth: int, path: Path, value: Any, many: bool, declared: Declarations
) -> Field:
    """A Python number takes the dtype that other agents have there. The agent's key is at `depth`."""
    field = declaration_for(declared, path)[1]
    if field.dtype is None and is_python_number(value):
        siblings = (flat((*path[:depth], name, *path[depth + 1 :])) for name in teams.names)
        sibling = next(filter(None, map(found.by_name().get, siblings)), None)
        if sibling and _fits(path, replace(field, dtype=sibling.dtype), value, many):
            field = replace(field, dtype=sibling.dtype)
    own = schema.completed(path, field, value, many)
    return own if is_object(own) or is_ragged(own) or schema.has_default(own) else replace(own, default=0)
