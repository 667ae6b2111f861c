"""Settles a buffer's fields at its first row, and changes them later."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from replaydb import schema
from replaydb._engine.episodes import running_streams
from replaydb._engine.inferring import first_plan, with_agents
from replaydb._engine.options import declarations
from replaydb._kernels import ROW_BITS
from replaydb._kernels.memory.layout import Layout
from replaydb._kernels.memory.side import SideColumn
from replaydb._kernels.read.gather import gather
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.table import Table
from replaydb._kernels.write.intake import check_row
from replaydb._kernels.write.writer import check_options
from replaydb._names import ROLE_NAMES
from replaydb._store.contents import Contents
from replaydb._store.format.plan import Plan

_BYTES_AT_ONCE = 16 << 20


class Layouts:
    def __init__(self, contents: Contents, forget_readings: Callable[[], None]) -> None:
        self._contents, self._forget_readings = contents, forget_readings
        self._quick_fields: Collection[str] = ()
        # The fields, whatever the first row would suggest. A plan brings its roles too.
        self.imposed: schema.Schema | Plan | None = None

    def infer(self, row: Mapping[str, Any], many: bool, given: tuple[Any, ...]) -> Layout | None:
        """The layout that takes these rows. A table that has one gains the fields of new agents."""
        table, options = self._contents.table, self._contents.options
        if table.partitions:
            return self._admit_agents(row, many, given)
        plan = self.imposed or first_plan(row, many, declarations(options), options.roles or {})
        if plan is None:
            return None
        plan = plan if isinstance(plan, Plan) else Plan(plan, roles=options.roles)
        layout = self._with_quick_fields(plan.compile())
        if layout.boundaries is not None:
            layout.boundaries.were_apart = False
        return layout

    def _admit_agents(self, row: Mapping[str, Any], many: bool, given: tuple[Any, ...]) -> Layout | None:
        table = self._contents.table
        with table.lock:
            table.check_writable()
            assert table.layout is not None
            plan = with_agents(table.layout.plan, row, many, declarations(self._contents.options))
            if plan is not table.layout.plan:
                # So that a bad call changes nothing.
                check_options(table, check_row(plan.compile(), row, many), many, *given)
                self.change(plan)
            return table.layout

    @property
    def roles(self) -> dict[str, Any]:
        layout = self._contents.table.layout
        if layout is None:
            return copy.deepcopy(self._contents.options.roles or {})
        roles: dict[str, Any] = layout.plan.roles.shown()
        if agents := layout.plan.teams.agent_keys():
            roles["agents"] = agents
        return roles

    def described_roles(self) -> list[str]:
        """For `repr`: those that the fields' own names do not tell."""
        told = []
        for role, names in self.roles.items():
            if role == "next" and names:
                told += [f"next {name}={after}" for name, after in names.items() if after != f"next_{name}"]
            elif names != role or role not in ROLE_NAMES:
                told.append(f"{role}={names}")
        return [f"roles({', '.join(told)})"] if told else []

    def change(self, plan: Plan) -> None:
        """Hold the lock. Row records stay as they are, and new groups are filled."""
        table, layout = self._contents.table, self._with_quick_fields(plan.compile())
        assert table.layout is not None
        new = range(len(table.layout.group_widths), len(plan.group_widths))
        groups = [[_filled_group(table, each, plan, group) for group in new] for each in table.partitions]
        plan.warned_of_doubts = table.layout.plan.warned_of_doubts
        self._forget_readings()
        begin_to_vanish = plan.boundaries.may_vanish and not table.layout.plan.boundaries.may_vanish

        def remember_last_rows() -> None:
            for partition in table.partitions if begin_to_vanish and table.layout is layout else ():
                names, places = running_streams(table, partition)
                columns = [column.read_as(None) if column.coder else column for column in layout.columns]
                layout.boundaries.remember(partition.streams, names, gather(table, columns, places))

        try:
            table.change_layout(layout, groups)
            remember_last_rows()
        except BaseException:  # After Ctrl-C, a reset in the next row would go unseen.
            remember_last_rows()
            raise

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
        ids = np.arange(start, stop, dtype=np.int64) + (partition.index << ROW_BITS)
        values = gather(table, [table.layout.columns[index]], ids, False, True)[0]
        return values.ravel().view(np.uint8).reshape(stop - start, column.size)
    parts: Any = {"names": ["floor", "ref"], "formats": ["<u8", "<u4"], "offsets": [0, column.offset]}
    kind = np.dtype(parts | {"itemsize": plan.width})
    records = np.frombuffer(b"".join(partition.rows.read(start * plan.width, stop * plan.width)), kind)
    return (records["floor"] + 8 * records["ref"].astype("<u8")).view(np.uint8).reshape(-1, 8)
