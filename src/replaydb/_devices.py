"""Checks that a torch or JAX device exists, and that rows fit on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from replaydb._extras import require
from replaydb._platform import memory
from replaydb.errors import CapacityError


def torch_device(device: Any) -> Any:
    """With its index, as a tensor there has it."""
    torch = require("torch", "torch")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise ValueError(
            f"device must be a torch device that this machine has, not {device!r}: {error}"
        ) from None


def free_bytes(device: Any) -> int | None:
    """None where the device does not tell."""
    if hasattr(device, "platform"):
        if device.platform == "cpu":
            return memory.physical_bytes()
        stats = device.memory_stats() or {}
        return stats["bytes_limit"] - stats["bytes_in_use"] if "bytes_limit" in stats else None
    if device.type == "cuda":
        cuda = require("torch", "torch").cuda
        cached = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        return int(cuda.mem_get_info(device)[0] + cached)
    return memory.physical_bytes() if device.type == "cpu" else None


@contextmanager
def room_for(device: Any, rows: int, needed: int, advice: str, held: int = 0) -> Iterator[None]:
    """For a block that allocates. `held` of the `needed` bytes are on the device already."""

    def no_room(has: str) -> CapacityError:
        return CapacityError(f"{rows:,} rows need {needed / 1e9:,.2f} GB on {device}{has}. {advice}")

    free = free_bytes(device)
    if free is not None and needed > (room := free + held):
        raise no_room(f", which has {room / 1e9:,.2f} GB: room for {room * rows // needed:,}")
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if ("RESOURCE_EXHAUSTED" if hasattr(device, "platform") else "memory") not in str(error):
            raise
        raise no_room("") from None
