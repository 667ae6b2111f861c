"""`Buffer`, which joins an engine and the read pipeline, and its loader."""

from replaydb.buffer._buffer import Buffer, engine_of, open
from replaydb.buffer._loader import Loader

__all__ = ["Buffer", "Loader", "engine_of", "open"]
