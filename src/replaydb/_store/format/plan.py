"""Decides where each field's bytes go. These rules are part of the file format.

Small fixed fields are packed into one record per row, so that a sampled row costs few cache misses.
Large, stacked, compressed and variable values go to the heap, and the record holds references to them.
Mutable fields have a record of their own.
"""

import math
import struct
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from replaydb._kernels.memory.layout import Column, Layout
from replaydb._store.format import objects
from replaydb._values import as_rows, conform
from replaydb.errors import SchemaError
from replaydb.schema import MAX_VALUE_BYTES, Field, Schema, current_of, is_object, is_ragged, value_bytes

FLAG_NAMES = ("terminated", "truncated", "done")
# `done` counts as termination only where there is no `terminated` field. These mirror staging.pxd.
TERMINATED_FLAG, TRUNCATED_FLAG, DONE_FLAG, DONE_ALONE = range(4)

_SHARED_BYTES = 256  # A smaller value is not worth a reference.
_LARGE_BYTES = 1024  # A larger one would slow down batches that leave it out.


@dataclass
class ColumnPlan:
    name: str
    index: int
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    size: int
    partner: int = -1  # The x of a next_x, and the other way round.
    is_next: bool = False
    in_heap: bool = False
    offset: int = -1
    mutable_offset: int = -1
    compress: int = 0
    family: int = -1
    frames: int = 1
    outer: int = 1
    pixel_size: int = 1


class FlagCell(NamedTuple):
    """One element of a flag field. The flag is raised if any bit under `mask` is set."""

    agent: int
    kind: int
    column: int
    offset: int
    size: int
    mask: int


class Comparison(NamedTuple):
    """A row's `current` column must equal the previous row's `following`, both taken as `dtype`."""

    current: int
    following: int
    dtype: np.dtype[Any]


def _comparison(current: ColumnPlan, following: ColumnPlan) -> Comparison:
    """Of two float dtypes the narrower, since a value may have been rounded on its way into that field."""
    dtypes = (current.dtype, following.dtype)
    floats = all(dtype.kind == "f" for dtype in dtypes)
    common = min(dtypes, key=lambda dtype: dtype.itemsize) if floats else np.result_type(*dtypes)
    return Comparison(current.index, following.index, common)


