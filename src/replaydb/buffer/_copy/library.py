"""What a device copy asks of torch or JAX."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any  # On the device.
Index: TypeAlias = tuple[Array, Array | None]  # Slots; and agents, if only some of each value is wanted.


class Library(Protocol):
    @property
    def device(self) -> Any: ...

    def fitted(self, values: NDArray[Any]) -> NDArray[Any]:
        """In the dtype that the device will have. As `Batch.torch` and `Batch.jax` do, it may refuse."""

    def send(self, values: NDArray[Any]) -> Array: ...

    def grown(self, array: Array | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Zeros, after the rows of `array`."""

    def rows_to_send(self, count: int) -> int:
        """At least `count`. The last row is repeated up to that."""

    def put(self, arrays: Sequence[Array], slots: Array, values: Sequence[Array]) -> Sequence[Array]:
        """In place. Only the results may be used afterwards."""

    def take(self, arrays: Sequence[Array], indexes: Sequence[Index]) -> Sequence[Array]: ...
