"""Writes a snapshot to another directory, reusing the segments that it already has."""

from pathlib import Path

import numpy as np

from replaydb._kernels.memory.pieces import tally
from replaydb._store.contents import Snapshot
from replaydb._store.format.logs import needed_spans
from replaydb._store.format.manifest import Identity, Manifest
from replaydb._store.format.segment import Ints, Segment
from replaydb._store.local import checkpoint
from replaydb._store.local.catalog import Catalog, Logs
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.local.directory import Directory
from replaydb.errors import CorruptionError, StoreError

_COMPARE_BYTES = 4 << 20


def another_store(where: object) -> StoreError:
    return StoreError(
        f"{where} holds another buffer's store: choose a new path, or pass overwrite=True to make "
        "this buffer its newest checkpoint"
    )


class Copier:
    """One buffer's copies. It remembers the last manifest written to each, to skip comparing next time."""

    def __init__(self) -> None:
        self._written: dict[Path, Manifest] = {}

    def save(
        self, path: Path, snapshot: Snapshot, meta: bytes | None, pin: bool, overwrite: bool
    ) -> Checkpoint:
        identity = Identity(snapshot.state.store, snapshot.state.options)
        directory = Directory(path, writable=True, create=identity)
        try:
            newest = next(reversed(directory.intact()), None)
            if (
                not overwrite
                and directory.highest
                and (newest is None or newest.state.store != identity.store)
            ):
                raise another_store(path)
            directory.prepare(identity)
            catalog = Catalog(directory)
            if (
                newest
                and newest.state.store == identity.store
                and newest.state.layout == snapshot.state.layout
            ):
                known = self._written.pop(path, None) == newest
                catalog = Catalog(
                    directory, _reusable(directory, newest, snapshot, known), newest.merge_credit
                )
            self._written[path] = manifest = catalog.commit(snapshot, meta, pin)
            for stale in list(self._written)[:-16]:
                del self._written[stale]
            snapshot.copied_to = [segment.path for segment in catalog.segments.values()]
            return checkpoint.written(manifest, meta)
        finally:
            directory.close()


def _reusable(directory: Directory, newest: Manifest, snapshot: Snapshot, known: bool) -> list[Segment]:
    """After a rollback the same offsets hold other bytes, so a copy not just written is compared."""
    try:
        segments = [Segment.read(directory.segment_path(name)) for name in newest.segment_names()]
        spans = needed_spans(snapshot.state)
        return segments if known or all(_matches(s, snapshot.logs, spans) for s in segments) else []
    except CorruptionError:
        return []


def _matches(segment: Segment, logs: Logs, spans: Ints) -> bool:
    if tally(segment.table, spans, np.zeros_like(spans))[2]:
        return False
    segment.verify_live(spans)
    for piece in segment.pieces:
        at = max(piece.start, int(spans[piece.log, 0]))
        if at >= piece.end:
            continue
        theirs = np.frombuffer(memoryview(segment.region(piece)), np.uint8)
        for view in logs[piece.log].read(at, piece.end):
            for skip in range(0, len(view), _COMPARE_BYTES):
                ours = np.frombuffer(view[skip : skip + _COMPARE_BYTES], np.uint8)
                if not np.array_equal(ours, theirs[at - piece.start :][: len(ours)]):
                    return False
                at += len(ours)
    return True
