"""Fits rows to a buffer's fields, as TorchRL's storages take whatever keys a TensorDict has."""

from typing import Any

import numpy as np
from msgspec.structs import replace

import replaydb as rdb
from replaydb._store.format.fields import declared_records
from replaydb._warnings import warn
from replaydb.buffer import engine_of
from replaydb.distributed import Connection
from replaydb.integrations.torchrl._tensordicts import Rows, is_added
from replaydb.schema import has_default, is_object


def extend(target: rdb.Buffer | Connection, rows: Rows, stream: Any, priority: Any) -> Any:
    """Hold a buffer's lock. Its first rows declare their non-tensor entries, unless they are refused."""
    if isinstance(target, Connection) or target.fields:
        return target.extend(_fitted(rows, target), stream=stream, priority=priority)
    contents = engine_of(target).contents
    objects = {
        name: rdb.Field(dtype=object) for name, value in rows.values.items() if isinstance(value, list)
    }
    before = contents.options
    contents.options = replace(before, declared=declared_records(objects) | before.declared)
    try:
        return target.extend(_fitted(rows, target), stream=stream, priority=priority)
    except BaseException:
        contents.options = before
        raise


def _fitted(rows: Rows, target: rdb.Buffer | Connection) -> dict[str, Any]:
    """A new key becomes a field, and a missing one zeros."""
    fields, values = target.fields, dict(rows.values)
    for entry, (name, mark) in rows.marks.items():
        # An entry keeps the kind that it first had, or older rows would be read as another.
        if not any(f"{held}/".startswith(f"{entry}/") for held in fields):
            values[name] = mark
    if not fields:
        return _nested(values)

    for name in values.keys() & fields.keys():
        if not is_object(fields[name]) and np.shape(values[name])[1:] != fields[name].shape:
            return _nested({name: values[name] for name in fields if name in values})  # `extend` says why.
    new = [name for name in values if name not in fields]
    if objects := [name for name in new if isinstance(values[name], list)]:
        raise rdb.SchemaError(f"the non-tensor entry {objects[0]!r} is new: it must be in the first rows too")
    for name in new:
        target.add_field(name, np.zeros(values[name].shape[1:], values[name].dtype))
    for name, field in fields.items():
        if name not in values and not has_default(field):
            if not is_added(name):
                warn(f"these rows lack the entry {name!r} that earlier ones had, so they get zeros there")
            shape = (rows.count, *(length or 0 for length in field.shape or ()))
            values[name] = [None] * rows.count if is_object(field) else np.zeros(shape, field.dtype)
    return _nested(values)


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in values.items():
        *parents, leaf = name.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return tree
