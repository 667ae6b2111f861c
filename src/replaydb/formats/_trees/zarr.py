"""Zarr groups of format 2 or 3, as folders or zipped."""

import functools
import importlib
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from replaydb._extras import require
from replaydb.formats._session import close_with
from replaydb.formats._source import FormatError, warn
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.tree import Node, Tree, natural

_MARKERS = (".zgroup", "zarr.json")
_DESCRIPTIONS = {*_MARKERS, ".zarray"}
_CHUNK = re.compile(r"c|[0-9][0-9.]*")


def is_zarr(path: Path) -> bool:
    return _root(path) is not None


def _root(path: Path) -> str | None:
    """Where the group lies in `path`. A zipped folder has it one level down."""
    if path.is_dir():
        return "" if any((path / marker).is_file() for marker in _MARKERS) else None
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.rpartition("/") for name in archive.namelist() if not name.startswith("__MACOSX/")]
    except (OSError, ValueError, zipfile.BadZipFile, NotImplementedError):
        return None
    groups = [folder for folder, _, name in names if name in _MARKERS]
    root = min(groups, key=len, default=None)
    return root if not root or all(f"{group}/".startswith(f"{root}/") for group in groups) else None


class _Store:
    """Stays open for as long as one of its groups or arrays is in use."""

    def __init__(self, path: Path) -> None:
        self.path, self.zarr = path, require("zarr", "datasets")
        with self.reading(""):
            store = str(path) if path.is_dir() else self.zarr.storage.ZipStore(path, mode="r")
            self.root = self.zarr.open_group(store, mode="r", path=_root(path) or None)
        if not isinstance(store, str):
            close_with(self, store.close)

    def listed(self, prefix: str) -> set[str]:
        """The files and folders under a prefix, which ends with a slash."""
        if not self.path.is_dir():
            return self._zipped.get(prefix, set())
        return set(os.listdir(folder)) if (folder := self.path / prefix).is_dir() else set()

    @functools.cached_property
    def _zipped(self) -> dict[str, set[str]]:
        folders: dict[str, set[str]] = {}
        top = f"{_root(self.path)}/".lstrip("/")
        with zipfile.ZipFile(self.path) as archive:
            for name in (own.removeprefix(top) for own in archive.namelist() if own.startswith(top)):
                prefix = ""
                for part in filter(None, name.split("/")):
                    folders.setdefault(prefix, set()).add(part)
                    prefix += f"{part}/"
        return folders

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FormatError, MemoryError):
            raise
        except Exception as error:  # Each codec fails in its own way.
            where = f"{name.rstrip('/')!r} in {self.path}" if name else self.path
            if "imagecodecs" in str(error):
                raise FormatError(
                    f"{where} needs a codec that is missing ({error}). Install it with: pip install "
                    "imagecodecs"
                ) from error
            raise FormatError(
                f"{where} is damaged or only partly downloaded, or zarr cannot read it: "
                f"{type(error).__name__}: {error}"
            ) from error


def open_zarr(path: Path) -> Tree:
    store = _Store(path)
    return _Group(store, store.root, "")


class _Group(Tree):
    def __init__(self, store: _Store, group: Any, prefix: str) -> None:
        super().__init__(store.path, prefix)
        self._store, self._group = store, group

    def names(self) -> list[str]:
        """zarr's own listing passes over a member whose description is missing."""
        found, listed = [], self._store.listed
        for key in sorted((own for own in listed(self.prefix) if not own.startswith(".")), key=natural):
            inside = listed(folder := f"{self.prefix}{key}/")
            if not inside.isdisjoint(_DESCRIPTIONS):
                found.append(key)
            elif any(_CHUNK.fullmatch(own) or listed(f"{folder}{own}/") & _DESCRIPTIONS for own in inside):
                raise FormatError(
                    f"{folder[:-1]!r} in {self.file} is only partly downloaded: the file that describes it "
                    "is missing."
                )
        return found

    @property
    def attrs(self) -> dict[str, Any]:
        return dict(self._group.attrs)

    def child(self, key: str) -> Node | None:
        store, name = self._store, self.prefix + key
        with store.reading(name):
            item = _with_image_codecs(lambda: self._group.get(key))
        if item is None and store.listed(f"{name}/") & _DESCRIPTIONS:
            raise FormatError(f"{name!r} in {store.path} is damaged: zarr cannot read its description.")
        if item is None:
            return None
        if isinstance(item, store.zarr.Group):
            return _Group(store, item, f"{name}/")
        array = FileArray.of(item)

        def read(start: int, stop: int) -> Any:
            with store.reading(name):
                missing = item.nchunks - item.nchunks_initialized if start == 0 and item.ndim > 1 else 0
                values = array.read(start, stop)
            if missing > 0:  # A last shard counts as full.
                warn(
                    f"{name!r} in {store.path} lacks {missing:,} of its {item.nchunks:,} chunks, which read "
                    f"as {item.fill_value}. Unless that is what they held, the download is partial."
                )
            return values

        return FileArray(array.shape, array.dtype, read)


def _with_image_codecs(look: Any) -> Any:
    """imagecodecs has to be asked to register its codecs, and takes long to import."""
    try:
        return look()
    except (ValueError, KeyError) as error:
        if "imagecodecs" not in str(error):
            raise
    with suppress(ImportError):
        importlib.import_module("imagecodecs.numcodecs").register_codecs(verbose=False)
    return look()
