"""RLDS, as in Open X-Embodiment: TFRecord shards with an example for each episode."""

import functools
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from replaydb.formats._datasets.rlds_features import Feature, read_features
from replaydb.formats._datasets.tfrecord import Example, Record, records
from replaydb.formats._media.stills import is_jpeg
from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Arrays, Dataset, Part, Run
from replaydb.formats._shapes.options import listed
from replaydb.formats._source import SKIP_BAD, FormatError, Importer, SkippedFileWarning, warn
from replaydb.formats._trees.array import FileArray, plain
from replaydb.formats._trees.opening import check_downloaded
from replaydb.schema import Field

_SHARD = re.compile(r"(.+)-([^-]+)\.(tfrecord|array_record|riegeli)-([0-9]{5,7})-of-([0-9]{5,7})")
_STEPS = "steps/"
_TASKS = ("language_instruction", "observation/natural_language_instruction")
_OF_THE_STATE = ("is_terminal", "is_last")


def _shards(path: Path) -> dict[Path, re.Match[str]]:
    files = sorted(path.glob("*-of-*")) if path.is_dir() else [path]
    return {file: found for file in files if (found := _SHARD.fullmatch(file.name))}


def _detect(path: Path) -> bool:
    return bool(_shards(path)) or (
        (path / "features.json").is_file() and (path / "dataset_info.json").is_file()
    )


def _describe(
    path: Path,
    *,
    split: str | None = None,
    last_step: bool = True,
    rows: int | None = None,
    skip_bad: bool = False,
) -> Dataset:
    """Without `last_step`, an episode's last step gives only its final observation and flags."""
    folder, shards = path if path.is_dir() else path.parent, _shards(path)
    if other := next((name[3] for name in shards.values() if name[3] != "tfrecord"), None):
        raise FormatError(f"{path} is stored as {other}, and only TFRecord files can be read.")
    features = read_features(folder / "features.json")
    if not any(own.key.startswith(_STEPS) and own.nesting for own in features):
        raise FormatError(f"{path} is from TensorFlow Datasets, but is not RLDS: it has no sequence 'steps'.")
    about, lengths = _about(folder / "dataset_info.json")
    splits = list(dict.fromkeys([*lengths, *(name[2] for name in shards.values())]))
    if split is not None and split not in splits:
        raise FormatError(f"{path} has no split {split!r}. Its splits are: {listed(splits)}.")
    reader, parts, lacks = _Reader(features, last_step), list[Part](), list[str]()
    for name in splits if split is None else [split]:
        own = {file: found for file, found in shards.items() if found[2] == name}
        counts = lengths.get(name, [])
        total = max([len(counts), *(int(found[5]) for found in own.values())])
        if path.is_dir() and len(own) < total:
            lacks.append(f"{folder} has {len(own):,} of the {total:,} shards of {name!r}.")
        for file, found in own.items():
            expected = counts[int(found[4])] if int(found[4]) < len(counts) else None
            for k, record in enumerate(_records(file, expected, lacks)):
                where = f"episode {k} of {file}"
                parts.append(Part(where, functools.partial(reader.run, record, name, where)))
    if lacks:
        problem = "The download is partial or damaged. " + listed(lacks, 5).replace("., ", ". ")
        if not (skip_bad and parts):
            raise FormatError(f"{problem} {SKIP_BAD if parts else 'No episode can be read.'}")
        warn(f"{problem} The import has the {len(parts):,} episodes that are there.", SkippedFileWarning)
    # Many datasets leave `discount` at 0 or 1 throughout, so `is_terminal` is believed.
    return Dataset(
        parts if rows is None else list(_enough(parts, rows)),
        roles={"discount": None},
        meta={"rlds": about} if about else {},
        ended_by="the end of a record",
    )


def _enough(parts: list[Part], rows: int) -> Iterator[Part]:
    """So that a look at the start of a large dataset does not read all of it."""
    for part in parts:
        if rows <= 0:
            return
        yield part
        with suppress(FormatError):  # It is named when it is read.
            rows -= min(own.shape[0] for own in part.load().arrays.values())


