"""What can change (streams, priorities, mutable fields, origins) as append-only logs: the last entry wins.

A checkpoint appends what changed. Once a journal is much larger than what it describes, its oldest part is
dropped, and the values that only that part had are appended again.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from replaydb._kernels import ROW_BITS
from replaydb._kernels.memory.log import Log
from replaydb._kernels.memory.side import SideColumn
from replaydb._kernels.table import entries
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.table import Table
from replaydb._store import tuning
from replaydb._store.attrs import EpisodeAttrs
from replaydb._store.format.fields import Count
from replaydb._store.format.logs import (
    ATTRS,
    JOURNALS,
    MUTABLE,
    ORIGINS,
    PRIORITIES,
    STREAMS,
    log_number,
    spans_of,
)
from replaydb._store.format.segment import Segment
from replaydb._store.origins import episode_keys
from replaydb.errors import CorruptionError

_ENTRY = struct.Struct("<IIQQ")  # Partition, whether row offsets are listed, base row, payload bytes.
_ENTRY_BYTES = 4 << 20
ORIGIN_BYTES = 24
_STREAM_BYTES = 64  # About one stream's entry, but for a name that is a string.
# Restarting at 5 times the state's size adds a quarter to what is written.
_GROWTH, _SLACK_BYTES = 5, 64 << 10
_SLACK_BYTES_PER_PARTITION = 256
_SMALLEST_ROUND_BYTES = 16 << 10
_STRETCHES = 16  # The places at which a journal may be cut.

_Rows = range | NDArray[np.int64]
_Columns = list[tuple[Partition, SideColumn]]
_Row = Annotated[int, msgspec.Meta(ge=-1, le=1 << 46)]
_Flags = Annotated[int, msgspec.Meta(ge=0, le=255)]
_Hex = Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{2})*\Z")]
_Digest = Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{16})?\Z")]


class _StreamRecord(msgspec.Struct, array_like=True, gc=False):
    index: Count
    name: int | str
    last: _Row
    pending: _Flags
    digest: _Digest
    # Format 1 lacks these.
    evicted: Count = 0
    given: Count = 0
    carried: _Hex = ""
    course: tuple[_Row, Annotated[int, msgspec.Meta(ge=0, le=1 << 56)], bool] = (-1, 0, False)


_encode_streams = msgspec.json.Encoder().encode
_decode_streams = msgspec.json.Decoder(list[_StreamRecord]).decode


def _side_column(partition: Partition, kind: int) -> SideColumn | None:
    if kind in (PRIORITIES, ORIGINS):
        return partition.priorities if kind == PRIORITIES else partition.origins
    return partition.groups[kind // 8]


def side_width(table: Table) -> int:
    """The bytes of a row's priority and mutable values."""
    return 8 * table.prioritized + (table.layout.mutable_width if table.layout else 0)


