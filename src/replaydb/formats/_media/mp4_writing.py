"""Writes MP4 files, from frames as they are stored, or from pixels."""

import io
import itertools
import struct
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from replaydb._images import scaling, video
from replaydb._images.frame import Frame, Pixels, Size
from replaydb._images.scaling import av
from replaydb.formats._media.packets import packet_of
from replaydb.formats._media.repeats import lengthened

_IVF_CODES = {"h264": b"H264", "av1": b"AV01", "vp9": b"VP90", "mpeg4": b"FMP4"}
_QUALITY = "17"  # x264's crf, at which a loss is hard to see.


class Track(NamedTuple):
    """What all packets of a file share. `delay` is the most frames by which one is shown before its turn."""

    format: str
    size: Size
    extradata: bytes = b""
    delay: int = 0


class Packet(NamedTuple):
    data: bytes
    shown: int  # Its picture's place among those that are written together.
    is_key: bool


class Mp4Writer:
    """`count` and `bytes` tell what it has taken so far."""

    def __init__(self, path: Path, track: Track, fps: float) -> None:
        self._tick, self._delay = 1 / Fraction(fps).limit_denominator(1001), track.delay
        self.count = self.bytes = 0
        self._box = av().open(str(path.absolute()), "w", format="mp4", options={"movflags": "faststart"})
        with _empty_video(track.format) as template:
            self._stream = self._box.add_stream_from_template(template.streams.video[0], opaque=True)
        context = self._stream.codec_context
        context.height, context.width, context.extradata = *track.size[:2], track.extradata or None
        if track.format == "vp9":  # It has no extradata, so the file's header is made from this.
            context.pix_fmt = "yuv420p"
        self._stream.time_base = self._tick

    def add(self, packets: Iterable[Packet]) -> None:
        first = self.count
        for data, shown, is_key in packets:
            packet = packet_of(data)
            packet.stream, packet.time_base, packet.duration = self._stream, self._tick, 1
            packet.pts, packet.dts, packet.is_keyframe = first + shown, self.count - self._delay, is_key
            self._box.mux(packet)
            self.count, self.bytes = self.count + 1, self.bytes + len(data)

    def close(self) -> None:
        self._box.close()


def _empty_video(format: str) -> Any:
    """PyAV makes a stream that has no encoder only as a copy of another."""
    if format not in _IVF_CODES:
        return av().open(io.BytesIO(), format=format)
    header = struct.pack("<4sHH4sHHIIII", b"DKIF", 0, 32, _IVF_CODES[format], 16, 16, 1, 1, 0, 0)
    return av().open(io.BytesIO(header), format="ivf")


def pixel_format(size: Size) -> str:
    """The usual one keeps colours for pairs of rows and columns."""
    return "yuv444p" if size.height % 2 or size.width % 2 else "yuv420p"


def encoded(pictures: Iterable[Pixels], size: Size, fps: float, group: int) -> Iterator[Packet]:
    """As H.264, for a `Track("h264", size)`, with a key every `group` frames."""
    encoder = av().CodecContext.create("libx264", "w")
    encoder.height, encoder.width, encoder.pix_fmt = *size[:2], pixel_format(size)
    encoder.time_base, encoder.thread_count = 1 / Fraction(fps).limit_denominator(1001), 0
    encoder.thread_type = "FRAME"
    encoder.options = {"preset": "veryfast", "crf": _QUALITY, "g": str(group), "bf": "0"}

    def packets() -> Iterator[Any]:
        for number, pixels in enumerate(pictures):
            picture = scaling.reformatted(scaling.picture_of(pixels), encoder.pix_fmt, *size[:2])
            picture.pts = number
            yield from encoder.encode(picture)
        yield from encoder.encode(None)

    return (Packet(bytes(packet), packet.pts, packet.is_keyframe) for packet in packets())


class _Stretch(NamedTuple):
    """The frames `start` to `stop` of a group."""

    group: video.Group
    start: int
    stop: int


class _Broken(Exception):
    """The frames are no unbroken part of one video."""


def _stretches(frames: Iterable[Frame]) -> Iterator[_Stretch]:
    last, start, repeats = None, 0, 0
    for frame in frames:
        number = video.number_of(frame)
        if last is not None:
            step = number - video.number_of(last)
            is_along = (frame.key or frame).payload == (last.key or last).payload
            is_repeat = is_along and frame.key is not None and frame.payload == last.payload
            if is_repeat or (is_along and step == 1 and not repeats):
                last, repeats = frame, repeats + is_repeat
                continue
            yield _stretch(last, start, repeats)
        last, start, repeats = frame, number, 0
    if last is not None:
        yield _stretch(last, start, repeats)


def _stretch(last: Frame, start: int, repeats: int) -> _Stretch:
    group = lengthened(video.group_of(last), repeats) if repeats else video.group_of(last)
    if group is None:
        raise _Broken
    return _Stretch(group, start, video.number_of(last) + 1 + repeats)


def _shown(group: video.Group) -> list[int]:
    """For each packet, its picture's place."""
    places = list(range(len(group.packets)))
    if len(places) <= 2 or group.format in ("av1", "vp9"):  # Theirs come in order.
        return places
    if sorted(order := video.display_order(group)) != places:
        raise _Broken
    return sorted(places, key=order.__getitem__)


def stored(frames: Iterable[Frame]) -> Iterator[Packet]:
    """The whole groups of frames for which `track_of` has an answer."""
    first, is_key_written = 0, False
    for stretch, after in itertools.pairwise(itertools.chain(_stretches(frames), [None])):
        assert stretch is not None
        packets, shown = stretch.group.packets, _shown(stretch.group)
        last, spare = shown.index(len(shown) - 1), len(shown) - stretch.stop
        is_open = after is not None and spare == 1 and packets[last] == after.group.packets[0]
        if after and (after.start or (spare and not is_open) or after.group[:3] != stretch.group[:3]):
            raise _Broken
        for place in range(is_key_written, len(packets)):
            yield Packet(packets[place], first + shown[place], place == 0 or (is_open and place == last))
        first, is_key_written = first + stretch.stop, is_open


def track_of(frames: Iterable[Frame]) -> tuple[Track, int] | None:
    """For a file that holds these frames as they are, with the place of the first; None if none can."""
    first = next(frames := iter(frames))
    format, size, extradata, _ = video.group_of(first)
    if size.channels != 3 or pixel_format(size) != "yuv420p":  # Those are recorded unscaled, or padded.
        return None
    try:
        delay = max(turn - own.shown for turn, own in enumerate(stored(itertools.chain([first], frames))))
    except _Broken:
        return None
    return Track(format, size, extradata, delay), video.number_of(first)
