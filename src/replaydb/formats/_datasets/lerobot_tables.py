"""Finds a LeRobot episode's rows in the Parquet files, and reads their columns."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaydb._images import jpeg
from replaydb._images.frame import frame_of
from replaydb._images.threads import run_all
from replaydb.formats._datasets.lerobot_meta import Feature, Listed, Meta, field_name
from replaydb.formats._datasets.lerobot_videos import LOSSLESS
from replaydb.formats._media import stills
from replaydb.formats._media.parquet import Parquet, values_of
from replaydb.formats._source import FormatError, warn
from replaydb.formats._trees.array import FileArray, joined
from replaydb.formats._trees.opening import check_downloaded
from replaydb.schema import Field

_JPEG = Field(compress="jpeg")
_NUMBERS = {np.dtype(code).name: np.dtype(code) for code in "?bBhHiIqQefd"}


class Span(NamedTuple):
    path: Path
    start: int
    stop: int


class Tables:
    """An episode is where its `episode_index` is: some converters list the wrong file, and LeRobot reads all.

    Attributes:
        changes_task: Some episode has more than one.
    """

    def __init__(self, meta: Meta, paths: Iterable[Path]) -> None:
        self._meta, self.changes_task = meta, False
        self._open: Parquet | None = None
        self._spans: dict[int, list[Span]] = {}
        self._all_jpeg: dict[str, bool] = {}
        for path in paths:
            with suppress(FormatError):  # Its episodes will say so.
                self._find_spans(path)
        if unlisted := self._spans.keys() - {episode.number for episode in meta.episodes}:
            warn(f"{len(unlisted):,} episodes in {meta.root} were left out: its meta does not list them.")

    def _file(self, path: Path) -> Parquet:
        if self._open is None or self._open.path != path:
            check_downloaded(path)
            self._open = Parquet(path)
        return self._open

    def _counter(self, path: Path, name: str) -> Any:
        file = self._file(path)
        values = self._values(path, name, 0, file.rows) if file.rows else np.zeros(0, np.int64)
        if not isinstance(values, np.ndarray) or values.ndim != 1 or not np.isfinite(values).all():
            raise FormatError(f"{name!r} in {path} does not hold a number for each row.")
        return values

    def _find_spans(self, path: Path) -> None:
        episodes = self._counter(path, "episode_index")
        is_first = np.diff(episodes, prepend=episodes[:1] - 1) != 0
        firsts = np.flatnonzero(is_first).tolist()
        for start, stop in zip(firsts, [*firsts[1:], len(episodes)], strict=False):
            self._spans.setdefault(int(episodes[start]), []).append(Span(path, start, stop))
        self.changes_task |= bool(np.diff(self._counter(path, "task_index"))[~is_first[1:]].any())

    def has(self, episode: Listed) -> bool:
        return self._meta.is_v3 and episode.number in self._spans

    def _spans_of(self, episode: Listed) -> list[Span]:
        everywhere = self._spans.get(episode.number, []) if self._meta.is_v3 else []
        listed = [span for span in self._spans.get(episode.number, []) if span.path == episode.data]
        for spans in listed, everywhere:
            if (count := sum(span.stop - span.start for span in spans)) == episode.length:
                return spans
        self._counter(episode.data, "episode_index")
        count = count or sum(span.stop - span.start for span in listed)
        raise FormatError(
            f"{episode.data} has {count:,} rows with the episode_index {episode.number}, but the "
            f"dataset's meta lists {episode.length:,}."
        )

    def arrays(self, episode: Listed, is_wanted: Callable[[str], bool]) -> dict[str, FileArray | None]:
        """By key. One that is not wanted is None."""
        spans = self._spans_of(episode)
        keys = self._file(spans[0].path).names
        return {
            key: joined([self._array(span, key) for span in spans]) if is_wanted(key) else None
            for key in keys
            if key not in self._meta.video_keys and not key.startswith("__index_level_")
        }

    def _array(self, span: Span, key: str) -> FileArray:
        feature = self._meta.info.features.get(key, Feature(""))
        declared, read = None, self._values
        if feature.dtype == "image":
            declared, read = (_JPEG, self._jpegs) if self._is_all_jpeg(key) else (LOSSLESS, self._pictures)
        first = (self._pictures if declared else read)(span.path, key, span.start, span.start + 1)
        is_list = isinstance(first, list)
        shape, dtype = ((), np.dtype(object)) if is_list else (first.shape[1:], first.dtype)

        def read_rows(start: int, stop: int) -> Any:
            values = read(span.path, key, span.start + start, span.start + stop)
            if declared is _JPEG:
                shapes = {tuple(jpeg.size_of(frame_of("jpeg", file))) for file in values}
            else:
                shapes = {shape if isinstance(values, list) else values.shape[1:]}
            if shapes != {shape} or getattr(values, "dtype", dtype) != dtype:
                raise _unfit(span.path, key, "differs in shape or type from row to row")
            return values

        return FileArray((span.stop - span.start, *shape), dtype, read_rows, declared)

    def _values(self, path: Path, key: str, start: int, stop: int) -> Any:
        """As LeRobot gives them: in the feature's dtype, and with no axis for the shape (1,)."""
        column, feature = self._file(path).read(key, start, stop), self._meta.info.features.get(key)
        try:
            values = values_of(column)
        except (ValueError, OverflowError) as error:
            raise _unfit(path, key, str(error)) from None
        if isinstance(values, list) or feature is None:
            return values
        if feature.shape == [1] and values.shape[1:] == (1,):
            values = values[:, 0]
        dtype = _NUMBERS.get(feature.dtype, values.dtype)
        is_harmless = dtype.kind == values.dtype.kind == "f" or np.can_cast(values.dtype, dtype)
        return values.astype(dtype, copy=False) if is_harmless else values

    def _files(self, path: Path, key: str, start: int, stop: int) -> list[bytes]:
        files = []
        for value in self._file(path).read(key, start, stop).to_pylist():
            own = value if isinstance(value, dict) else {"bytes": value}
            if isinstance(own.get("bytes"), bytes):
                files.append(own["bytes"])
            elif isinstance(own.get("path"), str) and os.path.isfile(
                beside := self._meta.inside(own["path"])
            ):
                check_downloaded(beside)
                files.append(beside.read_bytes())
            else:
                raise _unfit(path, key, f"lacks the picture {own.get('path') or 'of a row'}")
        return files

    def _is_all_jpeg(self, key: str) -> bool:
        """Else a lossless picture would end up in a lossy field."""

        def is_jpeg(span: Span) -> bool:
            with suppress(FormatError):
                rows = range(span.start, span.stop)
                return all(stills.is_jpeg(self._files(span.path, key, row, row + 1)[0]) for row in rows)
            return True  # Its episode is bad anyway.

        if key not in self._all_jpeg:
            self._all_jpeg[key] = all(is_jpeg(span) for spans in self._spans.values() for span in spans)
        return self._all_jpeg[key]

    def _jpegs(self, path: Path, key: str, start: int, stop: int) -> list[bytes]:
        files = self._files(path, key, start, stop)
        _each(jpeg.frame_of_file, files, path, key)
        return files

    def _pictures(self, path: Path, key: str, start: int, stop: int) -> Any:
        pictures = _each(stills.decoded, self._files(path, key, start, stop), path, key)
        if len({(picture.shape, picture.dtype) for picture in pictures}) > 1:
            raise _unfit(path, key, "differs in shape or type from row to row")
        return np.stack(pictures)


def _each(decode: Callable[[bytes], Any], files: list[bytes], path: Path, key: str) -> list[Any]:
    results: list[Any] = [None] * len(files)

    def job(k: int) -> None:
        try:
            results[k] = decode(files[k])
        except ValueError as error:
            raise FormatError(f"{key!r} in {path} holds a damaged picture: {error}.") from None

    run_all([partial(job, k) for k in range(len(files))], sum(map(len, files)))
    return results


def _unfit(path: Path, key: str, reason: str) -> FormatError:
    return FormatError(f"{key!r} in {path} {reason}. To do without it, pass exclude=[{field_name(key)!r}].")