class Plan:
    def __init__(self, schema: Schema) -> None:
        self.schema, self.tree = schema, schema.tree
        self.columns = [
            ColumnPlan(name, index, field.dtype, field.shape or (), value_bytes(field))
            for index, (name, field) in enumerate(schema.by_name().items())
        ]
        pairs = self._pair()
        self._choose_storage()
        # Partners in the heap are compared as their frames are shared.
        self.comparisons = [_comparison(a, b) for a, b in pairs if not (b.is_next and b.in_heap)]
        self.width, self.mutable_width = self._assign_offsets()
        self.agents, self.flags = self._flag_cells()

    def _pair(self) -> list[tuple[ColumnPlan, ColumnPlan]]:
        """The (x, next_x) whose difference cuts an episode. Those stored alike also become partners."""
        positions = {path: index for index, path in enumerate(self.schema.paths)}
        pairs = []
        for following in self.columns:
            path = current_of(self.schema.paths[following.index])
            if path is None or path not in positions or current_of(path) is not None:
                continue
            current = self.columns[positions[path]]
            a, b = self.schema.fields[current.index], self.schema.fields[following.index]
            if a.shape != b.shape or a.mutable or b.mutable:
                continue
            if (a.dtype, a.stack_axis, a.stack_size) == (b.dtype, b.stack_axis, b.stack_size):
                current.partner, following.partner, following.is_next = following.index, current.index, True
            if following.is_next or (current.size and following.size):
                pairs.append((current, following))
        return pairs

    def _choose_storage(self) -> None:
        for column, field in zip(self.columns, self.schema.fields, strict=True):
            compress = field.compress or (column.partner >= 0 and self.schema.fields[column.partner].compress)
            shares = column.partner >= 0 or field.stack_axis is not None or bool(compress)
            least = _SHARED_BYTES if shares else _LARGE_BYTES
            column.in_heap = (
                is_object(field) or is_ragged(field) or (column.size >= least and not field.mutable)
            )
            if not column.in_heap:
                continue
            column.compress = 2 if compress == "small" else int(bool(compress))
            if shares and not field.mutable:
                column.family = column.partner if column.is_next else column.index
            frame_shape = list(column.shape)
            if field.stack_axis is not None and field.stack_size:
                column.frames = field.stack_size
                column.outer = math.prod(n or 0 for n in column.shape[: field.stack_axis])
                frame_shape[field.stack_axis] = (frame_shape[field.stack_axis] or 0) // column.frames
            channels = frame_shape[-1] if len(frame_shape) > 1 else None
            column.pixel_size = column.dtype.itemsize * (channels if channels and channels <= 8 else 1)
        families = sorted({column.family for column in self.columns} - {-1})
        for column in self.columns:
            column.family = families.index(column.family) if column.family >= 0 else -1

    def _assign_offsets(self) -> tuple[int, int]:
        width, mutable_width = 8 * any(column.in_heap for column in self.columns), 0
        for column, field in zip(self.columns, self.schema.fields, strict=True):
            mutable = field.mutable and (column.in_heap or column.size > 0)
            if column.in_heap or not mutable:
                column.offset = width
                width += 4 * column.frames if column.in_heap else column.size
            if mutable:
                column.mutable_offset = mutable_width
                mutable_width += 8 if column.in_heap else column.size
        return max(width, 1), mutable_width

    def _flag_cells(self) -> tuple[list[tuple[str, ...]], list[FlagCell]]:
        """The agents (by key under the flag, or by position) and their flags. A lone flag serves all."""
        by_kind: dict[int, dict[tuple[str, ...], FlagCell]] = {}
        for kind, name in enumerate(FLAG_NAMES):
            if kind == DONE_FLAG and TERMINATED_FLAG not in by_kind:
                kind = DONE_ALONE
            for column in (self.columns[index] for index in self.schema.under(name)):
                size = column.dtype.itemsize
                if column.dtype.kind not in "biuf" or size > 8:
                    continue
                mask = (1 << 8 * size - (column.dtype.kind == "f")) - 1  # -0.0 is false too.
                key, count = self.schema.paths[column.index][1:], column.size // size
                for i in range(count):
                    cell = FlagCell(0, kind, column.index, i * size, size, mask)
                    by_kind.setdefault(kind, {})[(*key, str(i)) if count > 1 else key] = cell
        agents = list(dict.fromkeys(agent for cells in by_kind.values() for agent in cells if agent))
        return agents, [
            own._replace(agent=position)
            for position, agent in enumerate(agents or [()])
            for cells in by_kind.values()
            if (own := cells.get(agent) or cells.get(()))
        ]

    def compile(self) -> Layout:
        columns = [
            Column(column, partial(convert, column.name, field), objects.decode)
            for column, field in zip(self.columns, self.schema.fields, strict=True)
        ]
        return Layout(self, columns)


def convert(name: str, field: Field, value: Any, many: bool) -> Any:
    """What the kernels store: an array of the field's type; for variable values, a list of byte strings."""
    shape = field.shape or ()
    if not is_object(field) and not is_ragged(field):
        return conform(value, name, shape, field.dtype, many)
    encoded = []
    for item in as_rows(value, name) if many else [value]:
        if is_object(field):
            data = objects.encode(item, f"field {name!r}")
        else:
            array = conform(item, name, shape, field.dtype)
            _check_size(name, math.prod(n or 1 for n in array.shape) * array.itemsize)
            lengths = [n for n, declared in zip(array.shape, shape, strict=True) if declared is None]
            data = struct.pack(f"<{len(lengths)}I{len(lengths) % 2 * 4}x", *lengths) + array.tobytes()
        _check_size(name, len(data))
        encoded.append(data)
    return encoded


def _check_size(name: str, size: int) -> None:
    if size > MAX_VALUE_BYTES:
        raise SchemaError(f"a value of field {name!r} takes {size:,} bytes; the limit is {MAX_VALUE_BYTES:,}")
