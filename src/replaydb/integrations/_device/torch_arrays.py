"""The ring's array calls in torch. They change tensors in place, so a captured CUDA graph stays valid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from replaydb._tensor_rows import UNINDEXED, as_bits, take_rows


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype)[len("torch.") :]


class TorchArrays:
    index, id_mask = "int64", 2**63 - 1
    boolean = torch.bool

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_host = device.type == "cpu"

    @property
    def xp(self) -> Any:
        return torch

    def is_on_host(self) -> bool:
        """Uncompiled on the CPU, where reading a value waits for nothing."""
        return self.is_host and not torch.compiler.is_compiling()

    def as_ids(self, numbers: Tensor) -> Tensor:
        return numbers

    def arange(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.device)

    def full(self, shape: tuple[int, ...], value: Any, dtype: str) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(getattr(torch, dtype)).expand(shape).clone()
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=self.device)

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        wanted = getattr(torch, dtype)
        return array if array.dtype == wanted else array.to(wanted)

    def scalars(self, array: Tensor) -> Sequence[Any]:
        return array.tolist() if self.is_on_host() else array.unbind()

    def set_scalars(self, array: Tensor, values: Sequence[Any]) -> Tensor:
        if self.is_on_host():
            array.numpy()[:] = [int(value) for value in values]
            return array
        return array.copy_(torch.stack(list(values)))

    def assign(self, array: Tensor, values: Tensor) -> Tensor:
        return array.copy_(values)

    def span(self, start: Any, length: int) -> Tensor:
        return self.arange(0, length).add_(start)

    def zeroed(self, array: Tensor, mask: Tensor) -> Tensor:
        return array * ~mask

    def read(self, array: Tensor, span: Any) -> Tensor:
        return self.take(array, span)

    def write(self, array: Tensor, span: Any, values: Tensor, start: int | None = None) -> Tensor:
        assert start is None, "torch's fields share no tensor"
        if array.dtype in UNINDEXED:
            as_bits(array)[span] = as_bits(values)
        else:
            array[span] = values
        return array

    def take(self, array: Tensor, slots: Tensor) -> Tensor:
        return take_rows(array, slots)

    def where(self, mask: Tensor, these: Tensor, those: Tensor) -> Tensor:
        if these.dtype in UNINDEXED:
            return torch.where(mask, as_bits(these), as_bits(those)).view(these.dtype)
        return torch.where(mask, these, those)

    def put(self, array: Tensor, slots: Tensor, values: Tensor) -> Tensor:
        return array.index_put_((slots,), values)

    def put_least(self, array: Tensor, slots: Tensor, values: Tensor) -> Tensor:
        return array.scatter_reduce_(0, slots, values, "amin")

    def choose(self, masses: Tensor, rows: Tensor, fractions: Tensor) -> Tensor:
        is_small = len(masses) <= len(rows)
        own = masses if is_small else masses.index_select(0, rows)
        sums = own.cumsum(1)
        if not self.is_host:  # A parallel sum may rise where nothing was added.
            sums = (sums * (own > 0)).cummax(1).values
        sums = sums.index_select(0, rows) if is_small else sums
        found = torch.searchsorted(sums, fractions[:, None] * sums[:, -1:], right=True)
        return found.reshape(-1) & masses.shape[1] - 1

    def differ(self, these: Tensor, those: Tensor) -> Tensor:
        if these.is_complex():
            these, those = torch.view_as_real(these.resolve_conj()), torch.view_as_real(those)
        if these.is_floating_point() or these.dtype in UNINDEXED:
            these, those = as_bits(these), as_bits(those)
        rows, width = these.shape[0], these.numel() // these.shape[0]
        return (these != those).reshape(rows, width).any(dim=1)

    def power(self, array: Tensor, exponent: float) -> Tensor:
        # A vector's last elements take another routine than the others, which may round a float32 otherwise.
        return array**exponent if self.device.type == "mps" else (array.double() ** exponent).float()
