"""Reads and checks the `meta` folder of a LeRobot dataset: its features, episodes, tasks and splits."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from replaydb.formats._media.parquet import Parquet
from replaydb.formats._source import FormatError, warn
from replaydb.formats._trees.opening import check_downloaded

INFO = "meta/info.json"
TASKS = "meta/tasks.parquet"
JSON_ATTR = "replaydb/json/"  # Before the name of an episodes' column that holds JSON text.
# The columns that LeRobot adds to each row.
COUNTERS = "timestamp", "frame_index", "episode_index", "index", "task_index"

_OWN_COLUMNS = "episode_index", "tasks", "length", "dataset_from_index", "dataset_to_index", "stats"
_OWN_PREFIXES = "data/", "videos/", "stats/", "meta/", "__index_level_"
_PLACEHOLDER = re.compile(r"\{\w+(:0?\d?d)?\}")


def is_lerobots(column: str) -> bool:
    """Whether LeRobot itself uses this column of the episodes' table."""
    return column in _OWN_COLUMNS or column.startswith(_OWN_PREFIXES)


def field_name(key: str) -> str:
    parts = key.split(".")
    return "/".join(parts) if all(parts) else key


class Feature(msgspec.Struct):
    dtype: str
    shape: list[int | None] | None = None
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def details(self) -> dict[str, Any]:
        """Versions differ in where they keep these, and in whether their names begin with `video.`."""
        both = {**(self.video_info or {}), **(self.info or {})}
        return {name.removeprefix("video."): value for name, value in both.items()}


class Info(msgspec.Struct):
    codebase_version: str
    fps: float
    features: dict[str, Feature]
    data_path: str
    video_path: str | None = None
    total_episodes: int = 0
    chunks_size: int = 1000
    splits: dict[str, Any] | None = None
    storage_format: str | None = None


class Clip(NamedTuple):
    """An episode's part of a video, in seconds."""

    path: Path
    start: float = 0.0
    stop: float = math.inf


class Listed(NamedTuple):
    """An episode, as the dataset lists it."""

    number: int
    length: int
    tasks: list[str]
    data: Path
    clips: dict[str, Clip]
    attrs: dict[str, Any]


class Meta:
    def __init__(self, root: Path) -> None:
        self.root = root
        try:
            self.raw: dict[str, Any] = json.loads(self._needed(INFO).read_bytes())
            version = self.raw.get("codebase_version") if isinstance(self.raw, dict) else None
            if not re.match(r"v?[23]\.", str(version)):
                raise FormatError(f"{root} has LeRobot's format {version}. Only v2 and v3 can be imported.")
            self.info = info = msgspec.convert(self.raw, Info, strict=False)
            if not (0 < info.fps < math.inf and info.chunks_size > 0):
                raise ValueError("fps and chunks_size must be positive")
        except FormatError:
            raise
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise FormatError(f"{root / INFO} is cut short or damaged: {error}.") from None
        if info.storage_format not in (None, "lerobot"):
            raise FormatError(
                f"{root} is stored as {info.storage_format}. Only Parquet and MP4 can be imported."
            )
        self.is_v3 = info.codebase_version.lstrip("v").startswith("3")
        self.video_keys = [key for key, feature in info.features.items() if feature.dtype == "video"]
        self.tasks = self._tasks()
        self.episodes = sorted(self._episodes(), key=lambda episode: episode.number)
        if len({episode.number for episode in self.episodes}) < len(self.episodes):
            raise FormatError(f"{root / 'meta'} lists two episodes under one episode_index.")

    def _needed(self, name: str | Path) -> Path:
        check_downloaded(path := self.root / name)
        if not path.is_file():
            raise FormatError(
                f"{path} is missing: the download is partial, or the recording was not finalized."
            )
        return path

    def _lines(self, name: str) -> list[Any]:
        path = self._needed(name)
        try:
            return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is cut short or damaged: {error}.") from None

    def _tasks(self) -> dict[int, str]:
        if self.is_v3:
            file = Parquet(self._needed(TASKS))
            records = file.records(file.names)
            text = "task" if "task" in file.names else "__index_level_0__"  # The index of a pandas frame.
        else:
            records, text = self._lines("meta/tasks.jsonl"), "task"
        try:
            return {int(record["task_index"]): str(record[text]) for record in records}
        except (KeyError, TypeError, ValueError, OverflowError):
            raise FormatError(f"The tasks in {self.root / 'meta'} lack their text or task_index.") from None

    def _episodes(self) -> Iterator[Listed]:
        for record in self._episode_records() if self.is_v3 else self._lines("meta/episodes.jsonl"):
            try:
                yield self._listed(record)
            except FormatError:
                raise
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise FormatError(f"An episode in {self.root / 'meta'} is listed wrongly: {cause}.") from None

    def _episode_records(self) -> Iterator[dict[str, Any]]:
        paths = sorted(self.root.glob("meta/episodes/*/*.parquet"))
        for path in paths or [self.root / "meta/episodes/chunk-000/file-000.parquet"]:
            file = Parquet(self._needed(path.relative_to(self.root)))
            yield from file.records([name for name in file.names if not name.startswith("stats/")])

    def _listed(self, record: dict[str, Any]) -> Listed:
        index = int(record["episode_index"])

        def place(prefix: str) -> dict[str, int]:
            if self.is_v3:
                return {name: int(record[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
            return {"episode_chunk": index // self.info.chunks_size, "episode_index": index}

        clips = {}
        for key in self.video_keys:
            path = self._path(self.info.video_path or "", video_key=key, **place(f"videos/{key}"))
            ends = [float(record[f"videos/{key}/{end}_timestamp"]) for end in ("from", "to") if self.is_v3]
            clips[key] = Clip(path, *ends)
        attrs = {
            name.removeprefix(JSON_ATTR): json.loads(value) if name.startswith(JSON_ATTR) else value
            for name, value in record.items()
            if not is_lerobots(name) and value is not None
        }
        tasks = record.get("tasks") or []
        tasks = [tasks] if isinstance(tasks, str) else list(map(str, tasks))
        data = self._path(self.info.data_path, **place("data"))
        return Listed(index, int(record["length"]), tasks, data, clips, attrs)

    def _path(self, template: str, **values: Any) -> Path:
        if not template or re.search("[{}]", _PLACEHOLDER.sub("", template)):
            raise FormatError(f"{self.root / INFO} has {template!r} for a path, which cannot be filled in.")
        return self.inside(template.format(**values))

    def inside(self, name: str) -> Path:
        if Path(name).anchor or ".." in Path(name).parts or "\0" in name:
            raise FormatError(f"{self.root} names the file {name!r}, which lies outside it.")
        return self.root / name

    def partitions(self) -> dict[int, int | str]:
        """Each episode's split."""
        spans = {}
        for name, span in (self.info.splits or {}).items():
            if found := re.fullmatch(r"\s*(\d{0,18}):(\d{0,18})\s*", str(span)):
                spans[name] = range(int(found[1] or 0), int(found[2] or 1 << 62))
            else:
                warn(f"The split {name!r} was ignored: {span!r} is not a range of episodes, such as '0:50'.")
        names = {own.number: [n for n, span in spans.items() if own.number in span] for own in self.episodes}
        if shared := sum(len(own) > 1 for own in names.values()):
            warn(f"{shared:,} episodes are in several splits. Each went to the partition of its first.")
        if spans and (outside := sum(not own for own in names.values())):
            warn(f"{outside:,} episodes are in no split, and went to the partition 0.")
        return {index: own[0] if own else 0 for index, own in names.items()}
