"""`resize=`, and reading lossy frames as they are stored: which columns are read in another form."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaydb._engine.plans.plan import ReadPlan, Sizes
from replaydb._images.geometry import Geometry, guessed_geometry
from replaydb._kernels.memory.layout import Column, Layout
from replaydb._store.format.plan import Plan
from replaydb._values import as_count
from replaydb.errors import SchemaError
from replaydb.schema import Field, current_of, is_ragged, pictures_of

_LONGEST_SIDE = 16_384


def checked_sizes(resize: Any) -> Sizes:
    if not isinstance(resize, Mapping) or not all(isinstance(name, str) for name in resize):
        raise TypeError(f'resize gives sizes by field, as in {{"obs/wrist": (224, 224)}}; not {resize!r}')
    return tuple((name, _checked_size(name, size)) for name, size in resize.items())


def _checked_size(name: str, size: Any) -> tuple[int, int]:
    if not np.iterable(size) or len(size := tuple(size)) != 2:
        raise ValueError(f"resize[{name!r}] is a height and a width, not {size!r}")
    height, width = (as_count(side, f"each side of resize[{name!r}]") for side in size)
    if max(height, width) > _LONGEST_SIDE:
        raise ValueError(f"resize[{name!r}] may be at most {_LONGEST_SIDE:,} a side, not {size!r}")
    return height, width


def picture_columns(layout: Layout, plan: ReadPlan) -> dict[int, Column]:
    columns = {
        index: layout.columns[index].read_as(stored.resized(*size), stored)
        for index, (stored, size) in _sizes(layout.plan, dict(plan.resize)).items()
        if stored.size[:2] != size
    }
    for index, column in enumerate(layout.columns if plan.encoded else ()):
        if column.coder and (plan.encoded is True or column.name in (plan.encoded or ())):
            columns[index] = column.read_as(None)
    return columns


def _sizes(plan: Plan, wanted: Mapping[str, tuple[int, int]]) -> dict[int, tuple[Geometry, tuple[int, int]]]:
    """A dict's name covers its pictures, and a next value follows its field. The most specific name wins."""
    schema, found, used = plan.schema, {}, set()
    follows = {following: current for current, following in plan.roles.pairs}
    for index, (path, field) in enumerate(zip(schema.paths, schema.fields, strict=True) if wanted else ()):
        current = schema.paths[follows[index]] if index in follows else current_of(path) or path
        names = ["/".join(own[:depth]) for own in (path, current) for depth in range(len(own), 0, -1)]
        given = [name for name in dict.fromkeys([names[0], "/".join(current), *names]) if name in wanted]
        if given and (geometry := _geometry(field)):
            found[index] = geometry, wanted[given[0]]
            used.update(given)
    if unused := [name for name in wanted if name not in used]:
        pictures = [name for name, field in schema.by_name().items() if _geometry(field)]
        raise SchemaError(
            f"resize names {unused[0]!r}, which has no uint8 pictures, grey or RGB. "
            f"The buffer's are {pictures}"
        )
    return found


def _geometry(field: Field) -> Geometry | None:
    if field.stack_axis is not None or field.dtype != np.uint8 or is_ragged(field):
        return pictures_of(field)
    return guessed_geometry(tuple(n or 0 for n in field.shape or ()))
