"""Where the pictures lie in a field's value: channels first or last, stacked or not."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._images.frame import Size

Shape = tuple[int, ...]


class Geometry(NamedTuple):
    """The axes are those of `shape`. The stack may share its axis with the channels."""

    shape: Shape
    frames: int
    stack_axis: int | None
    picture_axes: Shape  # Height and width, and then any channels.

    @property
    def size(self) -> Size:
        lengths = [
            self.shape[axis] // (self.frames if axis == self.stack_axis else 1) for axis in self.picture_axes
        ]
        return Size(*[*lengths, 1][:3])

    def resized(self, height: int, width: int) -> "Geometry":
        shape = list(self.shape)
        for axis, length in zip(self.picture_axes, (height, width), strict=False):
            shape[axis] = length * (self.frames if axis == self.stack_axis else 1)
        return self._replace(shape=tuple(shape))

    def pictures(self, values: NDArray[Any]) -> NDArray[Any]:
        """A view of a contiguous `[rows, *shape]`, as `[rows, frames, height, width, channels]`."""
        at, shape = self.stack_axis or 0, self.shape
        split = values.reshape(
            len(values), *shape[:at], self.frames, shape[at] // self.frames, *shape[at + 1 :]
        )
        axes = [0, at + 1, *(axis + 1 + (axis >= at) for axis in self.picture_axes)]
        spare = [axis for axis in range(split.ndim) if axis not in axes]
        moved = split.transpose(*axes, *spare).squeeze(tuple(range(len(axes), split.ndim)))
        return moved if len(self.picture_axes) == 3 else moved[..., np.newaxis]


def geometry_of(shape: Shape, stack_axis: int | None, frames: int | None) -> Geometry | None:
    """None unless each frame is grey or has three colours."""
    frames = frames or 1
    lengths = {axis: n // frames if axis == stack_axis else n for axis, n in enumerate(shape)}
    if stack_axis is not None and lengths[stack_axis] == 1 and len(shape) > 2:
        del lengths[stack_axis]
    axes = list(lengths)
    if len(axes) == 3 and lengths[axes[2]] not in (1, 3):
        axes = [*axes[1:], axes[0]] if lengths[axes[0]] in (1, 3) else []
    return Geometry(shape, frames, stack_axis, tuple(axes)) if 2 <= len(axes) <= 3 and all(shape) else None


def guessed_geometry(shape: Shape) -> Geometry | None:
    """Also for a stack that was not declared: along the shorter of the first and last axes."""
    if (alone := geometry_of(shape, None, None)) or not 3 <= len(shape) <= 4:
        return alone
    axis = 2 if len(shape) == 3 and shape[2] < shape[0] else 0
    return geometry_of(shape, axis, shape[axis]) if shape[axis] else None
