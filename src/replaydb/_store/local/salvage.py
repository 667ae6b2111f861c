"""Finds what is intact in a damaged store, block by block."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels import BEGINS, GAP, ROW_BITS, STEP_BITS
from replaydb._kernels.memory import arena
from replaydb._kernels.memory.log import Log
from replaydb._kernels.memory.pieces import block_bytes
from replaydb._kernels.read.gather import gather
from replaydb._kernels.table.partition import Partition
from replaydb._store.attrs import EpisodeAttrs
from replaydb._store.contents import Contents
from replaydb._store.format import logs
from replaydb._store.format.manifest import Manifest
from replaydb._store.format.segment import Piece, Segment
from replaydb._store.local import loading
from replaydb._store.local.inventory import Inventory
from replaydb._store.origins import stored_origins
from replaydb.errors import CorruptionError

Progress = Callable[[int, int], object]

_PROBE_ROWS = 256


class Inspection:
    """Reads every byte of every file that a checkpoint names, once."""

    def __init__(self, directory: Inventory, progress: Progress | None = None) -> None:
        self.directory = directory
        names = dict.fromkeys(name for found in directory.manifests.values() for name in found.file_names())
        self.segments = {name: Segment.read(directory.segment_path(name), salvage=True) for name in names}
        self.problems = {name: segment.problem for name, segment in self.segments.items() if segment.problem}
        self.bad_blocks: dict[tuple[str, Piece], list[int]] = {}
        self.bytes_checked = 0
        total = sum(segment.size for segment in self.segments.values())
        for segment in self.segments.values():
            for piece in [] if _is_intact(segment) else segment.pieces:
                self._check(segment, piece)
            self.bytes_checked += segment.size
            if progress:
                progress(self.bytes_checked, total)

    def _check(self, segment: Segment, piece: Piece) -> None:
        try:
            segment.verify(piece)
        except (CorruptionError, OSError) as error:
            self.problems.setdefault(segment.name, str(error))
            present = -(-segment.region(piece).size // block_bytes(piece.end - piece.start))
            self.bad_blocks[segment.name, piece] = [
                block for block in range(present) if not segment.block_is_intact(piece, block)
            ] + [present]

    def intact_regions(self, segment: Segment, piece: Piece) -> list[tuple[int, arena.Piece]]:
        """(log offset, bytes) for each run of good blocks."""
        regions, at, size = [], 0, segment.region(piece).size
        unit, bad = block_bytes(piece.end - piece.start), self.bad_blocks.get((segment.name, piece), [])
        for stop in [*(block * unit for block in bad), size]:
            if at < min(stop, size):
                mapped = arena.Piece(segment.mapping(), piece.offset + at, min(stop, size) - at)
                regions.append((piece.start + at, mapped))
            at = stop + unit
        return regions


def _is_intact(segment: Segment) -> bool:
    try:
        segment.verify_live(None)
    except (CorruptionError, OSError):
        return False
    return True


@dataclass
class Salvage:
    """A checkpoint with holes. For each partition: which rows can be read, and their step words."""

    manifest: Manifest
    contents: Contents
    meta: bytes | None = None
    kept: list[NDArray[np.bool_]] = field(default_factory=list)
    words: list[NDArray[np.uint32]] = field(default_factory=list)
    has_stream_names: bool = True
    notes: list[str] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(int(mask.sum()) for mask in self.kept)


_JOURNAL_NOTES = {
    logs.STREAMS: "the streams' names were lost, so they are numbered afresh, a Queue starts over, and an "
    "episode whose first rows were evicted may count its steps from the oldest that it has",
    logs.PRIORITIES: "some priorities were lost: those rows have an earlier one, or 1",
    logs.MUTABLE: "some mutable values were lost: those rows hold earlier ones, or are left out",
    logs.ORIGINS: "some rows' origins were lost: those rows are left out, and removed ones may be back",
    logs.ATTRS: "some attrs were lost: those episodes have earlier ones, or none",
}


def salvage(inspection: Inspection, manifest: Manifest) -> Salvage:
    where = inspection.directory.manifest_path(manifest.number)
    segments = [inspection.segments[name] for name in manifest.segment_names()]
    if manifest.state.rows > max(64 * sum(segment.size for segment in segments), 1 << 24):
        raise CorruptionError(f"nearly all the files that {where} needs are missing")
    found = Salvage(manifest, loading.restore(manifest.state, "", where))
    contents, live = found.contents, found.contents.logs()
    for segment in segments:
        for piece in (piece for piece in segment.pieces if piece.log in live):
            for start, region in inspection.intact_regions(segment, piece):
                live[piece.log].place(start, region)

    width = manifest.state.layout.row_bytes if manifest.state.layout else 1
    found.kept = [_covered(p.rows, width) for p in contents.table.partitions]
    for kind in contents.journals.logs:
        _replay(found, kind, [piece.start for s in segments for piece in s.pieces if piece.log == kind])
    contents.configure(manifest.state.options)
    try:
        found.meta = loading.read_meta(inspection.directory, manifest)
    except CorruptionError:
        found.notes.append("the checkpoint's meta was lost")

    for partition, kept in zip(contents.table.partitions, found.kept, strict=True):
        if partition.origins is not None:
            kept &= ~stored_origins(partition).is_hole
        if partition.heap.log.gaps():
            _drop_unreadable(contents, partition, kept)
        found.words.append(_step_words(partition))
        if len(kept) and found.words[-1].max() >> STEP_BITS >= len(partition.streams.names):
            found.has_stream_names = False
        if partition.steps.gaps():
            found.notes.append(f"some episode boundaries of partition {partition.name!r} were lost, and cut")
        if partition.origins is not None and (missing := len(partition) - int(kept.sum())) > 0:
            found.notes.append(f"partition {partition.name!r} lost {missing:,} of {len(partition):,} rows")
        elif partition.origins is None and not kept.all():
            lost = np.flatnonzero(~kept) + partition.first
            found.notes.append(
                f"partition {partition.name!r} lost {len(lost):,} of {len(kept):,} rows, "
                f"between rows {lost[0]:,} and {lost[-1]:,}"
            )
    return found


def _covered(log: Log, width: int) -> NDArray[np.bool_]:
    covered = np.ones((log.end - log.start) // width, bool)
    for start, end in log.gaps():
        covered[(start - log.start) // width : -(-(end - log.start) // width)] = False
    return covered


def _replay(found: Salvage, kind: int, piece_starts: list[int]) -> None:
    journals = found.contents.journals
    if not journals.logs[kind].gaps():
        try:
            return journals.replay(kind)
        except CorruptionError:
            if kind not in (logs.STREAMS, logs.ATTRS):  # The rows can do without those.
                raise
    if (note := _JOURNAL_NOTES.get(kind, _JOURNAL_NOTES[logs.MUTABLE])) not in found.notes:
        found.notes.append(note)
    if kind == logs.ATTRS:
        return _replay_intact_attrs(journals.attrs, journals.logs[kind], piece_starts)
    if kind == logs.STREAMS:
        found.has_stream_names = False
        return None
    known, layout = journals.replay_around_holes(kind, piece_starts), found.contents.table.layout
    for partition, kept, valued in zip(found.contents.table.partitions, found.kept, known, strict=True):
        if kind % 8 == logs.MUTABLE:
            if layout is None or layout.plan.default_record(kind // 8) is None:
                kept &= valued
        elif kind == logs.ORIGINS:
            kept &= valued | (partition.origins is None)
        elif partition.priorities:
            lost = np.flatnonzero(~valued).astype("<u4")
            partition.priorities.restore(
                partition.first, lost.data, np.ones(len(lost)).data, partition.first, partition.end
            )
    return None


def _replay_intact_attrs(attrs: EpisodeAttrs, log: Log, piece_starts: list[int]) -> None:
    """Each piece begins with an entry, and is read as far as it is intact."""
    starts = sorted({max(start, log.start) for start in piece_starts if start < log.end})
    for start, end in pairwise([*starts, log.end]):
        end = min([end, *(max(gap[0], start) for gap in log.gaps() if gap[1] > start)])
        with suppress(CorruptionError):
            attrs.replay_entries(memoryview(b"".join(log.read(start, end))))


def _drop_unreadable(contents: Contents, partition: Partition, kept: NDArray[np.bool_]) -> None:
    """A frame may serve many rows, so the only sure test is to read them."""
    table, first_id = contents.table, (partition.index << ROW_BITS) + partition.first
    columns = [c.read_as(None) if c.coder else c for c in (table.layout.columns if table.layout else [])]
    rows = np.flatnonzero(kept)
    pending = [rows[at : at + _PROBE_ROWS] for at in range(0, len(rows), _PROBE_ROWS)]
    while pending:
        rows = pending.pop()
        try:
            gather(table, columns, rows + first_id)
        except CorruptionError:
            if len(rows) == 1:
                kept[rows] = False
            else:
                pending += np.array_split(rows, 2)


def _step_words(partition: Partition) -> NDArray[np.uint32]:
    """A row whose word is lost stands alone, and no stream continues across it."""
    log = partition.steps
    words, at = np.full(partition.end - partition.first, BEGINS | GAP, np.uint32), log.start
    for start, end in [*log.gaps(), (log.end, log.end)]:
        start -= start % logs.STEP_BYTES
        if at < start:
            known = np.frombuffer(b"".join(log.read(at, start)), "<u4").copy()
            if at > log.start:
                known[np.unique(known >> STEP_BITS, return_index=True)[1]] |= BEGINS | GAP
            words[(at - log.start) // logs.STEP_BYTES :][: len(known)] = known
        at = end + -end % logs.STEP_BYTES
    return words
