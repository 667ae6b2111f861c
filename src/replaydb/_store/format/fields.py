"""How a manifest records fields, and where their bytes are."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from replaydb._store.format import objects
from replaydb._store.format.plan import Group, Plan
from replaydb.schema import Field, Schema, has_default

Count = Annotated[int, Meta(ge=0, le=1 << 61)]


class FieldRecord(Struct, omit_defaults=True):
    shape: list[Count | None] | None = None
    dtype: Annotated[str, Meta(pattern=r"\A[a-z]+[0-9]*\Z")] | None = None
    mutable: bool = False
    stack_axis: int | None = None
    stack_size: Count | None = None
    compress: bool | Literal["small"] = False
    shared: bool = False
    default: bytes | None = None  # An object.

    @classmethod
    def of(cls, field: Field) -> "FieldRecord":
        shape = None if field.shape is None else list(field.shape)
        dtype = None if field.dtype is None else field.dtype.name
        default = objects.encode(field.default, "a default") if has_default(field) else None
        return cls(
            shape, dtype, field.mutable, field.stack_axis, field.stack_size, field.compress, field.shared,
            default,
        )  # fmt: skip

    def field(self) -> Field:
        default: Any = ... if self.default is None else objects.decode(self.default)
        return Field(**msgspec.structs.asdict(self) | {"default": default})


class LayoutRecord(Struct, omit_defaults=True):
    tree: dict[str, Any]
    fields: list[FieldRecord]
    # These follow from the fields. They are here for readers other than replaydb.
    row_bytes: Count
    offsets: list[int]
    in_heap: list[bool]
    groups: list[Group] = []


def declared_records(declared: Mapping[str, Field]) -> dict[str, FieldRecord]:
    return {name: FieldRecord.of(field) for name, field in declared.items()}


def layout_record(plan: Plan) -> LayoutRecord:
    return LayoutRecord(
        tree=plan.tree,
        fields=[FieldRecord.of(field) for field in plan.schema.fields],
        row_bytes=plan.width,
        offsets=[column.offset for column in plan.columns],
        in_heap=[column.in_heap for column in plan.columns],
        groups=plan.groups,
    )


def plan_of(record: LayoutRecord) -> Plan:
    """A record that makes no sense is a `ValueError`."""
    plan = Plan(Schema(record.tree, [field.field() for field in record.fields]), record.groups)
    if layout_record(plan) != record:
        raise ValueError("its offsets do not follow from its fields")
    return plan


def _has_defaults(layout: LayoutRecord | None, declared: Iterable[FieldRecord]) -> bool:
    return any(field.default is not None for field in (*declared, *(layout.fields if layout else ())))


FIELD_FEATURES: dict[str, Callable[[LayoutRecord | None, Iterable[FieldRecord]], bool]] = {
    "defaults": _has_defaults,
    "columns": lambda layout, _: bool(layout and layout.groups),
}
"""The names in `requires` that follow from a file's layout and its declarations."""
