"""The segments in one directory that hold a buffer's live bytes, and the writing of those they lack."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from replaydb._kernels import memory
from replaydb._kernels.log import Log
from replaydb.store import compaction, manifest, tuning
from replaydb.store.contents import Snapshot
from replaydb.store.directory import Directory
from replaydb.store.logs import META
from replaydb.store.manifest import Manifest
from replaydb.store.segment import Content, Piece, Segment, run_bytes

Logs = dict[int, Log]
Placement = tuple[int, int, memory.Piece]  # Log, start, and the mapped bytes to serve from there on.


def _live_bytes(piece: Piece, logs: Logs) -> int:
    log = logs.get(piece.log)
    return 0 if log is None else max(min(piece.end, log.end) - max(piece.start, log.start), 0)


class Catalog:
    """Used by one thread at a time, on snapshots in the order in which they were taken.

    Any step may fail. What is then missing from the catalog is simply written by the next attempt.
    """

    def __init__(self, directory: Directory, segments: Iterable[Segment] = (), merge_credit: int = 0) -> None:
        self.directory = directory
        self.segments = {segment.name: segment for segment in segments}
        self.merge_credit = merge_credit
        self.displaced = False  # The live logs read from a file that has been compacted away.
        self._open: Segment | None = None

    def commit(self, snapshot: Snapshot, meta: bytes | None, pin: bool) -> Manifest:
        """Makes a checkpoint durable, then removes what it replaces."""
        directory, logs = self.directory, snapshot.logs
        try:
            self._compact(logs)
            self.merge_credit = compaction.charge(self.merge_credit, self._write_missing(logs))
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
            )
            directory.publish(new)
            directory.retire(snapshot.state.options.keep)
            return new
        finally:
            directory.remove_unneeded(self.segments)

    def spill(self, logs: Logs) -> None:
        """Writes the logs out without making a checkpoint, so that their memory can be given up."""
        try:
            self._usages(logs)
            self._write_missing(logs)
        finally:
            self.directory.remove_unneeded(self.segments)

    def placements(self, logs: Logs) -> list[Placement]:
        """Maps the pieces that the live logs still hold in memory, or in files that have gone."""
        found: list[Placement] = []
        for segment in self.segments.values():
            for piece in segment.pieces[segment.mapped_pieces :]:
                if _live_bytes(piece, logs):
                    segment.mapping().load(piece.offset, piece.end - piece.start, False)
                    found.append((piece.log, piece.start, segment.region(piece)))
        for segment in self.segments.values():
            segment.mapped_pieces = len(segment.pieces)
        self.displaced = False
        return found

    def _write_meta(self, meta: bytes) -> str:
        """In a file of its own, which goes when its checkpoint does."""
        segment = self.directory.new_segment(0)
        segment.append([Content(META, 0, [memoryview(meta)])])
        segment.sync()
        return segment.name

    def _usages(self, logs: Logs) -> list[compaction.Usage]:
        """Also drops the segments that hold nothing live."""
        usages = []
        for segment in list(self.segments.values()):
            live = [size for piece in segment.pieces if (size := _live_bytes(piece, logs))]
            if live:
                usages.append(compaction.Usage(segment.name, segment.size, sum(live), len(live)))
            else:
                self._drop(segment)
        return usages

    def _drop(self, segment: Segment) -> None:
        del self.segments[segment.name]
        if segment is self._open:
            self._open = None

    def _compact(self, logs: Logs) -> None:
        usages = self._usages(logs)
        new_bytes = sum(log.end - log.start for log in logs.values()) - sum(u.live_bytes for u in usages)
        chosen, self.merge_credit = compaction.choose(usages, compaction.earn(self.merge_credit, new_bytes))
        for segment in [s for s in self.segments.values() if s.name in chosen or not s.trusted]:
            for piece in segment.pieces[: segment.mapped_pieces]:
                if _live_bytes(piece, logs):
                    segment.verify(piece, logs[piece.log].start)  # Or damage would get a fresh checksum.
                    self.displaced = True
            self._drop(segment)

    def _missing(self, logs: Logs) -> Iterator[Content]:
        held: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for segment in self.segments.values():
            for piece in segment.pieces:
                held[piece.log].append((piece.start, piece.end))
        for number, log in logs.items():  # Journals first: they are the most use in a file cut short.
            at = log.start
            for start, end in sorted([*held[number], (log.end, log.end)]):
                if at < min(start, log.end):
                    yield Content(number, at, log.read(at, min(start, log.end)))
                at = max(at, end)

    def _write_missing(self, logs: Logs) -> int:
        """Returns the number of pieces."""
        live = sum(log.end - log.start for log in logs.values())
        limit = min(max(live // 8, tuning.MIN_SEGMENT_BYTES), tuning.MAX_SEGMENT_BYTES)
        if len(self.segments) > tuning.MAX_SEGMENTS // 2:
            limit = tuning.MAX_SEGMENT_BYTES
        missing = list(self._missing(logs))
        for run in _runs(missing, limit):
            size, segment = run_bytes(run), self._open
            if segment is None or segment.size + size > segment.room:
                segment = self.directory.new_segment(max(size, limit))
            segment.append(run)
            self._open = self.segments[segment.name] = segment
        return len(missing)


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
