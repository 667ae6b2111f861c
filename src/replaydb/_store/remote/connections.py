"""The few things that a store asks of a file system: through fsspec, or of a directory on this machine."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from replaydb._store.disk import files
from replaydb._store.format import segment

Info = dict[str, Any]
"""A file's entry in a listing. It has a "size", and changes when the file does."""


def temporary_name(name: str) -> str:
    """Unique, since an attempt that was given up on may still be writing."""
    return f"{name}.{secrets.token_hex(4)}{files.TEMPORARY}"


class Connection:
    """To a file system that has directories, and shows files while they are being written.

    `FileNotFoundError` means that the file is known not to be there.
    """

    def __init__(self, fs: Any, root: str) -> None:
        self.fs, self._root = fs, root

    def close(self) -> None:
        """Does not block, even while another thread is waiting on the connection."""

    def path_of(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}" if name else self._root

    def entries(self, path: str) -> dict[str, Info]:
        """A file lists itself as ""."""
        self.fs.invalidate_cache()
        found = {}
        for info in self.fs.ls(path, detail=True):
            name = info["name"].strip("/")
            if name != path.strip("/"):
                found[name.rpartition("/")[2]] = info
            elif info["type"] == "file" and info["size"]:  # An empty one is a console's "folder".
                found[""] = info
        return found

    def read(self, path: str) -> bytes:
        return bytes(self.fs.cat_file(path))

    def download(self, path: str, target: Path) -> None:
        self.fs.get_file(path, str(target))

    def remove(self, path: str) -> None:
        self.fs.rm_file(path)

    def put(self, content: bytes | Path, path: str, temporary: str) -> None:
        """The file appears whole, or not at all."""
        try:
            self._make_folder(self._parent_of(path))
            self._send(content, temporary)
            self._rename(temporary, path)
        except Exception:
            with suppress(Exception):  # Or retries on a nearly full disk would fill it.
                self.remove(temporary)
            raise

    def _parent_of(self, path: str) -> str:
        return path.rpartition("/")[0] or "/"

    def _make_folder(self, path: str) -> None:
        self.fs.makedirs(path, exist_ok=True)

    def _send(self, content: bytes | Path, path: str) -> None:
        if isinstance(content, bytes):
            self.fs.pipe_file(path, content)
        else:
            self.fs.put_file(str(content), path)

    def _rename(self, source: str, target: str) -> None:
        self.fs.mv(source, target)


class ObjectStore(Connection):
    """It has no directories, and shows an object only once all of it has arrived."""

    def put(self, content: bytes | Path, path: str, temporary: str) -> None:
        self._send(content, path)


class Folder(Connection):
    """Its changes are durable on return."""

    def __init__(self, path: Path) -> None:
        super().__init__(None, str(path))

    def path_of(self, name: str) -> str:
        return str(Path(self._root, name))

    def entries(self, path: str) -> dict[str, Info]:
        if os.path.isfile(path):
            return {"": {"size": os.path.getsize(path)}}
        found = {}
        with os.scandir(path) as listed:
            for entry in listed:
                try:
                    status = entry.stat()
                except FileNotFoundError:
                    continue
                found[entry.name] = {"size": status.st_size, "version": (status.st_ino, status.st_mtime_ns)}
        return found

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def download(self, path: str, target: Path) -> None:
        shutil.copyfile(path, target)

    def remove(self, path: str) -> None:
        # A reader may have a segment mapped. The next visit finds it unneeded again.
        (files.discard if path.endswith(segment.SUFFIX) else files.remove)(Path(path))
        files.sync(Path(path).parent)

    def _parent_of(self, path: str) -> str:
        return os.path.dirname(path)

    def _make_folder(self, path: str) -> None:
        files.make_directory(Path(path))

    def _send(self, content: bytes | Path, path: str) -> None:
        if isinstance(content, bytes):
            Path(path).write_bytes(content)
        else:
            shutil.copyfile(content, path)
        files.sync(Path(path))

    def _rename(self, source: str, target: str) -> None:
        files.rename(Path(source), Path(target))
        files.sync(Path(target).parent)
