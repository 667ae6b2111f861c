"""Files for listeners, on a system without Linux's abstract addresses. Linux has them too, and tests them.

A file is empty, and is named after its process. If that is killed, the next listener removes the file.
"""

import os
import re
import secrets
import socket
import tempfile
import time
import weakref
from contextlib import suppress
from pathlib import Path

from replaydb._platform.peers import has_ended

_LONGEST_PATH = 103  # In bytes, on macOS.
_SHORT_FOLDER = "/tmp"
_NAME = re.compile(r"replaydb-([1-9][0-9]{0,8})-[0-9a-f]{16}\.socket")

REFRESH_SECONDS = 3600  # macOS removes temporary files that have not been used for three days.


class SocketFile:
    """Binds the socket to a new file, which only this user can open. It goes at exit at the latest."""

    def __init__(self, end: socket.socket) -> None:
        name = f"replaydb-{os.getpid()}-{secrets.token_hex(8)}.socket"
        self.path = Path(tempfile.gettempdir(), name)
        if len(os.fsencode(self.path)) > _LONGEST_PATH:
            self.path = Path(_SHORT_FOLDER, name)
        _sweep(self.path.parent)
        try:
            end.bind(str(self.path))
        except OSError as error:
            cause = f"cannot make a socket in {self.path.parent} ({error.strerror})"
            raise OSError(error.errno, f"{cause}: point TMPDIR at a folder on a local disk") from None
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())
        self.path.chmod(0o600)
        self._refreshed = time.monotonic()

    def refresh(self) -> None:
        """Call it at least every `REFRESH_SECONDS`."""
        if time.monotonic() - self._refreshed >= REFRESH_SECONDS:
            self._refreshed = time.monotonic()
            with suppress(OSError):
                os.utime(self.path)


def is_abandoned(path: Path) -> bool:
    """Whether it is a listener's, and its process has ended."""
    found = _NAME.fullmatch(path.name)
    return found is not None and has_ended(int(found[1]))


def _remove(path: Path, maker: int) -> None:
    if os.getpid() == maker:
        with suppress(OSError):
            path.unlink()


def _sweep(folder: Path) -> None:
    with suppress(OSError):
        for path in folder.glob("replaydb-*.socket"):
            with suppress(OSError):
                if path.is_socket() and path.lstat().st_uid == os.geteuid() and is_abandoned(path):
                    path.unlink()
