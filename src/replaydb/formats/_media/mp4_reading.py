"""Finds the frames of an MP4 file by time, and gives them as they are encoded, or decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._images import video
from replaydb._images.frame import Frame, Size
from replaydb._images.scaling import av
from replaydb._images.threads import run_all
from replaydb.errors import CorruptionError
from replaydb.formats._source import FormatError

Ints = NDArray[np.int64]

_GROUP_BYTES = 256 << 20
# Their groups decode the same without the pictures that lean on the group before. H.264's need not.
_SEPARABLE = ("hevc", "mpeg4")


class Mp4:
    """A frame's number is its place in display order. Group `g` is the frames from `_starts[g]` on.

    Attributes:
        times: Each frame's, in seconds.
        unkept: Why the packets cannot be stored as they are, if so.
    """

    def __init__(self, path: Path) -> None:
        self.path, entries, changes = path, [], False
        with self._opened() as stream:
            context = stream.codec_context
            self.codec, self._extradata = context.codec.canonical_name, context.extradata or b""
            self.size, self._tick = Size(context.height, context.width, 3), stream.time_base
            self.pixel_format: str = context.pix_fmt or ""
            for packet in stream.container.demux(stream):
                if packet.size and packet.pts is not None and not packet.is_corrupt:
                    entries.append((packet.pts, packet.pos, packet.size, packet.is_keyframe))
                    # Older PyAV cannot tell; then a packet with other settings fails its check.
                    changes |= hasattr(packet, "has_sidedata") and packet.has_sidedata("new_extradata")
            self._lost = stream.frames - len(entries)
        if not entries or not all(self.size):
            raise FormatError(f"{path} is cut short or damaged: it holds no frame.")
        stamps, self._positions, self._sizes, keys = np.array(entries, np.int64).T
        self._packets = np.argsort(stamps, kind="stable")  # Each frame's place in decoding order.
        self._stamps = stamps[self._packets]
        self.times = self._stamps * float(self._tick)
        self._starts = np.union1d([0, len(entries)], np.flatnonzero(keys[self._packets]))
        self.unkept = "its settings change midway" if changes else self._obstacle()
        self._last: dict[int, list[Frame]] = {}

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        # Before version 19, PyAV refuses a file whose tags are not UTF-8.
        lenient = {"metadata_errors": "ignore"} if int(av().__version__.split(".")[0]) < 19 else {}
        try:
            # With the format named, FFmpeg never takes the file for a playlist of other places.
            with self.path.open("rb") as file, av().open(file, format="mp4", **lenient) as box:
                if not box.streams.video or box.streams.video[0].codec_context is None:
                    raise FormatError(f"{self.path} is cut short, or holds no video that FFmpeg can decode.")
                yield box.streams.video[0]
        except (av().FFmpegError, OSError) as error:
            cause = error.strerror or error
            raise FormatError(f"{self.path} is cut short or damaged, or is no MP4 video: {cause}.") from None

    def _obstacle(self) -> str | None:
        if self.codec not in video.FORMATS:
            return f"its codec is {self.codec}"
        firsts = self._starts[:-1]
        is_open = np.maximum.reduceat(self._packets, firsts)[:-1] > self._packets[firsts[1:]]
        if is_open.any() and self.codec not in _SEPARABLE:
            return "its groups of pictures are open"
        if np.add.reduceat(self._sizes[self._packets], firsts).max() > _GROUP_BYTES:
            return "its key frames are too far apart"
        return None

    @property
    def group_count(self) -> int:
        return len(self._starts) - 1

    def nearest(self, times: NDArray[np.float64]) -> Ints:
        return np.searchsorted((self.times[1:] + self.times[:-1]) / 2, times)

    def shortfall(self) -> str:
        """For a message about a frame that lies beyond the last."""
        if self._lost > 0:
            return f"{self.path} is truncated: it lacks {self._lost:,} of its frames"
        return f"{self.path} has fewer frames than there are rows: it ends at {self.times[-1]:.3f} s"

    def frames(self, numbers: Ints) -> list[Frame]:
        """Encoded. Each has been decoded once, so that none is found damaged only when it is drawn."""
        groups = (np.searchsorted(self._starts, numbers, "right") - 1).tolist()
        made = {group: self._last[group] for group in groups if group in self._last}
        new = sorted(set(groups) - made.keys())
        pixels = len(numbers) * self.size.height * self.size.width
        run_all([partial(self._make, group, made) for group in new], pixels)
        self._last = {group: made[group] for group in groups[-1:]}
        return [made[g][number - self._starts[g]] for g, number in zip(groups, numbers, strict=True)]

    def _make(self, group: int, made: dict[int, list[Frame]]) -> None:
        start, stop = self._starts[group : group + 2]
        shown = self._packets[start:stop].tolist()
        # In an open group the last pictures need the next key, which is then kept in both.
        following = [key for key in self._packets[stop : stop + 1].tolist() if key < max(shown)]
        places, packets = sorted(shown + following), []
        with self.path.open("rb") as file:
            for place in places:
                file.seek(self._positions[place])
                packets.append(file.read(self._sizes[place]))
        try:
            order = video.display_order(video.Group(self.codec, self.size, self._extradata, packets))
        except CorruptionError:
            order = []
        if [places[k] for k in order[: len(shown)]] != shown:
            raise self._damaged(start)
        made[group] = video.frames_of_group(self.codec, self._extradata, packets, len(shown), self.size)

    def _damaged(self, number: int) -> FormatError:
        return FormatError(
            f"{self.path} is damaged: the frames at {self.times[number]:.3f} s cannot be decoded."
        )

    def pictures(self, first: int) -> Iterator[tuple[int, Any]]:
        """PyAV's frames with their numbers, from `first` or a little earlier."""
        # A key further back, since a seek goes by decoding times, and a group may be open.
        group = max(int(np.searchsorted(self._starts, first, "right")) - 2, 0)
        with self._opened() as stream:
            stream.codec_context.options = {"err_detect": "explode"}
            if group:
                stream.container.seek(int(self._stamps[self._starts[group]]), stream=stream)
            for picture in stream.container.decode(stream):
                number = int(np.searchsorted(self._stamps, picture.pts or 0))
                if number >= first and (
                    picture.is_corrupt or (picture.height, picture.width) != self.size[:2]
                ):
                    raise self._damaged(first)
                yield number, picture


class Playhead:
    """Decodes a file's frames. Each call is quick if it goes on from the last."""

    def __init__(self, file: Mp4) -> None:
        self._file, self._number = file, -1
        self._pictures: Iterator[tuple[int, Any]] | None = None
        self._picture: Any = None

    def picture(self, wanted: int) -> Any:
        if self._pictures is None or wanted < self._number:
            self._pictures, self._number = self._file.pictures(wanted), -1
        while self._number < wanted:
            self._number, self._picture = next(self._pictures, (wanted + 1, None))
        if self._number != wanted:
            time = self._file.times[wanted]
            raise FormatError(f"{self._file.path} is damaged: the frame at {time:.3f} s cannot be decoded.")
        return self._picture
