"""`DeviceBuffer` for torch."""

import logging
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaydb._devices import torch_device
from replaydb._engine.options import Stored
from replaydb._engine.plans.reading import warn_of_doubts
from replaydb._engine.saving.unsaved import MetaUse
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.remote.urls import PathLike
from replaydb._tensors import to_torch
from replaydb._values import as_array, as_count, as_dict, as_flag, as_real, is_dict, is_python_number
from replaydb.batch import Batch
from replaydb.errors import NotEnoughRows, SchemaError, StateError
from replaydb.integrations._device import draws, ring
from replaydb.integrations._device.base import (
    OnDevice,
    check_mask,
    check_one_beta,
    check_one_each,
    check_prioritized,
    room_for_ring,
)
from replaydb.integrations._device.counted_random import CountedRandom
from replaydb.integrations._device.host_arrays import HostArrays
from replaydb.integrations._device.layout import (
    Column,
    Keys,
    Layout,
    check_cast,
    check_shape,
    name_of,
    nested,
    not_an_array,
)
from replaydb.integrations._device.ring import Ring
from replaydb.integrations._device.torch_arrays import TorchArrays, dtype_name
from replaydb.integrations._device.views import Reading, reading_of
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.views.view import Views

logger = logging.getLogger("replaydb")


class DeviceBuffer(OnDevice):
    """Holds the steps of environments that step together, on a torch device. The same line resumes it.

    Adding, sampling and updating read nothing back to the host, and can be compiled. `len(buf)` does wait for
    the device. Use it from one thread. It cannot be pickled or copied. See docs/accelerators.md#with-torch.

    `roles`, `keep`, `mirror` and `checkpoint` are as for `Buffer`.

    Args:
        capacity: In rows. It is rounded down to whole steps.
        path: The directory of an ordinary store, which gets the new steps at each checkpoint.
        num_envs: The first axis of every value given to `extend`.
        device: By default, torch's default device.
        sampler: `Prioritized`, or None for uniform. A store remembers it.
        seed: For a new buffer. A store's own random state wins over it.

    Examples:
        >>> import torch
        >>> from replaydb.integrations.torch import DeviceBuffer
        >>> buf = DeviceBuffer(1000, num_envs=8, device="cpu")  # Or "cuda".
        >>> buf.extend(obs=torch.zeros(8, 4), reward=torch.ones(8))
        >>> buf.sample(32)["obs"].shape
        torch.Size([32, 4])
    """

    _packs = False  # A batch's tensors would not be contiguous.

    def __init__(
        self,
        capacity: float,
        path: PathLike | None = None,
        *,
        num_envs: int,
        device: Any = None,
        sampler: Sampler | None = None,
        seed: int | None = None,
        roles: Mapping[str, Any] | None = None,
        keep: int | Stored | None = Stored.STORED,
        mirror: PathLike | None = None,
        checkpoint: int | None = None,
    ) -> None:
        self._arrays = TorchArrays(torch_device(device))
        drawn = int(np.random.default_rng(seed).integers(2**62))
        super().__init__(capacity, path, num_envs, sampler, roles, keep, mirror, checkpoint)
        self._ring: Ring | None = None
        self._refusal: str | None = None
        self._host = HostArrays()
        try:
            with torch.inference_mode(False):
                self._drawn_at_opening = self._store.record.get("drawn", drawn)
                self._drawn = self._arrays.full((), self._drawn_at_opening, "int64")
                if self._store.plan is not None:
                    self._ring = self._loaded(self._store.layout(None, False))
        except BaseException:
            self._store.buffer.close()
            raise

    def __repr__(self) -> str:
        columns = () if self._ring is None else self._ring.layout.columns
        return self._described(
            *(f"{c.name}: {c.dtype}{list(c.shape) or ''}" for c in columns), f"on {self.device}"
        )

    def __len__(self) -> int:
        """The rows held. This waits for the device; `count` does not."""
        return int(self.count())

    @property
    def device(self) -> torch.device:
        """The torch device that holds the rows."""
        return self._arrays.device

    # Making the ring.

    def _allocated(self, layout: Layout) -> Ring:
        # In inference mode, it would make a ring that only calls in that mode could add to.
        with room_for_ring(layout, self.device), torch.inference_mode(False):
            return ring.empty(self._arrays, layout)

    def _loaded(self, layout: Layout) -> Ring:
        loaded, saved = self._allocated(layout), self._store.saved(layout)
        for slot, values in self._store.saved_rows(layout):
            for column, own in zip(loaded.blocks, values, strict=True):
                column[slot : slot + len(own)] = to_torch(own)
        loaded.counters.copy_(torch.tensor(saved.counters))
        loaded.numbers.copy_(to_torch(saved.numbers))
        loaded.coming.copy_(to_torch(saved.coming))
        if saved.priorities is None:
            return loaded
        return ring.with_priorities(self._arrays, loaded, to_torch(saved.priorities, self.device))

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _prepare(self, described: tuple[tuple[Keys, tuple[int, ...], str], ...], skips: bool) -> None:
        """The compiler runs this once for real, while it traces, so a first call can be compiled too."""
        if self._ring is None:
            self._ring = self._allocated(self._store.layout([Column(*each) for each in described], skips))

    def _filled(self) -> Ring:
        if self._refusal is not None:
            raise StateError(self._refusal)
        if self._ring is None:
            raise NotEnoughRows("the buffer has no rows yet: its first call must be extend")
        return self._ring

    def _can_use_numpy(self, held: Ring) -> bool:
        return self._arrays.is_on_host() and held.layout.fits_numpy

    # Changing rows.

    def extend(self, rows: Any = None, /, *, priority: Any = None, skip: Any = None, **fields: Any) -> None:
        """Adds one step of every environment. Each value is `[num_envs, ...]`, and dicts nest.

        Args:
            rows: The fields as a dict or a TensorDict.
            priority: One number, or one for each environment. By default the highest that a row now has.
            skip: True for the environments whose step is no transition, as when it only resets them. Those
                rows take room, but are never read.
            **fields: The fields as keywords, instead of `rows` or beside it.
        """
        if self._refusal is not None:
            raise StateError(self._refusal)
        given: dict[Keys, Tensor] = {}
        if rows is not None and not is_dict(rows):
            raise TypeError(f"the rows must be a dict of fields, not {type(rows).__name__}")
        for tree in (fields,) if rows is None else (rows, fields):
            self._collect(tree, (), given)
        if priority is not None:
            check_prioritized(self.sampler, "priority=")
            priority = self._per_env(priority, "priority", "float32")
        if skip is not None:
            skip = self._per_env(skip, "skip", "bool")
        if torch.compiler.is_compiling() or self._ring is None:
            self._prepare(self._described_columns(given), skip is not None)
        held = self._filled()
        values = self._conformed(held.layout, given)
        if skip is not None and not held.layout.has_gaps:
            # Not in `_prepare`: the compiler must see this, to trace again what it has read without gaps.
            self._ring = held = replace(held, layout=held.layout._replace(has_gaps=True))
        if self._can_use_numpy(held):
            self._host.extend(held, values, priority, skip)
        else:
            ring.extended(self._arrays, held, values, priority, skip)

    def _described_columns(self, given: dict[Keys, Tensor]) -> tuple[tuple[Keys, tuple[int, ...], str], ...]:
        if not given:
            raise SchemaError("a step needs at least one field, as in extend(obs=obs)")
        for keys, value in given.items():
            check_shape(f"field {name_of(keys)!r}", tuple(value.shape), self.num_envs)
        return tuple(
            [(k, tuple([int(n) for n in v.shape[1:]]), dtype_name(v.dtype)) for k, v in given.items()]
        )

    def _collect(self, tree: Any, prefix: Keys, found: dict[Keys, Tensor]) -> None:
        for key, value in (tree if type(tree) is dict else as_dict(tree)).items():
            keys = (*prefix, key)
            if keys in found:
                raise SchemaError(f"field {name_of(keys)!r} is given twice")
            if not isinstance(value, Tensor) and is_dict(value):
                self._collect(value, keys, found)
            else:
                found[keys] = self._tensor(value, keys)

    def _tensor(self, value: Any, keys: Keys) -> Tensor:
        """NumPy arrays and lists are uploaded. A tensor elsewhere is more likely a mistake."""
        if not isinstance(value, Tensor):
            try:
                array = as_array(value, name_of(keys))
            except SchemaError:
                raise not_an_array(name_of(keys), "is ragged, or holds objects") from None
            narrows = array.dtype == np.float64 and is_python_number(value)
            return to_torch(array.astype(np.float32) if narrows else array, self.device)  # type: ignore[no-any-return]
        if value.device != self._arrays.device:
            raise SchemaError(
                f"{name_of(keys)!r} is on {value.device}, but the buffer is on {self.device}. Move it with "
                f'.to("{self.device}"), or make the buffer with device="{value.device}"'
            )
        if value.is_nested or value.layout != torch.strided:
            raise not_an_array(name_of(keys), "is nested or sparse")
        return value.detach() if value.requires_grad else value

    def _conformed(self, layout: Layout, given: dict[Keys, Tensor]) -> Sequence[Tensor]:
        values = layout.ordered(given)
        for index, column in enumerate(layout.columns):
            value = values[index]
            if value.shape != (layout.num_envs, *column.shape):
                check_shape(f"field {column.name!r}", tuple(value.shape), layout.num_envs, column.shape)
            if value.dtype != getattr(torch, column.dtype):
                check_cast(column, dtype_name(value.dtype))
                values[index] = self._arrays.cast(value, column.dtype)
        return values

    def _per_env(self, value: Any, name: str, dtype: str) -> Tensor:
        if isinstance(value, bool if dtype == "bool" else (int, float)):
            return self._arrays.full((self.num_envs,), value, dtype)
        tensor = self._tensor(value, (name,))
        if dtype == "bool":
            check_mask(name, dtype_name(tensor.dtype))
        tensor = self._arrays.cast(tensor, dtype)
        if tensor.ndim and tensor.numel() != self.num_envs:
            check_shape(name, tuple(tensor.shape), self.num_envs, ())
        return tensor.reshape(-1).expand(self.num_envs)

    def end_episode(self, envs: Any = True) -> None:
        """Cuts the episodes of all environments, or of those where the mask `envs` is true, as at a reset."""
        mask = self._per_env(envs, "envs", "bool")
        if self._ring is not None or self._refusal is not None:
            ring.ended(self._arrays, self._filled(), mask)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Gives the rows with these `ids` new `priorities`. For a repeated id the last value wins.

        It passes over rows that have gone, and padding. A negative priority counts by its size. NaN and
        infinity are passed over, and the next checkpoint warns of them.
        """
        check_prioritized(self.sampler, "update_priorities")
        ids = self._ids(ids)
        if isinstance(priorities, (int, float)):
            priorities = self._arrays.full((), priorities, "float32")
        given = self._arrays.cast(self._tensor(priorities, ("priorities",)), "float32")
        check_one_each(tuple(ids.shape), tuple(given.shape))
        ring.reprioritized(
            self._arrays, self._filled(), ids.reshape(-1), given.reshape(-1).expand(ids.numel())
        )

    def _ids(self, ids: Any) -> Tensor:
        tensor = self._tensor(ids, ("ids",))
        if tensor.dtype != torch.int64:
            raise TypeError(f"ids are int64, as in batch.ids, and not {dtype_name(tensor.dtype)}")
        return tensor

    # Reading.

    def _reading(self, view: Views) -> Reading:
        reading = reading_of(self._filled().layout, view)
        if view is not None:
            self._warn_of_doubts()
        return reading

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def _warn_of_doubts(self) -> None:
        assert self._store.plan is not None
        warn_of_doubts(self._store.plan)

    def sample(self, batch_size: int, *, view: Views = None, beta: Any = None) -> Batch:
        """Draws, with replacement, a `Batch` of tensors on the device. That includes its ids.

        It cannot tell the host that no row is a valid start: every id is then -1, and every weight 0. Ask
        `can_sample` first, or wait for enough steps.

        Args:
            batch_size: How many rows to draw.
            view: `NStep`, `Window`, or a list of both.
            beta: In place of the sampler's. It may be a tensor, to anneal it in compiled code.
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = as_count(batch_size, "batch_size")
        if isinstance(beta, Tensor):
            check_one_beta(tuple(beta.shape))
        elif not (beta is None or (type(beta) is float and 0 <= beta <= 1)):
            beta = as_real(beta, "beta")
        reading, held = self._reading(view), self._filled()
        if self._can_use_numpy(held) and draws.is_even(held, reading):
            chosen = self._host.choose_evenly(held, self._drawn, batch_size)
            return self._batch(draws.read(self._arrays, held, chosen, reading))
        random = CountedRandom(self._arrays, self._drawn, held.layout.capacity)
        return self._batch(draws.sample(self._arrays, held, random, batch_size, reading, beta))

    def get(self, ids: Any, *, view: Views = None) -> Batch:
        """The rows with these `ids`, or a `view` at them. An id whose row has gone becomes -1, with zeros."""
        return self._batch(draws.get(self._arrays, self._filled(), self._ids(ids), self._reading(view)))

    def _batch(self, drawn: draws.Drawn) -> Batch:
        fields = nested(self._filled().layout.columns, drawn.values)
        return Batch(fields, drawn.ids, (0,), drawn.probabilities, drawn.weights, None, drawn.attributes)

    def count(self, view: Views = None) -> Tensor:
        """How many rows are valid starts for the `view`, as a tensor on the device."""
        if self._ring is None and self._refusal is None:
            return self._arrays.full((), 0, "int64")
        return draws.count(self._arrays, self._filled(), self._reading(view))  # type: ignore[no-any-return]

    def can_sample(self, view: Views = None) -> Tensor:
        """Whether any row is a valid start for the `view`, as a tensor on the device."""
        if self._ring is None and self._refusal is None:
            return self._arrays.full((), False, "bool")
        return draws.can_sample(self._arrays, self._filled(), self._reading(view))  # type: ignore[no-any-return]

    def priorities(self, ids: Any) -> Tensor:
        """The priorities of the rows with these `ids`, as float32. A row that has gone has NaN."""
        check_prioritized(self.sampler, "priorities")
        return draws.priorities_of(self._arrays, self._filled(), self._ids(ids))  # type: ignore[no-any-return]

    # Saving.

    def checkpoint(self, meta: Any = None, *, pin: bool = False) -> Checkpoint:
        """As `Buffer.checkpoint`. It writes the steps that are new, and the priorities that changed."""
        self._take_in(meta)
        return self._store.buffer.checkpoint(meta, pin=pin)

    def checkpoint_async(self, meta: Any = None, *, pin: bool = False) -> Future[Checkpoint]:
        """As `Buffer.checkpoint_async`. It returns once the new steps are on the host."""
        self._take_in(meta)
        return self._store.buffer.checkpoint_async(meta, pin=pin)

    def _take_in(self, meta: Any = None) -> None:
        if self.device.type == "meta":
            raise StateError("tensors on the meta device have no values to save")
        self._store.record["drawn"] = int(self._drawn)
        self._store.take_in(self._ring, _fetch)
        self._was_meta_read &= meta is not None  # Without meta, the program itself saves rows alone.

    def close(self, *, save: bool | None = None) -> None:
        """As `Buffer.close`, and it also frees the device's memory.

        A buffer that is dropped, or left open at exit, saves nothing.
        """
        if self._refusal is not None:
            return
        save = None if save is None else as_flag(save, "save")
        if save is not False and self.path is not None and self.device.type != "meta":
            self._settle(save, stopped=sys.exc_info()[1] is not None)
        self._ring, self._refusal = None, "the buffer is closed"
        self._host.forget()
        super().close()

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        finally:  # If saving has failed.
            self.close(save=False)

    def _settle(self, save: bool | None, stopped: bool) -> None:
        steps = 0 if self._ring is None else int(ring.counters_of(self._arrays, self._ring).steps)
        has_meta, rows = self._store.has_users_meta(), steps * self.num_envs - self._store.rows_checkpointed
        has_drawn = int(self._drawn) != self._drawn_at_opening
        use = MetaUse(has_meta, self._was_meta_read, has_drawn, bool(self._tracked))
        if save is None and (reason := use.reason_not_to_save(stopped)):
            if rows:
                logger.warning(
                    "closing %s without the changes since its last checkpoint (%d new rows): %s. To keep "
                    "them, call checkpoint(meta)", self.path, rows, reason,
                )  # fmt: skip
            return
        self._take_in()
        if save or self._store.has_changed():
            self._store.buffer.close(save=True)


def _fetch(tensor: Tensor, start: int, stop: int) -> Any:
    part = tensor[start:stop].cpu()
    return (part.float() if part.is_floating_point() and part.dtype not in _NUMPY_FLOATS else part).numpy()


_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
