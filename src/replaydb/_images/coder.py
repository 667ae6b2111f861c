"""Turns what users give for a lossy field into frames, and frames back into arrays."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from replaydb._images import jpeg, scaling
from replaydb._images.codecs import CODECS
from replaydb._images.frame import RAW, Frame, Job, Pixels, Size, Wanted, frame_of
from replaydb._images.geometry import Geometry
from replaydb._images.threads import run_all
from replaydb._values import as_rows, conform
from replaydb.errors import CorruptionError, SchemaError

Value = tuple[Frame, ...]  # One row's.

_FILES = (bytes, bytearray, memoryview)
_unpack = msgspec.msgpack.Decoder(Value).decode


def encoded_parts(value: Any) -> Sequence[Any] | None:
    """The files or frames that one row's value consists of; None if it is an array."""
    parts = value if isinstance(value, list | tuple) else [value]
    return parts if parts and all(isinstance(part, (*_FILES, Frame)) for part in parts) else None


def _as_frame(part: Any, name: str) -> Frame:
    try:
        return part if isinstance(part, Frame) else jpeg.frame_of_file(bytes(part))
    except ValueError as error:
        raise SchemaError(f"field {name!r} was given bytes that cannot be decoded: {error}") from None


def shape_of(parts: Sequence[Any], name: str, is_stacked: bool) -> tuple[int, ...]:
    """For a first row: channels last, and a stack first."""
    frame = _as_frame(parts[0], name)
    size = CODECS[frame.codec].size_of(frame)
    return (len(parts),) * is_stacked + size[: 3 if size.channels == 3 else 2]


class Coder(NamedTuple):
    """A lossy field's."""

    codec: str
    quality: int
    geometry: Geometry

    def convert(self, name: str, value: Any, many: bool) -> list[Value]:
        """Frames of this codec are kept as they are, and everything else becomes raw ones."""
        if many and not isinstance(value, list | tuple) and getattr(value, "dtype", None) != np.dtype(object):
            return self._raw(conform(value, name, self.geometry.shape, np.dtype(np.uint8), True))
        return [self._value(name, row) for row in (as_rows(value, name) if many else [value])]

    def _raw(self, values: Pixels) -> list[Value]:
        return [tuple(map(_raw_frame, row)) for row in self.geometry.pictures(values)]

    def _value(self, name: str, value: Any) -> Value:
        parts = encoded_parts(value)
        if parts is None:
            return self._raw(conform(value, name, self.geometry.shape, np.dtype(np.uint8))[np.newaxis])[0]
        if len(parts) != self.geometry.frames:
            raise SchemaError(
                f"field {name!r} has {self.geometry.frames} frame(s), but was given {len(parts)}"
            )
        return tuple(self._own(name, _as_frame(part, name)) for part in parts)

    def _own(self, name: str, frame: Frame) -> Frame:
        if frame.codec == RAW:  # Another process has converted it.
            return frame
        size, found = self.geometry.size, CODECS[frame.codec].size_of(frame)
        if found[:2] != size[:2] or found.channels > size.channels:
            raise SchemaError(
                f"field {name!r} has frames of shape {tuple(size)}, but was given {tuple(found)}"
            )
        if frame.codec == self.codec:
            return frame
        return _raw_frame(np.broadcast_to(pixels_of([frame]).reshape(found), size))

    @staticmethod
    def packed(values: list[Value]) -> list[bytes]:
        return list(map(msgspec.msgpack.encode, values))

    @staticmethod
    def unpacked(values: list[bytes]) -> list[Value]:
        return list(map(_unpack, values))


def _raw_frame(pixels: Pixels) -> Frame:
    if not pixels.flags.c_contiguous:
        source, pixels = pixels, np.empty(pixels.shape, np.uint8)
        scaling.copy(source, pixels)
    return frame_of(RAW, pixels.tobytes())


class Form(NamedTuple):
    """How a column of pictures is stored, and how it is to be read. None leaves its frames encoded."""

    stored: Geometry
    shown: Geometry | None


def finish_reading(forms: Sequence[Form], values: Sequence[Any], lead: tuple[int, ...]) -> list[Any]:
    """Decodes and scales a batch's columns together.

    Each has an array, or for each row its frames or None for padding. A frame that recurs is one object.
    """
    wanted: dict[tuple[str, Size], dict[tuple[int, Size], Wanted]] = {}
    results, jobs, pixels = [], list[Job](), 0
    for (stored, shown), own in zip(forms, values, strict=True):
        if shown is None:
            results.append(own)
            continue
        results.append(np.empty((*lead, *shown.shape), np.uint8))
        targets, size, shown_size = (
            shown.pictures(results[-1].reshape(-1, *shown.shape)),
            stored.size,
            shown.size,
        )
        pixels += len(targets) * stored.frames * size.height * size.width
        if isinstance(own, np.ndarray):
            sources = stored.pictures(own.reshape(-1, *stored.shape))
            jobs += [partial(scaling.copy, sources[at], targets[at]) for at in np.ndindex(sources.shape[:2])]
            continue
        for frames, row in zip(own, targets, strict=True):
            if frames is None:
                row[:] = 0
            for frame, target in zip(frames or (), row, strict=False):
                alike = wanted.setdefault((frame.codec, size), {})
                alike.setdefault((id(frame), shown_size), Wanted(frame, [])).targets.append(target)
    for (codec, size), alike in wanted.items():
        for shown_size in dict.fromkeys(own for _, own in alike):
            jobs += CODECS[codec].decoding_jobs(
                [w for (_, own), w in alike.items() if own == shown_size], size
            )
    run_all(jobs, pixels)
    return results


def pixels_of(values: Iterable[bytes | Frame]) -> Pixels:
    """`[n, height, width]` or, in colour, with three channels more. There must be at least one."""
    try:
        frames = [value if isinstance(value, Frame) else jpeg.frame_of_file(bytes(value)) for value in values]
    except ValueError as error:
        raise CorruptionError(f"a JPEG file cannot be decoded: {error}") from None
    size = CODECS[frames[0].codec].size_of(frames[0])
    geometry = Geometry(size, 1, None, (0, 1, 2))
    [pixels] = finish_reading([Form(geometry, geometry)], [[(frame,) for frame in frames]], (len(frames),))
    return np.asarray(pixels if size.channels == 3 else pixels[..., 0])
