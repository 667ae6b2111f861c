"""Settles a buffer's fields at its first row."""

from collections.abc import Collection, Mapping
from typing import Any

from replaydb import schema
from replaydb._engine.options import declarations
from replaydb._kernels.memory.layout import Layout
from replaydb._store.contents import Contents
from replaydb._store.format.plan import Plan


class Layouts:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._quick_fields: Collection[str] = ()
        self.imposed: schema.Schema | None = None  # The fields, whatever the first row would suggest.

    def infer(self, row: Mapping[str, Any], many: bool) -> Layout | None:
        found = self.imposed or schema.infer(row, declarations(self._contents.options), many)
        return self._with_quick_fields(Plan(found).compile()) if found else None

    def keep_quick(self, fields: Collection[str]) -> None:
        """From now on these fields are stored raw where `compress=True` would use Zstandard."""
        self._quick_fields = fields
        if self._contents.table.layout is not None:
            self._with_quick_fields(self._contents.table.layout)

    def _with_quick_fields(self, layout: Layout) -> Layout:
        for column, field in zip(layout.columns, layout.plan.schema.fields, strict=True):
            column.quick = column.name in self._quick_fields and field.compress is True
        return layout
