"""Folders for work in progress, which do not outlast their owner for long, even if it is killed.

Each holds the file `owner`, locked for as long as the folder is in use, and the folder that callers get.
"""

import atexit
import errno
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from typing_extensions import Self

from replaydb._platform.files import OPEN_FILES_STAY, Place, is_trusted_folder, resolved, status_if_there
from replaydb._platform.locks import FileLock, UnlockableError
from replaydb._store.disk.lock import NoLocksError

_OWNER, _CONTENTS = "owner", "store"
_PREFIX = "replaydb-temporary-"
_UNLOCKED_PREFIX = "replaydb-unlocked-"  # Never swept, since nothing tells whether its owner lives.
_TRIES = 100

# Earlier releases' folders. The first are laid out as these are; the second are themselves locked.
_OLD_PREFIX, _OLD_FOLDER_LOCKED_PREFIX = "replaydb-remote-", ".replaydb-scratch-"


class Scratch:
    """A new, empty folder at `path`, which goes when this is closed or dropped.

    It is hidden in `parent`, or else lies in the temporary directory. Making one removes those there whose
    owners have died. A forked child may use it, and never removes it. Where files cannot be locked it is
    refused, as a store in it would be, unless `needs_lock` is False.
    """

    def __init__(self, parent: Path | None = None, *, needs_lock: bool = True) -> None:
        folder = resolved(Path(tempfile.gettempdir() if parent is None else parent))
        dot = "" if parent is None else "."
        _sweep(folder)
        lock: FileLock | None
        try:
            root, lock = _new_locked(folder, dot + _PREFIX)
        except OSError as error:
            if needs_lock and isinstance(error, UnlockableError):
                raise _no_locks(error, folder, is_temporary=parent is None) from None
            if needs_lock:
                raise
            root, lock = Path(tempfile.mkdtemp(prefix=dot + _UNLOCKED_PREFIX, dir=folder)), None
        self._held = root, lock, os.getpid()
        if parent is None:
            _in_temporary_directory.add(self)
        self.path = root / _CONTENTS
        self.path.mkdir()

    def close(self) -> None:
        if (held := vars(self).pop("_held", None)) is None:  # In one step, for any thread or handler.
            return
        root, lock, process = held
        try:
            if os.getpid() == process:
                _remove(root, lock)
        except (AttributeError, TypeError):  # Late in an exit, modules are gone. The next sweep removes it.
            pass

    __del__ = close

    def outlive(self, user: object) -> None:
        """Stays, even if it is dropped, until `user` is collected; and then goes."""
        weakref.finalize(user, self.close).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _new_locked(folder: Path, prefix: str) -> tuple[Path, FileLock]:
    for _ in range(_TRIES):  # A sweep may take a new folder for abandoned before it is locked.
        root, lock = Path(tempfile.mkdtemp(prefix=prefix, dir=folder)), None
        try:
            if lock := _claim(root):
                return root, lock
        finally:
            if lock is None:
                _remove(root, None)
    raise UnlockableError(errno.ENOLCK, "no new file stays locked")


def _claim(root: Path) -> FileLock | None:
    """None if another has the folder, or has just removed it."""
    owner = Place(root / _OWNER)
    try:
        lock = FileLock.on_file(owner, children_hold=True)
    except (BlockingIOError, FileNotFoundError):
        return None
    there = status_if_there(owner)
    return lock if there and lock.is_on(there) else None


def _remove(root: Path, lock: FileLock | None) -> None:
    shutil.rmtree(root, ignore_errors=True)
    if lock is not None:
        lock.release()
        with suppress(OSError):
            if OPEN_FILES_STAY:
                (root / _OWNER).unlink()
            root.rmdir()  # NFS keeps a removed file in its folder for as long as it is open.


def _sweep(folder: Path) -> None:
    with suppress(OSError):
        for name in os.listdir(folder):
            if name.startswith((_PREFIX, "." + _PREFIX, _OLD_PREFIX, _OLD_FOLDER_LOCKED_PREFIX)):
                with suppress(OSError):
                    _remove_if_abandoned(folder / name)


def _remove_if_abandoned(root: Path) -> None:
    if not is_trusted_folder(root):
        return
    if root.name.startswith(_OLD_FOLDER_LOCKED_PREFIX):
        with FileLock.on_folder(root.parent):  # Their owners hold this until they have locked their own.
            lock: FileLock | None = FileLock.on_folder(root)
    elif root.name.startswith(_OLD_PREFIX) and not (root / _CONTENTS).is_dir():
        return  # Its owner may be about to lock it, and would not try again.
    else:
        lock = _claim(root)
    if lock is not None:
        _remove(root, lock)


def _no_locks(error: OSError, folder: Path, *, is_temporary: bool) -> NoLocksError:
    cause = f"{folder} is on a file system that cannot lock files ({error.strerror})"
    if is_temporary:
        return NoLocksError(error.errno, f"the temporary directory {cause}: point TMPDIR at a local disk")
    return NoLocksError(
        error.errno,
        f"{cause}. Use a folder on a local disk, or have the file system mounted with locks "
        "(-o flock on Lustre)",
    )


class _AfterExitHandlers:
    """Clears the temporary directory of folders that are still held, once no exit handler can want them.

    Python lets go of its exit handlers, and so of this, after it has run them all.
    """

    exiting = False

    def __call__(self) -> None:
        self.exiting = True

    def __del__(self) -> None:
        if self.exiting:
            for scratch in list(_in_temporary_directory):
                scratch.close()


_in_temporary_directory: "weakref.WeakSet[Scratch]" = weakref.WeakSet()
atexit.register(_AfterExitHandlers())
