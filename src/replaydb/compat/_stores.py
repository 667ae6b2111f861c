"""Where the drop-in classes keep their stores, inside the folders that they are given."""

from pathlib import Path

import replaydb
from replaydb.buffer import Buffer
from replaydb.errors import StoreError
from replaydb.store.manifest import NewerFormatError

STORE = "replaydb"
# The newest save, and one to fall back on if it is damaged.
KEEP = 2


def open_saved(path: Path | str) -> Buffer | None:
    """The store at `path`, read-only, or None if no save there has finished."""
    try:
        buffer = replaydb.open(path, readonly=True)
    except (FileNotFoundError, StoreError) as error:
        if isinstance(error, NewerFormatError):
            raise
        return None
    if buffer.checkpoints:
        return buffer
    buffer.close()
    return None
