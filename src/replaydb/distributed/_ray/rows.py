"""Checks rows in the caller's process and splits them, so that a bad call reaches no shard."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine import opening
from replaydb._engine.engine import Engine
from replaydb._engine.options import checked_options, declarations
from replaydb._engine.updates import converted_updates
from replaydb._store.format.manifest import Options
from replaydb._store.format.plan import Plan
from replaydb._values import conform
from replaydb.schema import Field, Schema, Tree, is_object, is_ragged


def taken(values: Any, positions: NDArray[np.intp]) -> Any:
    """Some rows of an array, a list, or nested dicts of them. One value for all rows stays as it is."""
    if isinstance(values, dict):
        return {key: taken(child, positions) for key, child in values.items()}
    if isinstance(values, list):
        return [values[position] for position in positions]
    return values[positions] if isinstance(values, np.ndarray) and values.ndim else values


class Checker:
    """Tries each call on a local engine with the same fields, and so raises just what a `Buffer` would.

    Attributes:
        blank: An engine with the shards' fields and sampler, and no rows.
    """

    def __init__(self, options: Options, schema: Schema | None) -> None:
        self._options, self.schema = options, schema
        self.blank, self._trial = self._engine(), self._engine()
        if schema is not None:
            self.blank.table.set_layout(Plan(schema).compile())
            raw = [
                dataclasses.replace(field, compress=False, stack_axis=None, stack_size=None)
                for field in schema.fields
            ]
            self._trial.layouts.imposed = Schema(schema.tree, raw)

    def _engine(self, declared: dict[str, Field] | None = None) -> Engine:
        return opening.create(checked_options(1, declared, self._options.sampler))

    def inferred(self, row: Any, keywords: dict[str, Any], many: bool) -> Schema | None:
        """The fields that a first call of `add` or `extend` would set. None if it has no rows."""
        trial = self._engine(declarations(self._options))
        (trial.extend if many else trial.add)(row, **keywords)
        return trial.schema

    def rows(self, row: Any, fields: dict[str, Any], many: bool, priority: Any) -> tuple[int, dict[str, Any]]:
        """How many rows there are, and their fields as NumPy arrays or lists with a first axis."""
        schema = self.schema
        if schema is None:
            return 0, {}
        count = np.size((self._trial.extend if many else self._trial.add)(row, priority=priority, **fields))

        def converted(tree: Tree, values: Mapping[str, Any]) -> dict[str, Any]:
            return {
                key: converted(child, values[key])
                if isinstance(child, dict)
                else _column(schema.names[child], schema.fields[child], values[key], many)
                for key, child in tree.items()
            }

        return count, converted(schema.tree, fields if row is None else {**row, **fields}) if count else {}

    def updates(self, lead: tuple[int, ...], values: Mapping[str, Any]) -> dict[str, Any]:
        """As `Engine.update_converted` takes them."""
        converted = converted_updates(self.blank.table.layout, lead, values)
        return {column.name: value for column, value in converted.items()}


def _column(name: str, field: Field, value: Any, many: bool) -> Any:
    if is_object(field):
        return list(value) if many else [value]
    if is_ragged(field):
        return [conform(item, name, field.shape or (), field.dtype) for item in (value if many else [value])]
    array = conform(value, name, field.shape or (), field.dtype, many)
    return array if many else array[None]
