"""One buffer for many processes or many machines."""

from replaydb.distributed._channel import DisconnectedError
from replaydb.distributed._connection import Connection, Handle
from replaydb.distributed._rate_limit import RateLimit, RateLimitTimeout
from replaydb.distributed._sharded import ShardedBuffer

__all__ = ["Connection", "DisconnectedError", "Handle", "RateLimit", "RateLimitTimeout", "ShardedBuffer"]
