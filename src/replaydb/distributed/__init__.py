"""One buffer for many processes or many machines."""

from replaydb.distributed._processes.channel import DisconnectedError
from replaydb.distributed._processes.connection import Connection, Handle
from replaydb.distributed._processes.loader import ConnectionLoader
from replaydb.distributed._processes.rate_limit import RateLimit, RateLimitTimeout
from replaydb.distributed._ray.loader import ShardedLoader
from replaydb.distributed._ray.sharded import ShardedBuffer
from replaydb.distributed._ray.writer import ShardedWriter

__all__ = [
    "Connection",
    "ConnectionLoader",
    "DisconnectedError",
    "Handle",
    "RateLimit",
    "RateLimitTimeout",
    "ShardedBuffer",
    "ShardedLoader",
    "ShardedWriter",
]
