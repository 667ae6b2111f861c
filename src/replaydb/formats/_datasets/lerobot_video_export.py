"""Writes one camera's episodes into the shared videos of a LeRobot dataset."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._platform.files import file_name
from replaydb._wording import count
from replaydb.formats._datasets.exported_steps import Camera
from replaydb.formats._excerpt import unfit
from replaydb.formats._media import mp4_writing
from replaydb.formats._media.mp4_reading import Mp4
from replaydb.formats._media.mp4_writing import Mp4Writer, Track
from replaydb.formats._source import warn

VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_A_CHUNK = 1000
VIDEO_FILE_MB = 200

_GROUP = 2  # As in LeRobot, so that any frame is quick to read.
_OPEN_FILES = 4


def place_of(number: int) -> dict[str, int]:
    return dict(zip(("chunk_index", "file_index"), divmod(number, FILES_A_CHUNK), strict=True))


class Videos:
    def __init__(self, root: Path, key: str, camera: Camera, fps: float) -> None:
        self._root, self._key, self._camera, self._fps = root, key, camera, fps
        self._open: dict[tuple[Track, bool], tuple[int, Mp4Writer]] = {}
        self._files = self._encoded_again = 0
        if file_name(key) != key:
            raise unfit(camera.name, f"its videos' folder cannot be named {key!r} on this system")
        try:
            (root / "videos" / key).mkdir(parents=True)
        except FileExistsError:
            raise unfit(camera.name, "this disk ignores case, and another camera has that name") from None

    def add(self, ids: NDArray[np.int64]) -> dict[str, Any]:
        """Returns the episode's columns that say where its frames are."""
        camera, fps = self._camera, self._fps
        kept = mp4_writing.track_of(camera.frames(ids)) if camera.field.compress == "video" else None
        track, skipped = kept or (Track("h264", camera.size._replace(channels=3)), 0)
        kind = track, kept is None
        if kind not in self._open:
            self._path(self._files).parent.mkdir(parents=True, exist_ok=True)
            self._open[kind] = self._files, Mp4Writer(self._path(self._files), track, fps)
            self._files += 1
        number, writer = self._open[kind]
        first = writer.count + skipped
        if kept:
            writer.add(mp4_writing.stored(camera.frames(ids)))
        else:
            writer.add(mp4_writing.encoded(camera.pixels(ids), track.size, fps, _GROUP))
            self._encoded_again += camera.field.compress == "video"
        # Such videos have keys that a decoder may not meet after another episode's frames.
        if track.delay or track.format == "hevc" or writer.bytes > VIDEO_FILE_MB << 20:
            self._open.pop(kind)[1].close()
        if len(self._open) > _OPEN_FILES:
            self._open.pop(next(iter(self._open)))[1].close()
        where = place_of(number) | {"from_timestamp": first / fps, "to_timestamp": (first + len(ids)) / fps}
        return {f"videos/{self._key}/{name}": value for name, value in where.items()}

    def _path(self, number: int) -> Path:
        return self._root / VIDEO_PATH.format(video_key=self._key, **place_of(number))

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][1].close()

    def finish(self) -> dict[str, Any]:
        """Returns the feature's `info`."""
        self.close()
        if self._encoded_again:
            warn(
                f"{self._camera.name!r} was encoded again in {count(self._encoded_again, 'episode')}, at a "
                "small loss: the frames are grey or of an odd size, or do not form an unbroken video."
            )
        first = Mp4(self._path(0))
        details = {"codec": first.codec, "pix_fmt": first.pixel_format, "fps": self._fps}
        info = {f"video.{name}": value for name, value in (first.size._asdict() | details).items()}
        return info | {"has_audio": False, "is_depth_map": False}
