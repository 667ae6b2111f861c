"""Locks on files, which the system drops when their holder dies."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from typing_extensions import Self

from replaydb._platform.file_errors import UnlockableError as UnlockableError
from replaydb._platform.files import Place, is_open_on, open_file
from replaydb._platform.processes import private

if sys.platform == "win32":
    from replaydb._platform.windows.locks import lock, open_folder, unlock
else:
    from replaydb._platform.posix.locks import lock, open_folder, unlock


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
            lock(fd)
        except OSError as error:
            self.close()
            error.filename = str(name)
            raise

    @classmethod
    def on_file(cls, place: Place, *, children_hold: bool = False) -> Self:
        """Makes the file if need be. With `children_hold`, it lasts until forked children have died too."""
        return cls(open_file(place, os.O_RDWR | os.O_CREAT), place.name, children_hold=children_hold)

    @classmethod
    def on_folder(cls, path: Path) -> Self:
        return cls(open_folder(path), path, children_hold=False)

    def is_on(self, file: os.stat_result) -> bool:
        fd = self._fd
        return fd is not None and is_open_on(fd, file)

    def release(self) -> None:
        """In a forked child, it leaves the parent's hold as it is."""
        if self._fd is None or self._is_finalizing():  # The system is about to drop it.
            return
        if self._process == os.getpid():
            with suppress(OSError):
                unlock(self._fd)  # A child forked a moment ago may still have a copy.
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
