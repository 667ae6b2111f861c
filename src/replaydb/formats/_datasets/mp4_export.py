"""Writes episodes' cameras as one video to watch, side by side."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from replaydb._images.frame import Pixels, Size
from replaydb.errors import SchemaError
from replaydb.formats._columns import leaves
from replaydb.formats._datasets.exported_steps import DEFAULT_FPS, cameras_of
from replaydb.formats._excerpt import Excerpt, Exporter
from replaydb.formats._media.mp4_writing import Mp4Writer, Track, encoded

_MOST_IN_A_ROW = 3
_GROUP = 30


def _write(excerpt: Excerpt, target: Path, dest: Path, *, fps: float | None = None) -> None:
    rate, found = excerpt.fps(fps) or DEFAULT_FPS, cameras_of(excerpt, with_stacks=True)
    following = leaves(found, excerpt.roles.get("next_obs"))
    cameras = [camera for name, camera in found.items() if name not in following] or list(found.values())
    if not cameras:
        raise SchemaError(
            f"There is no camera among the fields {', '.join(excerpt.fields)}. A camera holds grey or RGB "
            "frames of uint8; a stack of them needs its stack_axis."
        )
    across = len(cameras) if len(cameras) <= _MOST_IN_A_ROW else math.ceil(math.sqrt(len(cameras)))
    height, width = (max(camera.size[axis] for camera in cameras) for axis in (0, 1))
    sides = height * math.ceil(len(cameras) / across), width * across
    size = Size(sides[0] + sides[0] % 2, sides[1] + sides[1] % 2, 3)  # Most players need even sides.

    def pictures() -> Iterator[Pixels]:
        for tiles in zip(*(camera.pixels(excerpt.ids) for camera in cameras), strict=True):
            whole = np.zeros(size, np.uint8)
            for k, tile in enumerate(tiles):
                whole[k // across * height :, k % across * width :][: len(tile), : tile.shape[1]] = tile
            yield whole
            excerpt.advance(len(excerpt.fields))

    with closing(Mp4Writer(target, Track("h264", size), rate)) as writer:
        writer.add(encoded(pictures(), size, rate, _GROUP))


EXPORTER = Exporter("mp4", lambda dest: dest.suffix.lower() == ".mp4", _write)
