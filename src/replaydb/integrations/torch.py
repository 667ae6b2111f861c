"""For PyTorch: `DeviceBuffer`, and a dataset that samples a store in `DataLoader` workers."""

import itertools
import operator
import os
import pickle
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

import replaydb as rdb
from replaydb._engine.reader import UsesQueue
from replaydb._extras import require
from replaydb.batch import VIEW_ATTRIBUTES
from replaydb.buffer import engine_of

require("torch", "torch")

import torch  # noqa: E402
from torch.utils.data import IterableDataset, get_worker_info  # noqa: E402

from replaydb.integrations._device.torch_buffer import DeviceBuffer  # noqa: E402

__all__ = ["DeviceBuffer", "ReplayDataset"]

_BATCH_ATTRIBUTES = ("ids", "partitions", "weights", "probabilities", *VIEW_ATTRIBUTES)
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")  # torchrun, MPI and Slurm.


class _TensorBatch(dict[str, Any]):
    """Reads like a `Batch`. `DataLoader` rebuilds other mappings as plain dicts, losing their attributes."""

    def __init__(self, batch: rdb.Batch) -> None:
        super().__init__(batch)
        vars(self).update({name: getattr(batch, name) for name in _BATCH_ATTRIBUTES})


class ReplayDataset(IterableDataset[dict[str, Any]]):
    """An `IterableDataset` over one checkpoint, for offline training. It works beside a live writer.

    It yields whole batches of tensors, so use it with `DataLoader(batch_size=None)`. Draws follow
    `torch.manual_seed`, and differ between workers, passes and distributed ranks. See
    docs/integrations.md#dataloader-workers.

    Args:
        source: A store's path or URL, which is opened read-only at its newest checkpoint; or a read-only
            `Buffer`, or a `Subset` of one.
        batch_size: The rows in each batch.
        batches: The length of one pass, over all workers together. None never ends.
        **sample_options: Those of `Buffer.sample`.

    Examples:
        >>> from torch.utils.data import DataLoader
        >>> from replaydb.integrations.torch import ReplayDataset
        >>> with rdb.Buffer(100, "demos") as buf:
        ...     ids = buf.extend(obs=np.zeros((10, 4)))
        >>> dataset = ReplayDataset("demos", 32, batches=2)
        >>> [batch["obs"].shape for batch in DataLoader(dataset, batch_size=None)]
        [torch.Size([32, 4]), torch.Size([32, 4])]
    """

    _senders_rank: int | None = None
    _unpickled_in: int | None = None  # A process id.

    def __init__(
        self,
        source: str | os.PathLike[str] | rdb.Buffer | rdb.Subset,
        batch_size: int,
        *,
        batches: int | None = None,
        **sample_options: Any,
    ) -> None:
        if batches is not None and operator.index(batches) < 0:
            raise ValueError(f"batches must be 0 or more, or None for no end, not {batches}.")
        self._subset = source if isinstance(source, rdb.Subset) else None
        if isinstance(source, rdb.Subset):
            if not (isinstance(source.buffer, rdb.Buffer) and source.buffer.readonly):
                raise ValueError(
                    "Workers can share a Subset only of a read-only store. Select from "
                    "rdb.open(path, readonly=True), or save the subset and pass its path."
                )
            source = source.buffer
        if isinstance(source, rdb.Buffer) and not source.readonly:
            raise ValueError(
                "Workers cannot share a writable Buffer. Checkpoint or save it and pass its path, "
                "or sample it live with buf.loader(batch_size)."
            )
        self.buffer = source if isinstance(source, rdb.Buffer) else rdb.open(source, readonly=True)
        self._batch_size, self._batches, self._options = batch_size, batches, sample_options
        self._wants_newest = not isinstance(source, rdb.Buffer)
        self._inherited_rank = _group_rank(None)
        try:
            with engine_of(self.buffer).reader.tentatively():
                self._sample()  # A bad option fails here, not in a worker.
        except UsesQueue:
            raise ValueError(
                "A Queue cannot serve a ReplayDataset: each worker and pass would give the same rows. "
                "Use buf.loader(), or buf.epoch() for every row once."
            ) from None

    def _sample(self) -> rdb.Batch:
        rows = self.buffer if self._subset is None else self._subset
        return rows.sample(self._batch_size, **self._options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "buffer": (pickle.dumps(self.buffer if self._subset is None else self._subset), self.buffer.path),
            "_subset": None,
            "_inherited_rank": _group_rank(self._inherited_rank),  # A spawned worker joins no group.
            "_senders_rank": _launcher_rank(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned worker opens the store again, and a live writer may have removed the checkpoint."""
        vars(self).update({"_inherited_rank": None, "_subset": None} | state)
        self._unpickled_in = os.getpid()
        pickled, path = state["buffer"]
        try:
            self.buffer = rows = pickle.loads(pickled)
            if isinstance(rows, rdb.Subset):
                self.buffer, self._subset = rows.buffer, rows
        except FileNotFoundError as error:
            if not self._wants_newest:
                raise
            self.buffer = rdb.open(path, readonly=True)
            warnings.warn(f"{error}. This worker samples the newest instead.", RuntimeWarning, stacklevel=2)

    def __len__(self) -> int:
        if self._batches is None:
            raise TypeError("This dataset never ends. Pass batches=n to give it a length.")
        return self._batches

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        index, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        # Every worker starts with a copy of one random state, and would draw the same batches.
        rank = _group_rank(self._inherited_rank)
        if rank is None and worker is not None and self._unpickled_in == os.getpid():
            rank = self._senders_rank  # A fork server's workers have the environment that it began with.
        entropy = [int(torch.randint(2**62, ())), index, _launcher_rank() if rank is None else rank]
        if worker is not None:
            entropy.append(worker.seed)  # New in each pass, even if `worker_init_fn` sets a fixed seed.
        self.buffer.reseed(int(np.random.default_rng(entropy).integers(2**63)))
        for _ in itertools.count() if self._batches is None else range(index, self._batches, workers):
            yield _TensorBatch(self._sample().torch())


def _group_rank(otherwise: int | None) -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return otherwise


def _launcher_rank() -> int:
    """For a process that has not joined its group yet, or never does."""
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)
