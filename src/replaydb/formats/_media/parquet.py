"""Reads a Parquet file's columns, a few rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._extras import require
from replaydb.formats._source import FormatError

_BATCH_BYTES = 2 << 20
_FILES_A_BATCH = 16  # Equal ones are stored once, so the file does not tell their size.


def arrow() -> Any:
    return require("pyarrow", "datasets")


def parquet() -> Any:
    return require("pyarrow.parquet", "datasets")


class Parquet:
    """Reading a column is quick if it goes on from, or lies near, its last rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._file = parquet().ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
            self.names: list[str] = self._file.schema_arrow.names
            metadata = self._file.metadata
            self._starts = np.cumsum(
                [0, *(metadata.row_group(k).num_rows for k in range(metadata.num_row_groups))], dtype=np.int64
            )
        self.rows = int(self._starts[-1])
        self._cursors: dict[str, tuple[int, Any, Iterator[Any]]] = {}

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (arrow().ArrowException, OSError, UnicodeError, StopIteration, KeyError) as error:
            cause = str(error).partition("\n")[0].rstrip(".") or "it has fewer rows than it says"
            raise FormatError(f"{self.path} is cut short or damaged: {cause}.") from None

    def records(self, names: list[str]) -> list[dict[str, Any]]:
        """All rows of these columns."""
        with self._reading():
            return list(self._file.read(names, use_threads=False).to_pylist())

    def read(self, name: str, start: int, stop: int) -> Any:
        """An Arrow array of at least one row."""
        if name not in self.names:
            raise FormatError(f"{self.path} has no column {name!r}.")
        group = int(np.searchsorted(self._starts, start, "right")) - 1
        first, batch, batches = self._cursors.pop(name, (self.rows, (), iter(())))
        parts = []
        with self._reading():
            if start < first or self._starts[group] > first + len(batch):
                first, batch, batches = int(self._starts[group]), (), _batches(self._file, name, group)
            while True:
                if (low := max(start - first, 0)) < len(batch):
                    parts.append(batch[low : stop - first])
                if stop <= first + len(batch):
                    break
                first, batch = first + len(batch), next(batches)
            self._cursors[name] = first, batch, batches
            return parts[0] if len(parts) == 1 else arrow().concat_arrays(parts)


def _batches(file: Any, name: str, first_group: int) -> Iterator[Any]:
    """No method, since a cursor that held its `Parquet` would keep its buffers until a full collection."""
    metadata = file.metadata
    paths = [metadata.schema.column(k).path for k in range(metadata.num_columns)]
    own = [k for k, path in enumerate(paths) if f"{path}.".startswith(f"{name}.")]
    is_file = arrow().types.is_struct(file.schema_arrow.field(name).type)
    for number in range(first_group, metadata.num_row_groups):
        group = metadata.row_group(number)
        chunks = map(group.column, own)
        size = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
        rows = min(max(_BATCH_BYTES * group.num_rows // max(size, 1), 1), 1 << 20)
        rows = min(rows, _FILES_A_BATCH) if is_file else rows
        for batch in file.iter_batches(rows, [number], [name], use_threads=False):
            column = batch.column(name)
            yield getattr(column, "storage", column)


def values_of(column: Any) -> Any:
    """An array, if the rows are numbers, or a list. Raises `ValueError` for what a field cannot hold."""
    types, inner, shape = arrow().types, column, [len(column)]
    lists = types.is_list, types.is_large_list, types.is_fixed_size_list
    leaf = column.type
    while any(is_list(leaf) for is_list in lists):
        leaf = leaf.value_type
    if not (types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf)):
        is_time = types.is_temporal(leaf) or types.is_decimal(leaf)
        return (column.cast("string") if is_time and leaf == column.type else column).to_pylist()
    while inner.type != leaf:
        if inner.null_count:
            raise ValueError("has no value in some rows")
        lengths = set(inner.value_lengths().unique().to_pylist())
        if len(lengths) > 1:
            raise ValueError(f"has rows of different lengths, {min(lengths)} and {max(lengths)}")
        shape.append(lengths.pop() if lengths else 0)
        inner = inner.flatten()
    if inner.null_count and not types.is_floating(leaf):
        raise ValueError("has no value in some rows")
    return inner.to_numpy(zero_copy_only=False).reshape(shape)
