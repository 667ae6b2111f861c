"""Writes LeRobot v3 datasets, an episode at a time, without LeRobot."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.episodes import Episode
from replaydb._images import jpeg
from replaydb._images.threads import run_all
from replaydb._values import as_flag
from replaydb._wording import count
from replaydb.errors import SchemaError
from replaydb.formats._columns import read_flat
from replaydb.formats._datasets import lerobot_features as features
from replaydb.formats._datasets.exported_steps import DEFAULT_FPS, Camera, as_json
from replaydb.formats._datasets.lerobot_meta import INFO, JSON_ATTR, TASKS, is_lerobots
from replaydb.formats._datasets.lerobot_stats import Tally
from replaydb.formats._datasets.lerobot_video_export import (
    FILES_A_CHUNK,
    VIDEO_FILE_MB,
    VIDEO_PATH,
    Videos,
    place_of,
)
from replaydb.formats._excerpt import Excerpt, Exporter, check_text
from replaydb.formats._media import stills
from replaydb.formats._media.parquet import arrow, parquet
from replaydb.formats._source import warn

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_DATA_FILE_MB = 100
_GROUP_BYTES = 16 << 20
_PICTURES_FOR_STATS = 2000
_MOST_PICTURES_APART = 10
_SIDE_FOR_STATS = 100
_TASK_ATTRS = "task", "language_instruction", "instruction"


def _write(
    excerpt: Excerpt,
    target: Path,
    dest: Path,
    *,
    fps: float | None = None,
    task: str | None = None,
    robot_type: str | None = None,
    video: bool = False,
) -> None:
    for name, text in {"task": task, "robot_type": robot_type}.items():
        if not isinstance(text, str | None):
            raise TypeError(f"{name} is a str, not {text!r}")
    columns = features.columns_of(excerpt, as_flag(video, "video"))
    splits = _splits(excerpt.episodes)
    if (rate := excerpt.fps(fps)) is None:
        warn(f"The rate is unknown, so {DEFAULT_FPS} steps a second was taken. Set it with fps (--fps).")
    with ExitStack() as stack:
        writer = _Writer(excerpt, target, columns, rate or DEFAULT_FPS, task, stack)
        writer.write_episodes()
    info = {
        "codebase_version": "v3.0",
        "robot_type": robot_type or excerpt.lerobot_info.get("robot_type"),
        "fps": rate or DEFAULT_FPS,
        "total_episodes": len(excerpt.episodes),
        "total_frames": len(excerpt.ids),
        "total_tasks": len(writer.tasks),
        "chunks_size": FILES_A_CHUNK,
        "data_files_size_in_mb": _DATA_FILE_MB,
        "video_files_size_in_mb": VIDEO_FILE_MB,
        "splits": splits,
        "data_path": _DATA_PATH,
        "video_path": VIDEO_PATH,
        "features": {column.key: column.about for column in columns},
    }
    info |= {"tools": tools} if (tools := excerpt.lerobot_info.get("tools")) else {}
    for name, content in (INFO, info), ("meta/stats.json", writer.stats(writer.totals, len(excerpt.ids))):
        (target / name).write_text(json.dumps(content, indent=4))
    _write_tasks(target / TASKS, list(writer.tasks))


def _splits(episodes: list[Episode]) -> dict[str, str]:
    """Each partition's episodes lie together."""
    names, splits, start = {episode.partition for episode in episodes}, {}, 0
    for partition, own in itertools.groupby(episodes, lambda episode: episode.partition):
        name = "train" if partition == 0 and "train" not in names else str(partition)
        if name in splits:
            raise SchemaError(f"Two partitions would both be the split {name!r}. Export one at a time.")
        splits[name] = f"{start}:{(start := start + len(list(own)))}"
    return splits


def _write_tasks(path: Path, tasks: list[str]) -> None:
    """LeRobot reads it with pandas, and takes the text from the index."""
    kinds = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": own, "numpy_type": plain, "metadata": None}
        for name, (own, plain) in kinds.items()
    ]
    about = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})}
    parquet().write_table(
        arrow().table({"task_index": range(len(tasks)), "task": tasks}, metadata=about), path
    )


