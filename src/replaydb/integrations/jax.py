"""`DeviceBuffer` for JAX: pure functions of a state, whose checkpoints are ordinary stores."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from replaydb._engine.options import Stored
from replaydb._engine.plans.reading import warn_of_doubts
from replaydb._extras import require
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.remote.urls import PathLike
from replaydb._tensors import to_jax
from replaydb._values import as_count, as_flag, as_real, from_tensor
from replaydb.batch import Batch, register_with_jax
from replaydb.errors import SchemaError, StateError
from replaydb.integrations._device import draws, ring
from replaydb.integrations._device.base import (
    OnDevice,
    check_mask,
    check_one_beta,
    check_one_each,
    check_prioritized,
    room_for_ring,
)
from replaydb.integrations._device.layout import (
    Column,
    Keys,
    Layout,
    check_cast,
    check_shape,
    name_of,
    not_an_array,
)
from replaydb.integrations._device.ring import Ring
from replaydb.integrations._device.views import Reading, reading_of
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.views.view import Views

require("jax", "jax")

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402

from replaydb.integrations._device.jax_arrays import JaxArrays, KeyedRandom  # noqa: E402

__all__ = ["DeviceBuffer"]

_ARRAYS = JaxArrays()


class _Nesting(NamedTuple):
    """How the example's fields were nested, so that batches have its types."""

    tree: Any
    leaves: tuple[Keys, ...]


@dataclass(frozen=True, eq=False)
class _State:
    ring: Ring
    nesting: _Nesting

    def __repr__(self) -> str:
        return f"<DeviceBuffer state: {self.ring!r}>"


register_with_jax()
jax.tree_util.register_dataclass(
    Ring, ["blocks", "counters", "numbers", "coming", "priorities", "masses"], ["layout"]
)
jax.tree_util.register_dataclass(_State, ["ring"], ["nesting"])


