"""Indexing torch's tensors by row, whatever their dtype."""

import torch
from torch import Tensor

UNINDEXED = (torch.uint16, torch.uint32, torch.uint64)
"""Torch holds these, but has few kernels for them."""

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(array: Tensor) -> Tensor:
    return array.resolve_neg().view(_BITS[array.itemsize])


def indexable(array: Tensor) -> Tensor:
    return as_bits(array) if array.dtype in UNINDEXED else array


def take_rows(array: Tensor, slots: Tensor) -> Tensor:
    if array.dtype in UNINDEXED:
        return take_rows(as_bits(array), slots).view(array.dtype)
    if slots.ndim == 1:
        return array.index_select(0, slots)
    return array.index_select(0, slots.reshape(-1)).reshape((*slots.shape, *array.shape[1:]))
