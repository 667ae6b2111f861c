"""Lets pickles from earlier releases load, though they name classes by modules that have since moved."""

import importlib
import sys
from types import ModuleType

_MOVED = {
    "replaydb.distributed._channel": "replaydb.distributed",
    "replaydb.distributed._rate_limit": "replaydb.distributed",
    "replaydb.distributed._shard_batches": "replaydb",
    "replaydb.formats._inference": "replaydb.formats._legacy.inference",
    "replaydb.sampling.episodes": "replaydb",
    "replaydb.sampling.hindsight": "replaydb",
    "replaydb.sampling.nstep": "replaydb",
    "replaydb.sampling.prioritized": "replaydb",
    "replaydb.sampling.window": "replaydb",
    "replaydb.store": "replaydb",
    "replaydb.store.checkpoint": "replaydb",
}
_RENAMED = {
    ("replaydb.distributed._shard_batches", "_JoinedBatch"): "Batch",
    ("replaydb.formats._inference", "Column"): "SeenValues",
}


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # Tools that go through sys.modules must not cause imports.
            raise AttributeError(name)
        name = _RENAMED.get((self.__name__, name), name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), name)


def register() -> None:
    sys.modules.update({name: _Moved(name) for name in _MOVED})
