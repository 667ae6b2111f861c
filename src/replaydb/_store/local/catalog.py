"""The segments in one directory that hold a buffer's live bytes, and the writing of those they lack."""

import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from replaydb._kernels.memory.log import Log
from replaydb._kernels.memory.pieces import tally
from replaydb._store import tuning
from replaydb._store.contents import Snapshot
from replaydb._store.format import manifest, parcel
from replaydb._store.format.logs import META, is_journal, spans_of
from replaydb._store.format.manifest import Manifest
from replaydb._store.format.segment import Content, Ints, Segment, run_bytes
from replaydb._store.local import compaction
from replaydb._store.local.directory import Directory

Logs = dict[int, Log]


class Placement(NamedTuple):
    """Pieces that the live logs are to read from their file."""

    segment: Segment
    table: Ints


class Catalog:
    """Used by one thread at a time, on snapshots in the order in which they were taken.

    Any step may fail. What is then missing from the catalog is simply written by the next attempt.
    """

    def __init__(self, directory: Directory, segments: Iterable[Segment] = (), merge_credit: int = 0) -> None:
        self.directory = directory
        self.segments = {segment.name: segment for segment in segments}
        self.merge_credit = merge_credit
        self.displaced = False  # The live logs read from a file that has been compacted away.
        self.unmapped_journal_bytes = 0
        self._open: Segment | None = None

    def let_go(self) -> None:
        """Of its segments' mappings, without which Windows cannot remove their files."""
        self.segments.clear()
        self._open = None

    def commit(self, snapshot: Snapshot, meta: bytes | None, pin: bool) -> Manifest:
        """Makes a checkpoint durable, then removes what it replaces."""
        directory, logs = self.directory, snapshot.logs
        try:
            spans = spans_of(logs)
            self._retire_lost(self.segments.values(), spans)
            self._compact(spans, snapshot.data_bytes, len(logs))
            self.merge_credit = compaction.charge(self.merge_credit, self._write_missing(logs, spans))
            self._open = None
            for segment in self.segments.values():
                segment.sync()
            new = Manifest(
                number=directory.highest + 1,
                time=time.time(),
                pinned=pin,
                state=snapshot.state,
                segments=manifest.listed(self.segments),
                meta=None if meta is None else self._write_meta(meta),
                merge_credit=self.merge_credit,
                history=directory.next_history(),
                meta_features=parcel.features_of(meta),
            )
            directory.publish(new)
            directory.retire(snapshot.state.options.keep)
            return new
        finally:
            directory.remove_unneeded(self.segments)

    def spill(self, logs: Logs, *, journals_only: bool = False) -> None:
        """Writes the logs out without making a checkpoint, so that their memory can be given up."""
        try:
            spans = spans_of(logs)
            self._retire_lost([s for s in self.segments.values() if not s.synced], spans)
            usages, new_bytes = self._usages(spans)
            # Rewriting a file that a checkpoint needs would free nothing.
            usages = [usage for usage in usages if not self.segments[usage.name].synced]
            live = sum(usage.live_bytes for usage in usages) + new_bytes
            sparse = compaction.sparsest(usages, new_bytes, live, len(logs))
            self._retire([self.segments[name] for name in sparse], spans)
            self._write_missing(logs, spans, journals_only)
        finally:
            self.directory.remove_unneeded(self.segments)

    def placements(self, logs: Logs, *, journals_only: bool = False) -> list[Placement]:
        """Maps the pieces that the live logs still hold in memory, or in files that have gone."""
        spans, found = spans_of(logs), []
        held = np.zeros_like(spans)
        for segment in self.segments.values():
            table = segment.table[segment.mapped_journal_pieces if journals_only else segment.mapped_pieces :]
            if len(table) and journals_only:
                table = _of_journals(table)
            if len(table) and tally(table, spans, held)[0]:
                segment.load(table[0, 3], table[-1, 3] + table[-1, 2] - table[-1, 1])
                found.append(Placement(segment, table))
        for segment in self.segments.values():
            segment.mapped_journal_pieces = len(segment.table)
            if not journals_only:
                segment.mapped_pieces = len(segment.table)
        self.unmapped_journal_bytes, self.displaced = 0, self.displaced and journals_only
        return found

    def _write_meta(self, meta: bytes) -> str:
        """In a file of its own, which goes when its checkpoint does."""
        segment = self.directory.new_segment(0)
        segment.append([Content(META, 0, [memoryview(meta)])])
        segment.sync()
        return segment.name

    def _usages(self, spans: Ints) -> tuple[list[compaction.Usage], int]:
        """Also returns the live bytes that no segment holds, and drops the segments that hold none."""
        usages, held = [], np.zeros_like(spans)
        for segment in list(self.segments.values()):
            live_bytes, live_pieces, _ = tally(segment.table, spans, held)
            if live_bytes:
                usages.append(compaction.Usage(segment.name, segment.size, live_bytes, live_pieces))
            else:
                self._drop(segment)
        return usages, int((spans[:, 1] - spans[:, 0] - held[:, 0]).sum())

    def _drop(self, segment: Segment) -> None:
        del self.segments[segment.name]
        if segment is self._open:
            self._open = None

    def _retire(self, segments: Collection[Segment], spans: Ints) -> None:
        """Drops segments whose live pieces are to be written again."""
        held = np.zeros_like(spans)
        for segment in segments:
            rows, journals = segment.mapped_pieces, segment.mapped_journal_pieces
            mapped = np.concatenate([segment.table[:rows], _of_journals(segment.table[rows:journals])])
            if tally(mapped, spans, held)[0]:
                segment.verify_live(spans, mapped)  # Or damage would get a fresh checksum.
                self.displaced |= rows > 0
                self.unmapped_journal_bytes += tuning.JOURNAL_BYTES
            self._drop(segment)

    def _retire_lost(self, segments: Collection[Segment], spans: Ints) -> None:
        """A purged file is written again: the logs still have its bytes, if only as a mapping."""
        sizes = self.directory.segment_sizes([segment.name for segment in segments])
        self._retire([segment for segment in segments if (sizes[segment.name] or 0) < segment.size], spans)

    def _compact(self, spans: Ints, data_bytes: int, logs: int) -> None:
        usages, new_bytes = self._usages(spans)
        chosen = compaction.sparsest(usages, new_bytes, data_bytes, logs)
        merged, self.merge_credit = compaction.choose_merges(
            [usage for usage in usages if usage.name not in chosen],
            compaction.earn(self.merge_credit, new_bytes),
        )
        chosen |= merged
        self._retire([s for s in self.segments.values() if s.name in chosen or not s.trusted], spans)

    def _missing(self, logs: Logs, spans: Ints, journals_only: bool) -> Iterator[Content]:
        held = np.zeros_like(spans)
        for segment in self.segments.values():
            tally(segment.table, spans, held)
        reached = np.maximum(held[:, 1], spans[:, 0])
        holes = self._holes(spans, np.flatnonzero(held[:, 0] != reached - spans[:, 0]))
        ends = reached.tolist()
        for number, log in logs.items():  # Journals first: they are the most use in a file cut short.
            new = [] if journals_only and not is_journal(number) else [(ends[number], log.end)]
            for start, end in (*holes.get(number, ()), *new):
                if start < end:
                    yield Content(number, start, log.read(start, end))

    def _holes(self, spans: Ints, numbers: Ints) -> dict[int, list[tuple[int, int]]]:
        """For each of these logs, the live ranges that lie before or between its pieces."""
        if not len(numbers):
            return {}
        table = np.concatenate([segment.table[:, :3] for segment in self.segments.values()])
        log, start, end = table[np.isin(table[:, 0], numbers)].T
        order = np.lexsort((start, log))
        log, start, end = log[order], start[order], end[order]
        after = np.maximum(np.where(np.diff(log, prepend=-1), 0, np.roll(end, 1)), spans[log, 0])
        holes: dict[int, list[tuple[int, int]]] = {}
        for number, first, stop in np.stack([log, after, start], 1)[after < start].tolist():
            holes.setdefault(number, []).append((first, stop))
        return holes

    def _write_missing(self, logs: Logs, spans: Ints, journals_only: bool = False) -> int:
        """Returns the number of pieces."""
        live = int((spans[:, 1] - spans[:, 0]).sum())
        limit = min(max(live // 8, tuning.MIN_SEGMENT_BYTES), tuning.MAX_SEGMENT_BYTES)
        if len(self.segments) > tuning.MAX_SEGMENTS // 2:
            limit = tuning.MAX_SEGMENT_BYTES
        missing = list(self._missing(logs, spans, journals_only))
        self.unmapped_journal_bytes += sum(content.size for content in missing if is_journal(content.log))
        for run in _runs(missing, limit):
            size, segment = run_bytes(run), self._open
            if segment is None or segment.size + size > segment.room:
                segment = self.directory.new_segment(max(size, limit))
            segment.append(run)
            self._open = self.segments[segment.name] = segment
        return len(missing)


def _of_journals(table: Ints) -> Ints:
    chosen: Ints = table[is_journal(table[:, 0])]
    return chosen


def _runs(contents: list[Content], limit: int) -> Iterator[list[Content]]:
    """Splits contents, between views, into runs of at most `limit` bytes or one view."""
    run: list[Content] = []
    size = 0
    for log, start, views in contents:
        joins = False
        for view in views:
            if run and size + len(view) > limit:
                yield run
                run, size, joins = [], 0, False
            if not joins:
                run.append(Content(log, start, []))
            run[-1].views.append(view)
            start, size, joins = start + len(view), size + len(view), True
    if run:
        yield run
