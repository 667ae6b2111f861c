"""HDF5 files, through h5py."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._extras import require
from replaydb.formats._session import close_with
from replaydb.formats._source import FormatError
from replaydb.formats._trees.array import FileArray, plain
from replaydb.formats._trees.tree import DictTree, Node, Tree, UnusableError
from replaydb.schema import Field

SUFFIXES = (".h5", ".hdf5")
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_DAMAGE = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError)  # As h5py reports it.


def is_hdf5(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or file.read(len(_SIGNATURE)) == _SIGNATURE


class _File:
    """Stays open for as long as one of its groups or arrays is in use."""

    def __init__(self, path: Path) -> None:
        self.path, self.h5py = path, require("h5py", "hdf5")
        try:
            self.root = self.h5py.File(path, "r")
        except OSError as error:
            cause = " It is only partly downloaded, or its writer was killed." * ("truncated" in str(error))
            raise FormatError(f"{path} cannot be read as HDF5: {error}.{cause}") from error
        close_with(self, self.root.close)

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except FormatError:
            raise
        except _DAMAGE as error:
            raise FormatError(f"{name or '/'!r} in {self.path} is damaged: {error}.") from error


def open_hdf5(path: Path) -> Tree:
    file = _File(path)
    return _Group(file, file.root, "", ())


class _Group(Tree):
    def __init__(self, file: _File, group: Any, prefix: str, parents: tuple[Any, ...]) -> None:
        super().__init__(file.path, prefix)
        self._file, self._group, self._ancestry = file, group, (*parents, group)

    def names(self) -> list[str]:
        with self._file.reading(self.prefix):
            return [key for key in self._group if isinstance(key, str)]

    @property
    def attrs(self) -> dict[str, Any]:
        return self.attrs_of("")

    def attrs_of(self, name: str) -> dict[str, Any]:
        with self._file.reading(self.prefix + name):
            found = dict((self._group[name] if name else self._group).attrs)
        values = {key: np.asarray(value)[()] for key, value in found.items() if isinstance(key, str)}
        return {
            key: plain(value)
            for key, value in values.items()
            if np.asarray(value).dtype.kind in "biufcSU" or _is_text(value)
        }

    def child(self, key: str) -> Node | None:
        h5py, name = self._file.h5py, self.prefix + key
        with self._file.reading(name):
            if self._group.get(key, getlink=True) is None:
                return None
            item = self._group.get(key)
            if isinstance(item, h5py.Group):
                is_loop = item in self._ancestry
                return None if is_loop else _Group(self._file, item, f"{name}/", self._ancestry)
            if not isinstance(item, h5py.Dataset) or item.shape is None or h5py.check_ref_dtype(item.dtype):
                raise UnusableError("it is a broken link, or holds no data.")
            array = self._array(name, item)
            if not item.dtype.names:
                return array
            return DictTree({part: _member(array, part) for part in item.dtype.names}, self.file, f"{name}/")

    def _array(self, name: str, item: Any) -> FileArray:
        file, element = self._file, self._file.h5py.check_vlen_dtype(item.dtype)
        is_ragged = isinstance(element, np.dtype) and item.ndim == 1
        array = FileArray.of(item, Field(shape=(None,), dtype=element) if is_ragged else None)

        def read(start: int, stop: int) -> Any:
            with file.reading(name):
                try:
                    return array.read(start, stop)
                except OSError:
                    _load_filters(file, name, item)
                    return array.read(start, stop)

        return FileArray(array.shape, array.dtype, read, array.declared)


def _is_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and all(isinstance(item, str | bytes) for item in value.flat)


def _member(compound: FileArray, part: str) -> FileArray:
    dtype = compound.dtype[part]
    return compound.mapped(lambda rows: rows[part], shape=(*compound.shape, *dtype.shape), dtype=dtype.base)


def _load_filters(file: _File, name: str, item: Any) -> None:
    """Importing hdf5plugin gives HDF5 the filters that h5py lacks."""
    settings = item.id.get_create_plist()
    for code, _, _, title in map(settings.get_filter, range(settings.get_nfilters())):
        if not file.h5py.h5z.filter_avail(code):
            with suppress(ImportError):
                importlib.import_module("hdf5plugin")
        if not file.h5py.h5z.filter_avail(code):
            known_as = f" ({title.decode(errors='replace').partition(';')[0]})" if title else ""
            raise FormatError(
                f"{name!r} in {file.path} needs the HDF5 filter {code}{known_as}, which is missing. The "
                "usual ones come with: pip install hdf5plugin"
            )
