"""Locks, by flock."""

import errno
import fcntl
import os
from pathlib import Path

from replaydb._platform.file_errors import UnlockableError

_ENOTSUPP = 524  # Linux's own, which some network file systems let out.
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, _ENOTSUPP}


def lock(fd: int) -> None:
    """Raises `BlockingIOError` if another holds it."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in _NO_FLOCK:
            raise UnlockableError(error.errno, error.strerror) from None
        raise


def unlock(fd: int) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)


def open_folder(path: Path) -> int:
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY)
