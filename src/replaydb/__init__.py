"""An embedded replay buffer for reinforcement learning: crash-safe, exact on resume, larger than RAM."""

from replaydb import _moved
from replaydb._store.local.checkpoint import Checkpoint
from replaydb.batch import Batch
from replaydb.buffer import Buffer, Loader, open
from replaydb.errors import (
    CapacityError,
    CorruptionError,
    LockedError,
    NotEnoughRows,
    RemoteError,
    ReplayError,
    SchemaError,
    StateError,
    StoreError,
)
from replaydb.formats import export_to, import_from
from replaydb.sampling.episodes import Episode
from replaydb.sampling.hindsight import Hindsight
from replaydb.sampling.nstep import NStep
from replaydb.sampling.prioritized import Prioritized
from replaydb.sampling.window import Window
from replaydb.schema import Field

__version__ = "1.0.0"

_moved.register()

__all__ = [
    "Batch",
    "Buffer",
    "CapacityError",
    "Checkpoint",
    "CorruptionError",
    "Episode",
    "Field",
    "Hindsight",
    "Loader",
    "LockedError",
    "NStep",
    "NotEnoughRows",
    "Prioritized",
    "RemoteError",
    "ReplayError",
    "SchemaError",
    "StateError",
    "StoreError",
    "Window",
    "export_to",
    "import_from",
    "open",
]
