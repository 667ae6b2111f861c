"""What can change (streams, priorities, mutable fields) as append-only logs, in which the last entry wins.

A checkpoint appends what changed. Once a journal is several times the size of what it describes, it starts
again with the whole state.
"""

import struct
from collections.abc import Iterator
from typing import Annotated

import msgspec
import numpy as np

from replaydb._kernels.log import Log
from replaydb._kernels.partition import Partition
from replaydb._kernels.side import SideColumn
from replaydb._kernels.table import Table
from replaydb.errors import CorruptionError
from replaydb.store.logs import JOURNALS, MUTABLE, PRIORITIES, STREAMS
from replaydb.store.manifest import Count

_ENTRY = struct.Struct("<IIQQ")  # Partition, whether row offsets are listed, base row, payload bytes.
_ENTRY_BYTES = 4 << 20
_STREAM_BYTES = 64  # About one stream's entry.
# Restarting at 5 times the state's size adds a quarter to what is written.
_GROWTH, _SLACK_BYTES = 5, 64 << 10

_Row = Annotated[int, msgspec.Meta(ge=-1, le=1 << 46)]
_Flags = Annotated[int, msgspec.Meta(ge=0, le=255)]
_Digest = Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{16})?\Z")]
_decode_streams = msgspec.json.Decoder(list[tuple[Count, int | str, _Row, _Flags, _Digest]]).decode


def _side_column(partition: Partition, kind: int) -> SideColumn | None:
    return partition.priorities if kind == PRIORITIES else partition.mutable


class Journals:
    def __init__(self, table: Table, ranges: list[tuple[int, int]] | None = None) -> None:
        self._table = table
        ranges = ranges or [(0, 0)] * len(JOURNALS)
        self.logs = {kind: Log(table.arena, *span) for kind, span in zip(JOURNALS, ranges, strict=True)}

    def record(self) -> None:
        """Appends what has changed. Being interrupted does no harm: an entry may be repeated."""
        self._record_streams()
        for kind in (PRIORITIES, MUTABLE):
            self._record_side_columns(kind)

    def _record_streams(self) -> None:
        log, partitions = self.logs[STREAMS], self._table.partitions
        whole = _STREAM_BYTES * sum(len(partition.streams.names) + 1 for partition in partitions)
        start, restart = log.end, log.end - log.start > _GROWTH * whole + _SLACK_BYTES
        for partition in partitions:
            if changes := partition.streams.changes(restart):
                text = msgspec.json.encode(changes)
                log.write(_ENTRY.pack(partition.index, 0, 0, len(text)), text)
                partition.streams.mark_saved()
        if restart:
            log.drop_before(start)

    def _record_side_columns(self, kind: int) -> None:
        log = self.logs[kind]
        columns = [(p, column) for p in self._table.partitions if (column := _side_column(p, kind))]
        whole = sum(_ENTRY.size + len(partition) * column.width for partition, column in columns)
        start, restart = log.end, log.end - log.start > _GROWTH * whole + _SLACK_BYTES
        for partition, column in columns:
            first, step = partition.first, max(_ENTRY_BYTES // column.width, 1)
            dense_from, changed = column.unsaved_from(first), column.changed_rows(first)
            listing_costs_more = len(changed) * (column.width + 4) >= (dense_from - first) * column.width
            if restart or listing_costs_more or (len(changed) and dense_from - first > 1 << 32):
                dense_from, changed = first, changed[:0]
            for at in range(0, len(changed), step):
                rows = changed[at : at + step]
                size = len(rows) * (column.width + 4)
                offsets = (rows - first).astype("<u4")
                log.write(_ENTRY.pack(partition.index, 1, first, size), offsets, column.take(rows))
            for at in range(dense_from, partition.end, step):
                values = column.take(np.arange(at, min(at + step, partition.end)))
                log.write(_ENTRY.pack(partition.index, 0, at, len(values)), values)
            column.mark_saved(partition.end)
        if restart:
            log.drop_before(start)

    def replay(self, kind: int, end: int | None = None) -> None:
        """Applies a journal, or its entries before offset `end`, to the table's restored partitions."""
        for partition, listed, base, payload in self.entries(kind, end):
            if kind == STREAMS:
                try:
                    streams = _decode_streams(payload)
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    raise CorruptionError(f"the journal of streams is damaged: {error}") from None
                for index, name, last, pending, digest in streams:
                    partition.streams.restore(
                        index, name, min(last, partition.end - 1), pending, bytes.fromhex(digest)
                    )
            elif column := _side_column(partition, kind):
                split = 4 * (len(payload) // (column.width + 4)) if listed else 0
                offsets = payload[:split] if listed else None
                column.restore(base, offsets, payload[split:], partition.first, partition.end)
        for partition in self._table.partitions if kind != STREAMS else ():
            if column := _side_column(partition, kind):
                column.mark_saved(partition.end)

    def entries(self, kind: int, end: int | None = None) -> Iterator[tuple[Partition, bool, int, memoryview]]:
        """With `end`, an entry that it cuts is left out."""
        log, partitions = self.logs[kind], self._table.partitions
        for view in log.read(log.start, log.end if end is None else end):
            at = 0
            while at < len(view):
                header = view[at : at + _ENTRY.size].tobytes().ljust(_ENTRY.size, b"\xff")
                index, listed, base, size = _ENTRY.unpack(header)
                at += _ENTRY.size + size
                if at > len(view) and end is not None:
                    return
                if at > len(view) or index >= len(partitions) or base >= 1 << 62:
                    raise CorruptionError("a journal is damaged: an entry lies outside it")
                yield partitions[index], bool(listed), base, view[at - size : at]
