"""An embedded replay buffer for reinforcement learning: crash-safe, exact on resume, larger than RAM.

Start with `Buffer`. A `Sampler` chooses which rows a `Batch` has, and a `View` says what is read around each
of them. The examples take `import numpy as np` and `import replaydb as rdb` as given.

These rules hold for every call:

- **Ids** are int64. `jax.jit` cuts them to int32, so keep them outside it. A call accepts such a narrow id if
  only one row has ever had those 32 bits, as in a buffer with one partition, and refuses it otherwise. Do not
  widen cut ids again with `tolist()` or `astype`: they would be taken for rows of the first partition.
- **Padding** has the id -1.
- **Streams and partitions** are named by ints or strings.
- **A field inside a dict** has a flat name: `"obs/camera"` is `row["obs"]["camera"]`.
- **An option that is on or off** takes `True`, `False`, 0 or 1, also as a NumPy or tensor scalar. `None` is
  off, unless it is the default. Any other value, such as `"no"`, is an error.
- **A read that fails** uses no random numbers.
- **Errors** of replaydb's own derive from `ReplayError`.
"""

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

__version__ = "1.1.0"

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
