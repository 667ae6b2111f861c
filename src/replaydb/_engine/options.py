"""Checks the constructor's arguments, and reconciles them with what a store remembers."""

import enum
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from replaydb._kernels.table.streams import plain_name
from replaydb._kernels.table.table import UNLIMITED
from replaydb._roles import checked_roles
from replaydb._store.contents import Contents
from replaydb._store.format.fields import declared_records
from replaydb._store.format.manifest import Options, SamplerRecord
from replaydb._values import as_count
from replaydb.errors import CapacityError
from replaydb.schema import Field, check_agrees, checked_declarations

DEFAULT_KEEP = 3


class Stored(enum.Enum):
    """The default of an argument for which None has a meaning of its own."""

    STORED = "stored"

    def __repr__(self) -> str:
        return "..."


def checked_limit(value: Any, name: str) -> int | None:
    if value is None:
        return None
    limit = as_count(value, name)
    if limit > UNLIMITED:
        raise ValueError(f"{name} may be at most {UNLIMITED:,}; None keeps everything")
    return limit


def checked_partition(name: Any) -> int | str | None:
    return None if name is None else plain_name(name, "partition")


def checked_options(
    capacity: Any, fields: Any = None, sampler: SamplerRecord | None = None, partition_capacity: Any = None,
    keep: Any = Stored.STORED, *, roles: Any = None, evict: Any = None, evict_by: Any = None,
) -> Options:  # fmt: skip
    limits: int | list[tuple[int | str, int]] | None
    if isinstance(partition_capacity, Mapping):
        limits = [
            (
                plain_name(name, "partition"),
                checked_limit(limit, f"partition_capacity[{name!r}]") or UNLIMITED,
            )
            for name, limit in partition_capacity.items()
        ]
    else:
        limits = checked_limit(partition_capacity, "partition_capacity")
    options = Options(
        capacity=checked_limit(capacity, "capacity"),
        partition_capacity=limits,
        sampler=sampler,
        keep=DEFAULT_KEEP if keep is Stored.STORED else checked_limit(keep, "keep"),
        declared=declared_records(checked_declarations(fields)),
        roles=checked_roles(roles) or None,
        evict=_one_of(evict, "evict", "oldest", "reservoir", "lowest_priority"),
        evict_by=_one_of(evict_by, "evict_by", "row", "episode"),
    )
    check_reserved(options)
    return options


def _one_of(value: Any, name: str, *choices: str) -> Any:
    if value is None or value is Stored.STORED:
        return None
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")
    return str(value)


def check_reserved(options: Options) -> None:
    if isinstance(options.partition_capacity, list):
        reserved = sum(limit for _, limit in options.partition_capacity)
        if reserved > (options.capacity or 1 << 62):
            raise CapacityError(
                f"the limits in partition_capacity add up to {reserved:,} rows, more than the capacity of "
                f"{options.capacity or 1 << 62:,}: lower them, or raise it"
            )


def declarations(options: Options) -> dict[str, Field]:
    return {name: record.field() for name, record in options.declared.items()}


def merged(given: Options, stored: Options) -> Options:
    """What was left out comes from the store."""
    return replace(
        given,
        partition_capacity=stored.partition_capacity
        if given.partition_capacity is None
        else given.partition_capacity,
        sampler=given.sampler or stored.sampler,
        choice=given.choice if given.choice or given.sampler else stored.choice,
        declared=given.declared or stored.declared,
        roles=(stored.roles or {}) | (given.roles or {}) or None,
        evict=given.evict or stored.evict,
        evict_by=given.evict_by or stored.evict_by,
    )


def reconciled(contents: Contents, given: Options, keep_given: bool) -> Options:
    """`merged`, where what was given must not drop rows or contradict fields. New roles take effect here."""
    stored, table = contents.options, contents.table
    options = replace(merged(given, stored), keep=given.keep if keep_given else stored.keep)
    if table.layout:
        options = replace(options, declared=stored.declared)
        check_agrees(table.layout.plan.schema, declarations(given))
    if options.capacity and table.size > options.capacity:
        raise CapacityError(
            f"the store holds {table.size:,} rows, so a capacity of {options.capacity:,} would drop some. "
            f"To drop them, open it with rdb.open(path) and call buf.resize({options.capacity})"
        )
    limits = options.partition_capacity
    by_name = dict(limits) if isinstance(limits, list) else {}
    for partition in table.partitions:
        limit = limits if isinstance(limits, int) else by_name.get(partition.name)
        if limit is not None and len(partition) > limit:
            raise CapacityError(
                f"partition {partition.name!r} holds {len(partition):,} rows, so a partition_capacity of "
                f"{limit:,} would drop some. To drop them, call buf.resize(capacity, partition_capacity=...)"
            )
    check_reserved(options)
    if table.layout and options.roles != stored.roles:
        plan = table.layout.plan
        layout = plan.with_roles({**plan.roles.declared, **(given.roles or {})}).compile()
        table.change_layout(layout, [[] for _ in table.partitions])
    return options
