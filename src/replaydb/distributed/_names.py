"""The `stream` and `partition` of a write, checked in the caller's process."""

from collections.abc import Mapping, Set
from typing import Any

from replaydb._engine.source import Name
from replaydb._kernels.table.streams import plain_name
from replaydb._values import from_tensor

Pair = tuple[Name, Name]  # A stream and its partition.


def names_of(names: Any, role: str, rows: int | None) -> Name | list[Name]:
    """One name, or a list with one for each row. `rows` is None for `add`."""
    unordered = isinstance(names, str | bytes | Mapping | Set)
    if rows is None or unordered or not hasattr(names, "__len__") or not getattr(names, "ndim", 1):
        return plain_name(names, role)
    listed = from_tensor(names).tolist() if hasattr(names, "tolist") else list(names)
    if len(listed) != rows:
        raise ValueError(
            f"{role} must be one value or one for each of the {rows} rows, but has {len(listed)}"
        )
    return [plain_name(name, role) for name in listed]


def paired(streams: Name | list[Name], partitions: Name | list[Name]) -> list[Pair]:
    """A pair for each row, or just one if it stands for all."""
    if not isinstance(streams, list):
        return [(streams, name) for name in (partitions if isinstance(partitions, list) else [partitions])]
    if not isinstance(partitions, list):
        return [(name, partitions) for name in streams]
    return list(zip(streams, partitions, strict=True))
