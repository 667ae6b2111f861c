"""TorchRL's replay buffer interface, over a `Buffer`."""

import os
import threading
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from tensordict import NestedKey, TensorDictBase
from tensordict.utils import expand_as_right
from torchrl.data import replay_buffers as stock
from torchrl.data.replay_buffers.utils import pin_memory_output
from typing_extensions import Self

import replaydb as rdb
from replaydb._values import as_count, from_tensor
from replaydb.buffer import engine_of
from replaydb.integrations._schedule import Every, checked_every
from replaydb.integrations.torchrl._samplers import (
    ROW_ID,
    PrioritySampler,
    Sample,
    ViewSampler,
    draw_slices,
    has_slices,
    sampler_for,
)
from replaydb.integrations.torchrl._storage import BufferStorage, BufferWriter, refuse_overwriting
from replaydb.integrations.torchrl._tensordicts import Rows
from replaydb.sampling.views.view import Views

_PLAIN_STORAGES = (stock.LazyTensorStorage, stock.LazyMemmapStorage, stock.ListStorage)
_PLAIN_WRITERS = (stock.RoundRobinWriter, stock.TensorDictRoundRobinWriter)
_UNSUPPORTED = ("sample_unit", "dim_extend", "checkpointer", "consume_after_n_samples")
_TRAJECTORY_KEYS = (("collector", "traj_ids"), "episode")  # Those that SliceSampler looks for.


def _refuse_parts(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "replaydb's buffer keeps the storage, writer and sampler that it was made with, and has no hooks."
    )