def _about(file: Path) -> tuple[dict[str, str], dict[str, list[int]]]:
    """What the dataset says of itself, and by split the number of episodes in each shard."""
    check_downloaded(file)
    try:
        info = json.loads(file.read_bytes()) if file.is_file() else {}
        lengths = {
            str(own["name"]): list(map(int, own.get("shardLengths", ()))) for own in info.get("splits", ())
        }
        return {
            key: str(info[key]) for key in ("name", "version", "description", "citation") if key in info
        }, lengths
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise FormatError(f"{file} is damaged or only partly downloaded: {error!r}.") from None


def _records(file: Path, expected: int | None, lacks: list[str]) -> list[Record]:
    """Those that lie before any damage."""
    found: list[Record] = []
    try:
        check_downloaded(file)
        found.extend(records(file))
        if expected is not None and len(found) < expected:
            raise FormatError(f"{file} has {len(found):,} of its {expected:,} episodes.")
    except FormatError as error:
        lacks.append(str(error))
    return found


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise FormatError(f"{what} cannot be read: the record lacks {error}.") from None
    except (ValueError, TypeError, IndexError, OverflowError, zlib.error) as error:
        raise FormatError(f"{what} cannot be read: {str(error).rstrip('.')}.") from None


class _Reader:
    def __init__(self, features: list[Feature], last_step: bool) -> None:
        self._features, self._last_step = features, last_step
        self._lossless: set[str] = set()  # Cameras with a frame that is no JPEG, in any episode so far.

    def run(self, record: Record, split: str, where: str) -> Run:
        with _reading(where):
            example = Example(record.read())
        arrays, attrs = {}, {}
        for own in self._features:
            with _reading(what := f"{own.key!r} in {where}"):
                rows = own.rows(example)
                if own.key.startswith(_STEPS) and own.nesting:
                    arrays[own.key.removeprefix(_STEPS)] = self._column(own, rows, what)
                else:
                    value = own.decoded(rows if own.nesting else rows[0], len(own.nesting))
                    attrs[own.key.removeprefix("episode_metadata/")] = plain(value[()])
        if len({own.length for own in arrays.values()}) > 1:
            sizes = listed(f"{name} has {own.length:,}" for name, own in arrays.items())
            raise FormatError(f"The arrays of {where} differ in their number of steps: {sizes}.")
        tasks = [task for name in _TASKS if name in arrays for task in plain(arrays[name].rows(0, 1).whole())]
        if task := next((own for own in tasks if isinstance(own, str) and own), None):
            attrs.setdefault("task", task)
        return layouts.episode(
            arrays if self._last_step else _without_last_step(arrays), attrs, partition=split
        )

    def _column(self, own: Feature, rows: Any, what: str) -> FileArray:
        depth = len(own.nesting) - 1
        shape: tuple[Any, ...] = (*own.nesting[1:], *own.shape)
        if not depth and own.encoding == "none":
            if own.dtype.kind != "O":
                return FileArray.of(rows)
            return FileArray((len(rows),), own.dtype, lambda start, stop: rows[start:stop])
        is_camera = own.encoding == "image" and not depth
        if not (is_camera and own.dtype == np.uint8 and all(is_jpeg(file) for file, _ in rows)):
            self._lossless.add(own.key)

        def read(start: int, stop: int) -> Any:
            if own.key not in self._lossless:
                return [file for file, _ in rows[start:stop]]
            with _reading(what):
                values = [own.decoded(row, depth) for row in rows[start:stop]]
                if None in shape or own.dtype.kind == "O":
                    return values
                return np.array(values, own.dtype).reshape(stop - start, *shape)

        if own.dtype.kind == "O" or (None in shape and own.key not in self._lossless):
            return FileArray((len(rows),), np.dtype(object), read)
        if None in shape:
            return FileArray(
                (len(rows),), np.dtype(object), read, Field(shape=shape, dtype=own.dtype, compress=is_camera)
            )
        return FileArray(
            (len(rows), *shape), own.dtype, read, Field(shape=shape, dtype=own.dtype) if is_camera else None
        )


def _without_last_step(arrays: Mapping[str, FileArray]) -> Arrays:
    def rows(name: str, array: FileArray) -> FileArray:
        if name.partition("/")[0] == "observation":
            return array
        return array.rows(1) if name in _OF_THE_STATE else array.rows(0, -1)

    return {name: rows(name, array) for name, array in arrays.items()}


IMPORTER = Importer(
    "rlds", "features.json, and shards named <name>-<split>.tfrecord-<k>-of-<n>", _detect, _describe
)
