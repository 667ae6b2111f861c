"""What can change (streams, priorities, mutable fields) as append-only logs, in which the last entry wins.

A checkpoint appends what changed. Once a journal is several times the size of what it describes, it starts
again with the whole state.
"""

import struct
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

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

    def replay(self, kind: int) -> None:
        """Applies a journal to the table's restored partitions."""
        log = self.logs[kind]
        for view in log.read(log.start, log.end):
            at = 0
            while at < len(view):
                entry = self._entry(view[at : at + _ENTRY.size])
                at += _ENTRY.size + entry.size
                if at > len(view):
                    raise CorruptionError("a journal is damaged: an entry runs past its end")
                _apply(kind, entry, view[at - entry.size : at])
        for partition in self._table.partitions if kind != STREAMS else ():
            if column := _side_column(partition, kind):
                column.mark_saved(partition.end)

    def replay_around_holes(self, kind: int, piece_starts: list[int]) -> list[NDArray[np.bool_]]:
        """For a damaged journal of side columns. Returns, by partition, which rows got a value.

        Where an entry's header is lost, it goes on at the next piece, which always begins with one.
        """
        log = self.logs[kind]
        known = [np.zeros(len(partition), bool) for partition in self._table.partitions]
        holes, at = log.gaps(), log.start

        def intact(start: int, end: int) -> list[tuple[int, int]]:
            edges = [
                start,
                *(edge for hole in holes if hole[0] < end and hole[1] > start for edge in hole),
                end,
            ]
            return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]

        def read(start: int, end: int) -> memoryview:
            return memoryview(b"".join(log.read(start, end)))

        while at < log.end:
            if intact(at, at + _ENTRY.size) != [(at, at + _ENTRY.size)]:
                at = min((start for start in piece_starts if start > at), default=log.end)
                continue
            entry = self._entry(read(at, at + _ENTRY.size))
            start, at = at + _ENTRY.size, at + _ENTRY.size + entry.size
            column, first = _side_column(entry.partition, kind), entry.partition.first
            if column is None or at > log.end:
                raise CorruptionError("a journal is damaged: an entry does not fit it")
            if entry.listed:
                if intact(start, at) == [(start, at)]:
                    _apply(kind, entry, read(start, at))
                continue
            mask, width, skip = known[entry.partition.index], column.width, entry.base - first
            mask[max(skip, 0) : max(skip + entry.size // width, 0)] = False
            for a, b in intact(start, at):
                low, high = -(-(a - start) // width), (b - start) // width
                _apply(
                    kind,
                    entry._replace(base=entry.base + low),
                    read(start + low * width, start + high * width),
                )
                mask[max(skip + low, 0) : max(skip + high, 0)] = True
        return known

    def _entry(self, header: memoryview) -> "_Entry":
        index, listed, base, size = _ENTRY.unpack(header.tobytes().ljust(_ENTRY.size, b"\xff"))
        if index >= len(self._table.partitions) or base >= 1 << 62:
            raise CorruptionError("a journal is damaged: an entry names no row")
        return _Entry(self._table.partitions[index], bool(listed), base, size)


class _Entry(NamedTuple):
    partition: Partition
    listed: bool
    base: int
    size: int


def _apply(kind: int, entry: _Entry, payload: memoryview) -> None:
    partition = entry.partition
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
        split = 4 * (len(payload) // (column.width + 4)) if entry.listed else 0
        offsets = payload[:split] if entry.listed else None
        column.restore(entry.base, offsets, payload[split:], partition.first, partition.end)
