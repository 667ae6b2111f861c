"""The ring's array calls in JAX."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


class JaxArrays:
    xp = jnp

    @property
    def index(self) -> str:
        return jax.dtypes.canonicalize_dtype(jnp.int64).name

    @property
    def id_mask(self) -> int:
        return int(np.iinfo(self.index).max)

    def arange(self, start: int, stop: int) -> Array:
        return jnp.arange(start, stop, dtype=self.index)

    def full(self, shape: tuple[int, ...], value: Any, dtype: str) -> Array:
        return jnp.full(shape, value, dtype)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))

    def scalars(self, array: Array) -> Sequence[Array]:
        return list(array)

    def set_scalars(self, array: Array, values: Sequence[Any]) -> Array:
        return jnp.stack(values).astype(array.dtype)

    def assign(self, array: Array, values: Array) -> Array:
        return values.astype(array.dtype)

    def span(self, start: Array, length: int) -> tuple[Array, int]:
        return start, length

    @property
    def boolean(self) -> Any:
        return jnp.bool_

    def where(self, mask: Array, these: Array, those: Array) -> Array:
        return jnp.where(mask, these, those)

    def zeroed(self, array: Array, mask: Array) -> Array:
        return jnp.where(mask, 0, array)

    def read(self, array: Array, span: tuple[Array, int]) -> Array:
        return lax.dynamic_slice_in_dim(array, *span)

    def write(self, array: Array, span: tuple[Array, int], values: Array, start: int | None = None) -> Array:
        if start is not None:
            corner = (span[0], jnp.asarray(start, span[0].dtype))
            return lax.dynamic_update_slice(
                array, values.reshape(len(values), -1).astype(array.dtype), corner
            )
        return lax.dynamic_update_slice_in_dim(array, values.astype(array.dtype), span[0], 0)

    def take(self, array: Array, slots: Array) -> Array:
        return array.at[slots].get(mode="promise_in_bounds")

    def put(self, array: Array, slots: Array, values: Array) -> Array:
        return array.at[slots].set(values.astype(array.dtype), mode="promise_in_bounds")

    def put_least(self, array: Array, slots: Array, values: Array) -> Array:
        return array.at[slots].min(values, mode="promise_in_bounds")

    def choose(self, masses: Array, rows: Array, fractions: Array) -> Array:
        own, width = self.take(masses, rows), masses.shape[1]
        # On a CPU this product takes a third of the time of `cumsum`.
        before = jnp.matmul(own, jnp.triu(jnp.ones((width, width), own.dtype), 1), precision="highest")
        is_reached = (own > 0) & (before <= fractions[:, None] * (before[:, -1:] + own[:, -1:]))
        return (self.arange(0, width) * is_reached).max(axis=1)

    def as_ids(self, numbers: Array) -> Array:
        return numbers & self.id_mask

    def differ(self, these: Array, those: Array) -> Array:
        if jnp.iscomplexobj(these):
            return self.differ(these.real, those.real) | self.differ(these.imag, those.imag)
        if jnp.issubdtype(these.dtype, jnp.floating):
            these, those = (each.view(f"uint{8 * each.itemsize}") for each in (these, those))
        return (these != those).any(axis=range(1, these.ndim))

    def power(self, array: Array, exponent: float) -> Array:
        return array**exponent


class KeyedRandom:
    """Good for one call."""

    def __init__(self, key: Array, index: str) -> None:
        self._key, self._index = key, index

    def integers(self, count: int, bound: Array) -> Array:
        return jax.random.randint(self._key, (count,), 0, bound, self._index)

    def fractions(self, rows: int, count: int) -> Array:
        return jax.random.uniform(self._key, (rows, count), jnp.float32)
