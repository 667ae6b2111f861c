"""A hidden directory that lasts as long as its owner, even if the owner is killed."""

import fcntl
import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Self

from replaydb._store.disk.lock import NoLocksError
from replaydb.buffer import Buffer

_PREFIX = ".replaydb-scratch-"


class Scratch:
    """A new directory in `parent`, held by a lock. Making one removes those whose owners have died."""

    def __init__(self, parent: Path) -> None:
        guard = os.open(parent, os.O_RDONLY)
        try:
            # Without this, another process could take the new directory for a dead one before it is locked.
            _wait_for_lock(guard, parent)
            for other in parent.glob(f"{_PREFIX}*"):
                _remove_if_dead(other)
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(lock, fcntl.LOCK_EX)
        finally:
            os.close(guard)
        self._lock, self._owner = lock, os.getpid()

    def remove(self) -> None:
        if (lock := vars(self).pop("_lock", None)) is None:
            return
        try:
            if os.getpid() == self._owner:
                shutil.rmtree(self.path, ignore_errors=True)
            os.close(lock)
        except (AttributeError, TypeError):  # Late in an exit, modules are gone. The next owner removes it.
            pass

    # Not an exit handler, which could run before one of the user's that dumps.
    __del__ = remove

    def outlive(self, buffer: Buffer) -> None:
        """Stays until `buffer`, if it is dropped, has closed its store here. Its backing lasts that long."""
        weakref.finalize(buffer._backing, self.remove).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _wait_for_lock(folder: int, path: Path) -> None:
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
    except OSError as error:
        raise NoLocksError(
            error.errno,
            f"{path} is on a file system that cannot lock files (flock: {error.strerror}). Use a folder on "
            "a local disk, or have the file system mounted with locks (-o flock on Lustre)",
        ) from None


def _remove_if_dead(path: Path) -> None:
    try:
        lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(path, ignore_errors=True)
    except BlockingIOError:
        pass
    finally:
        os.close(lock)
