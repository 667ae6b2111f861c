"""The drop-in classes' stores: where they lie in the folders that are given, and how they are opened."""

from pathlib import Path

import replaydb
from replaydb._store.format.manifest import NewerFormatError
from replaydb.buffer import Buffer, engine_of
from replaydb.errors import CorruptionError, StoreError

STORE = "replaydb"
# The newest save, and one to fall back on if it is damaged.
KEEP = 2


def open_saved(path: Path | str, *, verify: bool = True) -> Buffer | None:
    """The store at `path`, read-only, or None if no save there has finished."""
    try:
        buffer = replaydb.open(path, readonly=True, verify=verify)
    except (FileNotFoundError, StoreError) as error:
        if isinstance(error, NewerFormatError):
            raise
        return None
    if buffer.checkpoints:
        return buffer
    buffer.close()
    return None


def holds_rows(path: Path) -> bool:
    """Whether an empty save to `path` would replace rows. A damaged store may have some to repair."""
    try:
        saved = open_saved(path, verify=False)
    except CorruptionError:
        return True
    if saved is None:
        return False
    with saved:
        return len(saved) > 0


def keep_after_fork(buffer: Buffer) -> None:
    """Lets a forked child use its copy of `buffer`. If that has a path, the child must only read."""
    engine_of(buffer).lock.refusal_after_fork = None
