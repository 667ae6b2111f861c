"""NumPy's files: a `.npy`, which may be gzipped; a folder of them; and a `.npz`."""

import functools
import gzip
import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.lib import format as npy

from replaydb.formats._columns import find_roles, nest, strict_roles
from replaydb.formats._pickles import unpickle
from replaydb.formats._session import close_with
from replaydb.formats._source import BLOCK_BYTES, FormatError, is_the_disks_fault
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.objects import node_of
from replaydb.formats._trees.tree import DictTree, Node, Tree, UnusableError, natural
from replaydb.formats._zip_member import open_member

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError)
_BAD_HEADER = (ValueError, TypeError, SyntaxError, IndexError, OverflowError, tokenize.TokenError)
_GZIP = b"\x1f\x8b"


def is_npz(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix.lower() == ".npz":
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return {name[-4:] for name in archive.namelist()} == {".npy"}
    except (OSError, ValueError, *_DAMAGE):
        return False


def npy_files(path: Path) -> dict[str, Path]:
    """By array name: the file itself, or those in a folder."""
    files = sorted(path.glob("*.npy*"), key=natural) if path.is_dir() else [path]
    names = {file: file.name.removesuffix(".gz") for file in files if not file.name.startswith("._")}
    return {name[:-4]: file for file, name in names.items() if name.endswith(".npy") and file.is_file()}


def open_npy(path: Path) -> Tree:
    """A lone file that holds a dict, a list of dicts or a structured array is itself the tree."""
    members = {name: functools.partial(read_npy, file, name) for name, file in npy_files(path).items()}
    tree = DictTree(members, path)
    lone = tree.child(next(iter(members))) if path.is_file() else None
    return lone if isinstance(lone, Tree) else tree


def read_npy(path: Path, name: str) -> Node:
    """One file's array, gzipped or not, under any file name."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == _GZIP
    if is_gzipped:
        return _node(path, name, lambda: cast("IO[bytes]", gzip.open(path)), None)
    return _node(path, name, lambda: path.open("rb"), path.stat().st_size)


class _Archive:
    """Stays open for as long as one of its arrays is in use."""

    def __init__(self, path: Path) -> None:
        self.zip = zipfile.ZipFile(path)
        close_with(self, self.zip.close)

    def open(self, entry: zipfile.ZipInfo) -> IO[bytes]:
        return open_member(self.zip, entry)


def open_npz(path: Path) -> Tree:
    with _reading(path):
        archive = _Archive(path)
    members = {}
    for entry in archive.zip.infolist():
        # Archives made in the Finder hold a "._" twin of each file.
        if entry.filename.endswith(".npy") and not entry.filename.startswith("__MACOSX/"):
            if entry.flag_bits & 1:
                raise FormatError(f"{path} is encrypted. Unpack it, and save the arrays again.")
            name, opener = entry.filename.removesuffix(".npy"), functools.partial(archive.open, entry)
            members[name] = functools.partial(_node, path, name, opener, entry.file_size)
    return DictTree.nested(nest(members), path)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, OSError) as error:
        if is_the_disks_fault(error):
            raise
        raise FormatError(
            f"{path} is damaged or only partly downloaded, or is not a NumPy file: {error}."
        ) from error


def _node(path: Path, name: str, opener: Callable[[], IO[bytes]], size: int | None) -> Node:
    with _reading(path), opener() as file:
        try:
            is_short = npy.read_magic(file) == (1, 0)
            shape, fortran_order, dtype = (
                npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
            )(file)
        except _BAD_HEADER as error:
            raise FormatError(f"{name!r} in {path} is not a NumPy array: {error}.") from error
        start = file.tell()
        in_rows = shape and dtype.itemsize and not (fortran_order or dtype.names or dtype.hasobject)
        if size is None and not in_rows:
            size = file.seek(0, 2)
            file.seek(start)
        if dtype.hasobject:
            return _unpickled(path, name, file, size or 0)
        if min(shape, default=0) < 0 or size not in (None, start + math.prod(shape) * dtype.itemsize):
            raise FormatError(
                f"{name!r} in {path} is damaged or only partly downloaded: its size does not match its "
                f"shape, {shape}."
            )
        if not in_rows:  # Its rows do not lie one after another, so it is read whole.
            file.seek(0)
            return node_of(npy.read_array(file), path, name)
    return FileArray(shape, dtype, _Rows(path, opener, start, shape, dtype).read)


class _Rows:
    """Compressed bytes can only be read forwards, so the last block is kept for reads that overlap it."""

    def __init__(
        self, path: Path, opener: Callable[[], IO[bytes]], start: int, shape: tuple[int, ...], dtype: Any
    ) -> None:
        self._path, self._opener, self._start, self._shape, self._dtype = path, opener, start, shape, dtype
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self._file: IO[bytes] | None = None
        self._kept_from, self._kept = 0, b""

    def read(self, start: int, stop: int) -> Any:
        first, last = start * self._row_bytes, stop * self._row_bytes
        skipped = first - self._kept_from
        content = self._kept[skipped : last - self._kept_from] if skipped >= 0 else b""
        if len(content) < last - first:
            content += self._fetch(first + len(content), last)
            self._kept_from, self._kept = first, content
        return np.frombuffer(content, self._dtype).reshape(stop - start, *self._shape[1:])

    def _fetch(self, first: int, last: int) -> bytes:
        with _reading(self._path):
            if self._file is None:
                self._file = self._opener()
                close_with(self, self._file.close)
            file = self._file
            file.seek(self._start + first)
            pieces = []
            while first < last:  # In pieces, since a gzipped file's header may claim any size.
                pieces.append(file.read(min(last - first, BLOCK_BYTES)))
                if not pieces[-1]:
                    raise EOFError("it ends too early")
                first += len(pieces[-1])
            if last == self._shape[0] * self._row_bytes:
                file.read(1)  # Only at its end is a gzipped file's checksum compared.
                file.close()
                self._file = None
        return b"".join(pieces)


def _unpickled(path: Path, name: str, file: IO[bytes], size: int) -> Node:
    """`numpy.savez` pickles dicts, lists of dicts and arrays of unequal length. They are read whole."""
    try:
        array = unpickle.load(file, size, "it")
        if not isinstance(array, np.ndarray):
            raise FormatError("it is not an array")
    except FormatError as error:
        if strict_roles(find_roles([name]), {}):
            raise FormatError(f"{name!r} in {path} cannot be read: {error}") from error
        raise UnusableError(str(error)) from error
    return node_of(array.tolist(), path, name)
