"""A frame as video packets, through FFmpeg. There is no container, and so no seeking.

A frame's payload is its number in its group of pictures, and the packets that it adds to those of its key.
A key's payload also says how to decode the group. What is recorded here is H.264 in groups of two. What is
imported keeps its packets, all in the group's key.
"""

import struct
from collections.abc import Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from replaydb._images import scaling
from replaydb._images.frame import Frame, Job, Pixels, Size, Wanted, damaged, frame_of
from replaydb._images.scaling import av

DEFAULT_QUALITY = 80
LONGEST_SIDE = 16_000

# A store has the position in this list, so it only grows.
FORMATS = ("h264", "hevc", "av1", "vp9", "mpeg4")
_DECODERS = {"av1": "libdav1d"}  # FFmpeg's own needs a GPU.

_NUMBER = struct.Struct("<I")
_GROUP = struct.Struct("<BBHHI")  # Format, channels, height, width, and the size of the extradata.
_OPEN_ENCODER_BYTES = 512 << 20
_IDLE_FRAMES = 1 << 14  # After this many of other streams, one gives up its encoder.
_idle_decoders: dict[tuple[Any, ...], list[Any]] = {}


class Group(NamedTuple):
    """What it takes to decode a frame. One that is grey has its values, unscaled, as its luma."""

    format: str
    size: Size
    extradata: bytes
    packets: list[bytes]


def _with_sizes(packets: Iterable[bytes]) -> bytes:
    return b"".join(part for packet in packets for part in (_NUMBER.pack(len(packet)), packet))


def _key_payload(group: Group) -> bytes:
    height, width, channels = group.size
    header = _GROUP.pack(FORMATS.index(group.format), channels, height, width, len(group.extradata))
    return _NUMBER.pack(0) + header + group.extradata + _with_sizes(group.packets)


def frames_of_group(
    format: str, extradata: bytes | None, packets: Sequence[bytes], count: int, shape: Sequence[int]
) -> list[Frame]:
    """In display order, for the packets of a closed group of pictures in decoding order."""
    key = frame_of("video", _key_payload(Group(format, Size(*shape), extradata or b"", list(packets))))
    numbers = map(_NUMBER.pack, range(1, count))
    return [key, *(Frame("video", xxh3_64_digest(key.identity + n), n, key) for n in numbers)][:count]


def _packets(payload: bytes, at: int) -> Iterator[bytes]:
    while at < len(payload):
        start = at + _NUMBER.size
        at = start + int.from_bytes(payload[at:start], "little")
        if not start < at <= len(payload):
            raise damaged("a packet is empty, or cut short")
        yield payload[start:at]


def _header(frame: Frame) -> tuple[str, Size, int]:
    try:
        format, channels, height, width, extra = _GROUP.unpack_from(
            (frame.key or frame).payload, _NUMBER.size
        )
        return FORMATS[format], Size(height, width, channels), extra
    except (struct.error, IndexError):
        raise damaged("its key has no header") from None


def size_of(frame: Frame) -> Size:
    return _header(frame)[1]


def number_of(frame: Frame) -> int:
    """In its group, in display order."""
    return int.from_bytes(frame.payload[: _NUMBER.size], "little")


def group_of(frame: Frame) -> Group:
    (format, size, extra), payload = _header(frame), (frame.key or frame).payload
    start = _NUMBER.size + _GROUP.size
    packets = [
        *_packets(payload, start + extra),
        *(_packets(frame.payload, _NUMBER.size) if frame.key else ()),
    ]
    return Group(format, size, payload[start : start + extra], packets)


class _Open(NamedTuple):
    encoder: Any
    key: Frame
    since: int


