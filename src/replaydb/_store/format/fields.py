"""How a manifest records fields, and where their bytes are."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from replaydb._images.codecs import CODECS
from replaydb._roles import checked_roles
from replaydb._store.format import objects
from replaydb._store.format.plan import Group, Plan
from replaydb.schema import MAX_NESTING, PRESENCE, Field, IntKey, Path, Schema, Tree, has_default

Count = Annotated[int, Meta(ge=0, le=1 << 61)]


class FieldRecord(Struct, omit_defaults=True):
    shape: list[Count | None] | None = None
    dtype: Annotated[str, Meta(pattern=r"\A[a-z]+[0-9]*\Z")] | None = None
    mutable: bool = False
    stack_axis: int | None = None
    stack_size: Count | None = None
    compress: bool | Literal["small", "jpeg", "video"] = False
    shared: bool = False
    default: bytes | None = None  # An object.
    quality: Count | None = None

    @classmethod
    def of(cls, field: Field) -> "FieldRecord":
        shape = None if field.shape is None else list(field.shape)
        dtype = None if field.dtype is None else field.dtype.name
        default = objects.encode(field.default, "a default") if has_default(field) else None
        return cls(
            shape, dtype, field.mutable, field.stack_axis, field.stack_size, field.compress, field.shared,
            default, field.quality,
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
    roles: dict[str, Any] = {}  # Those that do not follow from the names.
    partners: list[tuple[int, int]] = []
    int_keys: list[list[str]] = []  # The paths whose last key was given as an int.


def declared_records(declared: Mapping[str, Field]) -> dict[str, FieldRecord]:
    return {name: FieldRecord.of(field) for name, field in declared.items()}


def layout_record(plan: Plan) -> LayoutRecord:
    int_keys: list[list[str]] = []
    return LayoutRecord(
        tree=_with_str_keys(plan.tree, [], int_keys),
        fields=[FieldRecord.of(field) for field in plan.schema.fields],
        row_bytes=plan.width,
        offsets=[column.offset for column in plan.columns],
        in_heap=[column.in_heap for column in plan.columns],
        groups=plan.groups,
        roles=dict(plan.roles.declared),
        partners=plan.partners,
        int_keys=int_keys,
    )


def _with_str_keys(tree: Tree, prefix: list[str], int_keys: list[list[str]]) -> Tree:
    """Notes the others in `int_keys`."""
    int_keys += [[*prefix, str(key)] for key in tree if isinstance(key, IntKey)]
    return {
        str(key): _with_str_keys(child, [*prefix, str(key)], int_keys) if isinstance(child, dict) else child
        for key, child in tree.items()
    }


def _with_int_keys(tree: Tree, prefix: Path, int_keys: set[Path]) -> Tree:
    return {
        IntKey(int(key)) if (*prefix, key) in int_keys else key: (
            _with_int_keys(child, (*prefix, key), int_keys)
            if isinstance(child, dict) and len(prefix) < MAX_NESTING
            else child
        )
        for key, child in tree.items()
    }


def plan_of(record: LayoutRecord) -> Plan:
    """A record that makes no sense is a `ValueError`."""
    tree = _with_int_keys(record.tree, (), set(map(tuple, record.int_keys)))
    schema = Schema(tree, [field.field() for field in record.fields])
    plan = Plan(schema, record.groups, checked_roles(record.roles), record.partners)
    if layout_record(plan) != record:
        raise ValueError("its offsets do not follow from its fields")
    return plan


def _has_defaults(layout: LayoutRecord | None, declared: Iterable[FieldRecord]) -> bool:
    return any(field.default is not None for field in (*declared, *(layout.fields if layout else ())))


def _has_codec(name: str, layout: LayoutRecord | None, declared: Iterable[FieldRecord]) -> bool:
    return any(field.compress == name for field in (*declared, *(layout.fields if layout else ())))


def has_long_doubles(layout: LayoutRecord | None, declared: Iterable[FieldRecord]) -> bool:
    fields = (*declared, *(layout.fields if layout else ()))
    return any(field.dtype in ("float128", "complex256") for field in fields)


FIELD_FEATURES: dict[str, Callable[[LayoutRecord | None, Iterable[FieldRecord]], bool]] = {
    **{f"codec:{name}": partial(_has_codec, name) for name in CODECS},
    "defaults": _has_defaults,
    "columns": lambda layout, _: bool(layout and layout.groups),
    "meanings": lambda layout, _: bool(layout and (layout.roles or layout.partners)),
    "agents": lambda layout, _: bool(layout and (layout.int_keys or PRESENCE in layout.tree)),
}
"""The names in `requires` that follow from a file's layout and its declarations."""
