"""Checks rows in the caller's process and splits them, so that a bad call reaches no shard."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.updates import _by_flat_name, _flat
from replaydb._store.format.plan import Plan
from replaydb._values import conform
from replaydb.buffer import Buffer
from replaydb.errors import SchemaError
from replaydb.sampling.samplers.prioritized import Prioritized
from replaydb.schema import Field, Schema, Tree, is_object, is_ragged

# A field that only the shards see: when the row was written, which orders rows across shards.
TIME = "replaydb:time"


def with_time(schema: Schema) -> Schema:
    if TIME in schema.tree:
        raise SchemaError(f"a sharded buffer keeps the field name {TIME!r} for itself: rename the field")
    return Schema(
        {**schema.tree, TIME: len(schema.fields)}, [*schema.fields, Field(shape=(), dtype=np.int64)]
    )


def without_time(schema: Schema) -> Schema:
    return Schema({key: child for key, child in schema.tree.items() if key != TIME}, schema.fields[:-1])


def impose(buffer: Buffer, schema: Schema) -> None:
    """Gives an empty buffer these fields, whatever its first row would suggest."""
    layout = Plan(schema).compile()
    buffer._infer_layout = lambda row, many: layout  # type: ignore[method-assign]


def joined(row: Any, fields: dict[str, Any]) -> dict[str, Any]:
    if row is None:
        return fields
    if not isinstance(row, Mapping):
        raise SchemaError(f"a row is a dict of fields, or keywords, not {type(row).__name__}")
    if twice := [name for name in fields if name in row]:
        raise SchemaError(f"field {twice[0]!r} was given twice")
    return {**row, **fields}


def taken(values: Any, positions: NDArray[np.intp]) -> Any:
    """Some rows of an array, a list, or nested dicts of them. One value for all rows stays as it is."""
    if isinstance(values, dict):
        return {key: taken(child, positions) for key, child in values.items()}
    if isinstance(values, list):
        return [values[position] for position in positions]
    return values[positions] if isinstance(values, np.ndarray) and values.ndim else values


class Checker:
    """Tries each call on a local buffer with the same fields, and so raises just what a `Buffer` would."""

    def __init__(self, schema: Schema, sampler: Prioritized | None) -> None:
        self.schema = schema
        self.blank = Buffer(1, sampler=sampler)
        self.blank._table.set_layout(Plan(schema).compile())
        raw = [
            dataclasses.replace(field, compress=False, stack_axis=None, stack_size=None)
            for field in schema.fields
        ]
        self._trial = Buffer(1, sampler=sampler)
        impose(self._trial, Schema(schema.tree, raw))

    def rows(self, rows: dict[str, Any], many: bool, priority: Any) -> tuple[int, dict[str, Any]]:
        """How many rows there are, and their fields as NumPy arrays or lists with a first axis."""
        count = np.size((self._trial.extend if many else self._trial.add)(rows, priority=priority))

        def converted(tree: Tree, values: Mapping[str, Any]) -> dict[str, Any]:
            return {
                key: converted(child, values[key])
                if isinstance(child, dict)
                else self._column(child, values[key], many)
                for key, child in tree.items()
            }

        return count, converted(self.schema.tree, rows) if count else {}

    def _column(self, index: int, value: Any, many: bool) -> Any:
        name, field = self.schema.names[index], self.schema.fields[index]
        if is_object(field):
            return list(value) if many else [value]
        if is_ragged(field):
            return [
                conform(item, name, field.shape or (), field.dtype) for item in (value if many else [value])
            ]
        array = conform(value, name, field.shape or (), field.dtype, many)
        return array if many else array[None]

    def updates(self, ids: NDArray[np.int64], values: Mapping[str, Any]) -> dict[str, Any]:
        """One value per id, by flat name."""
        self.blank.update(ids, **values)
        fields = self.schema.by_name()
        return {
            name: _flat(name, fields[name], value, ids.shape)
            for name, value in _by_flat_name(values, fields, "")
        }
