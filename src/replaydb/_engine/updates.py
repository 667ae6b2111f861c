"""Checks and converts the values given to `update` and `update_priorities`."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from replaydb._engine.source import Floats, Ids
from replaydb._kernels.memory.layout import Column, Layout
from replaydb._kernels.write.writer import as_priorities
from replaydb._store.format.plan import convert
from replaydb._values import as_array, as_rows
from replaydb.errors import SchemaError
from replaydb.schema import Field, is_object, is_ragged


def priorities_for(ids: Ids, priorities: Any) -> Floats:
    """A private copy, with one for each id."""
    values = as_priorities(priorities)
    if values.shape == ids.shape:
        return values
    if values.ndim and values.squeeze().shape != ids.squeeze().shape:
        raise ValueError(f"there are ids of shape {ids.shape}, but priorities of {values.shape}")
    return values if values.ndim else np.full(ids.shape, values)


def converted_updates(
    layout: Layout | None, lead: tuple[int, ...], values: Mapping[str, Any]
) -> dict[Column, Any]:
    """One flat value per id, by column. `lead` is the shape of the ids."""
    if not values:
        raise SchemaError("update needs at least one field, as in update(ids, score=scores)")
    fields = layout.plan.schema.by_name() if layout else {}
    converted = {}
    for name, value in _by_flat_name(values, fields, ""):
        if layout is None or name not in fields:
            raise SchemaError(f"unknown field {name!r}; the buffer has {list(fields)}")
        if not fields[name].mutable:
            raise SchemaError(
                f"field {name!r} is not mutable. Call buf.make_mutable({name!r}), or declare "
                f"fields={{{name!r}: rdb.Field(mutable=True)}} when the buffer is created"
            )
        column = layout.columns[layout.plan.schema.names.index(name)]
        converted[column] = convert(name, fields[name], _flat(name, fields[name], value, lead), True)
    return converted


def _by_flat_name(
    values: Mapping[str, Any], fields: dict[str, Field], prefix: str
) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping) and value and any(known.startswith(f"{name}/") for known in fields):
            yield from _by_flat_name(value, fields, f"{name}/")
        else:
            yield name, value


def _flat(name: str, field: Field, value: Any, lead: tuple[int, ...]) -> Any:
    if is_object(field) or is_ragged(field):
        items = [value]
        for length in lead:
            if any(len(as_rows(group, name)) != length for group in items):
                raise SchemaError(
                    f"field {name!r} needs one value for each id, and the ids have shape {lead}"
                )
            items = [item for group in items for item in group]
        return items
    array, shape = as_array(value, name), tuple(n or 0 for n in field.shape or ())
    if array.shape not in (lead + shape, shape) and (array.size or prod(lead)):
        raise SchemaError(
            f"field {name!r} has shape {shape}, so ids of shape {lead} need values of shape {lead + shape}, "
            f"not {array.shape}"
        )
    if prod(lead) == 0:
        return np.empty((0, *shape), field.dtype)
    return np.broadcast_to(array, lead + shape).reshape(prod(lead), *shape)
