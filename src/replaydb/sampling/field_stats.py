"""One field's mean, spread and quantiles, from blocks of its rows."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.source import Floats
from replaydb.batch import Batch
from replaydb.sampling.real_values import RealValues
from replaydb.schema import Field, is_ragged

Stats = dict[str, Floats]

_NAMES = ("mean", "std", "min", "max", "q01", "q99")
_QUANTILE = 0.01
_TAIL_VALUES = 1 << 20  # Kept at each end, over all of a field's elements.
_SHORTEST_TAIL = 16
_SHORTEST_SIDE = 16


def has_stats(field: Field) -> bool:
    return field.dtype.kind in "biuf"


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


def stats_of(
    name: str, field: Field, rows: int, batches: Callable[[], Iterable[Batch]], real: RealValues
) -> Stats:
    """`batches` goes through the field's values, of which there are at most `rows`."""
    shape, pooled = field.shape or (), _pooled_axes(field)
    kept = [axis for axis in range(len(shape)) if axis not in pooled]
    result_shape = [shape[axis] or 0 for axis in kept]
    width = math.prod(result_shape)
    # Agents that end apart have different numbers of values, and so each is a part of its own.
    parts = max(result_shape[0], 1) if real.by_member and 0 in kept else 1

    def blocks() -> Iterator[tuple[int, Any]]:
        for batch in batches():
            values, is_real = batch[name], real.among(batch)
            for part in range(parts):
                if parts == 1:
                    yield part, real.kept(values, is_real)
                    continue
                own = slice(part, part + 1)
                members = [row[own] for row in values] if is_ragged(field) else values[:, own]
                yield part, real.kept(members, None if is_real is None else is_real[:, own])

    def lines() -> Iterator[tuple[int, NDArray[Any]]]:
        """`[elements, values]` arrays, each with its part."""
        order = [axis + 1 for axis in (*kept, -1, *pooled)]
        for part, block in blocks():
            arrays = [row[np.newaxis] for row in block] if is_ragged(field) else [block]
            if found := [
                array.transpose(order).reshape(width // parts, -1) for array in arrays if array.size
            ]:
                yield part, np.concatenate(found, axis=1)

    totals: list[_Bytes] | list[_Numbers]
    if pooled and field.dtype == np.uint8 and width <= 256:
        totals = [_Bytes(width // parts) for _ in range(parts)]
    else:
        most = [rows * math.prod(shape[axis] or 0 for axis in pooled)] * parts
        for part, line in lines() if is_ragged(field) else ():
            most[part] += line.shape[1]
        totals = [_Numbers(width // parts, own, _TAIL_VALUES // max(width, 1)) for own in most]
    with np.errstate(all="ignore"):  # NaN and infinities show in the results.
        for part, line in lines():
            totals[part].add(line)
        each = [own.stats() or np.full((len(_NAMES), width // parts), np.nan) for own in totals]
    stats = np.concatenate(each, axis=1, dtype=np.float64)
    return {key: values.reshape(result_shape) for key, values in zip(_NAMES, stats, strict=True)}


class _Bytes:
    """A count of each value is small, and gives everything exactly."""

    def __init__(self, width: int) -> None:
        self._counts = np.zeros((width, 256), np.int64)

    def add(self, line: NDArray[Any]) -> None:
        for own, values in zip(self._counts, line, strict=True):
            own += np.bincount(values, minlength=256)

    def stats(self) -> list[Any] | None:
        counts, levels = self._counts, np.arange(256.0)
        if not counts.any():
            return None
        total, below = int(counts[0].sum()), counts.cumsum(axis=1)
        mean = counts @ levels / total
        std = np.sqrt((counts * (levels - mean[:, np.newaxis]) ** 2).sum(axis=1) / total)
        shares = (0, 1, _QUANTILE, 1 - _QUANTILE)
        return [mean, std, *(_quantile(lambda k: (below <= k).sum(axis=1), total, q) for q in shares)]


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


class _Numbers:
    """The quantiles need only the outer hundredths. If those exceed `room`, it takes a random share."""

    def __init__(self, width: int, most: int, room: int) -> None:
        room = max(room, _SHORTEST_TAIL)
        self._share, self._rng = min(room / max(_QUANTILE * most, 1), 1), np.random.default_rng(0)
        size = int(_QUANTILE * most) + 2 if self._share == 1 else room + room // 4 + 2
        self._lowest, self._highest = _Lowest(size), _Lowest(size)
        self._count = self._taken = 0
        self._mean, self._squares = np.zeros(width), np.zeros(width)
        self._low, self._high = np.full(width, np.inf), np.full(width, -np.inf)

    def add(self, given: NDArray[Any]) -> None:
        line, count, more = given.astype(np.float64), self._count, given.shape[1]
        own, self._count = line.mean(axis=1), count + more
        # Chan's update, which does not lose a small spread around a large mean.
        self._squares += line.var(axis=1) * more + (own - self._mean) ** 2 * (count * more / self._count)
        self._mean = self._mean * (count / self._count) + own * (more / self._count)
        self._low, self._high = (
            np.minimum(self._low, line.min(axis=1)),
            np.maximum(self._high, line.max(axis=1)),
        )
        line = line if self._share == 1 else line[:, self._rng.random(more) < self._share]
        self._taken += line.shape[1]
        self._lowest.add(line)
        self._highest.add(-line)

    def stats(self) -> list[Any] | None:
        if not self._taken:
            return None
        outer = [self._lowest.quantile(self._taken), 0 - self._highest.quantile(self._taken)]
        quantiles = np.where(np.isnan(self._low), np.nan, outer)
        return [self._mean, np.sqrt(self._squares / self._count), self._low, self._high, *quantiles]
