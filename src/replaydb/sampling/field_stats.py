"""One field's mean, spread and quantiles, from blocks of its rows."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.source import Floats
from replaydb._store.format.plan import Plan
from replaydb._store.format.teams import HAS_NEXT, PRESENT
from replaydb.batch import Batch
from replaydb.schema import Field, is_ragged

Stats = dict[str, Floats]

_QUANTILE = 0.01
_TAIL_VALUES = 1 << 20  # Kept at each end, over all of a field's elements.
_SHORTEST_TAIL = 16
_SHORTEST_SIDE = 16


def has_stats(field: Field) -> bool:
    return field.dtype.kind in "biuf"


def values_in(batch: Batch, name: str, plan: Plan) -> Any:
    """A field's values, in the rows that have its agent. The batch holds the presences too."""
    index = plan.schema.names.index(name)
    team, values = plan.teams.owner(index)[0], batch[name]
    if team is None or team.presence < 0:
        return values
    is_there = (
        batch[plan.schema.names[team.presence]] & (HAS_NEXT if index in plan.roles.following else PRESENT)
        != 0
    )
    return list(compress(values, is_there)) if isinstance(values, list) else values[is_there]


def _pooled_axes(field: Field) -> tuple[int, ...]:
    """Those that one statistic runs over: an image's but for its channels, and any whose length varies."""
    shape = field.shape or ()
    sides = [math.inf if n is None else n for n in shape[-3:]]
    if len(shape) >= 3:
        channels = -3 if sides[0] < sides[2] else -1
        count = sides.pop(channels)
        is_image = field.dtype == np.uint8 or (count <= 4 and min(sides) >= _SHORTEST_SIDE)
        if is_image and count < math.inf:
            return tuple(
                axis for axis in range(len(shape)) if axis != len(shape) + channels or shape[axis] is None
            )
    elif len(shape) == 2 and field.dtype == np.uint8 and min(sides) >= _SHORTEST_SIDE:
        return 0, 1
    return tuple(axis for axis, n in enumerate(shape) if n is None)


def stats_of(field: Field, rows: int, blocks: Callable[[], Iterable[Any]]) -> Stats:
    """`blocks` goes through the field's values, of which there are at most `rows`."""
    shape, pooled = field.shape or (), _pooled_axes(field)
    kept = [axis for axis in range(len(shape)) if axis not in pooled]
    result_shape = [shape[axis] or 0 for axis in kept]
    width = math.prod(result_shape)

    def lines() -> Iterator[NDArray[Any]]:
        """`[width, values]` arrays."""
        for block in blocks():
            arrays = [row[np.newaxis] for row in block] if is_ragged(field) else [block]
            order = [axis + 1 for axis in (*kept, -1, *pooled)]
            if parts := [array.transpose(order).reshape(width, -1) for array in arrays if array.size]:
                yield np.concatenate(parts, axis=1)

    if pooled and field.dtype == np.uint8 and width <= 256:
        stats = _of_bytes(lines(), width)
    elif is_ragged(field):
        stats = _of_numbers(lines(), width, sum(line.shape[1] for line in lines()))
    else:
        stats = _of_numbers(lines(), width, rows * math.prod(shape[axis] or 0 for axis in pooled))
    if stats is None:
        stats = [np.full(width, np.nan)] * 6
    names = ("mean", "std", "min", "max", "q01", "q99")
    return {
        name: np.array(value, np.float64).reshape(result_shape)
        for name, value in zip(names, stats, strict=True)
    }


def _of_bytes(lines: Iterable[NDArray[Any]], width: int) -> list[Any] | None:
    """A count of each value is small, and gives everything exactly."""
    counts, levels = np.zeros((width, 256), np.int64), np.arange(256.0)
    for line in lines:
        for own, values in zip(counts, line, strict=True):
            own += np.bincount(values, minlength=256)
    if not counts.any():
        return None
    total, below = int(counts[0].sum()), counts.cumsum(axis=1)
    mean = counts @ levels / total
    std = np.sqrt((counts * (levels - mean[:, np.newaxis]) ** 2).sum(axis=1) / total)
    return [
        mean,
        std,
        *(_quantile(lambda k: (below <= k).sum(axis=1), total, q) for q in (0, 1, _QUANTILE, 1 - _QUANTILE)),
    ]


def _quantile(nth: Callable[[int], Any], count: int, quantile: float) -> Any:
    """Between the two nearest values, as NumPy has it. `nth` gives them by rank."""
    rank, rest = divmod(quantile * (count - 1), 1)
    low, high = nth(int(rank)), nth(int(rank) + (rest > 0))
    return np.where(low == high, low, low * (1 - rest) + high * rest)


class _Lowest:
    """The lowest values of each line that it has been given."""

    def __init__(self, size: int) -> None:
        self._size, self._waiting = size, 0
        self._parts: list[Floats] = []

    def add(self, line: Floats) -> None:
        self._parts.append(line)
        self._waiting += line.shape[1]
        if self._waiting > self._size:
            joined = np.concatenate(self._parts, axis=1)
            joined.partition(self._size - 1, axis=1)
            self._parts, self._waiting = [joined[:, : self._size].copy()], 0

    def quantile(self, count: int) -> Any:
        ordered = np.sort(np.concatenate(self._parts, axis=1), axis=1)
        return _quantile(lambda k: ordered[:, min(k, self._size - 1)], count, _QUANTILE)


def _of_numbers(lines: Iterable[NDArray[Any]], width: int, most: int) -> list[Any] | None:
    """The quantiles need only the outer hundredths. If those are too many, it takes a random share."""
    room = max(_TAIL_VALUES // max(width, 1), _SHORTEST_TAIL)
    share, rng = min(room / max(_QUANTILE * most, 1), 1), np.random.default_rng(0)
    size = int(_QUANTILE * most) + 2 if share == 1 else room + room // 4 + 2
    lowest, highest = _Lowest(size), _Lowest(size)
    count = taken = 0
    mean, squares = np.zeros(width), np.zeros(width)
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    with np.errstate(all="ignore"):  # NaN and infinities show in the results.
        for given in lines:
            line, more = given.astype(np.float64), given.shape[1]
            own = line.mean(axis=1)
            # Chan's update, which does not lose a small spread around a large mean.
            squares += line.var(axis=1) * more + (own - mean) ** 2 * (count * more / (count + more))
            mean, count = mean * (count / (count + more)) + own * (more / (count + more)), count + more
            low, high = np.minimum(low, line.min(axis=1)), np.maximum(high, line.max(axis=1))
            line = line if share == 1 else line[:, rng.random(more) < share]
            taken += line.shape[1]
            lowest.add(line)
            highest.add(-line)
        if not taken:
            return None
        quantiles = np.where(np.isnan(low), np.nan, [lowest.quantile(taken), 0 - highest.quantile(taken)])
    return [mean, np.sqrt(squares / count), low, high, *quantiles]
