"""Writes an environment's steps to a torch `DeviceBuffer`, and reads nothing back from the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from replaydb._tensors import to_torch
from replaydb.integrations._recording.host import host_flags
from replaydb.integrations._recording.spaces import copy_array, mapped
from replaydb.integrations.torch import DeviceBuffer


class DeviceWriter:
    """Has the calls of `HostWriter`. Flags that come from the host stay there until they are stored."""

    def __init__(self, buf: DeviceBuffer) -> None:
        self._buf, self._device, self._count = buf, buf.device, buf.num_envs

    def copied(self, value: Any, dtype: Any) -> Tensor:
        if not isinstance(value, Tensor):
            return self._there(copy_array(value, dtype))
        wanted = value.dtype if dtype is None else getattr(torch, np.dtype(dtype).name)
        # The values cannot be looked at, so only their dtype can show that a cast keeps them.
        is_safe = wanted.is_floating_point or torch.promote_types(value.dtype, wanted) == wanted
        return value.detach().to(self._device, wanted if is_safe else value.dtype, copy=True)

    def _there(self, value: Any) -> Tensor:
        return value.to(self._device) if isinstance(value, Tensor) else to_torch(value, self._device)

    def flags(self, values: Any) -> Any:
        if not isinstance(values, Tensor):
            return host_flags(values, self._count)
        return values.to(self._device, torch.bool).reshape(-1).expand(self._count)

    def rewards(self, values: Any) -> Tensor:
        if isinstance(values, Tensor):
            return values.to(self._device, torch.float32)
        return self.copied(values, np.float32)

    def mask_of(self, chosen: Any) -> Tensor:
        mask = torch.full((self._count,), chosen is None, device=self._device)
        if chosen is not None and len(chosen):
            mask[torch.as_tensor(chosen, device=self._device)] = True
        return mask

    def without(self, mask: Any, others: Tensor) -> Tensor:
        return self._there(mask) & ~others

    def where(self, mask: Any, chosen: Tensor, other: Tensor) -> Tensor:
        return torch.where(self._there(mask).reshape(-1, *[1] * (other.ndim - 1)), chosen, other)

    def require_none(self, mask: Any, message: str) -> None:
        if isinstance(mask, Tensor) and mask.device.type != "cpu":
            torch._assert_async(~mask.any(), message)  # Fails on the device, so the host need not wait.
        elif mask.any():
            raise ValueError(message)

    def end_episodes(self, mask: Tensor) -> None:
        self._buf.end_episode(mask)

    def add(self, rows: dict[str, Any], skip: Any, info: Any, final_info: Any) -> None:
        self._buf.extend(rows, skip=skip)

    def add_only_row(self, row: dict[str, Any]) -> None:
        """For a buffer of one environment. The row is encoded on the host."""
        row = {**row, "reward": mapped(np.float32, row["reward"])}
        self._buf.extend(mapped(lambda value: np.asarray(value)[None], row))
