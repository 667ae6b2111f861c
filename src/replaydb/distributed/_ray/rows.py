"""Checks rows in the caller's process and splits them, so that a bad call reaches no shard."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from replaydb._agents import NewAgents
from replaydb._engine import opening
from replaydb._engine.engine import Engine
from replaydb._engine.inferring import with_agents
from replaydb._engine.options import checked_options, declarations
from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.plans.reading import Reading
from replaydb._engine.source import Ids
from replaydb._engine.updates import converted_updates
from replaydb._store.format.fields import layout_record, plan_of
from replaydb._store.format.manifest import Options
from replaydb._store.format.plan import Plan, convert
from replaydb._values import as_dict, conform
from replaydb.batch import Batch
from replaydb.distributed._ray.fields import Fields, check_not_reserved, digest_of, with_time
from replaydb.schema import (
    PRESENCE,
    Field,
    Schema,
    Tree,
    as_plain_array,
    is_lossy,
    is_object,
    is_ragged,
    key_of,
)


def taken(values: Any, positions: NDArray[np.intp] | slice) -> Any:
    """Some rows of an array, a list, or nested dicts of them. One value for all rows stays as it is."""
    if isinstance(values, dict):
        return {key: taken(child, positions) for key, child in values.items()}
    if isinstance(values, list):
        return values[positions] if isinstance(positions, slice) else [values[at] for at in positions]
    return values[positions] if isinstance(values, np.ndarray) and values.ndim else values


class Checker:
    """Tries each call on a local engine with the same fields, and so raises just what a `Buffer` would.

    Attributes:
        blank: An engine with the shards' fields and sampler, and no rows.
        plan: None before the first row.
    """

    def __init__(self, options: Options, fields: Fields) -> None:
        self._options, self.fields, self.digest = options, fields, digest_of(fields.layout)
        self.plan = plan = None if fields.layout is None else plan_of(fields.layout)
        check_not_reserved(fields.declared if plan is None else plan.tree)
        self.blank, self._trial, self._stored = self._engine(), self._engine(False), self._engine(False)
        if plan is not None:
            timed = with_time(plan)
            timed.warned_of_doubts = True  # The blank one warns.
            self._stored.table.set_layout(timed.compile())
            self._trial.layouts.imposed = _uncompressed(plan)

    def staging_engine(self) -> Engine:
        """For rows on their way to the shards. It has no limit and no priorities."""
        assert self.plan is not None
        options = replace(checked_options(None), declared=self.fields.declared, roles=self._options.roles)
        engine = opening.create(options)
        engine.layouts.imposed = _uncompressed(self.plan)
        return engine

    def _engine(self, with_layout: bool = True) -> Engine:
        options = checked_options(1, None, self._options.sampler)
        engine = opening.create(replace(options, declared=self.fields.declared, roles=self._options.roles))
        if with_layout and self.plan is not None:
            engine.table.set_layout(self.plan.compile())
        return engine

    def for_shards(self, plan: ReadPlan) -> ReadPlan:
        """The same, by name, so that it leaves out the time."""
        if plan.fields is not None or self.plan is None:
            return plan
        return replace(plan, fields=tuple(name for name in self.plan.tree if name != PRESENCE))

    def prepare(self, plan: ReadPlan) -> Reading:
        """Rules and goals name columns by index, so it is fitted to the fields as the shards store them."""
        self.blank.reader.prepare(plan)
        return self._stored.reader.prepare(self.for_shards(plan))

    def read_nothing(self, ids: Ids, plan: ReadPlan, rng: np.random.Generator | None) -> Batch:
        """For no ids, or before there are fields."""
        if self.plan is not None:
            self.prepare(plan)
        return self._stored.reader.read(ids, self.for_shards(plan), rng)

    def after(self, change: Callable[[Engine], object]) -> "Checker":
        """For the fields that a buffer would have after that call."""
        engine = self._engine()
        change(engine)
        layout = engine.table.layout
        fields = Fields(engine.contents.options.declared, layout_record(layout.plan) if layout else None)
        return self if fields == self.fields else Checker(self._options, fields)

    def fitted_to(self, row: dict[str, Any], many: bool) -> tuple["Checker", dict[str, Any]]:
        """This one, or one with the fields of a first row or of new agents; and the row, with every agent."""
        if self.plan is None:
            first = self.after(lambda engine: (engine.extend if many else engine.add)(row))
            return (self, row) if first is self else first.fitted_to(row, many)
        try:
            return self, row if self.plan.completer is None else self.plan.completer(row, many)
        except NewAgents:
            plan = with_agents(self.plan, row, many, declarations(self.blank.contents.options))
        return Checker(self._options, self.fields._replace(layout=layout_record(plan))).fitted_to(row, many)

    def rows(self, row: dict[str, Any], many: bool, priority: Any) -> tuple[int, dict[str, Any]]:
        """How many there are, and their fields as NumPy arrays or lists with a first axis. No defaults."""
        if self.plan is None:
            return 0, {}
        schema = self.plan.schema
        count = np.size((self._trial.extend if many else self._trial.add)(row, priority=priority))

        def converted(tree: Tree, given: Any) -> dict[str, Any]:
            values = {key_of(key, ("",)): value for key, value in as_dict(given).items()}
            return {
                key: converted(child, values[key])
                if isinstance(child, dict)
                else _column(schema.names[child], schema.fields[child], values[key], many)
                for key, child in tree.items()
                if key in values
            }

        return count, converted(schema.tree, row) if count else {}

    def updates(self, lead: tuple[int, ...], values: Mapping[str, Any]) -> dict[str, Any]:
        """As `Engine.update_converted` takes them."""
        converted = converted_updates(self.blank.table.layout, lead, values)
        return {column.name: value for column, value in converted.items()}


def _uncompressed(plan: Plan) -> Plan:
    raw = [field if is_lossy(field) else as_plain_array(field) for field in plan.schema.fields]
    return Plan(Schema(plan.tree, raw), plan.groups, plan.roles.declared)


def _column(name: str, field: Field, value: Any, many: bool) -> Any:
    if is_lossy(field):
        return convert(name, field, value, many)
    if is_object(field):
        return list(value) if many else [value]
    if is_ragged(field):
        return [conform(item, name, field.shape or (), field.dtype) for item in (value if many else [value])]
    array = conform(value, name, field.shape or (), field.dtype, many)
    return array if many else array[None]
