"""The few file operations that `ReplayMemory` needs, on a local folder or an fsspec URL."""

import contextlib
import os
import shutil
from typing import IO, Any

from replaydb._extras import require
from replaydb._store.disk.layout import CHECKPOINTS, IDENTITY, LOCK, SEGMENTS
from replaydb._store.remote.urls import local_path, remote_url

# All that a store holds.
_STORE_ENTRIES = (CHECKPOINTS, SEGMENTS, LOCK, IDENTITY)


class LocalFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = local_path(path)

    def location(self, name: str) -> str:
        return str(self._path / name)

    def names(self) -> list[str]:
        return os.listdir(self._path) if self._path.exists() else []

    def open(self, name: str) -> tuple[IO[bytes], int]:
        """The file and its size."""
        size = (self._path / name).stat().st_size
        return (self._path / name).open("rb"), size

    def remove_store(self, name: str) -> None:
        """Removes a store's own files, and its folder unless someone else has put a file there."""
        store = self._path / name
        if store.is_symlink() or not store.is_dir():
            return
        for entry in _STORE_ENTRIES:
            if (store / entry).is_dir():
                shutil.rmtree(store / entry)
            else:
                (store / entry).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            store.rmdir()


class RemoteFolder:
    def __init__(self, url: str) -> None:
        base, mark, query = url.partition("?")
        self._base, self._query = base.removesuffix("/"), mark + query
        self._fs, self._root = require("fsspec", "remote").url_to_fs(url)
        self._root = self._root.rstrip("/")

    def location(self, name: str) -> str:
        return f"{self._base}/{name}{self._query}"

    def names(self) -> list[str]:
        self._fs.invalidate_cache()
        try:
            return [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(self._root, detail=False)]
        except FileNotFoundError:
            return []

    def open(self, name: str) -> tuple[Any, int]:
        size = self._fs.size(f"{self._root}/{name}")
        return self._fs.open(f"{self._root}/{name}", "rb"), size

    def remove_store(self, name: str) -> None:
        store = f"{self._root}/{name}"
        for entry in _STORE_ENTRIES:
            # rm would read brackets or stars in the folder's path as a pattern.
            for file in self._fs.find(f"{store}/{entry}"):
                self._fs.rm_file(file)
        for folder in (f"{store}/{CHECKPOINTS}", f"{store}/{SEGMENTS}", store):
            with contextlib.suppress(OSError):
                self._fs.rmdir(folder)


def folder_at(path: str | os.PathLike[str]) -> LocalFolder | RemoteFolder:
    return RemoteFolder(url) if (url := remote_url(path)) else LocalFolder(path or os.curdir)
