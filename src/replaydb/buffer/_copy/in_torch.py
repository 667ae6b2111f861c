"""A device copy's calls in torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from replaydb._devices import torch_device
from replaydb._tensor_rows import indexable, take_rows
from replaydb._tensors import for_torch, to_torch
from replaydb.buffer._copy.library import Index


class InTorch:
    def __init__(self, device: Any) -> None:
        self.device = torch_device(device)
        self._stream: Any = None

    def fitted(self, values: NDArray[Any]) -> NDArray[Any]:
        return for_torch(values, self.device)

    def send(self, values: NDArray[Any]) -> Tensor:
        sent: Tensor = to_torch(values, self.device, non_blocking=True)
        return sent

    def grown(self, array: Tensor | None, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
        with torch.inference_mode(False):  # Or only calls in that mode could write to it.
            grown = torch.zeros(shape, dtype=to_torch(np.empty(0, dtype)).dtype, device=self.device)
            self._follow_last_stream([] if array is None else [array])
            if array is not None:
                grown[: len(array)] = array
        return grown

    def rows_to_send(self, count: int) -> int:
        return count

    def put(self, arrays: Sequence[Tensor], slots: Tensor, values: Sequence[Tensor]) -> Sequence[Tensor]:
        self._follow_last_stream(arrays)
        for array, own in zip(arrays, values, strict=True):
            indexable(array).index_put_((slots,), indexable(own))
        return arrays

    def take(self, arrays: Sequence[Tensor], indexes: Sequence[Index]) -> Sequence[Tensor]:
        self._follow_last_stream(arrays)
        return [_taken(array, *index) for array, index in zip(arrays, indexes, strict=True)]

    def _follow_last_stream(self, arrays: Sequence[Tensor]) -> None:
        """Callers may be on different CUDA streams, and one must not read what another is still writing."""
        if self.device.type != "cuda":
            return
        last, self._stream = self._stream, torch.cuda.current_stream(self.device)
        if last is not None and last != self._stream:
            self._stream.wait_stream(last)
        for array in arrays:
            array.record_stream(self._stream)


def _taken(array: Tensor, slots: Tensor, agents: Tensor | None) -> Tensor:
    if agents is not None:
        array, slots = array.flatten(0, 1), slots.long() * array.shape[1] + agents
    return take_rows(array, slots)