class DeviceBuffer(OnDevice):
    """Holds the steps of environments that step together, in a state that is a pytree of JAX arrays.

    Every call that takes a state and returns a value is pure, and works under `jit`, `scan` and `vmap`.
    Donate the state, or carry it through a `scan`: otherwise each `extend` copies all of it. It cannot be
    pickled or copied. See docs/accelerators.md#with-jax.

    `roles`, `keep`, `mirror` and `checkpoint` are as for `Buffer`.

    Args:
        capacity: In rows. It is rounded down to whole steps.
        path: The directory of an ordinary store, which gets the new steps at each checkpoint.
        num_envs: The first axis of every value given to `extend`.
        sampler: `Prioritized`, or None for uniform. A store remembers it.

    Examples:
        >>> import jax
        >>> from replaydb.integrations.jax import DeviceBuffer
        >>> buf = DeviceBuffer(1000, num_envs=8)
        >>> state = buf.init({"obs": np.zeros(4, np.float32)})
        >>> state = jax.jit(buf.extend, donate_argnums=0)(state, {"obs": np.ones((8, 4), np.float32)})
        >>> jax.jit(buf.sample, static_argnums=2)(state, jax.random.key(0), 32)["obs"].shape
        (32, 4)
    """

    _packs = True

    def __init__(
        self,
        capacity: float,
        path: PathLike | None = None,
        *,
        num_envs: int,
        sampler: Sampler | None = None,
        roles: Mapping[str, Any] | None = None,
        keep: int | Stored | None = Stored.STORED,
        mirror: PathLike | None = None,
        checkpoint: int | None = None,
    ) -> None:
        super().__init__(capacity, path, num_envs, sampler, roles, keep, mirror, checkpoint)

    def __repr__(self) -> str:
        return self._described()

    def init(self, example_row: Any, *, skips: bool = False) -> Any:
        """A state: the latest checkpoint's, or else an empty one.

        Args:
            example_row: One row, with no axis of environments: a dict, named tuple or dataclass of pytrees.
                Only its shapes and dtypes count.
            skips: Whether `extend` will be given `skip`.
        """
        leaves, tree = _leaves(example_row)
        columns = [Column(keys, *_described(keys, value)) for keys, value in leaves.items()]
        layout = self._store.layout(columns, as_flag(skips, "skips"))
        with _room_for(layout):
            made = self._loaded(layout) if self._store.steps else _empty(layout)
        return _State(made, _Nesting(tree, tuple(leaves)))

    def _loaded(self, layout: Layout) -> Ring:
        loaded: Ring = _empty(layout)
        saved = self._store.saved(layout)
        for slot, values in self._store.saved_rows(layout):
            start = jax.device_put(np.int32(slot))
            loaded = _placed(loaded, start, list(map(to_jax, values)))
        counters = np.array(saved.counters).astype(_ARRAYS.index)
        counters, numbers, coming = jax.device_put((counters, saved.numbers, saved.coming))
        loaded = replace(loaded, counters=counters, numbers=numbers, coming=coming)
        if saved.priorities is not None:
            loaded = _with_priorities(loaded, to_jax(saved.priorities))
        return loaded

    def extend(self, state: Any, rows: Any, *, priority: Any = None, skip: Any = None) -> Any:
        """Returns the `state` with one more step of every environment.

        Args:
            rows: The step, in the form of the example row, with each value as `[num_envs, ...]`.
            priority: One number, or one for each environment. By default the highest that a row now has.
            skip: True for the environments whose step is no transition, as when it only resets them. Those
                rows take room, but are never read. It needs `init(..., skips=True)`.
        """
        layout, values = _ring_of(state).layout, []
        for column, given in zip(layout.columns, layout.ordered(_leaves(rows)[0]), strict=True):
            shape, dtype = _described(column.keys, given)
            check_shape(f"field {column.name!r}", shape, layout.num_envs, column.shape)
            if dtype != column.dtype:
                check_cast(column, dtype)
            values.append(_on_device(given))
        if priority is not None:
            check_prioritized(layout.sampler, "priority=")
            priority = _per_env(layout, priority, "priority")
        if skip is not None:
            if not layout.has_gaps:
                raise ValueError("skip= needs a state from init(example_row, skips=True)")
            skip = _mask(layout, skip, "skip")
        return _State(_extended(state.ring, values, priority, skip), state.nesting)

    def end_episode(self, state: Any, envs: Any = True) -> Any:
        """Returns the `state` with all episodes cut, or those where the mask `envs` is true."""
        return _State(_ended(state.ring, _mask(_ring_of(state).layout, envs, "envs")), state.nesting)

    def update_priorities(self, state: Any, ids: Any, priorities: Any) -> Any:
        """Returns the `state` with new `priorities` for these `ids`. For a repeated id the last value wins.

        It passes over rows that have gone, and padding. A negative priority counts by its size. NaN and
        infinity are passed over, and the next checkpoint warns of them.
        """
        check_prioritized(_ring_of(state).layout.sampler, "update_priorities")
        ids, priorities = _ids(ids), _on_device(priorities)
        check_one_each(ids.shape, priorities.shape)
        return _State(_reprioritized(state.ring, ids, priorities), state.nesting)

    def _reading(self, state: Any, view: Views) -> Reading:
        reading = reading_of(_ring_of(state).layout, view)
        if view is not None and self._store.plan is not None:
            warn_of_doubts(self._store.plan)
        return reading

    def sample(self, state: Any, key: Any, batch_size: int, *, view: Views = None, beta: Any = None) -> Batch:
        """Draws from the `state`, with replacement, a `Batch` of JAX arrays. That includes its ids.

        It cannot raise if no row is a valid start: every id is then -1, and every weight 0. Ask `can_sample`,
        or wait for enough steps.

        Args:
            key: A JAX random key.
            batch_size: How many rows to draw.
            view: `NStep`, `Window`, or a list of both.
            beta: In place of the sampler's. It may be traced.
        """
        size, reading = as_count(batch_size, "batch_size"), self._reading(state, view)
        if isinstance(beta, jax.Array):
            check_one_beta(beta.shape)
        elif beta is not None:
            beta = _on_device(as_real(beta, "beta"))
        return _batch(state, _sample(state.ring, key, beta, size, reading))

    def get(self, state: Any, ids: Any, *, view: Views = None) -> Batch:
        """The rows of the `state` with these `ids`, or a `view` at them.

        An id whose row has gone becomes -1, and reads as zeros.
        """
        return _batch(state, _get(_ring_of(state), _ids(ids), self._reading(state, view)))

    def count(self, state: Any, view: Views = None) -> Any:
        """How many rows of the `state` are valid starts for the `view`, as an array."""
        return _count(_ring_of(state), self._reading(state, view))

    def can_sample(self, state: Any, view: Views = None) -> Any:
        """Whether the `state` has a valid start for the `view`, as an array for `lax.cond`."""
        return _can_sample(_ring_of(state), self._reading(state, view))

    def priorities(self, state: Any, ids: Any) -> Any:
        """The priorities of these `ids` in the `state`, as float32. A row that has gone has NaN."""
        check_prioritized(_ring_of(state).layout.sampler, "priorities")
        return _priorities(state.ring, _ids(ids))

    def checkpoint(self, state: Any, meta: Any = None, *, pin: bool = False) -> Checkpoint:
        """As `Buffer.checkpoint`, for the new steps and changed priorities of one `state`, outside `jit`."""
        self._take_in(state)
        return self._store.buffer.checkpoint(meta, pin=pin)

    def checkpoint_async(self, state: Any, meta: Any = None, *, pin: bool = False) -> Future[Checkpoint]:
        """As `Buffer.checkpoint_async`. It returns once the `state` is read, so that may then be donated."""
        self._take_in(state)
        return self._store.buffer.checkpoint_async(meta, pin=pin)

    def _take_in(self, state: Any) -> None:
        held = _ring_of(state)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(held)):
            raise StateError("a checkpoint needs the state's values: call it outside jit and scan")
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in jax.tree.leaves(held)):
            raise StateError("this state was donated, and is gone: pass the one that the call returned")
        if held.layout != self._store.layout(held.layout.columns, held.layout.has_gaps):
            raise StateError("this state came from a buffer with other settings: use this one's init")
        self._store.check_goes_on(held, _fetch)
        self._store.take_in(held, _fetch)


