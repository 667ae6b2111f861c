"""A device copy's calls in JAX."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from replaydb._tensors import for_jax
from replaydb.batch import register_with_jax
from replaydb.buffer._copy.library import Index


class InJax:
    def __init__(self, device: Any) -> None:
        self.device = device
        register_with_jax()

    def fitted(self, values: NDArray[Any]) -> NDArray[Any]:
        return for_jax(values)

    def send(self, values: NDArray[Any]) -> Array:
        sent: Array = jax.device_put(for_jax(values), self.device)
        return sent

    def grown(self, array: Array | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        grown: Array = _grower(self.device)(array, shape, dtype)
        return grown.block_until_ready()  # So that a lack of memory shows now.

    def rows_to_send(self, count: int) -> int:
        """A power of two, since each size is compiled."""
        return 1 << (count - 1).bit_length()

    def put(self, arrays: Sequence[Array], slots: Array, values: Sequence[Array]) -> Sequence[Array]:
        written: list[Array] = _put(arrays, slots, values)
        return written

    def take(self, arrays: Sequence[Array], indexes: Sequence[Index]) -> Sequence[Array]:
        taken: list[Array] = _take(arrays, indexes)
        return taken


def _grown(array: Array | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    zeros = jnp.zeros(shape, dtype)
    return zeros if array is None else zeros.at[: len(array)].set(array)


@cache
def _grower(device: Any) -> Any:
    return jax.jit(_grown, static_argnums=(1, 2), out_shardings=jax.sharding.SingleDeviceSharding(device))


@partial(jax.jit, donate_argnums=0)
def _put(arrays: Sequence[Array], slots: Array, values: Sequence[Array]) -> list[Array]:
    pairs = zip(arrays, values, strict=True)
    return [array.at[slots].set(own, mode="promise_in_bounds") for array, own in pairs]


@jax.jit
def _take(arrays: Sequence[Array], indexes: Sequence[Index]) -> list[Array]:
    return [
        array.at[slots if agents is None else (slots, agents)].get(mode="promise_in_bounds")
        for array, (slots, agents) in zip(arrays, indexes, strict=True)
    ]
