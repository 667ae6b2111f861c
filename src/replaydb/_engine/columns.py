"""Gives a filled buffer a new mutable field, or makes one of its fields mutable, without rewriting rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from replaydb import schema
from replaydb._engine.inferring import with_added_field
from replaydb._engine.layouts import Layouts
from replaydb._engine.options import declarations
from replaydb._roles import FIELD_ROLES, Roles
from replaydb._store.contents import Contents
from replaydb._store.format.fields import declared_records
from replaydb._values import as_array
from replaydb._warnings import warn
from replaydb.errors import SchemaError
from replaydb.schema import Field


def added_field(name: Any, default: Any) -> Field:
    """What `add_field` makes of its arguments."""
    _check_name(name)
    array = as_array(default, name)
    field = schema.from_default(name, Field(mutable=True, default=default))
    if array.size > 1 and array.tobytes() == array.flat[0].tobytes() * array.size:
        return replace(field, default=array.flat[0])  # Every manifest holds it.
    return field


def add_field(contents: Contents, layouts: Layouts, name: str, field: Field) -> None:
    """Hold the lock. A field that is already so stays as it is, so that a resumed program may ask again."""
    layout = contents.table.layout
    if layout is None:
        declared = declarations(contents.options).get(name, field)
        if declared != field:
            raise SchemaError(f"field {name!r} cannot be added: it is declared as {declared}")
        declare(contents, {name: field})
    elif (existing := layout.plan.schema.by_name().get(name)) is None:
        plan = with_added_field(layout.plan, schema.path_of(name), field)
        _warn_of_lost_meanings(name, layout.plan.roles, plan.roles)
        layouts.change(plan)
    elif not schema.are_alike(name, existing, field):
        raise SchemaError(f"field {name!r} cannot be added as {field}: the buffer has it as {existing}")


def _warn_of_lost_meanings(name: str, before: Roles, after: Roles) -> None:
    """The rows that are there would go by the default, in place of their own rewards or ends."""
    for role in FIELD_ROLES:
        if after.heads[role] == before.heads[role]:
            continue
        lost = [own for own in before.names(role) if own not in after.names(role)]
        if role == "terminated" and not before.names("terminated", "continues", "discount"):
            lost = before.names("done")
        if lost:
            warn(
                f"from now on the role {role!r} goes by the new field {name!r}, and not by {lost[0]!r}, "
                "in earlier rows too. Fill it with update(); or to keep things as they are, give it "
                f"another name, or declare roles={ {role: before.shown().get(role)} }"
            )


def make_mutable(contents: Contents, layouts: Layouts, name: Any) -> None:
    """Hold the lock. A dict's name covers its leaves."""
    _check_name(name)
    layout = contents.table.layout
    if layout is None:
        declared = declarations(contents.options)
        own = {name: schema.declaration_for(declared, schema.path_of(name))[1]}
        own |= {leaf: field for leaf, field in declared.items() if leaf.startswith(f"{name}/")}
        declare(contents, {each: replace(field, mutable=True) for each, field in own.items()})
        return
    names, fields = layout.plan.schema.names, layout.plan.schema.fields
    shown = layout.plan.schema.by_name()
    covered = [index for index, own in enumerate(names) if own in shown and f"{own}/".startswith(f"{name}/")]
    if not covered:
        raise SchemaError(f"unknown field {name!r}; the buffer has {list(shown)}")
    if lossy := [names[index] for index in covered if schema.is_lossy(fields[index])]:
        raise SchemaError(f"field {lossy[0]!r} has a lossy codec, and so cannot be made mutable")
    if fixed := [index for index in covered if not fields[index].mutable]:
        layouts.change(layout.plan.with_mutable(fixed))


def _check_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a field is named by a str, such as 'score' or 'obs/latent', not by {name!r}")
    schema.checked_declarations({name: Field()})


def declare(contents: Contents, fields: Mapping[str, Field]) -> None:
    """Before the first row."""
    declared = contents.options.declared | declared_records(fields)
    contents.options = structs.replace(contents.options, declared=declared)
    contents.table.version += 1
