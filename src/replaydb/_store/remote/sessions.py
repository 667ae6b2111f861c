"""SFTP and FTP. fsspec logs in, and its client is then used directly.

Its own FTP methods report a failed listing as an empty or missing folder, which a mirror would act on, and
open a data connection for every 64 kB that they write.
"""

import ftplib
import io
import os
import posixpath
import socket
import stat
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

from replaydb._extras import require
from replaydb._store.remote.connections import Connection, Info, temporary_name

_FTP_BLOCK_BYTES = 1 << 18


class Session(Connection):
    """One login, for one request at a time. It ends when it is closed or dropped."""

    def __init__(self, fs: Any, root: str, hang_up: Callable[[], object]) -> None:
        super().__init__(fs, root or "/")
        self._client = fs.ftp
        self._end = weakref.finalize(self, _end, hang_up, os.getpid())
        self._end.atexit = False  # The last upload may come later.

    def close(self) -> None:
        self._end()

    def _rename(self, source: str, target: str) -> None:
        """For a server that will not rename onto a file, as on Windows, that file first steps aside."""
        try:
            self._client.rename(source, target)
        except (OSError, ftplib.error_perm):
            if not self._exists(target):
                raise
            self._client.rename(target, aside := temporary_name(target))
            try:
                self._client.rename(source, target)
            except (OSError, ftplib.error_perm):
                self._client.rename(aside, target)
                raise
            self.remove(aside)

    def _exists(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        try:
            return not name or name in self.entries(folder)
        except FileNotFoundError:
            return False


def _end(hang_up: Callable[[], object], owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            hang_up()


def _opened(content: bytes | Path) -> BinaryIO:
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


class Sftp(Session):
    def __init__(self, fsspec: ModuleType, url: str, patience: float) -> None:
        """`patience` is how long the server may stay silent in the middle of a transfer."""
        try:
            fs, root = fsspec.url_to_fs(url, skip_instance_cache=True)
        except require("paramiko", "sftp").AuthenticationException as error:
            raise PermissionError(str(error)) from None
        super().__init__(fs, root, fs.client.close)
        self._client.get_channel().settimeout(patience)

    def entries(self, path: str) -> dict[str, Info]:
        if not stat.S_ISDIR((itself := self._client.stat(path)).st_mode):
            return {"": {"size": itself.st_size}}
        listed = self._client.listdir_attr(path)
        return {entry.filename: {"size": entry.st_size, "version": entry.st_mtime} for entry in listed}

    def read(self, path: str) -> bytes:
        self._client.getfo(path, data := io.BytesIO())
        return data.getvalue()

    def download(self, path: str, target: Path) -> None:
        self._client.get(path, str(target))

    def remove(self, path: str) -> None:
        self._client.remove(path)

    def _make_folder(self, path: str) -> None:
        try:
            self._client.stat(path)
        except FileNotFoundError:
            if path != "/":
                self._make_folder(posixpath.dirname(path))
            self._client.mkdir(path)

    def _send(self, content: bytes | Path, path: str) -> None:
        with _opened(content) as source:
            self._client.putfo(source, path)

    def _rename(self, source: str, target: str) -> None:
        try:
            self._client.posix_rename(source, target)
        except TimeoutError:
            raise
        except OSError:  # It is an extension, which not every server has.
            super()._rename(source, target)


class Ftp(Session):
    def __init__(self, fsspec: ModuleType, url: str) -> None:
        try:
            fs, root = fsspec.url_to_fs(url, use_listings_cache=True, listings_expiry_time=None)
        except ftplib.error_perm as error:
            raise PermissionError(str(error)) from None
        control = fs.ftp.sock
        super().__init__(fs, root, lambda: control.shutdown(socket.SHUT_RDWR))

    @contextmanager
    def _asking_for(self, path: str) -> Iterator[None]:
        """A server refuses with the same code whether a file is missing or forbidden."""
        try:
            yield
        except ftplib.error_perm as error:
            raise (PermissionError if self._exists(path) else FileNotFoundError)(f"{path}: {error}") from None

    def _is_folder(self, path: str) -> bool:
        try:
            self._client.cwd(path)
        except ftplib.error_perm:
            return False
        return True

    def entries(self, path: str) -> dict[str, Info]:
        if not self._is_folder(path):
            folder, name = posixpath.split(path)
            itself = self.entries(folder).get(name) if name else {"type": "directory"}
            if itself is None:
                raise FileNotFoundError(path)
            if itself["type"] != "file":
                raise PermissionError(f"the server will not open {path}")
            return {"": itself}
        with suppress(FileNotFoundError):
            found = super().entries(path)
            if path in self.fs.dircache:  # Only a listing that arrived is cached.
                return found
        raise ConnectionError(f"the server did not list {path}")

    def read(self, path: str) -> bytes:
        self._receive(path, data := io.BytesIO())
        return data.getvalue()

    def download(self, path: str, target: Path) -> None:
        with target.open("wb") as file:
            self._receive(path, file)

    def _receive(self, path: str, target: BinaryIO) -> None:
        with self._asking_for(path):
            self._client.retrbinary(f"RETR {path}", target.write, _FTP_BLOCK_BYTES)

    def remove(self, path: str) -> None:
        with self._asking_for(path):
            self._client.delete(path)

    def _make_folder(self, path: str) -> None:
        if path != "/" and not self._is_folder(path):
            self._make_folder(posixpath.dirname(path))
            self._client.mkd(path)

    def _send(self, content: bytes | Path, path: str) -> None:
        with _opened(content) as source:
            self._client.storbinary(f"STOR {path}", source, _FTP_BLOCK_BYTES)
