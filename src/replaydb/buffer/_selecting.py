"""What a `Buffer` does for its subsets, beyond being read."""

from collections.abc import Callable
from typing import Any

from replaydb._engine.engine import Engine
from replaydb._engine.source import Ids
from replaydb._engine.subsets import save_subset
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.remote.urls import PathLike, local_path, remote_url
from replaydb._values import as_count, as_flag
from replaydb.batch import Batch
from replaydb.buffer._copy.device_copy import DeviceCopy
from replaydb.buffer._loader import Loader
from replaydb.sampling.readable import Readable, Reads, Subset


class LocalReadable(Readable):
    _engine: Engine

    def _drawn_for_subset(self, size: int, draw: Callable[[], Batch]) -> Batch:
        limiter = self._engine.limit.limiter
        if limiter is None:
            return draw()
        with limiter.sampling(size):
            return draw()

    def _loader_for_subset(self, sample: Callable[..., Batch], *arguments: Any) -> Loader:
        return Loader(self._engine, sample, *arguments)

    def _copy_for_subset(self, subset: Subset, reads: Reads, *arguments: Any) -> DeviceCopy:
        return DeviceCopy(self._engine, subset, reads, *arguments)

    def _save_subset(self, ids: Callable[[], Ids], path: PathLike, *arguments: Any) -> Checkpoint:
        rows, meta, overwrite, pin = arguments
        target, rows = (
            remote_url(path) or local_path(path),
            None if rows is None else as_count(rows, "rows", 0),
        )
        overwrite, pin = as_flag(overwrite, "overwrite"), as_flag(pin, "pin")
        return save_subset(self._engine, ids, target, rows, meta, overwrite, pin)
