"""Temporary directories for copies of remote stores."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Self

from replaydb._store.disk.lock import NoLocksError, WriterLock
from replaydb.errors import LockedError

_PREFIX, _OWNER, _STORE = "replaydb-remote-", "owner", "store"


class Scratch:
    """Goes when it is closed or dropped. One whose process was killed goes when the next is made."""

    def __init__(self) -> None:
        _remove_abandoned()
        root = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        try:
            lock = WriterLock(root / _OWNER)
        except NoLocksError as error:
            shutil.rmtree(root, ignore_errors=True)
            raise NoLocksError(
                error.errno,
                f"the temporary directory {root.parent} is on a file system that cannot lock files (flock): "
                "point TMPDIR at a local disk",
            ) from None
        self.close = weakref.finalize(self, _remove, root, lock, os.getpid())
        self.path = root / _STORE
        self.path.mkdir()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _remove(root: Path, lock: WriterLock, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(root, ignore_errors=True)
        lock.release()


def _remove_abandoned() -> None:
    for root in Path(tempfile.gettempdir()).glob(_PREFIX + "*"):
        with suppress(OSError, LockedError):
            # The store's folder is made once the lock is held.
            if root.lstat().st_uid == os.getuid() and not root.is_symlink() and (root / _STORE).is_dir():
                _remove(root, WriterLock(root / _OWNER), os.getpid())
