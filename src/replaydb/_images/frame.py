"""One picture as it is stored, and what a codec must offer."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from replaydb.errors import CorruptionError

Pixels = NDArray[np.uint8]  # [height, width, 1 or 3]
Job = Callable[[], None]
RAW = "raw"  # Pixels that are still to be encoded.


class Size(NamedTuple):
    height: int
    width: int
    channels: int


class Frame(Struct, array_like=True, gc=False):
    """
    Attributes:
        identity: A checksum of what it was made from. Frames are compared by this, however they were encoded.
        key: The frame that it cannot be decoded without, which needs no other.
    """

    codec: str
    identity: bytes
    payload: bytes
    key: "Frame | None" = None


def frame_of(codec: str, payload: bytes) -> Frame:
    return Frame(codec, xxh3_64_digest(payload), payload)


class Wanted(NamedTuple):
    """A frame, and the arrays to fill with it. They have one shape, to which it is scaled."""

    frame: Frame
    targets: list[Pixels]


class Encoder(Protocol):
    def jobs(self, frames: Sequence[tuple[Hashable, Frame]]) -> Iterable[Job]:
        """They encode these raw frames in place, and may run at once. Each frame comes with its stream."""


class Codec(Protocol):
    """A module of this package."""

    DEFAULT_QUALITY: int
    LONGEST_SIDE: int

    def size_of(self, frame: Frame) -> Size: ...
    def encoder(self, size: Size, quality: int) -> Encoder: ...
    def decoding_jobs(self, wanted: Sequence[Wanted], size: Size) -> Iterable[Job]: ...


def damaged(cause: object) -> CorruptionError:
    return CorruptionError(f"a camera frame is damaged, and cannot be decoded: {cause}")
