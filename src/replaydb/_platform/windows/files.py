"""Files and folders on Windows, where one that is open can be neither removed nor replaced.

Virus scanners and indexers open new files for a moment, so most calls try again before they fail.
"""

import errno
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path, WindowsPath
from stat import FILE_ATTRIBUTE_REPARSE_POINT, S_ISDIR, S_IWRITE
from typing import BinaryIO, NamedTuple, TypeVar

from replaydb._platform.file_errors import GONE, InUseError
from replaydb._platform.sizes import sizes_in
from replaydb._platform.windows import api

assert sys.platform == "win32"

NativePath = WindowsPath
Bytes = bytes | memoryview

OPEN_FILES_STAY = True
MAPS_PAST_END = False

_PAUSES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8)  # Two seconds in all.
_JOINED_BYTES = 4 << 20
_LONG_PATH = 140  # A store's files lie up to 120 characters below it, and a path has at most 260.
_NO_LINKS = {
    *api.NOT_OFFERED,
    api.ACCESS_DENIED,
    api.SHARING_VIOLATION,
    api.NOT_SAME_DEVICE,
    api.TOO_MANY_LINKS,
}
_NOT_IN_NAMES = re.compile(r'[\x00-\x1f<>:"|?*\\]|[. ]$')
_DEVICE = re.compile(r"^(con|conin\$|conout\$|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE)
_FILE_NUMBER = (1 << 64) - 1  # Some calls give 128 bits of it, and some 64.

_MORE_DATA = 234
_REPLACE_EXISTING, _WRITE_THROUGH = 1, 8
_GENERIC_WRITE, _ADD_SUBDIRECTORY = 0x40000000, 4
_SHARE_ALL, _OPEN_EXISTING, _BACKUP_SEMANTICS = 7, 3, 0x02000000

_T = TypeVar("_T")


class OpenFolder:
    """Reached by its path: Windows does not move or remove a folder while its lock file is open."""

    def __init__(self, path: Path) -> None:
        self.path, self._found = path, os.stat(path)

    def is_same_as(self, other: os.stat_result) -> bool:
        return os.path.samestat(self._found, other)


class Place(NamedTuple):
    name: Path | str
    folder: OpenFolder | None = None

    @property
    def path(self) -> Path:
        return self.folder.path / self.name if self.folder else Path(self.name)


def resolved(path: Path) -> Path:
    r"""A long one gets the prefix `\\?\`, which lifts the limit on its length."""
    try:
        path = path.resolve()
    except OSError as error:
        if error.winerror != _MORE_DATA:  # Wine cannot follow a long path's links.
            raise
        path = path.absolute()
    text = str(path)
    if len(text) < _LONG_PATH or text.startswith("\\\\?\\") or api.has_long_paths():
        return path
    return Path("\\\\?\\UNC" + text[1:] if text.startswith("\\\\") else "\\\\?\\" + text)


def path_in_url(text: str) -> str:
    return re.sub(r"^/(?=[a-zA-Z]:)", "", text)  # As in file:///C:/runs.


def file_name(text: str) -> str:
    return _DEVICE.sub(r"_\g<0>", _NOT_IN_NAMES.sub("_", text))


def is_open_on(fd: int, file: os.stat_result) -> bool:
    return os.fstat(fd).st_ino & _FILE_NUMBER == file.st_ino & _FILE_NUMBER


def _patiently(action: Callable[[], _T]) -> _T:
    """Windows denies access to a file in use as it does to one that is forbidden: only waiting tells."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return action()
        time.sleep(pause)
    return action()


def _error(code: int, path: Path) -> OSError:
    return OSError(code, os.strerror(code), str(path))


def _in_use(path: Path) -> InUseError:
    return InUseError(errno.EACCES, "The file is open in this program or another, or is protected", str(path))


def open_file(place: Place, flags: int) -> int:
    def attempt() -> int:
        try:
            return os.open(place.path, flags | os.O_BINARY, 0o666)
        except PermissionError:
            if os.path.isdir(place.path):
                raise _error(errno.EISDIR, place.path) from None
            raise

    return _patiently(attempt)


@contextmanager
def _opened(place: Place, flags: int) -> Iterator[int]:
    fd = open_file(place, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def reading(place: Place) -> AbstractContextManager[int]:
    return _opened(place, os.O_RDONLY)


def _joined(parts: Sequence[Bytes]) -> Iterator[Bytes]:
    """There is no gathering write, and a call for each small part would wait for the GIL each time."""
    group: list[Bytes] = []
    size = 0
    for part in parts:
        if group and size + len(part) > _JOINED_BYTES:
            yield group[0] if len(group) == 1 else b"".join(group)
            group, size = [], 0
        group.append(part)
        size += len(part)
    yield group[0] if len(group) == 1 else b"".join(group)


def write_at(place: Place, offset: int, parts: Sequence[Bytes], *, create: bool) -> None:
    with _opened(place, os.O_WRONLY | (os.O_CREAT if create else 0)) as fd:
        os.lseek(fd, offset, os.SEEK_SET)
        for view in map(memoryview, _joined(parts)):
            while len(view):
                if (written := os.write(fd, view)) == 0:
                    raise _error(errno.ENOSPC, place.path)
                view = view[written:]


def truncate(place: Place, size: int) -> None:
    with _opened(place, os.O_WRONLY) as fd:
        if os.fstat(fd).st_size == size:  # Even that may be refused, for a file that is mapped.
            return
        try:
            os.ftruncate(fd, size)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EINVAL):
                raise
            raise _in_use(place.path) from None


def make_durable(place: Place) -> None:
    if S_ISDIR(status(place).st_mode):
        _flush_folder(place.path)
    else:
        with _opened(place, os.O_WRONLY) as fd:  # Flushing takes the right to write.
            os.fsync(fd)


def _open_to_flush(folder: Path) -> int | None:
    """None if we have no right to change it, and so have not. In C:/, users may only add folders."""
    for rights in (_GENERIC_WRITE, _ADD_SUBDIRECTORY):
        try:
            return int(
                api.create_file(
                    str(folder), rights, _SHARE_ALL, None, _OPEN_EXISTING, _BACKUP_SEMANTICS, None
                )
            )
        except OSError as error:
            if error.winerror != api.ACCESS_DENIED:
                raise
    return None


def _flush_folder(path: Path) -> None:
    if (handle := _patiently(lambda: _open_to_flush(path))) is None:
        return
    try:
        api.flush_file_buffers(handle)
    except OSError as error:
        if error.winerror not in {*api.NOT_OFFERED, api.ACCESS_DENIED}:  # Network shares cannot.
            raise
    finally:
        api.close_handle(handle)


def rename(source: Place, target: Place) -> None:
    old, new = source.path, target.path
    if os.path.isdir(new):
        if not os.path.isdir(old):
            raise _error(errno.EISDIR, new)
        os.rmdir(new)  # Windows replaces no folder, not even an empty one.
    try:
        _patiently(lambda: api.move_file(str(old), str(new), _REPLACE_EXISTING | _WRITE_THROUGH))
    except PermissionError:
        raise _in_use(new) from None
    except OSError as error:
        error.filename = str(old)
        raise


def remove(place: Place, *, wait: bool = True) -> None:
    path = place.path

    def attempt() -> None:
        try:
            os.unlink(path)
        except PermissionError:
            mode = os.lstat(path).st_mode
            if S_ISDIR(mode):
                raise _error(errno.EISDIR, path) from None
            if mode & S_IWRITE:
                raise _in_use(path) from None
            os.chmod(path, mode | S_IWRITE)  # Here a read-only file cannot be removed either.
            attempt()

    _patiently(attempt) if wait else attempt()


def make_folder(place: Place) -> None:
    os.mkdir(place.path)


def link(source: Path, target: Path) -> bool:
    try:
        os.link(source, target)
    except OSError as error:
        if error.winerror not in _NO_LINKS:
            raise
        return False
    return True


def status(place: Place) -> os.stat_result:
    return os.stat(place.path)


def status_if_there(place: Place) -> os.stat_result | None:
    try:
        return status(place)
    except OSError as error:
        if error.errno not in GONE:
            raise
        return None


def names_in(folder: Place) -> list[str]:
    try:
        return os.listdir(folder.path)
    except FileNotFoundError:
        if any(map(os.path.isfile, folder.path.parents)):
            raise _error(errno.ENOTDIR, folder.path) from None
        raise


def bytes_in(folder: Place) -> int:
    """Scratch files are left out, as they have no name on other systems."""
    names = [name for name in names_in(folder) if not name.startswith("scratch-")]
    return sum(max(size, 0) for size in sizes_of(folder, names))


def sizes_of(folder: Place, names: Sequence[str]) -> list[int]:
    """Not from the folder's listing, whose sizes lag behind for a file that is open."""
    return sizes_in(-1, [os.path.join(folder.path, name) for name in names])


def is_trusted_folder(path: Path) -> bool:
    """Each user has a temporary folder of their own, so only links and junctions are refused."""
    found = path.lstat()
    return S_ISDIR(found.st_mode) and not found.st_file_attributes & FILE_ATTRIBUTE_REPARSE_POINT


def identity_of(file: BinaryIO) -> int:
    """NTFS does not give a removed file's number to the next."""
    return os.fstat(file.fileno()).st_ino & _FILE_NUMBER
