"""Reads `hdf5-items`: an HDF5 file of tensors per ring slot, and one pickle of every slot's scalars."""

import io
import os
import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._extras import require
from replaydb._kernels import GAP
from replaydb.formats._legacy.files import load_pickle, matching, scanning, times_survive
from replaydb.formats._legacy.inference import SeenValues, block_rows
from replaydb.formats._pickles.unpickle import DamagedFileError
from replaydb.formats._source import Block, FormatError, Importer, Source, warn, warn_skipped

TENSOR_KEYS = ("image", "pcd", "image_init", "pcd_init")
SCALAR_KEYS = ("type", "action", "reward", "move_flag", "score")
COUNTS = ("length", "max_length", "point")
SCALARS = "scalar_data.pkl"
ITEMS = "tensor_data"

_ITEM = re.compile(r"tensor_data-(0|[1-9][0-9]*)\.hdf5")
_UNREADABLE = (OSError, KeyError, ValueError, TypeError, RuntimeError)
_MAX_GZIP_RATIO = 1100
# The signature and version, and the end-of-file address, of the superblock that h5py writes by default.
_SUPERBLOCK = struct.Struct("<9s31xQ")
_VERSION_0 = b"\x89HDF\r\n\x1a\n\0"
_EMPTY_FILE_BYTES = 2048


@contextmanager
def open_source(root: Path, *, trust_times: bool = True, tensors_only: bool = False) -> Iterator[Source]:
    """Opens the folder that was the buffer's `root_dir`.

    Args:
        trust_times: Skip items whose modification times show that they were rewritten after the last dump.
        tensors_only: Leave the scalars out and read every item, in the order of its modification time.
    """
    if not tensors_only:
        yield _read(root, trust_times)
        return
    files = _item_files(root)
    slots = sorted(files)
    if trust_times and files and times_survive(files.values()):
        slots.sort(key=lambda slot: files[slot].stat().st_mtime_ns)
    yield _source({slot: files[slot] for slot in slots}, {}, max(files, default=0) + 1, None)


def read_scalars(root: Path, keys: Sequence[str] = SCALAR_KEYS) -> dict[str, Any]:
    """The dict that `dump` wrote, with a value per item under those of `keys` that are not added ones."""
    path = root / SCALARS
    try:
        scalars = load_pickle(path)
        if not (
            isinstance(scalars, dict)
            and all(isinstance(scalars.get(key), list) for key in SCALAR_KEYS)
            and all(isinstance(scalars.get(key), int | np.integer) for key in COUNTS)
        ):
            raise DamagedFileError("it is not the dict that dump() writes")
        length, max_length, point = (int(scalars[key]) for key in COUNTS)
        if not (0 <= point < max_length and 0 <= length <= max_length):
            raise DamagedFileError("its length, max_length and point contradict each other")
        if any(len(scalars[key]) < length for key in SCALAR_KEYS if key in keys):
            raise DamagedFileError("it has fewer scalars than items")
    except (DamagedFileError, FileNotFoundError) as error:
        reason = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise FormatError(
            f"{path} cannot be read: {reason}. It held the only copy of the scalars. "
            "To get the tensors without them, use import_from(..., tensors_only=True)."
        ) from error
    return scalars | {"length": length, "max_length": max_length, "point": point}


def _read(root: Path, trust_times: bool) -> Source:
    scalars = read_scalars(root)
    capacity = scalars["max_length"]
    files = dumped_files(root, scalars, trust_times=trust_times)
    source = _source(files, {key: scalars[key] for key in SCALAR_KEYS}, capacity, capacity)
    _check_any_left(root, scalars, source.rows)
    return source


def dumped_files(root: Path, scalars: dict[str, Any], *, trust_times: bool = True) -> dict[int, Path]:
    """By slot, oldest first, the item files that belong to `scalars`. None of them is opened."""
    length, capacity, point = scalars["length"], scalars["max_length"], scalars["point"]
    if length and not (root / ITEMS).is_dir():
        raise FormatError(f"{root} has no {ITEMS} folder, so its {length} items have no tensors.")
    if any(len(scalars[key]) > length for key in SCALAR_KEYS):
        warn(f"{root} has more scalars than items: a save_data failed, and later scalars may be shifted.")
    files = _item_files(root)
    rewritten = _rewritten(files, root / SCALARS, point, capacity) if trust_times else set()
    first = point if length == capacity else 0
    usable = {}
    for slot in (*range(first, length), *range(first)):
        if slot not in files:
            warn_skipped(root / ITEMS / f"tensor_data-{slot}.hdf5", "it is missing")
        elif slot in rewritten:
            warn_skipped(files[slot], "it was rewritten after the last dump, so its scalars are lost")
        else:
            usable[slot] = files[slot]
    for slot in sorted(slot for slot in files if slot >= length):
        warn_skipped(files[slot], "it was added after the last dump, so its scalars are lost")
    return usable


def whole_files(root: Path, scalars: dict[str, Any], keys: Sequence[str]) -> dict[int, Path]:
    """`dumped_files` without the torn ones, found by opening only those that may be."""
    files = dumped_files(root, scalars)
    # A save_data that raised leaves a well-formed file, in the slot that it failed to move on from.
    suspects = {scalars["point"], max(files, key=lambda slot: files[slot].stat().st_mtime_ns, default=0)}
    keys = [key for key in keys if key in TENSOR_KEYS]  # Older items may lack a key that was added.
    whole = {
        slot: path
        for slot, path in files.items()
        if (slot not in suspects and _was_closed(path))
        or _read_or_skip(path, keys, lambda dataset: None) is not None
    }
    _check_any_left(root, scalars, len(whole))
    return whole


