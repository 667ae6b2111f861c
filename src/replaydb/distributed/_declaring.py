"""For replaydb's other packages: the declarations of a buffer that lives in another process."""

from collections.abc import Callable

from replaydb._engine.engine import Engine
from replaydb._engine.options import declarations
from replaydb.distributed._processes.connection import Connection
from replaydb.distributed._ray.sharded import ShardedBuffer
from replaydb.schema import Field


def declared_by_owner(connection: Connection) -> dict[str, Field]:
    return declarations(connection._client.options)


def change_on_every_shard(buffer: ShardedBuffer, change: Callable[[Engine], None]) -> None:
    """`change` gets an empty engine with the buffer's fields, and may be called again."""
    buffer._link.change_fields(change)