def _ring_of(state: Any) -> Ring:
    if not isinstance(state, _State):
        raise TypeError(f"the first argument is the state that init returned, not {type(state).__name__}")
    if state.ring.counters.ndim != 1:
        raise ValueError(
            "this is a stack of states, as vmap makes. Call this under vmap too, or choose one with "
            "jax.tree.map(lambda x: x[0], state)"
        )
    return state.ring


def _leaves(row: Any) -> tuple[dict[Keys, Any], Any]:
    """By their keys, and the pytree of a dict that has the row's own fields."""
    if isinstance(row, Mapping):
        fields = dict(row)
    else:
        children = jax.tree_util.tree_flatten_with_path(row, lambda node: node is not row)[0]
        fields = {_key_of(path[0]): child for path, child in children if path}
    found, tree = jax.tree_util.tree_flatten_with_path(fields, _is_array_as_list)
    if not found or not all(isinstance(name, str) for name in fields):
        raise SchemaError(f"a row is a dict, named tuple or dataclass of fields, and cannot be {row!r}")
    return {tuple(map(_key_of, path)): value for path, value in found}, tree


def _is_array_as_list(node: Any) -> bool:
    """A list with JAX arrays in it is a pytree. Stacked, its items would be taken for environments."""
    return isinstance(node, list) and not any(
        isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(node)
    )


def _key_of(entry: Any) -> Any:
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))


def _described(keys: Keys, value: Any) -> tuple[tuple[int, ...], str]:
    try:
        found = value if isinstance(value, jax.Array | jax.ShapeDtypeStruct) else np.asarray(value)
    except (ValueError, TypeError):
        raise not_an_array(name_of(keys), "is ragged, or a list of arrays") from None
    if not (jnp.issubdtype(found.dtype, jnp.number) or found.dtype == bool):
        raise not_an_array(name_of(keys), f"holds {found.dtype}")
    return tuple(found.shape), jax.dtypes.canonicalize_dtype(found.dtype).name


