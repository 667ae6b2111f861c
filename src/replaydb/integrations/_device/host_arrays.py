"""A torch ring's commonest calls on the CPU, through NumPy, whose small calls take far less time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replaydb.integrations._device import draws, ring
from replaydb.integrations._device.counted_random import CountedRandom
from replaydb.integrations._device.ring import Ring

Values = NDArray[Any]


class HostArrays:
    xp, boolean = np, np.bool_

    def __init__(self) -> None:
        self._seen: tuple[Ring, Ring] | None = None  # A ring, and NumPy's views of it.

    def __getstate__(self) -> dict[str, Any]:
        return {"_seen": None}  # Copied views would no longer be the copied tensors.

    def _viewed(self, held: Ring) -> Ring:
        if self._seen is None or self._seen[0] is not held:
            small = (held.counters, held.numbers, held.coming, held.priorities, held.masses)
            self._seen = held, Ring(held.layout, tuple(map(_view, held.blocks)), *map(_view, small))
        return self._seen[1]

    def extend(self, held: Ring, values: Sequence[Tensor], priority: Any, skip: Any) -> None:
        ring.extended(self, self._viewed(held), list(map(_view, values)), _view(priority), _view(skip))

    def choose_evenly(self, held: Ring, drawn: Tensor, size: int) -> draws.Chosen:
        random = CountedRandom(self, drawn.numpy(), held.layout.capacity)
        return draws.Chosen(
            *map(torch.from_numpy, draws.choose_evenly(self, self._viewed(held), random, size))
        )

    def forget(self) -> None:
        self._seen = None

    def as_ids(self, numbers: Values) -> Values:
        return numbers

    def arange(self, start: int, stop: int) -> Values:
        return np.arange(start, stop, dtype=np.int64)

    def full(self, shape: tuple[int, ...], value: Any, dtype: str) -> Values:
        return np.full(shape, value, dtype)

    def cast(self, array: Values, dtype: str) -> Values:
        if array.dtype == dtype:
            return array
        with np.errstate(all="ignore"):
            return array.astype(dtype)

    def scalars(self, array: Values) -> Sequence[int]:
        return array.tolist()  # type: ignore[no-any-return]

    def set_scalars(self, array: Values, values: Any) -> Values:
        array[...] = values
        return array

    assign = set_scalars

    def span(self, start: int, length: int) -> slice:
        return slice(start, start + length)

    def zeroed(self, array: Values, mask: Values) -> Values:
        return np.where(mask, array.dtype.type(0), array)

    def read(self, array: Values, span: slice) -> Values:
        return array[span]

    def write(self, array: Values, span: slice, values: Values, start: int | None = None) -> Values:
        array[span] = values
        return array

    def differ(self, these: Values, those: Values) -> Values:
        rows, width = len(these), these.nbytes // len(these)
        word = f"u{min(width & -width, 8) or 1}"
        these, those = (np.ascontiguousarray(own).reshape(-1).view(word) for own in (these, those))
        changed = these != those
        if np.count_nonzero(changed) > rows:
            return np.asarray(changed.reshape(rows, -1).any(axis=1))
        found = np.zeros(rows, bool)  # NumPy reduces short rows slowly, and usually few differ.
        found[changed.nonzero()[0] // max(len(changed) // rows, 1)] = True
        return found

    def power(self, array: Values, exponent: float) -> Values:
        return np.asarray((torch.from_numpy(array).double() ** exponent).float())  # To the bit as in torch.


def _view(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    try:
        return tensor.numpy()
    except RuntimeError:  # It is lazily negated or conjugated.
        return tensor.numpy(force=True)
