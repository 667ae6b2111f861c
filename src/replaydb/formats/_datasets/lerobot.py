"""Reads LeRobot datasets, v2 and v3, without LeRobot."""

import math
import numbers
import os
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._progress import Bar
from replaydb.formats._datasets.lerobot_meta import INFO, Listed, Meta, field_name
from replaydb.formats._datasets.lerobot_tables import Tables
from replaydb.formats._datasets.lerobot_videos import Camera
from replaydb.formats._shapes.dataset import Dataset, Part, Run
from replaydb.formats._shapes.options import Options, listed
from replaydb.formats._source import FormatError, Importer, SkippedFileWarning, warn
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.opening import check_downloaded

_FRAMES_OFF = 0.25  # The default tolerance. LeRobot's own, 0.1 ms, is finer than float32 after 35 minutes.
_UNREAD = FileArray.of(np.zeros(0))  # In the place of what is excluded, so that its name is known.


def _detect(path: Path) -> bool:
    if any(path.glob("data/chunk-*/*.parquet")):
        return True
    return (path / INFO).is_file() and b'"codebase_version"' in (path / INFO).read_bytes()


def _open(
    path: Path, *, tolerance_s: float | None = None, exclude: tuple[str, ...] = (), skip_bad: bool = False
) -> Dataset:
    is_number = isinstance(tolerance_s, numbers.Real) and not isinstance(tolerance_s, bool)
    if tolerance_s is not None and not (is_number and 0 <= tolerance_s < math.inf):
        raise ValueError(f"tolerance_s is a number of seconds, and cannot be {tolerance_s!r}")
    meta = Meta(path)
    tolerance = _FRAMES_OFF / meta.info.fps if tolerance_s is None else tolerance_s
    reader = _Reader(meta, Options(exclude=exclude, skip_bad=skip_bad), tolerance)
    return Dataset(
        [Part(f"episode {own.number} of {path}", partial(reader.run, own)) for own in reader.episodes],
        meta={"lerobot": meta.raw | {"tasks": [meta.tasks[k] for k in sorted(meta.tasks)]}},
        ended_by="the dataset's episodes",
    )


class _Reader:
    def __init__(self, meta: Meta, options: Options, tolerance: float) -> None:
        self._meta, self._options, self._partitions = meta, options, meta.partitions()
        self._absence = cache(_absence)
        found = meta.root.glob("data/*/*.parquet") if meta.is_v3 else ()
        paths = sorted({*found, *(episode.data for episode in meta.episodes)})
        self._tables = Tables(meta, _checking(path for path in paths if not self._absence(path)))
        self.episodes, keys = self._downloaded([key for key in meta.video_keys if self._is_wanted(key)])
        self._cameras = {key: Camera(key, meta.info.features[key], meta.info.fps, tolerance) for key in keys}
        for key, camera in self._cameras.items():
            camera.look_over(_checking(dict.fromkeys(own.clips[key].path for own in self.episodes)))

    def _is_wanted(self, key: str) -> bool:
        return not self._options.excludes(field_name(key))

    def _downloaded(self, cameras: list[str]) -> tuple[list[Listed], list[str]]:
        """The episodes whose files are all there, and the cameras that have any."""
        meta, absence = self._meta, self._absence
        with_rows = [own for own in meta.episodes if self._tables.has(own) or not absence(own.data)]
        kept = [key for key in cameras if not all(absence(own.clips[key].path) for own in with_rows)]
        whole = [own for own in with_rows if not any(absence(own.clips[key].path) for key in kept)]
        total, lacks = max(meta.info.total_episodes, len(meta.episodes)), []
        if total > len(meta.episodes):
            lacks.append(f"{meta.root / 'meta'} lists only {len(meta.episodes):,} episodes")
        lacks += self._absent("data", (own.data for own in meta.episodes if not self._tables.has(own)))
        for key in cameras:
            lacks += self._absent(f"{key} video", (own.clips[key].path for own in meta.episodes))
        if not lacks:
            return whole, kept
        lost = listed(repr(field_name(key)) for key in cameras if key not in kept)
        rest = f"{len(whole):,} of its {total:,} episodes" + f", without {lost}" * bool(lost)
        problem = f"{meta.root} is a partial download:" + "".join(f"\n  {line}" for line in lacks)
        if not whole:
            raise FormatError(f"{problem}\nNo episode has all of its files.")
        if not self._options.skip_bad:
            raise FormatError(f"{problem}\nTo import {rest}, pass skip_bad=True (--skip-bad).")
        warn(f"{problem}\nThe import has {rest}.", SkippedFileWarning)
        return whole, kept

    def _absent(self, kind: str, paths: Iterable[Path]) -> list[str]:
        by_cause: dict[str, list[str]] = {}
        for path in dict.fromkeys(paths):
            if cause := self._absence(path):
                by_cause.setdefault(cause, []).append(str(path.relative_to(self._meta.root)))
        return [f"{kind} files that {cause}: {listed(own, 2)}" for cause, own in by_cause.items()]

    def run(self, episode: Listed) -> Run:
        if episode.length == 0:
            return Run({"index": _UNREAD}, "whole", count=0)
        needed = "timestamp", "task_index"
        found = self._tables.arrays(episode, lambda key: key in needed or self._is_wanted(key))
        features = self._meta.info.features
        if absent := [key for key in features if key not in (*found, *self._meta.video_keys)]:
            warn(f"{self._meta.root} declares {listed(map(repr, absent))}, which its data files lack.")
        for key in self._meta.video_keys:
            if key in self._cameras:
                times = _counter(found, "timestamp", episode)
                found[key] = self._cameras[key].array(episode.clips[key], times)
            elif not self._is_wanted(key):
                found[key] = None
        tasks = self._tasks(episode, _counter(found, "task_index", episode))
        if self._tables.changes_task:
            found.setdefault("task", FileArray((len(tasks),), np.dtype(object), lambda a, b: tasks[a:b]))
        keys = dict.fromkeys([*(key for key in features if key in found), *found])
        arrays = {field_name(key): found[key] or _UNREAD for key in keys}
        if len(arrays) < len(keys):
            raise FormatError(
                f"Two features of {self._meta.root} have names that differ only in '.' and '/'."
            )
        attrs = {**episode.attrs, "task": tasks[0]}
        return Run(arrays, "whole", [attrs], self._partitions[episode.number], count=episode.length)

    def _tasks(self, episode: Listed, indices: Any) -> list[str]:
        try:
            return [self._meta.tasks[index] for index in indices.tolist()]
        except KeyError as error:
            raise FormatError(f"{episode.data} has the task_index {error}, which the tasks lack.") from None


def _counter(arrays: dict[str, FileArray | None], key: str, episode: Listed) -> Any:
    array = arrays.get(key)
    if array is None or array.dtype.kind not in "iuf" or math.prod(array.shape[1:]) != 1:
        raise FormatError(f"{episode.data} has no {key} for each row.")
    return array.whole().reshape(-1)


def _absence(path: Path) -> str | None:
    if not os.path.isfile(path):  # Unlike `Path.is_file`, it takes a name that is too long.
        return "are missing"
    try:
        check_downloaded(path)
    except FormatError:
        return "are Git LFS pointers, which `git lfs pull` fetches"
    return None


def _checking(paths: Iterable[Path]) -> Iterable[Path]:
    return Bar(list(paths), "Checking", leave=False, disable=None, delay=0.5)


IMPORTER = Importer("lerobot", "a LeRobot dataset's folder, with meta/info.json", _detect, _open)
