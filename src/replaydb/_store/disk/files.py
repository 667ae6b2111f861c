"""Every operation that changes or reads a store's files, so that tests can fail each in turn."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from replaydb._kernels.memory.arena import Mapping
from replaydb._platform import files as system
from replaydb._store.disk.held import located

TEMPORARY = ".tmp"

Bytes = system.Bytes
InUseError = system.InUseError


def write_at(path: Path, offset: int, parts: Sequence[Bytes]) -> None:
    """Creates the file if `offset` is 0. Uses `write`, so that a full disk is an exception."""
    with located(path, changing=True) as place:
        system.write_at(place, offset, parts, create=offset == 0)


def truncate(path: Path, size: int) -> None:
    with located(path, changing=True) as place:
        system.truncate(place, size)


def sync(path: Path) -> None:
    """Makes a file's bytes, or a directory's entries, durable."""
    with located(path) as place:
        system.make_durable(place)


def rename(source: Path, target: Path) -> None:
    with located(source) as old, located(target, changing=True) as new:
        system.rename(old, new)


def link(source: Path, target: Path) -> bool:
    """Gives a file a second name. Returns False where the file system cannot."""
    return system.link(source, target)


def remove(path: Path) -> None:
    with suppress(FileNotFoundError), located(path, changing=True) as place:
        system.remove(place)


def discard(path: Path) -> bool:
    """`remove`, for a file that can wait. False if it has to: on Windows, while it is open or mapped."""
    try:
        with suppress(FileNotFoundError), located(path, changing=True) as place:
            system.remove(place, wait=False)
    except InUseError:
        return False
    return True


def make_directory(path: Path) -> None:
    """Durably, with any missing parents."""
    if not path.parent.is_dir():
        make_directory(path.parent)
    with suppress(FileExistsError), located(path, changing=True) as place:
        system.make_folder(place)
    with suppress(PermissionError):  # A parent that we may enter but not list.
        sync(path.parent)


def is_within(path: Path, folder: Path) -> bool:
    """Also where a folder has several names, as on a file system that ignores case."""
    if path.is_relative_to(folder):
        return True
    for candidate in (path, *path.parents):
        with suppress(OSError):
            if candidate.samefile(folder):
                return True
    return False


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
        with located(path) as place:
            return system.names_in(place)
    except FileNotFoundError:
        return []


def bytes_in(path: Path) -> int:
    """The size of a directory's files together."""
    try:
        with located(path) as place:
            return system.bytes_in(place)
    except FileNotFoundError:
        return 0


def size_of(path: Path) -> int | None:
    """None if it is missing."""
    try:
        with located(path) as place:
            return system.status(place).st_size
    except FileNotFoundError:
        return None


def sizes_of(folder: Path, names: Sequence[str]) -> list[int | None]:
    """`size_of` for many files in one folder."""
    try:
        with located(folder) as place:
            sizes = system.sizes_of(place, names)
    except FileNotFoundError:
        return [None] * len(names)
    # `size_of` tells a missing file from another error.
    return [size if size >= 0 else size_of(folder / name) for name, size in zip(names, sizes, strict=True)]


def read(path: Path, most: int) -> bytes:
    """At most the first `most` bytes."""
    with located(path) as place, system.reading(place) as fd, open(fd, "rb", closefd=False) as file:
        return file.read(min(most, os.fstat(fd).st_size))


def map_file(path: Path, size: int | None = None, room: int = 0) -> Mapping | None:
    """None for an empty file. For one that is still growing, it maps `room` bytes if the system can."""
    with located(path) as place, system.reading(place) as fd:
        size = os.fstat(fd).st_size if size is None else size
        size = max(size, room) if system.MAPS_PAST_END else size
        return Mapping(fd, size) if size else None
