"""The connections to one location: each is lent for a request, and one that fails or hangs is replaced."""

import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from replaydb._extras import require
from replaydb._store.remote import urls
from replaydb._store.remote.connections import Connection, Folder, ObjectStore
from replaydb._store.remote.sessions import Ftp, Sftp

T = TypeVar("T")

_SFTP = ("sftp", "ssh")
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss"}
_PACKAGES = {  # Each with the extra that installs it.
    ("s3fs", "s3"): ("s3", "s3a"),
    ("gcsfs", "gcs"): ("gs", "gcs"),
    ("adlfs", "azure"): ("abfs", "abfss", "az"),
    ("paramiko", "sftp"): _SFTP,
}


class Pool:
    """For any thread."""

    def __init__(self, location: Path | str, patience: float) -> None:
        self._location, self._patience = location, patience
        self._protocol = "" if isinstance(location, Path) else location.partition("://")[0].split("::")[0]
        self._idle: deque[Connection] = deque()
        self._process, self._has_hung = os.getpid(), False
        # Servers limit how many times a user may be logged in.
        self.most_at_once = 1 if self._protocol in (*_SFTP, "ftp") else None
        if self._protocol:
            self._fsspec = require("fsspec", "remote")
            for (package, extra), protocols in _PACKAGES.items():
                if self._protocol in protocols:
                    require(package, extra)
            try:
                self._kind = self._fsspec.get_filesystem_class(self._protocol)
            except ValueError:
                raise ValueError(
                    f"fsspec knows no protocol {self._protocol!r}: check the URL {urls.shown(location)}"
                ) from None

    def lend(self) -> "Loan":
        if self._process != os.getpid():  # A forked child must not talk over its parent's sockets.
            self._idle, self._process = deque(), os.getpid()
        try:
            return Loan(self, self._idle.pop())
        except IndexError:
            return Loan(self, None)

    def take_back(self, connection: Connection) -> None:
        self._idle.append(connection)

    def close_idle(self, *, after_a_hang: bool = False) -> None:
        self._has_hung |= after_a_hang
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def connect(self) -> Connection:
        if isinstance(self._location, Path):
            return Folder(self._location)
        if self._protocol in _SFTP:
            return Sftp(self._fsspec, self._location, self._patience)
        if self._protocol == "ftp":
            return Ftp(self._fsspec, self._location)
        # fsspec hands everyone the same instance, which suits only one that serves several threads.
        is_own = self._has_hung or not self._kind.async_impl
        fs, root = self._fsspec.url_to_fs(self._location, **({"skip_instance_cache": True} if is_own else {}))
        return (ObjectStore if self._protocol in _OBJECT_STORES else Connection)(fs, root)


class Loan:
    """One request's connection. A new one is made in `use`, since connecting can hang too."""

    def __init__(self, pool: Pool, connection: Connection | None) -> None:
        self._pool, self._connection = pool, connection
        self.was_used_before, self._written_off = connection is not None, False

    def use(self, operation: Callable[[Connection, str], T], name: str) -> T:
        try:
            self._connection = connection = self._connection or self._pool.connect()
        except FileNotFoundError as error:  # Of a key, say. It tells nothing about the store's files.
            raise PermissionError(str(error)) from None
        if self._written_off:
            raise TimeoutError
        return operation(connection, connection.path_of(name))

    def give_back(self) -> None:
        if self._connection is not None:
            self._pool.take_back(self._connection)

    def write_off(self, *, hung: bool) -> None:
        """Whatever ended this connection has probably ended the idle ones too."""
        self._written_off = True
        if self._connection is not None:
            self._connection.close()
        self._pool.close_idle(after_a_hang=hung)
