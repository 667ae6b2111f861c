"""Keeps the original's HDF5 item files as they are: converting them would take far longer.

A kept file is named `<random>-<slot>-<fingerprint>.hdf5`.
"""

import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from replaydb.compat._links import link
from replaydb.errors import CorruptionError
from replaydb.formats._hdf5_items import read_item
from replaydb.formats._unpickle import DamagedFileError
from replaydb.store import files

_END_BYTES = 32 << 10
_COPY_THREADS = 8


def take(sources: Mapping[int, Path], folder: Path, *, copy: bool) -> list[str]:
    """Links or copies the files into `folder`, durably, and returns their new names."""
    files.make_directory(folder)
    token = secrets.token_hex(4)

    def take_one(slot: int, source: Path) -> str:
        target = folder / f"{token}-{slot}-{_fingerprint(source)}.hdf5"
        if copy:
            files.sync(shutil.copyfile(source, target))
        else:
            link(source, target)
        return target.name

    if not copy:
        return list(starmap(take_one, sources.items()))
    with ThreadPoolExecutor(_COPY_THREADS) as pool:  # So that some copy while others wait for the disk.
        return list(pool.map(take_one, sources, sources.values()))


def read(folder: Path, name: str, keys: Sequence[str]) -> dict[str, Any]:
    path = folder / Path(name).name
    try:
        if not name.endswith(f"-{_fingerprint(path)}.hdf5"):
            raise DamagedFileError("it has changed since it was loaded, as when the original class writes on")
        return read_item(path, keys)
    except (DamagedFileError, FileNotFoundError) as error:
        raise CorruptionError(f"The item in {path} cannot be fetched: {error}.") from error


def _fingerprint(path: Path) -> str:
    """Of the file's length and both its ends, which hold the lengths of the compressed chunks."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        digest = xxh3_64(file.read(_END_BYTES), size)
        file.seek(max(size - _END_BYTES, _END_BYTES))
        digest.update(file.read(_END_BYTES))
    return digest.hexdigest()
