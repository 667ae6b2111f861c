"""Keeps the bytes of the original's HDF5 item files as they are: converting them would take far longer.

An item's place is `<file>:<start>:<size>:<fingerprint>`, where the file is in a store's `ORIGINALS` folder.
"""

import io
import os
import secrets
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from xxhash import xxh3_64

from replaydb._store.disk import files
from replaydb._store.local.linking import link
from replaydb.errors import CorruptionError
from replaydb.formats._legacy.hdf5_items import read_item
from replaydb.formats._pickles.unpickle import DamagedFileError

_END_BYTES = 32 << 10
_PACK_BYTES = 32 << 20


def linked(sources: Iterable[Path], folder: Path) -> list[str]:
    """Links the files into `folder`, and returns their places."""
    files.make_directory(folder)
    token, places = secrets.token_hex(8), []
    for index, source in enumerate(sources):
        link(source, target := folder / f"{token}-{index}.hdf5")
        with open(target, "rb", buffering=0) as file:
            places.append(f"{target.name}:0:{_stamp(file)}")
    return places


def copied(sources: Iterable[Path], folder: Path) -> list[str]:
    """Copies the files durably into `folder`, end to end to save syncs, and returns their places."""
    files.make_directory(folder)
    token, waiting, syncs = secrets.token_hex(8), deque(sources), []
    places: list[str] = []
    with ThreadPoolExecutor(1) as disk:
        while waiting:
            name = f"{token}-{len(places)}.items"
            with open(folder / name, "wb") as pack:
                while waiting and (start := pack.tell()) < _PACK_BYTES:
                    pack.write(data := waiting.popleft().read_bytes())
                    places.append(f"{name}:{start}:{_stamp(io.BytesIO(data))}")
            syncs.append(disk.submit(files.sync, folder / name))
    for sync in syncs:
        sync.result()
    return places


def file_names(places: Iterable[str]) -> list[str]:
    return sorted({place.partition(":")[0] for place in places})


def read(folder: Path, place: str, keys: Sequence[str]) -> dict[str, Any]:
    name, start, stamp = place.split(":", 2)
    path = folder / Path(name).name
    try:
        with path.open("rb") as file:
            file.seek(int(start))
            item = io.BytesIO(file.read(min(int(stamp.partition(":")[0]), path.stat().st_size)))
        if _stamp(item) != stamp:
            raise DamagedFileError("it has changed since it was loaded, as when the original class writes on")
        return read_item(item, keys)
    except (DamagedFileError, FileNotFoundError) as error:
        raise CorruptionError(f"The item in {path} cannot be fetched: {error}.") from error


def _stamp(item: IO[bytes]) -> str:
    """Its size, and a fingerprint of both its ends, which hold the lengths of the compressed chunks."""
    size = item.seek(0, os.SEEK_END)
    item.seek(0)
    digest = xxh3_64(item.read(_END_BYTES))
    item.seek(max(size - _END_BYTES, _END_BYTES))
    digest.update(item.read(_END_BYTES))
    return f"{size}:{digest.hexdigest()}"
