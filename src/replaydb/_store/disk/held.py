"""A writer's hold on its folder, so that nothing it does can reach another that takes the folder's path."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replaydb._platform.files import GONE, NativePath, OpenFolder, Place, status_if_there
from replaydb._store.disk.lock import writer_lock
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


class HeldFolder:
    """A folder that is open, and locked by the file `lock_name` in it."""

    def __init__(self, path: Path, lock_name: str) -> None:
        self.path, self._lock_name = path, lock_name
        self.opened: OpenFolder | None = OpenFolder(path)
        self._lock = writer_lock(path / lock_name, self.opened)
        self._lost: str | None = None

    @property
    def root(self) -> Path:
        return HeldPath(self.path)._within(self, ())

    def close(self) -> None:
        self._lock.release()
        self.opened = None

    def restore_lock(self) -> None:
        """Like `check`, and makes the lock file again if it has been removed."""
        if not self.check() and (opened := self.opened):
            try:
                self._lock = writer_lock(self.path / self._lock_name, opened)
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
        opened = self.opened
        if opened is None or self._lost:
            raise self._error(self._lost or "has been closed")
        there = status_if_there(Place(self.path))
        if there is None:
            raise self._error("has been moved or deleted")
        if not opened.is_same_as(there):
            raise self._error("has been replaced by another folder")
        lock_file = status_if_there(Place(self._lock_name, opened))
        if lock_file is not None and not self._lock.is_on(lock_file):
            raise self._error(_TAKEN_OVER)
        return lock_file is not None

    def _error(self, what_happened: str) -> FolderLostError:
        return FolderLostError(f"{self.path} {what_happened}{_WAY_OUT}")


class HeldPath(NativePath):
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
def located(path: Path, *, changing: bool = False) -> Iterator[Place]:
    """Where the system is to look for it. A folder that has been closed is read by its path."""
    folder, inside = (path.folder, path.inside) if isinstance(path, HeldPath) else (None, ())
    opened = folder.opened if folder else None
    if folder and changing:
        folder.check()
    try:
        yield Place("/".join(inside) or ".", opened) if opened else Place(path)
    except OSError as error:
        if folder and opened and error.errno in GONE:
            folder.check()
        if error.errno is not None:
            error.filename = str(path)
        raise