def _was_closed(path: Path) -> bool:
    """Whether the file's superblock gives its true length, which HDF5 writes on closing it."""
    with suppress(OSError, struct.error), path.open("rb", buffering=0) as file:
        start, length = _SUPERBLOCK.unpack(file.read(_SUPERBLOCK.size))
        return bool(start == _VERSION_0 and length == os.fstat(file.fileno()).st_size > _EMPTY_FILE_BYTES)
    return False


def _check_any_left(root: Path, scalars: dict[str, Any], usable: int | None) -> None:
    if scalars["length"] and not usable:
        raise FormatError(
            f"None of the {scalars['length']} items in {root} can be used. If a copy changed their "
            "modification times, use import_from(..., trust_times=False)."
        )


def _item_files(root: Path) -> dict[int, Path]:
    return {int(match[1]): path for path, match in matching(root / ITEMS, _ITEM)}


def _rewritten(files: Mapping[int, Path], dump: Path, point: int, capacity: int) -> set[int]:
    """The slots written after the dump, if the times show what only the writer would have done."""
    dumped = dump.stat().st_mtime_ns
    times = {slot: path.stat().st_mtime_ns for slot, path in files.items() if slot < capacity}
    later = {slot for slot, time in times.items() if time > dumped}
    if not later or not times_survive([dump, *files.values()]):
        return set()
    # The writer goes on from `point`, or from 0 if it was started afresh on a used folder.
    for start in (point, 0):
        run = [(start + step) % capacity for step in range(len(later))]
        if set(run) == later:
            if len(run) == capacity:  # A whole lap or more may have stopped anywhere.
                if sum(times[a] > times[b] for a, b in pairwise([*run, start])) <= 1:
                    return later
            elif all(times[a] <= times[b] for a, b in pairwise(run)):
                return later
    warn(
        f"The modification times in {dump.parent} look like a copy's, so items that were rewritten "
        "after the last dump cannot be told from the rest. All are kept."
    )
    return set()


def _source(files: dict[int, Path], scalars: dict[str, list[Any]], ring: int, capacity: int | None) -> Source:
    columns = {key: SeenValues(promote=False) for key in TENSOR_KEYS}
    readable = {}
    for slot, path in scanning(files.items()):
        if kinds := _read_or_skip(path, TENSOR_KEYS, lambda dataset: (dataset.shape, dataset.dtype)):
            readable[slot] = path
            for key, kind in kinds.items():
                columns[key].observe_array(*kind)
    for key, values in scalars.items():
        columns[key] = SeenValues()
        columns[key].observe(values[slot] for slot in readable)
    declared = (column.fields(key, mutable=key in scalars) for key, column in columns.items())
    return Source(
        _blocks(readable, scalars, columns, ring),
        rows=len(readable),
        capacity=capacity,
        fields={name: field for fields in declared for name, field in fields.items()} if readable else {},
        first_slot=next(iter(readable), 0),
    )


def read_item(
    source: Path | io.BytesIO, keys: Sequence[str], take: Callable[[Any], Any] = lambda dataset: dataset[()]
) -> dict[str, Any]:
    """`take` of each of these datasets; by default, its array."""
    h5py = require("h5py", "hdf5")
    try:
        size = source.stat().st_size if isinstance(source, Path) else source.seek(0, os.SEEK_END)
        with h5py.File(source, "r", locking=False) as file:
            item, most_bytes = {}, _MAX_GZIP_RATIO * size
            for key in keys:
                # Links and external storage would read files outside the folder.
                dataset = file[key] if isinstance(file.get(key, getlink=True), h5py.HardLink) else None
                if not isinstance(dataset, h5py.Dataset) or dataset.is_virtual or dataset.external:
                    raise ValueError(f"it has no dataset {key!r}")
                if not dataset.shape or dataset.nbytes > most_bytes:
                    raise ValueError(f"{key!r} does not hold the array that it describes")
                item[key] = take(dataset)
            return item
    except _UNREADABLE as error:
        raise DamagedFileError(f"it cannot be read ({error})") from error


def _read_or_skip(path: Path, keys: Sequence[str], take: Callable[[Any], Any]) -> dict[str, Any] | None:
    try:
        return read_item(path, keys, take)
    except DamagedFileError as error:
        warn_skipped(path, error)
        return None


def _blocks(
    files: dict[int, Path], scalars: dict[str, list[Any]], columns: dict[str, SeenValues], ring: int
) -> Iterator[Block]:
    slots = list(files)
    step = block_rows(columns)
    previous = None
    for start in range(0, len(slots), step):
        items, marks = [], []
        for slot in slots[start : start + step]:
            if item := _read_or_skip(files[slot], TENSOR_KEYS, lambda dataset: dataset[()]):
                items.append(item | {key: values[slot] for key, values in scalars.items()})
                marks.append(0 if previous is None or slot == (previous + 1) % ring else GAP)
                previous = slot
        rows = {key: column.pack([item[key] for item in items]) for key, column in columns.items()}
        yield Block(rows, len(items), marks=np.array(marks, np.uint8))


IMPORTER = Importer(
    "hdf5-items",
    f"{SCALARS} and {ITEMS}/tensor_data-<slot>.hdf5",
    lambda path: (path / SCALARS).is_file() or bool(_item_files(path)),
    open_source,
)
