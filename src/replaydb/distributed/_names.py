"""The arguments of a write, checked in the caller's process."""

from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from typing import Any

import numpy as np

from replaydb._engine.source import Name
from replaydb._kernels.table.streams import plain_name
from replaydb._values import as_dict, from_tensor, is_dict
from replaydb.errors import SchemaError

Pair = tuple[Name, Name]  # A stream and its partition.


def joined_row(row: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """A dict of fields, if one was given, with the keywords."""
    if row is None:
        return fields
    if not is_dict(row):
        raise SchemaError(f"a row is a dict of fields, or keywords, not {type(row).__name__}")
    given = as_dict(row)
    if twice := [name for name in fields if name in given]:
        raise SchemaError(f"field {twice[0]!r} was given twice")
    return given | fields


def is_one_per_row(names: Any) -> bool:
    unordered = isinstance(names, str | bytes | Mapping | Set)
    return not unordered and hasattr(names, "__len__") and bool(getattr(names, "ndim", 1))


def fingerprint(names: Any) -> object:
    """Equal for the same streams or partitions; None for those that cannot be told quickly."""
    if type(names) is np.ndarray and names.dtype.kind in "iu":
        return names.dtype, names.shape, names.tobytes()
    return names if type(names) in (int, str) else None


def names_of(names: Any, role: str, rows: int | None) -> Name | list[Name]:
    """One name, or a list with one for each row. `rows` is None for `add`."""
    if rows is None or not is_one_per_row(names):
        return plain_name(names, role)
    listed = from_tensor(names).tolist() if hasattr(names, "tolist") else list(names)
    if len(listed) != rows:
        raise ValueError(
            f"{role} must be one value or one for each of the {rows} rows, but has {len(listed)}"
        )
    return [plain_name(name, role) for name in listed]


@contextmanager
def called_as(stream: Name, stored: object) -> Iterator[None]:
    """An error names a stream as its writer does, and not as it is stored."""
    try:
        yield
    except ValueError as error:
        error.args = (str(error).replace(repr(stored), repr(stream)),)
        raise


def paired(streams: Name | list[Name], partitions: Name | list[Name]) -> list[Pair]:
    """A pair for each row, or just one if it stands for all."""
    if not isinstance(streams, list):
        return [(streams, name) for name in (partitions if isinstance(partitions, list) else [partitions])]
    if not isinstance(partitions, list):
        return [(name, partitions) for name in streams]
    return list(zip(streams, partitions, strict=True))