class _Files:
    """Numbered Parquet files. An episode lies in one."""

    def __init__(self, root: Path, template: str) -> None:
        self._root, self._template, self._number = root, template, 0
        self._writer: Any = None
        self._waiting: list[Any] = []
        self._waiting_bytes = self._bytes = 0

    def next_episode(self, prefix: str) -> dict[str, int]:
        """Returns its columns that say where it is."""
        if self._bytes > _DATA_FILE_MB << 20:
            self.flush()
            self.close()
            self._number, self._bytes = self._number + 1, 0
        return {f"{prefix}/{name}": value for name, value in place_of(self._number).items()}

    def add(self, table: Any) -> None:
        self._waiting.append(table)
        self._waiting_bytes, self._bytes = self._waiting_bytes + table.nbytes, self._bytes + table.nbytes
        if self._waiting_bytes > _GROUP_BYTES or len(self._waiting) >= 256:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        if self._writer is None:
            path = self._root / self._template.format(**place_of(self._number))
            path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = parquet().ParquetWriter(path, self._waiting[0].schema)
        self._writer.write_table(arrow().concat_tables(self._waiting))
        self._waiting, self._waiting_bytes = [], 0

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()


class _Writer:
    def __init__(
        self,
        excerpt: Excerpt,
        root: Path,
        columns: list[features.Column],
        fps: float,
        task: str | None,
        stack: ExitStack,
    ) -> None:
        self._excerpt, self._fps, self._task, self._untasked = excerpt, fps, task, 0
        self._columns = {column.key: column for column in columns}
        self._data, self._episodes = (
            stack.enter_context(closing(_Files(root, path))) for path in (_DATA_PATH, _EPISODES_PATH)
        )
        self._videos = {
            column.key: stack.enter_context(closing(Videos(root, column.key, column.camera, fps)))
            for column in columns
            if column.camera and column.dtype == "video"
        }
        self._metadata = features.hub_metadata(columns)
        # A frame is found by its timestamp. Without videos, an import's own can stay.
        has_times = features.has_counters(excerpt) and "timestamp" in excerpt.fields
        self._keeps_times = has_times and not self._videos and fps == excerpt.lerobot_info.get("fps")
        self.tasks = {text: k for k, text in enumerate(dict.fromkeys(excerpt.lerobot_info.get("tasks", ())))}
        self.totals = self._tallies()

    def _tallies(self) -> dict[str, Tally]:
        return {key: Tally() for key, own in self._columns.items() if own.dtype not in ("string", "language")}

    def write_episodes(self) -> None:
        pa, excerpt, first = arrow(), self._excerpt, 0
        attrs = dict(_attr_columns([episode.attrs for episode in excerpt.episodes]))
        for number, episode in enumerate(excerpt.episodes):
            tasks, tallies, stop = self._tasks_of(episode), self._tallies(), first + len(episode)
            record = {"episode_index": number, "tasks": list(dict.fromkeys(tasks)), "length": len(episode)}
            record |= self._data.next_episode("data") | {
                "dataset_from_index": first,
                "dataset_to_index": stop,
            }
            steps = np.arange(len(episode), dtype=np.int64)
            counters = {
                "timestamp": (steps / self._fps).astype(np.float32),
                "frame_index": steps,
                "episode_index": np.full(len(steps), number, np.int64),
                "index": first + steps,
                "task_index": np.array(
                    [self.tasks.setdefault(text, len(self.tasks)) for text in tasks], np.int64
                ),
            }
            if self._keeps_times and episode.complete:
                times = read_flat(excerpt.buf, episode.ids, ["timestamp"])["timestamp"]
                counters["timestamp"] = times.astype(np.float32).reshape(-1)
            self._write_rows(episode.ids, counters, tallies)
            for videos in self._videos.values():
                record |= videos.add(episode.ids)
                excerpt.advance(len(episode))
            self._tally_pictures(episode.ids, tallies)
            for key, own in self.stats(tallies, len(episode)).items():
                record |= {f"stats/{key}/{name}": value for name, value in own.items()}
            record |= self._episodes.next_episode("meta/episodes")
            own_attrs = {name: column[number : number + 1] for name, column in attrs.items()}
            self._episodes.add(pa.table({name: [value] for name, value in record.items()} | own_attrs))
            first = stop
        self._data.flush()
        self._episodes.flush()
        for key, videos in self._videos.items():
            self._columns[key].about["info"] = videos.finish()
        if self._untasked:
            warn(
                f"The task of {count(self._untasked, 'episode')} is empty, for lack of the attr 'task'. "
                "Give one with task (--task)."
            )

    def _tasks_of(self, episode: Episode) -> list[str]:
        """For each row."""
        found = (episode.attrs.get(name) for name in _TASK_ATTRS)
        text = next((str(own) for own in found if own is not None), None)
        if features.has_task_field(self._excerpt):
            blocks = self._excerpt.by_episode("task", episode)
            texts = [own for block in blocks for own in check_text("task", block)]
            if text is None or text in texts or not episode.complete:  # Else it has been annotated anew.
                return texts
        self._untasked += text is None and self._task is None
        return [self._task or "" if text is None else text] * len(episode)

    def _write_rows(
        self, ids: NDArray[np.int64], counters: Mapping[str, Any], tallies: dict[str, Tally]
    ) -> None:
        excerpt, start = self._excerpt, 0
        columns = [column for column in self._columns.values() if column.key not in self._videos]
        names = [column.name for column in columns if column.name]
        plain = [column.name for column in columns if column.name and not column.camera]
        for block in excerpt.blocks_of(ids, names):
            rows, arrays = read_flat(excerpt.buf, block, plain) if plain else {}, {}
            for column in columns:
                if column.camera:
                    values = _files(column.camera, block)
                else:
                    values = rows[column.name] if column.name else counters[column.key][start:][: len(block)]
                    if column.key in tallies:
                        self._tally(column.key, np.reshape(values, (-1, column.about["shape"][-1])), tallies)
                arrays[column.key] = column.array(values)
            self._data.add(arrow().table(arrays, metadata=self._metadata))
            start += len(block)
            excerpt.advance(len(block) * len(names))

    def _tally(self, key: str, block: NDArray[Any], tallies: dict[str, Tally]) -> None:
        tallies[key].add(block)
        self.totals[key].add(block)

    def _tally_pictures(self, ids: NDArray[np.int64], tallies: dict[str, Tally]) -> None:
        """From some pixels of some frames, as LeRobot does."""
        apart = min(len(self._excerpt.ids) // _PICTURES_FOR_STATS + 1, _MOST_PICTURES_APART)
        for key, column in self._columns.items():
            if camera := column.camera:
                step, channels = max(max(camera.size[:2]) // _SIDE_FOR_STATS, 1), column.about["shape"][2]
                for pixels in camera.pixels(ids[::apart]):
                    some = pixels[::step, ::step].reshape(-1, camera.size.channels)
                    self._tally(key, np.broadcast_to(some, (len(some), channels)).copy(), tallies)

    def stats(self, tallies: dict[str, Tally], rows: int) -> dict[str, dict[str, Any]]:
        found = {}
        for key, tally in tallies.items():
            camera = self._columns[key].camera
            scale = 255 if camera and camera.field.dtype == np.uint8 else 1
            found[key] = tally.stats(rows, (-1, 1, 1) if camera else (-1,), scale)
        return found


def _files(camera: Camera, ids: NDArray[np.int64]) -> list[bytes]:
    """JPEG files as they are stored, and the rest without loss."""
    if camera.field.compress == "jpeg":
        frames = list(camera.frames(ids))
        if all(jpeg.size_of(frame) == camera.size for frame in frames):  # A grey one may be among colour.
            return list(map(jpeg.file_of, frames))
    files: list[Any] = list(camera.pixels(ids))

    def encode(k: int) -> None:
        files[k] = stills.encoded(files[k])

    run_all([partial(encode, k) for k in range(len(files))], len(files) * files[0].size)
    return files


def _attr_columns(each: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    pa, left_out = arrow(), []
    for name in dict.fromkeys(name for attrs in each for name in attrs if name != "task"):
        values = [own.item() if isinstance(own := attrs.get(name), np.generic) else own for attrs in each]
        if not is_lerobots(name) and not name.startswith(JSON_ATTR) and (plain := _plain(values)) is not None:
            yield name, plain
            continue
        texts = [None if value is None else as_json(value) for value in values]
        if texts.count(None) > sum(value is None for value in values):
            left_out.append(name)
        else:
            yield JSON_ATTR + name, pa.array(texts, pa.string())
    if left_out:
        warn(f"Left out the attrs {', '.join(map(repr, left_out))}: neither a column nor JSON can hold them.")


def _plain(values: Iterable[Any]) -> Any:
    kinds = {type(value) for value in values if value is not None}
    try:
        return arrow().array(values) if len(kinds) == 1 and kinds <= {bool, int, float, str, bytes} else None
    except (OverflowError, UnicodeError):
        return None


EXPORTER = Exporter("lerobot", lambda dest: False, _write, is_folder=True)
