"""Converts and scales pictures with FFmpeg's swscale."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from replaydb._extras import require
from replaydb._images.frame import Pixels

_KEPT_KINDS = 64
_idle: dict[tuple[Any, ...], list[Any]] = {}  # Setting a scaler up costs more than using it.


@cache
def av() -> Any:
    return require("av", "video")


@cache
def _one_thread() -> dict[str, int]:
    """Newer PyAV would start threads of its own for each scaler."""
    try:
        av().VideoFrame(2, 2, "gray").reformat(threads=1)
    except TypeError:
        return {}
    return {"threads": 1}


@cache
def _with_full_colour() -> Any:
    """Or shrinking RGB would halve its colours' resolution first. Older PyAV cannot say so."""
    flags = av().video.reformatter.Interpolation
    return flags.BILINEAR | flags.FULL_CHR_H_INP if hasattr(flags, "FULL_CHR_H_INP") else "BILINEAR"


@contextmanager
def borrowed(idle: dict[Any, list[Any]], kind: Any, make: Any) -> Iterator[Any]:
    """An object for one thread at a time. One that has met an error is not used again."""
    try:
        thing = idle[kind].pop()
    except LookupError:
        thing = make()
    yield thing
    if len(idle) > _KEPT_KINDS:
        idle.clear()
    idle.setdefault(kind, []).append(thing)


def reformatted(picture: Any, format: str, height: int, width: int) -> Any:
    """Of PyAV's frames. Shrinking averages over the pixels that it covers."""
    kind = picture.format.name, picture.height, picture.width, format, height, width
    method = _with_full_colour() if picture.format.name == format == "rgb24" else "BILINEAR"
    with borrowed(_idle, kind, av().video.reformatter.VideoReformatter) as scaler:
        return scaler.reformat(picture, width, height, format, interpolation=method, **_one_thread())


def picture_of(pixels: Pixels) -> Any:
    picture = av().VideoFrame(pixels.shape[1], pixels.shape[0], "rgb24" if pixels.shape[2] == 3 else "gray")
    plane_of(picture, 0, pixels.shape[2])[:] = pixels
    return picture


def plane_of(picture: Any, index: int = 0, channels: int = 1) -> Pixels:
    """A view."""
    plane = picture.planes[index]
    shape, strides = (plane.height, plane.width, channels), (plane.line_size, channels, 1)
    return np.ndarray(shape, np.uint8, plane, strides=strides)


def draw(picture: Any, target: Pixels) -> None:
    height, width, channels = target.shape
    copy(
        plane_of(reformatted(picture, "rgb24" if channels == 3 else "gray", height, width), 0, channels),
        target,
    )


def copy(pixels: Pixels, target: Pixels) -> None:
    """Scales them, if the target has another size."""
    if pixels.shape != target.shape:
        draw(picture_of(pixels), target)
    elif pixels.strides[1:] == target.strides[1:]:
        target[:] = pixels
    else:  # NumPy would loop over three values at a time.
        for channel in range(pixels.shape[2]):
            target[..., channel] = pixels[..., channel]