class TensorDictReplayBuffer(stock.TensorDictReplayBuffer):  # type: ignore[misc]
    """In place of TorchRL's class of this name. A row is one step of one environment.

    Rows cannot be overwritten, so `set_`, `set_at_`, `update_` and assigning to an index raise
    `NotImplementedError`. So do `set_storage`, `set_writer`, `set_sampler`, `register_save_hook` and
    `register_load_hook`. See docs/integrations.md#torchrl.

    Args:
        capacity: The most rows held. Or give `storage`.
        storage: An empty `LazyTensorStorage`, `LazyMemmapStorage` or `ListStorage`. Only its size, device and
            `ndim` are used.
        device: Of the batches, if not the storage's or the CPU. The rows are in host memory or on disk.
        sampler: A `RandomSampler`, `PrioritizedSampler` or `SamplerWithoutReplacement`; or a `SliceSampler`
            with `strict_length` and no `span`.
        view: `NStep`, `Window`, `Episodes` or `Hindsight`, or a list of them, for every sample of a uniform
            or prioritized buffer.
        path: A store, which is resumed if it exists, and is locked until `close()`. Without one the rows are
            in memory.
        checkpoint_every: With a path, the rows between checkpoints. `"auto"` is about every ten seconds, in
            the background. None leaves only closing.
        fields: Declarations by flat name, such as `{"pixels": rdb.Field(compress=True)}`.
        **options: The stock class's, such as `batch_size`, `transform`, `prefetch`, `priority_key` and
            `generator`. Other writers, checkpointers, `sample_unit`, `dim_extend`, `consume_after_n_samples`
            and the Ray backend are errors.

    Examples:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from replaydb.integrations.torchrl import TensorDictReplayBuffer
        >>> replay = TensorDictReplayBuffer(capacity=1000, batch_size=32)
        >>> indices = replay.extend(TensorDict({"observation": torch.zeros(10, 4)}, [10]))
        >>> replay.sample()["observation"].shape
        torch.Size([32, 4])
    """

    _storage: BufferStorage
    _rng: torch.Generator | None  # The stock class keeps `generator` here.

    def __init__(
        self,
        *,
        capacity: int | None = None,
        storage: Any = None,
        device: torch.device | str | None = None,
        sampler: Any = None,
        view: Views = None,
        path: str | os.PathLike[str] | None = None,
        checkpoint_every: Every = "auto",
        fields: Mapping[str, rdb.Field] | None = None,
        **options: Any,
    ) -> None:
        _check_options(options)
        storage = _made(storage)
        capacity, every = _capacity_of(capacity, storage), checked_every(checkpoint_every)
        if path is None and isinstance(every, int):
            raise ValueError("checkpoint_every needs a path to write the checkpoints to.")
        device = (getattr(storage, "device", None) or "cpu") if device is None else device
        device = device if device == "auto" else torch.device(device)
        sampler = sampler_for(_made(sampler), view)
        self._stock_ndim: int | None = None if storage is None else storage.ndim
        rule = sampler.rule if isinstance(sampler, PrioritySampler) else None
        buffer = rdb.Buffer(capacity, path, fields=fields, sampler=rule)
        try:
            self._storage = BufferStorage(buffer, device, every)
            parts = {"storage": self._storage, "sampler": sampler, "writer": BufferWriter()}
            options = options | parts | {"collate_fn": options.get("collate_fn") or _unchanged}
            stock.TensorDictReplayBuffer.__init__(self, **options)
        except BaseException:
            buffer.close(save=False)
            raise

    @classmethod
    def _ServiceClass(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            "replaydb's buffer is no Ray service. For Ray, use replaydb's ShardedBuffer."
        )

    def _initialize_prioritized_sampler(self) -> None:
        """A resumed store has its priorities."""

    @property
    def buffer(self) -> rdb.Buffer:
        """The `Buffer` underneath."""
        return self._storage.buffer

    def close(self) -> None:
        """Stops prefetching, checkpoints unsaved rows and unlocks the store."""
        try:
            self.shutdown()
        finally:
            self.buffer.close()

    def share(self, shared: bool = True) -> Self:
        """If `shared`, lets processes that are started from now on add rows. TorchRL's collectors call it."""
        self._readiness_condition = getattr(self, "_readiness_condition", threading.Condition())
        self._write_lock = nullcontext()  # A killed worker could never release a lock between processes.
        if shared:
            self._storage.share()
            self._share_replay_buffer_transform()
        self.shared = shared
        return self

    def __getstate__(self) -> dict[str, Any]:
        self.synchronize()
        state: dict[str, Any] = super().__getstate__()
        state.pop("_readiness_condition", None)
        return state | {"shared": False}

    set_ = set_at_ = update_ = __setitem__ = refuse_overwriting
    set_storage = set_writer = set_sampler = register_save_hook = register_load_hook = _refuse_parts

    def __getitem__(self, index: Any) -> Any:
        if (self._stock_ndim or 1) > 1:
            raise NotImplementedError(
                "Rows have one index, not one for each of the storage's ndim axes. To index them, make the "
                "buffer with capacity= in place of storage=."
            )
        return super().__getitem__(index)

    # Writing.

    def add(self, data: TensorDictBase, *, stream: ArrayLike | None = None) -> Any:
        """Adds `data`: one step of one environment, or of each in its batch. Returns each row's index.

        `stream` is as for `extend`.
        """
        data = self._transformed(data)
        index = self._write(data, stream, has_time=False, use_priorities=True)
        return index if data is None or data.ndim else int(index)

    def extend(
        self,
        tensordicts: TensorDictBase,
        *,
        update_priority: bool | None = None,
        stream: ArrayLike | None = None,
    ) -> torch.Tensor:
        """Adds steps, and returns the rows' indices, flattened.

        Args:
            tensordicts: Of shape `[steps]` or `[envs, steps]`.
            update_priority: As in the stock buffer: whether the rows' `priority_key` gives their priorities.
            stream: Names for the rows' streams, in a shape that broadcasts to the batch's. By default each
                collector's trajectory is a stream, or else each environment.
        """
        data = self._transformed(tensordicts)
        if data is not None and not data.ndim:
            raise ValueError("extend takes a TensorDict with a batch size. For one step, call add.")
        return self._write(data, stream, has_time=True, use_priorities=update_priority is not False)

    def _transformed(self, data: Any) -> Any:
        if not isinstance(data, TensorDictBase):
            raise TypeError(f"This replay buffer takes a TensorDict, not {type(data).__name__}.")
        return self.transform.inv(data) if len(self.transform) else data

    def _write(self, data: Any, stream: Any, *, has_time: bool, use_priorities: bool) -> torch.Tensor:
        if data is None or 0 in data.shape:  # A transform may hold steps back.
            return torch.zeros(0, dtype=torch.int64)
        if data.ndim + (not has_time) > (self._stock_ndim or np.inf):
            raise ValueError(
                f"A stock storage with ndim={self._stock_ndim} would keep several steps of this batch of "
                f"{list(data.shape)} as one item, but a row is one step. Extend with reshape(-1), or give "
                "capacity= in place of storage=. To sample sequences, use a SliceSampler or view=."
            )
        storage, sampler = self._storage, self.sampler
        rows = data.exclude("index", ROW_ID)
        rows = Rows(rows if data.ndim == 1 else rows.reshape(-1) if data.ndim else rows.unsqueeze(0))
        streams, priorities = self._streams(data, stream, has_time), None
        with self._replay_lock:
            if storage.device == "auto":
                storage.device = data.device or torch.device("cpu")
            if isinstance(sampler, PrioritySampler):
                given = data.get(self.priority_key, None) if use_priorities else None
                priorities = (
                    sampler.for_new_rows(storage) if given is None else self._reduced(given, rows.count)
                )
            index = storage.write(rows, streams, priorities)
            if priorities is not None:
                sampler.note(storage, priorities)
        self._notify_replay_state_change()
        return index

    def _streams(self, data: TensorDictBase, given: Any, has_time: bool) -> NDArray[Any]:
        if given is not None:
            return np.broadcast_to(from_tensor(given), data.shape).ravel()
        own = getattr(self.sampler, "traj_key", None)
        for key in (own,) if own else _TRAJECTORY_KEYS:
            ids = data.get(key) if own else data.get(key, None)
            if isinstance(ids, torch.Tensor) and ids.numel() == data.numel() and not ids.is_floating_point():
                streams = from_tensor(ids).astype(np.int64).ravel()
                mask = data.get(("collector", "mask"), None)
                # With split_trajs, padding has the id of a real trajectory.
                return streams if mask is None else np.where(from_tensor(mask).ravel(), streams, -1)
            if own:
                raise ValueError(f"The sampler's traj_key {own!r} must hold an integer for each step.")
        shape = list(data.shape)
        if has_time:
            shape[data.names.index("time") if "time" in data.names else -1] = 1
        return np.broadcast_to(
            np.arange(np.prod(shape, dtype=np.int64), dtype=np.int64).reshape(shape), data.shape
        ).ravel()

    # Priorities.

    def _reduced(self, priorities: torch.Tensor, count: int) -> NDArray[Any]:
        values = priorities.detach().reshape(count, -1).cpu().double()
        reduced = getattr(values, self.sampler.reduction)(dim=1)
        return from_tensor(reduced if isinstance(reduced, torch.Tensor) else reduced.values)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Takes new priorities from `priority_key` of the sample `data`. Skips rows evicted since."""
        if not isinstance(sampler := self.sampler, PrioritySampler):
            return
        ids, given = data.get(ROW_ID, None), data.get(self.priority_key, None)
        with self._replay_lock, engine_of(self.buffer).lock:
            rows = from_tensor(data["index"] if ids is None else ids)
            # Every step of a window has the id of its drawn row.
            rows = rows.reshape(len(data), -1)[:, 0] if ids is not None and data.ndim > 1 else rows.ravel()
            priorities = self._default_priority() if given is None else self._reduced(given, len(rows))
            if ids is None:
                self.update_priority(rows, priorities)
            else:
                self._update_priorities(sampler, rows, priorities)

    def _default_priority(self) -> float:
        highest = self.sampler.for_new_rows(self._storage)
        return float(engine_of(self.buffer).table.highest_priority() if highest is None else highest)

    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the `priority` of the rows that are now at `index`. An index of -1 is skipped."""
        if not isinstance(sampler := self.sampler, PrioritySampler):
            super().update_priority(index, priority)  # Which warns.
            return
        slots, priorities = from_tensor(index), from_tensor(priority).ravel()
        if priorities.size not in (1, slots.size):
            raise ValueError(f"There are {priorities.size} priorities for an index of shape {slots.shape}.")
        slots = slots.ravel()
        with self._replay_lock, engine_of(self.buffer).lock:
            ids = self._storage.ids(slots[slots >= 0])
            self._update_priorities(sampler, ids, np.broadcast_to(priorities, slots.shape)[slots >= 0])

    def _update_priorities(self, sampler: PrioritySampler, ids: NDArray[Any], priorities: Any) -> None:
        self.buffer.update_priorities(ids, priorities)
        sampler.note(self._storage, priorities, ids[ids >= self._storage.end - len(self.buffer)])

    def mark_update(self, index: Any) -> None:
        """Gives the rows at `index` the priority that a new row gets, if the buffer keeps priorities."""
        if isinstance(self.sampler, PrioritySampler):
            self.update_priority(index, self._default_priority())

    # Sampling.

    def can_sample(self, batch_size: int | None = None) -> bool:
        """Whether a batch of `batch_size`, by default the buffer's own, can be drawn now."""
        size = batch_size or self.batch_size
        if size and isinstance(self.sampler, stock.SliceSampler):
            return has_slices(self.sampler, self._storage, size)
        return bool(super().can_sample(batch_size))

    def wait_until_sampleable(
        self, min_items: int | None = None, timeout: float | None = None, cancel_event: Any = None
    ) -> bool:
        """The stock method, with its `min_items`, `timeout` and `cancel_event`.

        It looks ten times a second, and so sees the rows of other processes too.
        """
        return bool(super().wait_until_sampleable(min_items, timeout, cancel_event or threading.Event()))

    @pin_memory_output  # type: ignore[untyped-decorator]
    def _sample(self, batch_size: int) -> Sample:
        storage, sampler = self._storage, self.sampler
        with self._replay_lock:
            storage.checkpoint_if_due()  # Other processes may have added rows.
            with engine_of(self.buffer).lock:
                if not len(storage):
                    raise RuntimeError("Cannot sample from an empty storage.")
                data, info = self._draw(storage, sampler, batch_size)
        data = self._collate_fn(data)
        if len(self.transform):
            with data.unlock_():
                data = self.transform(data)
        return data, {key: expand_as_right(value, data) if value.ndim < data.ndim else value
                      for key, value in info.items()}  # fmt: skip

    def _draw(self, storage: BufferStorage, sampler: Any, batch_size: int) -> Sample:
        if not isinstance(sampler, ViewSampler | PrioritySampler | stock.SliceSampler):
            index, info = sampler.sample(storage, batch_size)
            return storage.get(index), info | {"index": index}
        # So that draws follow `generator` or `torch.manual_seed`, which trainers save and restore.
        device = None if self._rng is None else self._rng.device
        self.buffer.reseed(int(torch.randint(1 << 62, (), generator=self._rng, device=device)))
        if isinstance(sampler, ViewSampler | PrioritySampler):
            return sampler.draw(storage, batch_size)
        return draw_slices(sampler, storage, batch_size)