class _Encoder:
    """A stream holds an encoder from a key until its next frame. Streams beyond a limit get only keys."""

    def __init__(self, size: Size, quality: int) -> None:
        self._size, self._quantizer = size, min(round(60 - 0.4 * quality), 51)
        self._open: dict[Hashable, _Open] = {}
        self._free: list[Any] = []
        self._most_open = max(_OPEN_ENCODER_BYTES // (32 * size.height * size.width + (1 << 20)), 1)
        self._count = 0

    def jobs(self, frames: Sequence[tuple[Hashable, Frame]]) -> Iterable[Job]:
        def encode_all() -> None:
            for stream, frame in frames:
                self._encode(stream, frame)

        return [encode_all]

    def _encode(self, stream: Hashable, frame: Frame) -> None:
        picture = self._picture(np.frombuffer(frame.payload, np.uint8).reshape(self._size))
        self._count = picture.pts = self._count + 1
        if opened := self._open.pop(stream, None):
            picture.pict_type, encoder = av().video.frame.PictureType.P, opened.encoder
        else:
            picture.pict_type, encoder = av().video.frame.PictureType.I, self._take()
        [packet] = encoder.encode(picture)
        if opened and not packet.is_keyframe:
            frame.payload, frame.key = _NUMBER.pack(1) + _with_sizes([bytes(packet)]), opened.key
        else:
            frame.payload = _key_payload(Group("h264", self._size, b"", [_without_comment(bytes(packet))]))
        frame.codec = "video"
        if not opened and self._has_room():
            self._open[stream] = _Open(encoder, frame, self._count)
        else:
            self._free.append(encoder)

    def _has_room(self) -> bool:
        if len(self._open) < self._most_open:
            return True
        stream, oldest = next(iter(self._open.copy().items()), (None, None))
        return bool(oldest and self._count - oldest.since > _IDLE_FRAMES and self._open.pop(stream, None))

    def _picture(self, pixels: Pixels) -> Any:
        height, width, channels = self._size
        if height % 2 or width % 2:  # Colours are kept for pairs of rows and columns.
            pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        if channels == 3:
            return scaling.reformatted(scaling.picture_of(pixels), "yuv420p", *pixels.shape[:2])
        picture = av().VideoFrame(pixels.shape[1], pixels.shape[0], "yuv420p")
        scaling.plane_of(picture)[:] = pixels
        scaling.plane_of(picture, 1)[:] = scaling.plane_of(picture, 2)[:] = 128
        return picture

    def _take(self) -> Any:
        try:
            return self._free.pop()
        except IndexError:
            pass
        if "libx264" not in av().codecs_available:
            raise ImportError(
                'compress="video" needs x264, which this build of PyAV lacks. Its wheels have it: '
                "pip install --force-reinstall --only-binary av av"
            )
        encoder = av().CodecContext.create("libx264", "w")
        encoder.height, encoder.width = (side + side % 2 for side in self._size[:2])
        encoder.pix_fmt, encoder.time_base, encoder.framerate = "yuv420p", Fraction(1, 30), 30
        encoder.thread_count = 1  # More would make the result depend on the machine.
        # Each frame gives its packet at once. A key serves two frames, so it gets twice the precision.
        encoder.options = {
            "preset": "veryfast",
            "tune": "fastdecode,zerolatency",
            "qp": str(self._quantizer),
            "forced-idr": "1",
            "x264-params": "keyint=infinite:scenecut=0:psy=0:ipratio=2",
        }
        return encoder


encoder = _Encoder


def _without_comment(packet: bytes) -> bytes:
    """An encoder's first packet has 600 bytes of text about its settings."""
    start = packet.find(b"\0\0\1\6")
    return packet if start < 0 else packet[:start] + packet[packet.index(b"\0\0\1", start + 3) :]


def decoding_jobs(wanted: Sequence[Wanted], size: Size) -> Iterable[Job]:
    """Frames of one group are decoded in one pass."""
    passes: dict[int, dict[bytes, list[Wanted]]] = {}
    for each in wanted:
        own_packets = each.frame.payload[_NUMBER.size :] if each.frame.key else b""
        passes.setdefault(id(each.frame.key or each.frame), {}).setdefault(own_packets, []).append(each)
    for by_packets in passes.values():
        if len(by_packets) > 1:
            along = by_packets.pop(b"", [])
            next(iter(by_packets.values())).extend(along)
        for together in by_packets.values():
            yield partial(_decode, together, size)


def _decode(wanted: list[Wanted], size: Size) -> None:
    group, waiting = group_of(wanted[0].frame), dict[int, list[Pixels]]()
    if group.size != size:
        raise damaged(f"it has the shape {tuple(group.size)}, and not {tuple(size)}")
    for frame, targets in wanted:
        waiting.setdefault(number_of(frame), []).extend(targets)
    try:
        with scaling.borrowed(_idle_decoders, group[:3], partial(_new_decoder, group)) as decoder:
            for number, picture in enumerate(_pictures(decoder, group.packets)):
                if targets := waiting.pop(number, []):
                    _show(picture, size, targets)
                if not waiting:
                    break
            decoder.flush_buffers()
    except MemoryError:
        raise
    except av().FFmpegError as error:
        raise damaged(error) from None
    if waiting:
        raise damaged("its packets hold too few pictures")


def display_order(group: Group) -> list[int]:
    """Decodes it all, and gives the place of each picture's packet."""
    order = []
    try:
        with scaling.borrowed(_idle_decoders, group[:3], partial(_new_decoder, group)) as decoder:
            for picture in _pictures(decoder, group.packets):
                _check(picture, group.size)
                order.append(picture.pts)
            decoder.flush_buffers()
    except av().FFmpegError as error:
        raise damaged(error) from None
    return order


def _new_decoder(group: Group) -> Any:
    decoder = av().CodecContext.create(_DECODERS.get(group.format, group.format), "r")
    decoder.thread_count, decoder.extradata = 1, group.extradata or None
    most_pixels = (group.size.height + 256) * (group.size.width + 256)
    decoder.options = {"err_detect": "explode", "max_pixels": str(most_pixels)}
    return decoder


def _pictures(decoder: Any, packets: list[bytes]) -> Iterator[Any]:
    for place, data in enumerate(packets):
        packet = av().Packet(len(data))  # With the padding that decoders read into.
        packet.update(data)
        packet.pts = place
        yield from decoder.decode(packet)
    yield from decoder.decode(None)


def _check(picture: Any, size: Size) -> None:
    spare = picture.height - size.height, picture.width - size.width
    if picture.is_corrupt or not 0 <= min(spare) <= max(spare) <= 1:
        raise damaged("its picture has errors, or another size")


def _show(picture: Any, size: Size, targets: list[Pixels]) -> None:
    _check(picture, size)
    height, width, channels = size
    first, *others = targets
    if channels == 1:
        scaling.copy(scaling.plane_of(picture)[:height, :width], first)
    elif (picture.height, picture.width) == (height, width):
        scaling.draw(picture, first)
    else:
        padded = scaling.reformatted(picture, "rgb24", picture.height, picture.width)
        scaling.copy(scaling.plane_of(padded, 0, 3)[:height, :width], first)
    for target in others:
        scaling.copy(first, target)
