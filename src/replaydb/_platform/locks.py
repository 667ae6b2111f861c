"""Locks on files, which the system drops when their holder dies."""

import errno
import fcntl
import os
import sys
from contextlib import suppress
from pathlib import Path

from typing_extensions import Self

from replaydb._platform.files import Place, is_open_on
from replaydb._platform.processes import private

_ENOTSUPP = 524  # Linux's own, which some network file systems let out.
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, _ENOTSUPP}


class UnlockableError(OSError):
    """The file system has no locks."""


class FileLock:
    """Taken without waiting: `BlockingIOError` says that another holds it, in this process or any."""

    # Kept here, since late in an exit the modules are gone.
    _is_finalizing = staticmethod(sys.is_finalizing)

    def __init__(self, fd: int, name: Path | str, *, children_hold: bool) -> None:
        """Takes over the descriptor. Use `on_file` or `on_folder`."""
        self._fd: int | None = fd
        self._process = os.getpid()
        if not children_hold:
            private(self)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.close()
            kind = UnlockableError if error.errno in _NO_FLOCK else OSError
            raise kind(error.errno, error.strerror, str(name)) from None

    @classmethod
    def on_file(cls, place: Place, *, children_hold: bool = False) -> Self:
        """Makes the file if need be. With `children_hold`, it lasts until forked children have died too."""
        fd = os.open(place.name, os.O_RDWR | os.O_CREAT, 0o666, dir_fd=place.folder_fd)
        return cls(fd, place.name, children_hold=children_hold)

    @classmethod
    def on_folder(cls, path: Path) -> Self:
        return cls(os.open(path, os.O_RDONLY | os.O_DIRECTORY), path, children_hold=False)

    def is_on(self, file: os.stat_result) -> bool:
        fd = self._fd
        return fd is not None and is_open_on(fd, file)

    def release(self) -> None:
        """In a forked child, it leaves the parent's hold as it is."""
        if self._fd is None or self._is_finalizing():  # The system is about to drop it.
            return
        if self._process == os.getpid():
            with suppress(OSError):
                fcntl.flock(self._fd, fcntl.LOCK_UN)  # A child forked a moment ago may still have a copy.
        self.close()

    def close(self) -> None:
        """Gives up only this process's part in it."""
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def __del__(self) -> None:
        if hasattr(self, "_process"):
            self.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
