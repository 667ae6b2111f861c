"""Stands between the store and the operating system: fails any one call, and knows what a power cut leaves.

It promises no more than POSIX does. Bytes last once their file is synced, and a name once its directory is.
Of the rest, any part may last, in any order. A failed fsync loses the file's unsynced bytes for good, though
they can still be read and a later fsync succeeds, as on Linux.
"""

import contextlib
import errno
import linecache
import os
import random
import sys
from pathlib import Path

import pytest

from replaydb._kernels.memory.arena import Mapping
from replaydb._store.disk import files

_SECTOR = 512


def path_of(fd):
    import fcntl

    if hasattr(fcntl, "F_GETPATH"):  # macOS has no /proc.
        return os.fsdecode(fcntl.fcntl(fd, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{fd}")


class Killed(BaseException):
    pass


class File:
    def __init__(self):
        self.durable, self.pending = b"", []  # Pending: (offset, bytes), or (size, None) for a truncation.

    def after(self, survives):
        """The bytes, if each pending sector lasts or else reads as zeros."""
        data = bytearray(self.durable)
        for offset, written in self.pending:
            if written is None:
                data = data[:offset].ljust(offset, b"\0")
                continue
            data = data.ljust(offset + len(written), b"\0")
            for at in range(0, len(written), _SECTOR):
                if survives():
                    sector = written[at : at + _SECTOR]
                    data[offset + at : offset + at + len(sector)] = sector
        return bytes(data)

    def sync(self, worked):
        self.durable, self.pending = self.after(lambda: worked), []


class Folder:
    def __init__(self):
        self.durable, self.current, self.pending = {}, {}, []

    def change(self, entries):
        """One atomic change. A name that maps to None goes."""
        self.pending.append(entries)
        self.current = {name: node for name, node in (self.current | entries).items() if node}

    def after(self, survives):
        entries = dict(self.durable)
        for change in filter(survives, self.pending):
            entries |= change
        return {name: node for name, node in entries.items() if node}

    def sync(self, worked):
        if worked:
            self.durable, self.pending = dict(self.current), []


class Disk:
    """`fault` is (index of a call, kind). `ignored_sync` names a line whose fsync does nothing."""

    def __init__(self, root, fault=None, ignored_sync=None, after_change=lambda: None):
        self.root, self._top, self._fault = str(root), Folder(), fault
        self.calls, self.sync_sites, self.struck = [], set(), False
        self._ignored_sync, self._after_change = ignored_sync, after_change
        self._failing, self._paths = None, {}

    def __getattr__(self, name):
        return getattr(os, name)

    @contextlib.contextmanager
    def installed(self):
        pytest.importorskip("fcntl", reason="it stands in for POSIX calls")
        from replaydb._platform.posix import files as system_files

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(system_files, "os", self)
            patch.setattr(files, "Mapping", self._map)
            patch.delattr(system_files.fcntl, "F_FULLFSYNC", raising=False)
            yield self

    def adopt(self):
        """Takes the files that are already under the root for durable."""
        for path in sorted(Path(self.root).rglob("*")):
            node = Folder() if path.is_dir() else File()
            if path.is_file():
                node.durable = path.read_bytes()
            parent = self._node(path.parent)
            parent.change({path.name: node})
            parent.sync(worked=True)
        return self

    def recover(self):
        self._failing = None

    def _node(self, path):
        node = self._top
        for name in str(path).removeprefix(self.root).split("/")[1:]:
            node = node and node.current.get(name)
        return node

    def _watches(self, path):
        return (str(path) + "/").startswith(self.root + "/")

    def _call(self, name, path):
        """Raises if this call is to fail. Returns whether it is to write only half."""
        if not self._watches(path):
            return False
        self.calls.append(name)
        if self._fault and self._fault[0] == len(self.calls) - 1:
            self.struck, kind = True, self._fault[1]
            if kind == "ENOSPC once":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._failing = {"short write": None, "short write, then ENOSPC": errno.ENOSPC}.get(kind, kind)
            if kind.startswith("short"):
                return True
        if self._failing == "kill":
            raise Killed
        if self._failing == "lasting EIO":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if self._failing == errno.ENOSPC and name in ("write", "create", "mkdir"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return False

    def _change(self, path, entries):
        if self._watches(path):
            self._node(os.path.dirname(path)).change(entries)
            self._after_change()

    def _whole(self, name, dir_fd):
        """A folder may have been opened before this was installed."""
        return Path(name) if dir_fd is None else Path(path_of(dir_fd), name)

    def open(self, name, flags, mode=0o777, *, dir_fd=None):
        path = self._whole(name, dir_fd)
        creates = flags & os.O_CREAT and not os.path.exists(path)
        self._call("create" if creates else "open", path)
        fd = os.open(path, flags, mode)
        self._paths[fd] = path
        if creates:
            self._change(path, {path.name: File()})
        return fd

    def pwritev(self, fd, views, offset):
        path, data = self._paths[fd], b"".join(views)
        if self._call("write", path):
            data = data[: (len(data) + 1) // 2]
        written = os.pwrite(fd, data, offset)
        if self._watches(path):
            self._node(path).pending.append((offset, data[:written]))
            self._after_change()
        return written

    def ftruncate(self, fd, size):
        self._call("truncate", path := self._paths[fd])
        os.ftruncate(fd, size)
        if self._watches(path):
            self._node(path).pending.append((size, None))

    def fsync(self, fd):
        if not self._watches(path := self._paths[fd]):
            return
        caller = sys._getframe(3)  # Of `files.sync`.
        line = linecache.getline(caller.f_code.co_filename, caller.f_lineno).partition("#")[0].strip()
        self.sync_sites.add(site := f"{caller.f_code.co_name}: {line}")
        try:
            self._call("fsync", path)
        except OSError:
            self._node(path).sync(worked=False)
            raise
        if site != self._ignored_sync:
            self._node(path).sync(worked=True)
            self._after_change()

    def replace(self, old, new, *, src_dir_fd, dst_dir_fd):
        source, target = self._whole(old, src_dir_fd), self._whole(new, dst_dir_fd)
        self._call("rename", source)
        os.replace(source, target)
        if self._watches(source):
            assert source.parent == target.parent
            self._change(source, {source.name: None, target.name: self._node(source)})

    def unlink(self, name, *, dir_fd):
        self._call("unlink", path := self._whole(name, dir_fd))
        os.unlink(path)
        self._change(path, {path.name: None})

    def mkdir(self, name, *, dir_fd):
        self._call("mkdir", path := self._whole(name, dir_fd))
        os.mkdir(path)
        self._change(path, {path.name: Folder()})

    def listdir(self, fd):
        self._call("list", self._paths[fd])
        return os.listdir(fd)

    def _map(self, fd, size):
        self._call("map", self._paths[fd])
        return Mapping(fd, size)

    def power_cuts(self):
        """What the disk might hold after one now, each as {relative path: bytes, or None for a folder}."""
        chance = random.Random(len(self.calls))
        yield _image(self._top, lambda _: False, None)
        yield _image(self._top, lambda _: True, None)
        yield _image(self._top, lambda _: True, lambda: chance.random() < 0.7)
        yield _image(self._top, lambda _: chance.random() < 0.5, lambda: chance.random() < 0.5)
        for change in _pending(self._top):
            yield _image(self._top, lambda other, change=change: other is change, lambda: True)
            yield _image(self._top, lambda other, change=change: other is not change, lambda: True)


def _pending(folder):
    yield from folder.pending
    for node in folder.current.values():
        if isinstance(node, Folder):
            yield from _pending(node)


def _image(folder, name_survives, sector_survives, prefix=""):
    image = {}
    for name, node in folder.after(name_survives).items():
        if isinstance(node, Folder):
            image |= {prefix + name: None} | _image(node, name_survives, sector_survives, f"{prefix}{name}/")
        else:
            image[prefix + name] = node.after(sector_survives) if sector_survives else node.durable
    return image


def write_image(image, root: Path):
    root.mkdir()
    for name, data in image.items():
        (root / name).mkdir() if data is None else (root / name).write_bytes(data)
