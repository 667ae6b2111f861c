"""`Buffer`, which joins the store, the samplers and the views."""

from replaydb.buffer._buffer import Buffer, open
from replaydb.buffer._loader import Loader

__all__ = ["Buffer", "Loader", "open"]
