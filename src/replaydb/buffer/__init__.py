"""`Buffer`, which joins an engine and the read pipeline, its loader and its device copy."""

from replaydb.buffer._buffer import Buffer, engine_of, open
from replaydb.buffer._copy.device_copy import DeviceCopy
from replaydb.buffer._loader import Loader

__all__ = ["Buffer", "DeviceCopy", "Loader", "engine_of", "open"]