class Journals:
    def __init__(self, table: Table, spans: dict[int, tuple[int, int]] | None = None) -> None:
        self._table = table
        spans = spans or dict.fromkeys(JOURNALS, (0, 0))
        self.logs = {kind: Log(table.arena, *span) for kind, span in spans.items()}
        self.attrs = EpisodeAttrs(partial(episode_keys, table))
        self._saved_in: list[Path] | None = None
        self._users = 0
        table.journals = list(self.logs.values())

    def log(self, kind: int) -> Log:
        """It is begun if need be."""
        if kind not in self.logs:
            self.logs[kind] = Log(self._table.arena)
            self._table.journals = list(self.logs.values())
        return self.logs[kind]

    def side_kinds(self) -> list[int]:
        """The journals that hold a value for each row."""
        groups = len(self._table.layout.group_widths) if self._table.layout else 1
        return [PRIORITIES, ORIGINS, *(log_number(group, MUTABLE) for group in range(groups))]

    def _side_logs(self) -> dict[int, Log]:
        return {kind: self.logs[kind] for kind in self.side_kinds() if kind in self.logs}

    def _columns(self, kind: int) -> list[SideColumn | None]:
        return [_side_column(partition, kind) for partition in self._table.partitions]

    def record(self, data_bytes: int) -> None:
        """Appends what has changed. Being interrupted does no harm: an entry may be repeated."""
        self._recall()
        self._record_streams()
        if self.attrs.names:
            self.attrs.prune_if_due(self._table.size)
            self.attrs.record(self.log(ATTRS))
        for kind in self.side_kinds():
            if columns := [(p, column) for p in self._table.partitions if (column := _side_column(p, kind))]:
                self._record_changes(self.log(kind), columns)
                self._trim(kind, columns, data_bytes)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """While a snapshot is taken, a `save` from a signal handler must not release them."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1

    def release(self, saved_in: Iterable[Path]) -> None:
        """For a buffer with no store of its own: frees the journals, which a copy has in these files."""
        if self._users:
            return
        sides = self._side_logs().values()
        if self._saved_in is not None or sum(log.end - log.start for log in sides) > tuning.JOURNAL_BYTES:
            self._saved_in = list(saved_in)
            for log in sides:
                log.forget(log.end)

    def _recall(self) -> None:
        """Maps what was released. Where those files have gone or changed, `_trim` starts afresh."""
        sides = self._side_logs()
        spans = spans_of(sides)
        while self._saved_in:
            with suppress(CorruptionError, OSError):
                segment = Segment.read(self._saved_in.pop())
                segment.verify_live(spans)
                segment.place(sides)

    def _record_streams(self) -> None:
        log, partitions = self.logs[STREAMS], self._table.partitions
        start, restart = log.end, _outgrows_streams(log.end - log.start, partitions)
        for partition in partitions:
            if changes := partition.streams.unsaved(restart):
                text = _encode_streams(changes)
                log.write(_ENTRY.pack(partition.index, 0, 0, len(text)), text)
                partition.streams.mark_saved()
        if restart:
            log.drop_before(start)

    @staticmethod
    def _record_changes(log: Log, columns: _Columns) -> None:
        start, new = log.end, [range(column.unsaved_from(p.first), p.end) for p, column in columns]
        _write_by_age(log, columns, new)
        if all(rows.start == p.first for rows, (p, _) in zip(new, columns, strict=True)):  # As after a sweep.
            log.drop_before(start)
        for partition, column in columns:
            _write_rows(log, partition, column, column.changed_rows(partition.first))
            column.mark_saved(partition.end)

    def _trim(self, kind: int, columns: _Columns, data_bytes: int) -> None:
        """Holds the dead bytes of these journals together to half of the buffer's data."""
        log, table, width = self.logs[kind], self._table, columns[0][1].width
        whole = _ENTRY.size * len(columns) + width * sum(p.end - p.first for p, _ in columns)
        dead = min(
            (_GROWTH - 1) * whole,
            data_bytes * width // (2 * (side_width(table) + ORIGIN_BYTES * table.is_curated)),
        )
        dead += _SLACK_BYTES + _SLACK_BYTES_PER_PARTITION * len(columns)
        cut, rows = log.end, [range(partition.first, partition.end) for partition, _ in columns]
        orphans: Sequence[_Rows] = rows
        if not log.gaps():
            if log.end - log.start <= whole + dead:
                return
            with suppress(CorruptionError):  # Then all of it is written afresh.
                cut, orphaned = self._cheapest_cut(kind, width, whole, dead)
                masks = np.split(orphaned, np.cumsum([len(live) for live in rows], dtype=np.int64))
                orphans = [np.flatnonzero(mask) + live.start for mask, live in zip(masks, rows, strict=False)]
        _write_by_age(log, columns, orphans)
        log.drop_before(cut)

    def _cheapest_cut(self, kind: int, width: int, whole: int, dead: int) -> tuple[int, NDArray[np.bool_]]:
        """Where a cut costs the least for the room that it makes, and which rows it leaves with no entry."""
        log, partitions = self.logs[kind], self._table.partitions
        starts, last, counts = entries.last_stretches(log, partitions, self._columns(kind), _STRETCHES)
        cuts, orphans = np.array([*starts[1:], log.end], np.int64), np.cumsum(counts)
        costs = np.minimum(orphans * (width + 4) + np.minimum(orphans, len(partitions)) * _ENTRY.size, whole)
        rooms = whole + dead - (log.end - cuts) - costs
        best = int(np.where(rooms >= dead // 4, (costs + 1) / np.maximum(rooms, 1), np.inf).argmin())
        return int(cuts[best]), last <= best

    def replay(self, kind: int) -> None:
        """Applies a journal to the table's restored partitions."""
        log, partitions = self.logs[kind], self._table.partitions
        if kind == ATTRS:
            self.attrs.replay(log)
            return
        if kind != STREAMS:
            entries.replay(log, partitions, self._columns(kind))
            for partition in partitions:
                if column := _side_column(partition, kind):
                    column.mark_saved(partition.end)
            return
        for view in log.read(log.start, log.end):
            at = 0
            while at < len(view):
                entry = self._entry(view[at : at + _ENTRY.size])
                at += _ENTRY.size + entry.size
                if at > len(view):
                    raise CorruptionError("a journal is damaged: an entry runs past its end")
                _apply(kind, entry, view[at - entry.size : at])

    def replay_around_holes(self, kind: int, piece_starts: list[int]) -> list[NDArray[np.bool_]]:
        """For a damaged journal of side columns. Returns, by partition, which rows got a value.

        Where an entry's header is lost, it goes on at the next piece, which always begins with one.
        """
        log = self.logs[kind]
        known = [np.zeros(partition.end - partition.first, bool) for partition in self._table.partitions]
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


def _outgrows_streams(journal_bytes: int, partitions: Sequence[Partition]) -> bool:
    room = (journal_bytes - _SLACK_BYTES) // _GROWTH
    room -= _STREAM_BYTES * sum(len(partition.streams.names) + 1 for partition in partitions)
    names = (name for partition in partitions for name in partition.streams.names)
    return room > 0 and room > sum(len(name.encode()) for name in names if isinstance(name, str))


def _write_by_age(log: Log, columns: _Columns, rows: Sequence[_Rows]) -> None:
    """Each partition's oldest rows first, so that eviction kills the journal from its start."""
    size = sum(len(own) * column.width for own, (_, column) in zip(rows, columns, strict=True))
    rounds = min(size // (_SMALLEST_ROUND_BYTES * len(columns) + 1) + 1, _STRETCHES)
    for k in range(rounds):
        for own, (partition, column) in zip(rows, columns, strict=True):
            _write_rows(log, partition, column, own[len(own) * k // rounds : len(own) * (k + 1) // rounds])


def _write_rows(log: Log, partition: Partition, column: SideColumn, rows: _Rows) -> None:
    """The rows are in order. Where a list would cost more, those between them are written too."""
    if not len(rows):
        return
    first, end, step = int(rows[0]), int(rows[-1]) + 1, max(_ENTRY_BYTES // column.width, 1)
    if len(rows) * (column.width + 4) >= (end - first) * column.width or end - first > 1 << 32:
        for at in range(first, end, step):
            values = column.take(np.arange(at, min(at + step, end), dtype=np.int64))
            log.write(_ENTRY.pack(partition.index, 0, at, len(values)), values)
        return
    for part in (np.asarray(rows[at : at + step]) for at in range(0, len(rows), step)):
        header = _ENTRY.pack(partition.index, 1, first, len(part) * (column.width + 4))
        log.write(header, (part - first).astype("<u4"), column.take(part))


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
        for saved in streams:
            last, digest = min(saved.last, partition.end - 1), bytes.fromhex(saved.digest)
            # Counting on from an absurd number must not give one that the next reader refuses.
            evicted, given = min(saved.evicted, 1 << ROW_BITS), min(saved.given, partition.end)
            partition.streams.restore(
                saved.index,
                saved.name,
                last,
                saved.pending,
                digest,
                evicted,
                given,
                bytes.fromhex(saved.carried),
                saved.course,
            )
    elif column := _side_column(partition, kind):
        split = 4 * (len(payload) // (column.width + 4)) if entry.listed else 0
        offsets = payload[:split] if entry.listed else None
        column.restore(entry.base, offsets, payload[split:], partition.first, partition.end)
