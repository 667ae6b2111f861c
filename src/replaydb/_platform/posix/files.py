"""Files and folders on Linux and macOS."""

import errno
import fcntl
import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, PosixPath
from stat import S_ISDIR
from typing import BinaryIO, NamedTuple

from replaydb._platform.file_errors import GONE
from replaydb._platform.sizes import sizes_in

NativePath = PosixPath
"""What `Path` makes, for subclassing."""

Bytes = bytes | memoryview

OPEN_FILES_STAY = False
"""Whether a file cannot be removed while it is open or mapped."""

MAPS_PAST_END = True
"""Whether a mapping can leave room for its file to grow."""

_MAX_BUFFERS = 1024  # IOV_MAX on Linux and macOS.
_MAX_WRITE_BYTES = 1 << 30  # macOS refuses a write of 2 GiB, where Linux makes it shorter.
_NOT_WRITTEN = (errno.EIO, errno.ENOSPC, errno.EDQUOT)
_NO_LINKS = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)
_IDENTITY_ATTRIBUTE = "user.replaydb.identity"


class OpenFolder:
    """A folder that can be reached whatever becomes of its path.

    It is closed when its last user drops it, so that no thread is left with a number that has been reused.
    """

    def __init__(self, path: Path) -> None:
        self._close = os.close  # Late in an exit the module is gone.
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    def __del__(self) -> None:
        if hasattr(self, "fd"):
            self._close(self.fd)

    def is_same_as(self, other: os.stat_result) -> bool:
        return is_open_on(self.fd, other)


class Place(NamedTuple):
    """Where a file is: a path, or a name that is looked up from an open folder."""

    name: Path | str
    folder: OpenFolder | None = None

    @property
    def folder_fd(self) -> int | None:
        return self.folder.fd if self.folder else None


def resolved(path: Path) -> Path:
    """Absolute, without links, and fit to have a store's files below it."""
    return path.resolve()


def path_in_url(text: str) -> str:
    """From what follows `file://`."""
    return text


def file_name(text: str) -> str:
    """The text, changed where a file's name cannot have it. It has no slash."""
    return text


def is_open_on(fd: int, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), file)
    except OSError as error:
        if error.errno not in GONE:
            raise
        return False


def open_file(place: Place, flags: int) -> int:
    """A descriptor, which the caller closes."""
    return os.open(place.name, flags, 0o666, dir_fd=place.folder_fd)


@contextmanager
def _opened(place: Place, flags: int) -> Iterator[int]:
    fd = open_file(place, flags | os.O_NONBLOCK)  # Or a pipe here would hang.
    try:
        yield fd
    finally:
        os.close(fd)


def reading(place: Place) -> AbstractContextManager[int]:
    """A descriptor of the file."""
    return _opened(place, os.O_RDONLY)


def write_at(place: Place, offset: int, parts: Sequence[Bytes], *, create: bool) -> None:
    """All of the parts, end to end."""
    views = [memoryview(part) for part in parts if len(part)]
    with _opened(place, os.O_WRONLY | (os.O_CREAT if create else 0)) as fd:
        done = 0
        while done < len(views):
            written = os.pwritev(fd, _one_write(views[done : done + _MAX_BUFFERS]), offset)
            if written == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            offset += written
            while done < len(views) and written >= len(views[done]):
                written -= len(views[done])
                done += 1
            if written:
                views[done] = views[done][written:]


def _one_write(views: list[memoryview]) -> list[memoryview]:
    """As much of them as one call takes."""
    room = _MAX_WRITE_BYTES
    for index, view in enumerate(views):
        if len(view) >= room:
            return [*views[:index], view[:room]]
        room -= len(view)
    return views


def truncate(place: Place, size: int) -> None:
    with _opened(place, os.O_WRONLY) as fd:
        os.ftruncate(fd, size)


def make_durable(place: Place) -> None:
    """A file's bytes, or a folder's entries."""
    with reading(place) as fd:
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves data in the drive's cache.
            try:
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
                return
            except OSError as error:  # Some mounts have only fsync.
                if error.errno in _NOT_WRITTEN:  # A second sync could succeed, with the data lost.
                    raise
        try:
            os.fsync(fd)
        except OSError as error:
            # Some mounts cannot sync a folder.
            if error.errno != errno.EINVAL or not S_ISDIR(os.fstat(fd).st_mode):
                raise


def rename(source: Place, target: Place) -> None:
    """In one step, which replaces a file at `target`."""
    os.replace(source.name, target.name, src_dir_fd=source.folder_fd, dst_dir_fd=target.folder_fd)


def remove(place: Place, *, wait: bool = True) -> None:
    """`wait` is for a system that raises `InUseError`: whether to give the file's user a moment first."""
    os.unlink(place.name, dir_fd=place.folder_fd)


def make_folder(place: Place) -> None:
    os.mkdir(place.name, dir_fd=place.folder_fd)


def link(source: Path, target: Path) -> bool:
    """Gives a file a second name. Returns False where the file system cannot."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        return False
    return True


def status(place: Place) -> os.stat_result:
    return os.stat(place.name, dir_fd=place.folder_fd)


def status_if_there(place: Place) -> os.stat_result | None:
    try:
        return status(place)
    except OSError as error:
        if error.errno not in GONE:
            raise
        return None


def names_in(folder: Place) -> list[str]:
    with reading(folder) as fd:
        return os.listdir(fd)


def bytes_in(folder: Place) -> int:
    """The size of its files together."""
    total = 0
    with reading(folder) as fd:
        for name in os.listdir(fd):
            with suppress(FileNotFoundError):
                total += os.stat(name, dir_fd=fd).st_size
    return total


def sizes_of(folder: Place, names: Sequence[str]) -> list[int]:
    """Of many files in it at once. Negative for one that cannot be looked at."""
    with reading(folder) as fd:
        return sizes_in(fd, names)


def is_trusted_folder(path: Path) -> bool:
    """Whether it is a folder, not a link to one, of this user or of the one who owns its parent.

    Some mounts give every file the same owner, whoever made it.
    """
    found = path.lstat()
    return S_ISDIR(found.st_mode) and found.st_uid in (os.geteuid(), path.parent.stat().st_uid)


def identity_of(file: BinaryIO) -> int:
    """Tells a file written again from a new one of the same name.

    The inode is second best: ext4 gives that of a file just moved to another disk to the next one made.
    """
    with suppress(AttributeError, OSError, ValueError):  # Not every system has extended attributes.
        with suppress(FileExistsError):
            os.setxattr(file.fileno(), _IDENTITY_ATTRIBUTE, b"%d" % secrets.randbits(63), os.XATTR_CREATE)
        return int(os.getxattr(file.fileno(), _IDENTITY_ATTRIBUTE))
    return os.fstat(file.fileno()).st_ino
