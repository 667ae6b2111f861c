"""What the exporters for robot learning share: which fields are cameras, and which play the step's roles."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.plans.plan import ReadPlan
from replaydb._images.frame import Frame, Size
from replaydb._images.geometry import Geometry
from replaydb.formats._columns import flatten, leaves, read_flat
from replaydb.formats._excerpt import Excerpt, fixed_shape
from replaydb.formats._images import is_image
from replaydb.formats._shapes.common import AT_END
from replaydb.sampling.readable import source_of
from replaydb.schema import is_lossy, pictures_of

DEFAULT_FPS = 30


class Camera:
    """A field that holds one picture a row."""

    def __init__(self, excerpt: Excerpt, name: str, geometry: Geometry) -> None:
        self.name, self.field, self.size = name, excerpt.fields[name], geometry.size
        self._excerpt, self._geometry = excerpt, geometry

    def pixels(self, ids: NDArray[np.int64]) -> Iterator[NDArray[Any]]:
        """Each is `[height, width, channels]`. Of a stack, it is the last frame."""
        for block in self._excerpt.blocks_of(ids, [self.name]):
            values = read_flat(self._excerpt.buf, block, [self.name])[self.name]
            yield from self._geometry.pictures(values)[:, -1]

    def frames(self, ids: NDArray[np.int64]) -> Iterator[Frame]:
        """Of a lossy field, as they are stored."""
        plan = ReadPlan((self.name,), with_attrs=False, encoded=True)
        for block in self._excerpt.blocks_of(ids, [self.name]):
            with source_of(self._excerpt.buf) as source:
                rows = flatten(source.read(block, plan, None))[self.name]
            yield from (row[-1] for row in rows)


def cameras_of(excerpt: Excerpt, *, with_stacks: bool = False) -> dict[str, Camera]:
    """The fields of grey or RGB pictures."""
    found = {}
    for name, field in excerpt.fields.items():
        geometry = pictures_of(field)
        if geometry and (with_stacks or geometry.frames == 1) and _is_large(geometry.size, is_lossy(field)):
            found[name] = Camera(excerpt, name, geometry)
    return found


def _is_large(size: Size, is_declared: bool) -> bool:
    return is_declared or is_image(size[:2], np.dtype(np.uint8))


def as_camera(excerpt: Excerpt, name: str) -> Camera:
    """For a field of `[height, width, channels]` that is known to hold pictures."""
    return Camera(excerpt, name, Geometry(fixed_shape(excerpt.fields[name]), 1, None, (0, 1, 2)))


def own_fields(excerpt: Excerpt) -> list[str]:
    """Without the copy that an import makes of a flag that is also raised in mid-episode."""
    fields = excerpt.fields
    return [name for name in fields if not (name.endswith(AT_END) and name.removesuffix(AT_END) in fields)]


def step_roles(excerpt: Excerpt) -> dict[str, str]:
    """By role. These formats have `done` alone for a termination, so `terminated` takes it if it is free."""
    names = own_fields(excerpt)
    roles = {
        role: name if leaves(names, name) else name.removesuffix(AT_END)
        for role, name in excerpt.roles.items()
    }
    if "done" not in roles and "terminated" in roles:
        roles["done"] = roles.pop("terminated")
    return roles


def as_json(value: Any) -> str | None:
    """None if JSON cannot hold it."""
    try:
        return json.dumps(value, default=lambda own: np.ndarray.tolist(np.asarray(own, own.dtype)))
    except (TypeError, ValueError, AttributeError, RecursionError):
        return None
