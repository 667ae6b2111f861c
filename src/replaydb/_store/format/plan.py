"""Decides where each field's bytes go. These rules are part of the file format.

Small fixed fields are packed into one record per row, so that a sampled row costs few cache misses.
Large, stacked, compressed and variable values go to the heap, and the record holds references to them.
Mutable fields have a record of their own. So has each *group* of fields that were added or made mutable
later, which therefore moves nothing.
"""

import math
import struct
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from replaydb._images.coder import Coder
from replaydb._images.recorder import Recorder
from replaydb._kernels.memory.layout import Column, Layout
from replaydb._kernels.write.boundaries import Boundaries
from replaydb._roles import Declared, Roles
from replaydb._store.format import objects
from replaydb._store.format.boundaries import BoundaryPlan, Comparison
from replaydb._store.format.presence import Completer
from replaydb._store.format.teams import Teams
from replaydb._values import as_rows, conform
from replaydb.errors import SchemaError
from replaydb.schema import (
    MAX_VALUE_BYTES,
    Field,
    Path,
    Schema,
    coder_of,
    current_of,
    default_of,
    has_default,
    is_lossy,
    is_object,
    is_ragged,
    value_bytes,
)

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
    is_compared: bool = False  # With its partner, as their frames are shared.
    in_heap: bool = False
    offset: int = -1
    group: int = 0
    mutable_offset: int = -1
    compress: int = 0
    family: int = -1
    frames: int = 1
    outer: int = 1
    pixel_size: int = 1
    coder: Coder | None = None


class Group(NamedTuple):
    """Mutable fields that a filled buffer gained in one call."""

    fields: list[int]
    were_stored: bool  # They were made mutable, and rows go on holding them as they were added.


def _comparison(current: ColumnPlan, following: ColumnPlan) -> Comparison:
    """Of two float dtypes the narrower, since a value may have been rounded on its way into that field."""
    dtypes = (current.dtype, following.dtype)
    floats = all(dtype.kind == "f" for dtype in dtypes)
    common = min(dtypes, key=lambda dtype: dtype.itemsize) if floats else np.result_type(*dtypes)
    return Comparison(current.index, following.index, common)


