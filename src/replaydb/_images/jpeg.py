"""A frame as a JPEG file, through libjpeg-turbo."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from replaydb._extras import require
from replaydb._images import scaling
from replaydb._images.frame import Frame, Job, Size, Wanted, damaged, frame_of

DEFAULT_QUALITY = 90
LONGEST_SIDE = 65_500

_START = b"\xff\xd8"
_REVERSED = _START + b"\xff\xfe\x00\x0ereplaydb:BGR"  # A comment, which other decoders pass over.


@cache
def _library() -> Any:
    return require("simplejpeg", "video")


def frame_of_file(file: bytes) -> Frame:
    """Raises `ValueError` unless the whole of it can be decoded."""
    if not file.startswith(b"\xff\xd8"):
        raise ValueError(f"it is not a JPEG file: it begins with {file[:8]!r}")
    frame = frame_of("jpeg", file)
    try:
        _library().decode_jpeg(file, min_height=1, min_width=1)  # At an eighth of its size.
    except ValueError as error:
        # Webcams leave stray bytes between markers, which do no harm.
        if "extraneous bytes" not in str(error) or not file.rstrip(b"\0").endswith(b"\xff\xd9"):
            raise
    return frame


def with_colours_reversed(file: bytes) -> bytes:
    """Marks a file that was made with red and blue swapped, as OpenCV makes one of an RGB array."""
    return _REVERSED + file[2:] if file.startswith(_START) else file


def file_of(frame: Frame) -> bytes:
    if not frame.payload.startswith(_REVERSED):
        return frame.payload
    return bytes(_library().encode_jpeg(_library().decode_jpeg(frame.payload, "BGR", strict=False), 95))


def size_of(frame: Frame) -> Size:
    try:
        height, width, colours, _ = _library().decode_jpeg_header(frame.payload, strict=False)
    except (ValueError, KeyError) as error:
        raise damaged(error) from None
    return Size(height, width, 1 if colours == "Gray" else 3)


class _Encoder:
    def __init__(self, size: Size, quality: int) -> None:
        self._size, self._quality = size, quality

    def jobs(self, frames: Sequence[tuple[Hashable, Frame]]) -> Iterable[Job]:
        return [partial(self._encode, frame) for _, frame in frames]

    def _encode(self, frame: Frame) -> None:
        pixels = np.frombuffer(frame.payload, np.uint8).reshape(self._size)
        colours, sampling = ("RGB", "420") if self._size.channels == 3 else ("GRAY", "Gray")
        frame.payload, frame.codec = _library().encode_jpeg(pixels, self._quality, colours, sampling), "jpeg"


encoder = _Encoder


def decoding_jobs(wanted: Sequence[Wanted], size: Size) -> Iterable[Job]:
    return [partial(_decode, each, size) for each in wanted]


def _decode(wanted: Wanted, size: Size) -> None:
    if (found := size_of(wanted.frame))[:2] != size[:2]:
        raise damaged(f"it is {found.height} by {found.width}, and not {size.height} by {size.width}")
    first, *others = wanted.targets
    # The decoder itself can halve a picture up to three times, which spares it most of its work.
    spare = min(size.height // first.shape[0], size.width // first.shape[1], 8)
    factor = 1 << max(spare, 1).bit_length() - 1
    colours = "BGR" if wanted.frame.payload.startswith(_REVERSED) else "RGB"
    in_place = first.shape == size and first.flags.c_contiguous
    try:
        pixels = _library().decode_jpeg(
            wanted.frame.payload,
            colours if size.channels == 3 else "GRAY",
            min_height=-(-size.height // factor) * (factor > 1),
            min_width=-(-size.width // factor) * (factor > 1),
            buffer=first.reshape(-1) if in_place else None,
            strict=False,
        )
    except ValueError as error:
        raise damaged(error) from None
    if not in_place:
        scaling.copy(pixels, first)
    for target in others:
        scaling.copy(first, target)
