"""Tells what kind of buffer a recorder was given."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

from gymnasium import Space

from replaydb.errors import SchemaError
from replaydb.integrations._device.base import OnDevice
from replaydb.integrations._recording.spaces import varying_fields

if TYPE_CHECKING:
    from replaydb.buffer import Buffer
    from replaydb.distributed import Connection, ShardedBuffer
    from replaydb.integrations._recording.device import DeviceWriter
    from replaydb.integrations.torch import DeviceBuffer

Target: TypeAlias = "Buffer | Connection | ShardedBuffer | DeviceBuffer"


def device_writer(
    buf: Any, count: int, are_named: bool, spaces: Iterable[Space[Any] | None]
) -> "DeviceWriter | None":
    """None for a buffer on the host. `are_named` is whether streams or partitions were asked for."""
    if not isinstance(buf, OnDevice):
        if hasattr(buf, "end_episode"):
            return None
        raise TypeError(
            "A recorder writes to a Buffer, a Connection, a ShardedBuffer or a torch DeviceBuffer, not to "
            f"{type(buf).__name__}."
        )
    if hasattr(buf, "init"):
        raise TypeError(
            "A recorder cannot write to a JAX DeviceBuffer, whose rows are in a state that your code passes "
            "on. Call buf.extend(state, rows) in your step function, or record into an rdb.Buffer."
        )
    if buf.num_envs != count:
        raise ValueError(
            f"The DeviceBuffer has num_envs={buf.num_envs}, but the recorder has {count}. Make it with "
            f"num_envs={count}."
        )
    if are_named:
        raise ValueError("A DeviceBuffer has no streams or partitions to choose. Leave both out.")
    for space in spaces:
        if any(varying_fields(space)):
            raise SchemaError(
                f"The members of {space} vary in size, and a DeviceBuffer holds only arrays of numbers with "
                "fixed shapes. Use rdb.Buffer."
            )
    from replaydb.integrations._recording.device import DeviceWriter  # It needs torch.

    return DeviceWriter(buf)  # type: ignore[arg-type]
