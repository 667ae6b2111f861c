"""Settles a buffer's fields at its first row, and changes them later."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from replaydb import schema
from replaydb._engine.options import declarations
from replaydb._kernels import ROW_BITS
from replaydb._kernels.memory.layout import Layout
from replaydb._kernels.memory.side import SideColumn
from replaydb._kernels.read.gather import gather
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.table import Table
from replaydb._store.contents import Contents
from replaydb._store.format.plan import Plan

_BYTES_AT_ONCE = 16 << 20


class Layouts:
    def __init__(self, contents: Contents, forget_readings: Callable[[], None]) -> None:
        self._contents, self._forget_readings = contents, forget_readings
        self._quick_fields: Collection[str] = ()
        self.imposed: schema.Schema | None = None  # The fields, whatever the first row would suggest.

    def infer(self, row: Mapping[str, Any], many: bool) -> Layout | None:
        found = self.imposed or schema.infer(row, declarations(self._contents.options), many)
        return self._with_quick_fields(Plan(found).compile()) if found else None

    @property
    def roles(self) -> dict[str, Any]:
        return dict(self._contents.options.roles or {})

    def described_roles(self) -> list[str]:
        """For `repr`."""
        return [f"{role}={name}" for role, name in self.roles.items()]

    def change(self, plan: Plan) -> None:
        """Hold the lock. Row records stay as they are, and new groups are filled."""
        table, layout = self._contents.table, self._with_quick_fields(plan.compile())
        assert table.layout is not None
        new = range(len(table.layout.group_widths), len(plan.group_widths))
        groups = [[_filled_group(table, each, plan, group) for group in new] for each in table.partitions]
        self._forget_readings()
        table.change_layout(layout, groups)

    def keep_quick(self, fields: Collection[str]) -> None:
        """From now on these fields are stored raw where `compress=True` would use Zstandard."""
        self._quick_fields = fields
        if self._contents.table.layout is not None:
            self._with_quick_fields(self._contents.table.layout)

    def _with_quick_fields(self, layout: Layout) -> Layout:
        for column, field in zip(layout.columns, layout.plan.schema.fields, strict=True):
            column.quick = column.name in self._quick_fields and field.compress is True
        return layout


def _filled_group(table: Table, partition: Partition, plan: Plan, group: int) -> SideColumn:
    width, first, end = plan.group_widths[group], partition.first, partition.end
    column = partition.new_group(width)
    if (default := plan.default_record(group)) is not None:
        column.fill(default, first, end)
        return column
    step = max(_BYTES_AT_ONCE // max(width, plan.width), 1)
    for start in range(first, end, step):
        stop = min(start + step, end)
        records = np.zeros((stop - start, width), np.uint8)
        for index in plan.groups[group - 1].fields:
            values = _stored_values(table, partition, plan, index, start, stop)
            records[:, plan.columns[index].mutable_offset :][:, : values.shape[1]] = values
        column.restore(start, None, records.ravel().data, first, end)
    return column


def _stored_values(table: Table, partition: Partition, plan: Plan, index: int, start: int, stop: int) -> Any:
    """A row of bytes for each: the value or, if its size varies, where it lies in the heap."""
    assert table.layout is not None
    column = plan.columns[index]
    if column.size or not column.in_heap:
        ids = np.arange(start, stop) + (partition.index << ROW_BITS)
        values = gather(table, [table.layout.columns[index]], ids, False, True)[0]
        return values.ravel().view(np.uint8).reshape(stop - start, column.size)
    parts: Any = {"names": ["floor", "ref"], "formats": ["<u8", "<u4"], "offsets": [0, column.offset]}
    kind = np.dtype(parts | {"itemsize": plan.width})
    records = np.frombuffer(b"".join(partition.rows.read(start * plan.width, stop * plan.width)), kind)
    return (records["floor"] + 8 * records["ref"].astype("<u8")).view(np.uint8).reshape(-1, 8)
