"""Packs large values for the wire: a frame that stacks or `next_` fields repeat is sent once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from replaydb._store.format.plan import ColumnPlan, Plan
from replaydb.schema import Path, plain_key

_TRIAL_BYTES = 1 << 16


class _Member(NamedTuple):
    path: Path
    dtype: np.dtype[Any]
    shape: tuple[Any, ...]
    outer: int  # How many pieces of each frame lie apart in a value.
    frames: NDArray[np.int32]  # [row, place in the stack]: which of the family's frames is there.


class Family(NamedTuple):
    """Fields that share frames."""

    members: list[_Member]
    frame_bytes: int
    frames: NDArray[np.uint8] | bytes  # Bytes are compressed.


def take_families(plan: Plan, fields: dict[str, Any], streams: NDArray[np.int64]) -> list[Family]:
    """Takes their values out of the fields."""
    families: dict[tuple[int, int], list[ColumnPlan]] = {}
    for column in plan.columns:
        if column.family >= 0 and column.size and column.coder is None:
            families.setdefault((column.family, column.size // column.frames), []).append(column)
    if not families:
        return []
    order = np.argsort(streams, kind="stable").tolist()  # So that similar frames lie side by side.
    return [_packed(plan, columns, size, fields, order) for (_, size), columns in families.items()]


def _packed(
    plan: Plan, columns: Sequence[ColumnPlan], size: int, fields: dict[str, Any], order: list[int]
) -> Family:
    members, stacks, rows = [], [], len(order)
    for column in columns:
        path = plan.schema.paths[column.index]
        pieces = _parent(fields, path).pop(plain_key(path[-1])).reshape(rows, -1).view(np.uint8)
        pieces = pieces.reshape(rows, column.outer, column.frames, -1).swapaxes(1, 2)
        stacks.append(np.ascontiguousarray(pieces).reshape(rows, column.frames, size))
        places = np.empty((rows, column.frames), np.int32)
        members.append(_Member(path, column.dtype, column.shape, column.outer, places))
    numbers: dict[bytes, int] = {}
    distinct: list[Any] = []
    for row in order:
        for member, stack in zip(members, stacks, strict=True):
            for place, frame in enumerate(stack[row]):
                number = member.frames[row, place] = numbers.setdefault(xxh3_128_digest(frame), len(numbers))
                if number == len(distinct):
                    distinct.append(frame)
    return Family(members, size, _compressed_if_worth_it(np.concatenate(distinct)))


def _compressed_if_worth_it(frames: NDArray[np.uint8]) -> NDArray[np.uint8] | bytes:
    compressor, trial = zstandard.ZstdCompressor(1), frames[:_TRIAL_BYTES]
    if 2 * len(compressor.compress(trial.data)) > len(trial):
        return frames
    return compressor.compress(frames.data)


def put_families(families: Sequence[Family], fields: dict[str, Any]) -> None:
    for members, size, packed in families:
        frames = np.frombuffer(zstandard.decompress(packed), np.uint8) if type(packed) is bytes else packed
        for path, dtype, shape, outer, places in members:
            pieces = np.reshape(frames, (-1, outer, size // outer))[places].swapaxes(1, 2)
            values = np.ascontiguousarray(pieces).reshape(len(places), -1).view(dtype)
            _parent(fields, path)[plain_key(path[-1])] = values.reshape(len(places), *shape)


def _parent(fields: dict[Any, Any], path: Path) -> dict[Any, Any]:
    for key in path[:-1]:
        fields = fields[plain_key(key)]
    return fields