def _on_device(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else to_jax(from_tensor(value))


def _ids(ids: Any) -> Any:
    if not isinstance(ids, jax.Array) and np.asarray(ids).dtype.kind == "i":  # Such as a store's.
        ids = np.where(np.less(ids, 0), -1, np.asarray(ids, np.int64) & _ARRAYS.id_mask)
    ids = _on_device(ids)
    if ids.dtype != _ARRAYS.index:
        raise TypeError(f"ids are {_ARRAYS.index}, as in batch.ids, and not {ids.dtype}")
    return ids


def _per_env(layout: Layout, value: Any, name: str) -> Any:
    array = _on_device(value)
    if array.ndim and array.size != layout.num_envs:
        check_shape(name, array.shape, layout.num_envs, ())
    return array


def _mask(layout: Layout, value: Any, name: str) -> Any:
    mask = _per_env(layout, value, name)
    check_mask(name, mask.dtype.name)
    return mask


def _batch(state: _State, drawn: draws.Drawn) -> Batch:
    values = {column.keys: own for column, own in zip(state.ring.layout.columns, drawn.values, strict=True)}
    fields = state.nesting.tree.unflatten([values[keys] for keys in state.nesting.leaves])
    return Batch(fields, drawn.ids, (0,), drawn.probabilities, drawn.weights, None, drawn.attributes)


def _room_for(layout: Layout) -> AbstractContextManager[None]:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined, unused-ignore]
    device = jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen
    return room_for_ring(layout, device)


def _fetch(array: Any, start: int, stop: int) -> Any:
    """Slices come in powers of two, since each size is compiled."""
    size = min(1 << (stop - start - 1).bit_length(), len(array))
    first = min(start, len(array) - size)
    part = jax.device_get(_slice(array, jax.device_put(np.int32(first)), size))
    return from_tensor(part[start - first : stop - first])


# Compiled even when called alone: Python numbers among loose calls would each be sent to the device.


@partial(jax.jit, static_argnums=2)
def _slice(array: Any, start: Any, size: int) -> Any:
    return _ARRAYS.read(array, (start, size))


@partial(jax.jit, donate_argnums=0)
def _placed(held: Ring, start: Any, values: list[Any]) -> Ring:
    return replace(held, blocks=ring.written(_ARRAYS, held, (start, 0), values))


@jax.jit
def _extended(held: Ring, values: list[Any], priority: Any, skip: Any) -> Ring:
    layout = held.layout
    values = [_ARRAYS.cast(own, column.dtype) for own, column in zip(values, layout.columns, strict=True)]
    priority = None if priority is None else _spread(priority, layout.num_envs).astype(jnp.float32)
    return ring.extended(
        _ARRAYS, held, values, priority, None if skip is None else _spread(skip, layout.num_envs)
    )


@jax.jit
def _ended(held: Ring, envs: Any) -> Ring:
    return ring.ended(_ARRAYS, held, envs.reshape(-1))


@jax.jit
def _reprioritized(held: Ring, ids: Any, priorities: Any) -> Ring:
    given = jax.lax.stop_gradient(_spread(priorities, ids.size)).astype(jnp.float32)
    return ring.reprioritized(_ARRAYS, held, ids.reshape(-1), given)


@partial(jax.jit, static_argnums=(3, 4))
def _sample(held: Ring, key: Any, beta: Any, size: int, reading: Reading) -> draws.Drawn:
    return draws.sample(_ARRAYS, held, KeyedRandom(key, _ARRAYS.index), size, reading, beta)


def _spread(array: Any, size: int) -> Any:
    return jnp.broadcast_to(array.reshape(-1), size)


_empty = jax.jit(partial(ring.empty, _ARRAYS), static_argnums=0)
_with_priorities = jax.jit(partial(ring.with_priorities, _ARRAYS), donate_argnums=0)
_get = jax.jit(partial(draws.get, _ARRAYS), static_argnums=2)
_count = jax.jit(partial(draws.count, _ARRAYS), static_argnums=1)
_can_sample = jax.jit(partial(draws.can_sample, _ARRAYS), static_argnums=1)
_priorities = jax.jit(partial(draws.priorities_of, _ARRAYS))
