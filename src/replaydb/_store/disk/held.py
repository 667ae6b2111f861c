"""A writer's hold on its folder, so that nothing it does can reach another that takes the folder's path."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PosixPath

from replaydb._store.disk.lock import GONE, WriterLock
from replaydb.errors import LockedError, StoreError

_TAKEN_OVER = "has been emptied, or has lost its lock file, and another store or writer has been there since"
_WAY_OUT = (
    ", so this buffer has stopped writing there. Its rows can still be read: keep them with "
    "buf.save(another_path), and then call buf.close(save=False)"
)


class FolderLostError(OSError, StoreError):
    @property
    def cause(self) -> str:
        return str(self).removesuffix(_WAY_OUT)


class _Descriptor:
    """Closed when its last user drops it, so that no thread is left with a number that has been reused."""

    def __init__(self, fd: int) -> None:
        self.fd, self._close = fd, os.close

    def __del__(self) -> None:
        self._close(self.fd)


class HeldFolder:
    """A folder that is open, and locked by the file `lock_name` in it."""

    def __init__(self, path: Path, lock_name: str) -> None:
        self.path, self._lock_name = path, lock_name
        self.descriptor: _Descriptor | None = _Descriptor(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        try:
            self._lock = WriterLock(path / lock_name, self.descriptor.fd)
        except OSError as error:
            if error.filename:
                error.filename = str(path / lock_name)
            raise
        self._lost: str | None = None

    @property
    def root(self) -> Path:
        return HeldPath(self.path)._within(self, ())

    def close(self) -> None:
        self._lock.release()
        self.descriptor = None

    def restore_lock(self) -> None:
        """Like `check`, and makes the lock file again if it has been removed."""
        if not self.check() and (descriptor := self.descriptor):
            try:
                self._lock = WriterLock(self.path / self._lock_name, descriptor.fd)
            except LockedError:
                raise self.give_up(_TAKEN_OVER) from None

    def give_up(self, what_happened: str) -> FolderLostError:
        """Refuses every change from here on."""
        self._lost = what_happened
        return self._error(what_happened)

    def check(self) -> bool:
        """Raises unless the path leads to this folder, and no other writer has been in it. For any thread.

        Returns whether the lock file is still there.
        """
        descriptor = self.descriptor
        if descriptor is None or self._lost:
            raise self._error(self._lost or "has been closed")
        there = _status(self.path)
        if there is None:
            raise self._error("has been moved or deleted")
        ours = _status(descriptor.fd)
        if ours is None or not os.path.samestat(there, ours):
            raise self._error("has been replaced by another folder")
        lock_file = _status(self._lock_name, descriptor.fd)
        if lock_file is not None and not self._lock.is_on(lock_file):
            raise self._error(_TAKEN_OVER)
        return lock_file is not None

    def _error(self, what_happened: str) -> FolderLostError:
        return FolderLostError(f"{self.path} {what_happened}{_WAY_OUT}")


def _status(file: Path | str | int, folder: int | None = None) -> os.stat_result | None:
    try:
        return os.stat(file, dir_fd=folder)
    except OSError as error:
        if error.errno not in GONE:
            raise
        return None


class HeldPath(PosixPath):
    """A path that `files` looks up from a held folder. Only `/` and `parent` pass that on."""

    folder: HeldFolder | None = None
    inside: tuple[str, ...] = ()

    def __truediv__(self, name: str | os.PathLike[str]) -> "HeldPath":
        return HeldPath(self, name)._within(self.folder, (*self.inside, os.fspath(name)))

    @property
    def parent(self) -> "HeldPath":
        return HeldPath(Path(self).parent)._within(self.folder if self.inside else None, self.inside[:-1])

    def _within(self, folder: HeldFolder | None, inside: tuple[str, ...]) -> "HeldPath":
        self.folder, self.inside = folder, inside
        return self


@contextmanager
def located(path: Path, *, changing: bool = False) -> Iterator[tuple[Path | str, int | None]]:
    """The name and the `dir_fd` to give the system. A folder that has been closed is read by its path."""
    folder, inside = (path.folder, path.inside) if isinstance(path, HeldPath) else (None, ())
    descriptor = folder.descriptor if folder else None
    if folder and changing:
        folder.check()
    try:
        yield ("/".join(inside) or ".", descriptor.fd) if descriptor else (path, None)
    except OSError as error:
        if folder and descriptor and error.errno in GONE:
            folder.check()
        if error.errno is not None:
            error.filename = str(path)
        raise
