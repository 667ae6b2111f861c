"""The writer lock, and what to tell a caller who cannot have it."""

from pathlib import Path

from replaydb._platform.files import OpenFolder, Place
from replaydb._platform.locks import FileLock, UnlockableError
from replaydb.errors import LockedError, StoreError


class NoLocksError(OSError, StoreError):
    pass


def writer_lock(path: Path, parent: OpenFolder | None = None) -> FileLock:
    """Forked children do not hold it, or an orphaned worker would keep its dead parent's store locked."""
    try:
        return FileLock.on_file(Place(path.name, parent) if parent else Place(path))
    except BlockingIOError:
        raise LockedError(
            f"{path.parent} is open for writing, in this process or another. Close that buffer, "
            "or read beside it with rdb.open(path, readonly=True)"
        ) from None
    except UnlockableError as error:
        raise NoLocksError(
            error.errno,
            f"{path.parent} is on a file system that cannot lock files ({error.strerror}), so "
            "nothing would keep a second writer out. Keep the store on a local disk and pass "
            f"mirror={str(path.parent)!r}, which needs no lock; or have the file system mounted with "
            "locks (-o flock on Lustre; a running lock service on NFS). Opening it with readonly=True "
            "works as it is",
        ) from None
    except OSError as error:
        if error.filename:
            error.filename = str(path)
        raise
