"""Tells which fields are frames or point clouds, and turns their values into something to draw."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb.cli._report._values import Floats
from replaydb.schema import Field

_SHORTEST_SIDE = 16
_FEWEST_FIXED_POINTS = 32
_MOST_POINTS = 4000
_POINT_WIDTHS = range(3, 10)


def is_frames(field: Field) -> bool:
    shape = field.shape or ()
    if np.dtype(field.dtype).kind not in "biuf" or len(shape) < 2 or is_cloud(field):
        return False
    # A small matrix of floats is more often features than a picture.
    shortest = _SHORTEST_SIDE if field.dtype == np.uint8 else 2 * _SHORTEST_SIDE
    if field.stack_axis is not None and field.stack_size is None:
        shape = tuple(n for axis, n in enumerate(shape) if axis != field.stack_axis % len(shape))
    sides = [n is None or n >= shortest for n in shape]
    if len(shape) == 2:
        return all(sides) and None not in shape
    return len(shape) > 2 and sides[-2] and (sides[-1] or sides[-3])


def is_cloud(field: Field) -> bool:
    shape = field.shape or ()
    if np.dtype(field.dtype).kind != "f" or len(shape) != 2 or field.stack_axis is not None:
        return False
    many = [n is None or n >= _FEWEST_FIXED_POINTS for n in shape]
    return (many[0] and shape[1] in _POINT_WIDTHS) or (many[1] and shape[0] in (3, 6))


def newest_frame(value: NDArray[Any], field: Field) -> NDArray[Any]:
    """The last frame of a stack, as (height, width) or (height, width, 3)."""
    if not value.size:
        return np.zeros((1, 1), value.dtype)
    if field.stack_axis is not None:
        if field.stack_size is None:
            value = np.take(value, -1, axis=field.stack_axis)
        else:
            value = np.split(value, field.stack_size, axis=field.stack_axis)[-1]
    while value.ndim > 3:
        value = value[-1]
    if value.ndim == 2:
        return value
    if value.shape[0] < value.shape[2]:
        value = np.moveaxis(value, 0, -1)
    channels = value.shape[-1]
    if channels % 3 == 0:
        return value[..., -3:]
    if channels == 4 and (value[..., 3] == 255).all():
        return value[..., :3]
    return value[..., -1]


def to_bytes(frames: list[NDArray[Any]]) -> list[NDArray[np.uint8]]:
    """Stretches frames that are not 8-bit over one common range. NaN is black."""
    if frames[0].dtype == np.uint8:
        return frames
    floats = [frame.astype(np.float64) / 2 for frame in frames]  # halved, so that the range cannot overflow
    finite = np.concatenate([frame[np.isfinite(frame)] for frame in floats])
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    clipped = [np.nan_to_num(frame, nan=low, posinf=high, neginf=low) for frame in floats]
    return [np.rint((frame - low) / (high - low or 1) * 255).astype(np.uint8) for frame in clipped]


def cloud_points(value: NDArray[Any], field: Field) -> tuple[int, Floats, Floats | None]:
    """The number of points, the positions of those to draw, and their colours where they have any."""
    assert field.shape is not None
    rows = value if field.shape[1] in _POINT_WIDTHS else value.T
    points = rows.astype(np.float64)
    points = points[(np.abs(points) < 1e100).all(axis=1)]
    points = points[:: len(points) // _MOST_POINTS + 1]
    colours = None
    if points.shape[1] == 6 and len(points) and points[:, 3:].min() >= 0 and points[:, 3:].max() <= 255:
        colours = points[:, 3:] / (255 if points[:, 3:].max() > 1 else 1)
    return len(rows), points[:, :3], colours
