"""A sharded buffer's fields, as handles see them and as shards store them, with the time of each write."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from replaydb._store.format.fields import FieldRecord, LayoutRecord
from replaydb._store.format.plan import Group, Plan
from replaydb.errors import SchemaError
from replaydb.schema import Field, Schema, Tree

TIME = "replaydb:time"


class FieldsChanged(Exception):
    """Another handle has added a field, or an agent. The read starts again."""


class Fields(NamedTuple):
    """What all shards have agreed on. The declarations change only until there is a layout."""

    declared: dict[str, FieldRecord]
    layout: LayoutRecord | None


def digest_of(layout: LayoutRecord | None) -> int:
    return xxh3_64_intdigest(msgspec.json.encode(layout, order="sorted"))


def latest_of(layouts: Iterable[LayoutRecord | None]) -> LayoutRecord | None:
    """Each change adds a group."""
    return max(filter(None, layouts), key=lambda layout: len(layout.groups), default=None)


def check_not_reserved(names: Iterable[str]) -> None:
    if any(name.split("/")[0] == TIME for name in names):
        raise SchemaError(f"a sharded buffer keeps the field name {TIME!r} for itself: rename the field")


def with_time(plan: Plan) -> Plan:
    """It follows the first row's fields, so those that are added later have an index that is one higher."""
    at = len(plan.columns) - sum(len(group.fields) for group in plan.groups if not group.were_stored)
    fields = [*plan.schema.fields[:at], Field(shape=(), dtype=np.int64), *plan.schema.fields[at:]]
    return _renumbered(plan, {**_shifted(plan.tree, at, 1), TIME: at}, fields, at, 1)


def without_time(plan: Plan) -> Plan:
    at = time_index(plan)
    tree = _shifted({key: child for key, child in plan.tree.items() if key != TIME}, at, -1)
    return _renumbered(plan, tree, plan.schema.fields[:at] + plan.schema.fields[at + 1 :], at, -1)


def time_index(plan: Plan) -> int:
    index = plan.tree[TIME]
    assert isinstance(index, int)
    return index


def _shifted(tree: Tree, at: int, by: int) -> Tree:
    return {
        key: _shifted(child, at, by) if isinstance(child, dict) else child + by * (child >= at)
        for key, child in tree.items()
    }


def _renumbered(plan: Plan, tree: Tree, fields: list[Field], at: int, by: int) -> Plan:
    groups = [Group([k + by * (k >= at) for k in group.fields], group.were_stored) for group in plan.groups]
    return Plan(Schema(tree, fields), groups, plan.roles.declared, plan.partners)
