"""What an export adds to a flat dataset where its fields alone do not say it, and the way back."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._roles import Declared, checked_roles
from replaydb.formats._source import FormatError
from replaydb.formats._trees.array import FileArray, plain
from replaydb.schema import Field

METADATA = "metadata/"
OWN = "replaydb/"
GAP_COLUMN = OWN + "gap"
PARTITION_COLUMN = OWN + "partition"
PARTITION_NAMES = OWN + "partition_names"
ROLES = OWN + "roles"
PRESENCE_COLUMN = OWN + "agents"
AGENT_NAMES = OWN + "agent_names"
SHAPES = OWN + "shapes/"


def with_ragged_joined(path: Path, columns: Mapping[str, FileArray]) -> dict[str, FileArray]:
    joined = dict(columns)
    for key in columns:
        name = key.removeprefix(SHAPES)
        if name != key and name in joined:
            joined[name] = _ragged(path, name, joined[name], np.asarray(joined.pop(key).whole()))
    return joined


def _ragged(path: Path, name: str, values: FileArray, shapes: NDArray[Any]) -> FileArray:
    usable = shapes.ndim == 2 and shapes.dtype.kind in "iu" and shapes.size and (shapes >= 0).all()
    if not usable or values.shape != (float(shapes.prod(axis=1, dtype=np.float64).sum()),):
        raise FormatError(f"{SHAPES + name!r} in {path} does not match the values in {name!r}.")
    bounds = np.append(0, np.cumsum(shapes.prod(axis=1), dtype=np.int64))

    def read(start: int, stop: int) -> list[NDArray[Any]]:
        block = plain(values.read(int(bounds[start]), int(bounds[stop])))
        parts = np.split(block, bounds[start + 1 : stop] - bounds[start])
        return [part.reshape(shape) for part, shape in zip(parts, shapes[start:stop], strict=False)]

    varies = (shapes != shapes[0]).any(axis=0)
    varies[0] |= not varies.any()
    shape = tuple(None if free else int(length) for free, length in zip(varies, shapes[0], strict=True))
    return FileArray((len(shapes),), np.dtype(object), read, Field(shape=shape, dtype=values.dtype.name))


def partition_names(path: Path, columns: Mapping[str, FileArray]) -> list[int | str] | None:
    if PARTITION_COLUMN not in columns:
        return None
    try:
        names = json.loads(columns[PARTITION_NAMES].whole())
    except (KeyError, TypeError, ValueError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, int | str) for name in names):
        raise FormatError(f"{PARTITION_NAMES!r} in {path} must be a JSON list of the partitions' names.")
    return names


def exported_roles(path: Path, column: FileArray | None) -> Declared:
    try:
        return {} if column is None else checked_roles(json.loads(column.whole()))
    except (TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{ROLES!r} in {path} must be a JSON object of roles: {error}.") from None


def presences(path: Path, names: FileArray | None, column: FileArray | None) -> dict[str, NDArray[np.uint8]]:
    if column is None:
        return {}
    try:
        agents = json.loads(names.whole()) if names else None
    except (TypeError, ValueError, RecursionError):
        agents = None
    is_list = isinstance(agents, list) and all(isinstance(agent, str) for agent in agents)
    if not agents or not is_list or column.shape[1:] != (len(agents),) or column.dtype != np.uint8:
        raise FormatError(
            f"{PRESENCE_COLUMN!r} in {path} must have a column of uint8 for each of {AGENT_NAMES!r}."
        )
    return dict(zip(agents, column.whole().T, strict=True))
