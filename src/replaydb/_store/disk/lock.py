"""The writer lock: an `flock`, which the kernel drops when its holder dies."""

import errno
import fcntl
import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from replaydb.errors import LockedError, StoreError

GONE = {errno.ENOENT, errno.ENOTDIR, errno.ESTALE}
"""What a file that has been removed answers, on a local disk or over NFS."""

_ENOTSUPP = 524  # Linux's own, which some network file systems let out.
_NO_FLOCK = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL, _ENOTSUPP}

_held: "weakref.WeakSet[WriterLock]" = weakref.WeakSet()


class NoLocksError(OSError, StoreError):
    pass


class WriterLock:
    _is_finalizing = staticmethod(sys.is_finalizing)  # Kept here, since by then the module may be gone.

    def __init__(self, path: Path, folder: int | None = None) -> None:
        """`folder` is a descriptor of the path's parent."""
        self._fd: int | None = None
        self._fd = os.open(
            path if folder is None else path.name, os.O_RDWR | os.O_CREAT, 0o666, dir_fd=folder
        )
        _held.add(self)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._close()
            raise LockedError(
                f"{path.parent} is open for writing, in this process or another. Close that buffer, "
                "or read beside it with rdb.open(path, readonly=True)"
            ) from None
        except OSError as error:
            self._close()
            if error.errno not in _NO_FLOCK:
                raise OSError(error.errno, error.strerror, str(path)) from None
            raise NoLocksError(
                error.errno,
                f"{path.parent} is on a file system that cannot lock files (flock: {error.strerror}), so "
                "nothing would keep a second writer out. Keep the store on a local disk and pass "
                f"mirror={str(path.parent)!r}, which needs no lock; or have the file system mounted with "
                "locks (-o flock on Lustre; a running lock service on NFS). Opening it with readonly=True "
                "works as it is",
            ) from None

    def is_on(self, file: os.stat_result) -> bool:
        try:
            return self._fd is not None and os.path.samestat(os.fstat(self._fd), file)
        except OSError as error:
            if error.errno not in GONE:
                raise
            return False

    def release(self) -> None:
        if self._fd is not None and not self._is_finalizing():  # The kernel is about to drop it.
            with suppress(OSError):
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
