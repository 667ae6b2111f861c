"""Locks, by LockFileEx."""

import errno
import msvcrt
import sys
from pathlib import Path

from replaydb._platform.file_errors import UnlockableError
from replaydb._platform.windows import api

assert sys.platform == "win32"

_EXCLUSIVE_WITHOUT_WAITING = 3
_LOCKED_BYTE = 1 << 30  # Nobody can read a locked byte. This one is in the way of no copy or backup.


def lock(fd: int) -> None:
    try:
        where = api.Overlapped(offset=_LOCKED_BYTE)
        api.lock_file(msvcrt.get_osfhandle(fd), _EXCLUSIVE_WITHOUT_WAITING, 0, 1, 0, where)
    except OSError as error:
        if error.winerror == api.LOCK_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, error.strerror) from None
        if error.winerror in api.NOT_OFFERED:
            raise UnlockableError(errno.ENOLCK, error.strerror) from None
        raise


def unlock(fd: int) -> None:
    api.unlock_file(msvcrt.get_osfhandle(fd), 0, 1, 0, api.Overlapped(offset=_LOCKED_BYTE))


def open_folder(path: Path) -> int:
    raise UnlockableError(errno.ENOLCK, "Windows cannot lock a folder", str(path))