class Plan:
    """
    Attributes:
        roles: What the fields mean. That may change, and moves no bytes.
        partners: The (x, next x) in the heap that share frames although they are not named `x` and `next_x`.
    """

    def __init__(
        self,
        schema: Schema,
        groups: Sequence[Group] = (),
        roles: Declared | None = None,
        partners: Sequence[tuple[int, int]] | None = None,
    ) -> None:
        """Without `partners`, they follow from the roles, which only a buffer with no rows can afford."""
        self.schema, self.tree, self.groups = schema, schema.tree, list(groups)
        self._placed = _as_placed(schema, groups)
        self._added = {index for group in groups if not group.were_stored for index in group.fields}
        self.columns = [
            ColumnPlan(name, index, field.dtype, field.shape or (), value_bytes(field), coder=coder_of(field))
            for index, (name, field) in enumerate(zip(schema.names, schema.fields, strict=True))
        ]
        self.roles = roles_of(schema, roles or {})
        self.teams = Teams(schema, self.roles, self._added)
        self._check_agents_frames()
        self.partners = self._choose_partners(self.roles.pairs if partners is None else partners)
        self._choose_storage()
        self.width, self.group_widths = self._assign_offsets()
        self.comparisons: list[Comparison] = []
        self.boundaries = BoundaryPlan(self.teams, self.roles.columns["episode"], self._compare())
        self.carried_bytes = self.boundaries.carried_bytes
        self.warned_of_doubts = False
        self.completer = Completer(schema, self.roles, self.teams) if self.teams.dicts else None

    def with_roles(self, roles: Declared) -> "Plan":
        return Plan(self.schema, self.groups, roles, self.partners)

    def with_fields(self, added: Mapping[Path, Field]) -> "Plan":
        """They are mutable, and have fixed shapes and defaults."""
        schema = self.schema.with_fields(added)
        group = Group(list(range(len(self.columns), len(schema.fields))), False)
        return Plan(schema, [*self.groups, group], self.roles.declared, self.partners)

    def with_mutable(self, indexes: Sequence[int]) -> "Plan":
        fields = [replace(f, mutable=f.mutable or k in indexes) for k, f in enumerate(self.schema.fields)]
        groups = [*self.groups, Group(list(indexes), True)]
        return Plan(Schema(self.tree, fields), groups, self.roles.declared, self.partners)

    def keeps_records_of(self, earlier: "Plan") -> bool:
        """Whether rows that were stored under that plan can be read, and followed, under this one."""

        def placement(column: ColumnPlan) -> tuple[Any, ...]:
            return column.dtype, column.shape, column.offset, column.in_heap, column.family, column.frames

        count = len(earlier.columns)
        return (
            self.width == earlier.width
            and list(map(placement, self.columns[:count])) == list(map(placement, earlier.columns))
            and all(column.offset < 0 for column in self.columns[count:])
        )

    def compares_like(self, earlier: "Plan") -> bool:
        """Whether a stream's last row under that plan can tell if its next one goes on from it."""

        def compared(plan: Plan) -> tuple[Any, ...]:
            in_heap = [column.index for column in plan.columns if column.is_compared]
            return plan.comparisons, in_heap, plan.boundaries.episode

        keys = [team.key for team in earlier.teams.tracked()]
        return compared(self) == compared(earlier) and (
            not earlier.carried_bytes or [team.key for team in self.teams.tracked()][: len(keys)] == keys
        )

    def default_record(self, group: int) -> bytes | None:
        """What an added group holds for the rows that came before it."""
        if group == 0 or self.groups[group - 1].were_stored:
            return None
        names, fields = self.schema.names, self.schema.fields
        record = b"".join(default_of(names[k], fields[k]).tobytes() for k in self.groups[group - 1].fields)
        return record.ljust(self.group_widths[group], b"\0")

    def _check_agents_frames(self) -> None:
        """Three grey views would pass for one in colour, and blend into each other."""
        for column in self.columns:
            if column.coder and self.teams.owner(column.index)[1]:
                geometry = column.coder.geometry
                if (geometry.stack_axis or 0, geometry.frames) != (0, column.shape[0]):
                    raise SchemaError(
                        f"field {column.name!r} has a lossy codec, and a first axis as long as that of the "
                        "agents. Declare it with stack_axis=0 if each agent has one picture, or with "
                        "shared=True if that axis is not theirs. For a stack each, use a dict by agent"
                    )

    def _choose_partners(self, others: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Joins each `x` and `next_x` that are stored alike. Returns those of `others` that it joins too."""
        positions = {path: index for index, path in enumerate(self.schema.paths)}
        for index, path in enumerate(map(current_of, self.schema.paths)):
            if path in positions and current_of(path) is None:
                self._join(positions[path], index)
        if not all(0 <= index < len(self.columns) for pair in others for index in pair):
            raise SchemaError("the partners do not match the fields")
        return [
            (a, b)
            for a, b in others
            if (self.columns[a].coder or not 0 < self.columns[a].size < _SHARED_BYTES) and self._join(a, b)
        ]

    def _join(self, index: int, next_index: int) -> bool:
        current, following = self.columns[index], self.columns[next_index]
        a, b = self._placed[index], self._placed[next_index]
        if index == next_index or a.mutable or b.mutable or current.partner >= 0 or following.partner >= 0:
            return False
        if (a.shape, a.dtype, a.stack_axis, a.stack_size) != (b.shape, b.dtype, b.stack_axis, b.stack_size):
            return False
        if current.coder != following.coder:
            return False
        current.partner, following.partner, following.is_next = next_index, index, True
        return True

    def _compare(self) -> list[Comparison]:
        """Sets how each pair is compared as a whole. Returns all whose difference cuts an episode."""
        found = []
        for index, next_index in self.roles.pairs:
            current, following = self.columns[index], self.columns[next_index]
            a, b = self._placed[index], self._placed[next_index]
            are_partners = current.partner == next_index and following.is_next
            if a.shape != b.shape or not (are_partners or (current.size and following.size)):
                continue
            if (current.coder or following.coder) and not are_partners:
                continue
            comparison = _comparison(current, following)
            if not (a.mutable or b.mutable):
                current.is_compared = following.is_compared = are_partners
                self.comparisons += [] if are_partners and following.in_heap else [comparison]
                found.append(comparison)
            elif self.teams.is_late(index) or self.teams.is_late(next_index):  # Mutable only by their place.
                found.append(comparison)
        return found

    def _choose_storage(self) -> None:
        for column, field in zip(self.columns, self._placed, strict=True):
            compress = field.compress or (column.partner >= 0 and self.schema.fields[column.partner].compress)
            shares = column.partner >= 0 or field.stack_axis is not None or bool(compress)
            least = 0 if column.coder else _SHARED_BYTES if shares else _LARGE_BYTES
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

    def _assign_offsets(self) -> tuple[int, list[int]]:
        """Returns the size of the row record, and of each group's. Group 0 has the first mutable fields."""
        width, widths = 8 * any(column.in_heap for column in self.columns), [0]

        def join_last_group(column: ColumnPlan) -> None:
            column.group, column.mutable_offset = len(widths) - 1, widths[-1]
            widths[-1] += 8 if column.in_heap and not column.size else column.size

        for column, field in zip(self.columns, self._placed, strict=True):
            if column.index in self._added:
                continue
            mutable = field.mutable and (column.in_heap or column.size > 0)
            if column.in_heap or not mutable:
                column.offset = width
                width += 4 * column.frames if column.in_heap else column.size
            if mutable:
                join_last_group(column)
        for group in self.groups:
            widths.append(0)
            for index in group.fields:
                join_last_group(self.columns[index])
            widths[-1] = max(widths[-1], 1)
        return max(width, 1), widths

    def compile(self) -> Layout:
        columns = [
            Column(
                column,
                partial(column.coder.convert, column.name)
                if column.coder
                else partial(convert, column.name, field),
                objects.decode,
                partial(_defaults, default_of(column.name, field), field) if has_default(field) else None,
            )
            for column, field in zip(self.columns, self.schema.fields, strict=True)
        ]
        layout = Layout(self, columns)
        if self.boundaries.is_needed():
            layout.boundaries = Boundaries(layout, self.boundaries)
        if families := [
            (column.coder, [column.index, column.partner][: 1 + (column.partner >= 0)])
            for column in self.columns
            if column.coder and not column.is_next
        ]:
            layout.recorder = Recorder(families)
        return layout


def roles_of(schema: Schema, declared: Declared, ignored: Collection[Path] = ()) -> Roles:
    return Roles(dict(zip(schema.paths, schema.fields, strict=True)), declared, ignored)


def _as_placed(schema: Schema, groups: Sequence[Group]) -> list[Field]:
    """The fields, as mutable as they were when their bytes were given a place."""
    fields, listed = list(schema.fields), [index for group in groups for index in group.fields]
    if len(set(listed)) < len(listed) or not all(0 <= k < len(fields) and fields[k].mutable for k in listed):
        raise SchemaError("the groups do not match the fields")
    for group in groups:
        for index in group.fields:
            field = fields[index]
            if group.were_stored:
                fields[index] = replace(field, mutable=False)
            elif is_object(field) or is_ragged(field) or not has_default(field):
                raise SchemaError(
                    f"field {schema.names[index]!r} cannot be added to rows that are already stored: it "
                    "needs a default of numbers or bools, with a fixed shape"
                )
    return fields


def _defaults(default: Any, field: Field, rows: int | None) -> Any:
    """What stands for a field that `add` left out or, given a number of rows, `extend`."""
    if rows is None:
        return default
    if is_object(field) or is_ragged(field):
        return [default] * rows
    return np.broadcast_to(default, (rows, *default.shape))


def convert(name: str, field: Field, value: Any, many: bool) -> Any:
    """What the kernels store: an array of the field's type; for variable values, a list of byte strings."""
    shape = field.shape or ()
    if is_lossy(field) and (coder := coder_of(field)):
        return coder.convert(name, value, many)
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
