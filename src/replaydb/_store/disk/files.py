"""Every operation that changes or reads a store's files, so that tests can fail each in turn."""

import errno
import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from replaydb._kernels.memory.arena import Mapping
from replaydb._platform.sizes import sizes_in
from replaydb._store.disk.held import located

TEMPORARY = ".tmp"

_MAX_BUFFERS = 1024  # IOV_MAX on Linux and macOS.

Bytes = bytes | memoryview


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    with located(path, changing=flags != os.O_RDONLY) as (name, folder):
        fd = os.open(name, flags | os.O_NONBLOCK, 0o666, dir_fd=folder)  # Or a pipe here would hang.
        try:
            yield fd
        finally:
            os.close(fd)


def write_at(path: Path, offset: int, parts: Sequence[Bytes]) -> None:
    """Creates the file if `offset` is 0. Uses `write`, so that a full disk is an exception."""
    views = [memoryview(part) for part in parts if len(part)]
    with _opened(path, os.O_WRONLY | (0 if offset else os.O_CREAT)) as fd:
        done = 0
        while done < len(views):
            written = os.pwritev(fd, views[done : done + _MAX_BUFFERS], offset)
            if written == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            offset += written
            while done < len(views) and written >= len(views[done]):
                written -= len(views[done])
                done += 1
            if written:
                views[done] = views[done][written:]


def truncate(path: Path, size: int) -> None:
    with _opened(path, os.O_WRONLY) as fd:
        os.ftruncate(fd, size)


def sync(path: Path) -> None:
    """Makes a file's bytes, or a directory's entries, durable."""
    with _opened(path, os.O_RDONLY) as fd:
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves data in the drive's cache.
            with suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
                return
        try:
            os.fsync(fd)
        except OSError as error:
            if error.errno != errno.EINVAL or not path.is_dir():  # Some mounts cannot sync a directory.
                raise


def rename(source: Path, target: Path) -> None:
    with located(source) as (old, old_folder), located(target, changing=True) as (new, new_folder):
        os.replace(old, new, src_dir_fd=old_folder, dst_dir_fd=new_folder)


def remove(path: Path) -> None:
    with suppress(FileNotFoundError), located(path, changing=True) as (name, folder):
        os.unlink(name, dir_fd=folder)


def make_directory(path: Path) -> None:
    """Durably, with any missing parents."""
    if not path.parent.is_dir():
        make_directory(path.parent)
    with suppress(FileExistsError), located(path, changing=True) as (name, folder):
        os.mkdir(name, dir_fd=folder)
    with suppress(PermissionError):  # A parent that we may enter but not list.
        sync(path.parent)


def sync_ancestors(path: Path) -> None:
    """Whoever made the directories that lead to a store may not have made them durable."""
    device = path.stat().st_dev
    for ancestor in path.parents:
        if os.access(ancestor, os.R_OK | os.W_OK) and ancestor.stat().st_dev == device:
            sync(ancestor)


def publish(path: Path, data: bytes) -> None:
    """Puts a whole, durable file in place at once."""
    temporary = path.parent / (path.name + TEMPORARY)
    try:
        remove(temporary)
        write_at(temporary, 0, [data])
        sync(temporary)
        rename(temporary, path)
    except OSError:
        with suppress(OSError):
            remove(temporary)
        raise
    sync(path.parent)


def names_in(path: Path) -> list[str]:
    try:
        with _opened(path, os.O_RDONLY) as fd:
            return os.listdir(fd)
    except FileNotFoundError:
        return []


def bytes_in(path: Path) -> int:
    """The size of a directory's files together."""
    total = 0
    with suppress(FileNotFoundError), _opened(path, os.O_RDONLY) as fd:
        for name in os.listdir(fd):
            with suppress(FileNotFoundError):
                total += os.stat(name, dir_fd=fd).st_size
    return total


def size_of(path: Path) -> int | None:
    """None if it is missing."""
    try:
        with located(path) as (name, folder):
            return os.stat(name, dir_fd=folder).st_size
    except FileNotFoundError:
        return None


def sizes_of(folder: Path, names: Sequence[str]) -> list[int | None]:
    """`size_of` for many files in one folder."""
    try:
        with _opened(folder, os.O_RDONLY) as fd:
            sizes = sizes_in(fd, names)
    except FileNotFoundError:
        return [None] * len(names)
    # `size_of` tells a missing file from another error.
    return [size if size >= 0 else size_of(folder / name) for name, size in zip(names, sizes, strict=True)]


def read(path: Path, most: int) -> bytes:
    """At most the first `most` bytes."""
    with _opened(path, os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
        return file.read(min(most, os.fstat(fd).st_size))


def map_file(path: Path, size: int | None = None) -> Mapping | None:
    """None for an empty file. A `size` beyond the end leaves room for a file that is still growing."""
    with _opened(path, os.O_RDONLY) as fd:
        size = os.fstat(fd).st_size if size is None else size
        return Mapping(fd, size) if size else None