class TensorDictPrioritizedReplayBuffer(TensorDictReplayBuffer, stock.TensorDictPrioritizedReplayBuffer):  # type: ignore[misc]
    """In place of TorchRL's class of this name.

    Args:
        alpha: As for `Prioritized`.
        beta: As for `Prioritized`.
        priority_key: The entry of a sample that holds its new priorities.
        eps: As for `Prioritized`.
        reduction: How several priorities for one row or window become one, as in the stock class.
        sync: Changes nothing, since any process may add.
        sampler_device: Changes nothing, since priorities are on the host.
        **options: Those of `TensorDictReplayBuffer`.
    """

    _sync = True

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        priority_key: NestedKey = "td_error",
        eps: float = 1e-8,
        reduction: str = "max",
        sync: bool = True,
        sampler_device: Any = None,
        **options: Any,
    ) -> None:
        sampler = PrioritySampler(alpha, beta, eps, reduction)
        super().__init__(sampler=sampler, priority_key=priority_key, **options)


def _unchanged(data: Any) -> Any:
    return data


def _made(part: Any) -> Any:
    """TorchRL also takes a function that makes a storage, sampler or writer."""
    return part() if callable(part) else part


def _check_options(options: dict[str, Any]) -> None:
    if given := [name for name in _UNSUPPORTED if options.get(name)]:
        raise NotImplementedError(f"replaydb's buffer does not support {given[0]}.")
    writer = _made(options.get("writer"))
    if writer is not None and (type(writer) not in _PLAIN_WRITERS or writer.tracks_generations):
        raise NotImplementedError(
            f"replaydb's buffer evicts its oldest row and tracks no generations, unlike this "
            f"{type(writer).__name__}."
        )


def _capacity_of(capacity: Any, storage: Any) -> int:
    if (capacity is None) == (storage is None):
        raise TypeError("Give either capacity=, or an empty stock storage= to take it from.")
    if storage is None:
        return as_count(capacity, "capacity")
    if type(storage) not in _PLAIN_STORAGES:
        raise NotImplementedError(f"{type(storage).__name__} cannot be replaced. Give capacity= instead.")
    if len(storage):
        raise ValueError(
            "storage= must be empty, since only its size is used. Extend the buffer with storage[:]."
        )
    return int(storage.max_size)
