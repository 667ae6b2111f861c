"""The writer lock: an `flock`, which the kernel drops when its holder dies."""

import fcntl
import os
import weakref
from pathlib import Path

from replaydb.errors import LockedError

_held: "weakref.WeakSet[WriterLock]" = weakref.WeakSet()


class WriterLock:
    def __init__(self, path: Path) -> None:
        self._fd: int | None = None
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._close()
            raise LockedError(
                f"{path.parent} is open for writing, in this process or another. Close that buffer, "
                "or read beside it with rdb.open(path, readonly=True)"
            ) from None

    def release(self) -> None:
        if self._fd is not None:
            fcntl.flock(self._fd, fcntl.LOCK_UN)  # A child forked a moment ago may still have a copy.
            self._close()

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def __del__(self) -> None:
        self.release()


def _drop_inherited() -> None:
    """Otherwise an orphaned environment worker would keep its dead parent's store locked."""
    for lock in list(_held):
        lock._close()


os.register_at_fork(after_in_child=_drop_inherited)
