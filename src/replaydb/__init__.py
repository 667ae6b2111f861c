"""An embedded replay buffer for reinforcement learning: crash-safe, exact on resume, larger than RAM."""

from replaydb import _moved, batch
from replaydb._engine.episodes import Episode
from replaydb._store.local.checkpoint import Checkpoint
from replaydb.batch import Batch
from replaydb.buffer import Buffer, DeviceCopy, Loader, open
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
from replaydb.sampling.readable import Subset
from replaydb.sampling.samplers.by_episode import ByEpisode
from replaydb.sampling.samplers.mixture import Mixture
from replaydb.sampling.samplers.prioritized import Prioritized
from replaydb.sampling.samplers.queue import Queue
from replaydb.sampling.samplers.ranked import Ranked
from replaydb.sampling.samplers.recent import Recent
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.samplers.scope import Rows
from replaydb.sampling.samplers.uniform import Uniform
from replaydb.sampling.views.episodes import Episodes
from replaydb.sampling.views.hindsight import Hindsight
from replaydb.sampling.views.nstep import NStep
from replaydb.sampling.views.offsets import Offsets
from replaydb.sampling.views.view import View, ViewSource
from replaydb.sampling.views.window import Window
from replaydb.schema import Field

__version__ = "1.0.0"

_moved.register()
batch.register_with_jax()

__all__ = [
    "Batch",
    "Buffer",
    "ByEpisode",
    "CapacityError",
    "Checkpoint",
    "CorruptionError",
    "DeviceCopy",
    "Episode",
    "Episodes",
    "Field",
    "Hindsight",
    "Loader",
    "LockedError",
    "Mixture",
    "NStep",
    "NotEnoughRows",
    "Offsets",
    "Prioritized",
    "Queue",
    "Ranked",
    "Recent",
    "RemoteError",
    "ReplayError",
    "Rows",
    "Sampler",
    "SchemaError",
    "StateError",
    "StoreError",
    "Subset",
    "Uniform",
    "View",
    "ViewSource",
    "Window",
    "export_to",
    "import_from",
    "open",
]
