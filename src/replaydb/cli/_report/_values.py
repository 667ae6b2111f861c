"""Reads a field's values in blocks, and counts them into a histogram."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_BINS = 48


@dataclass
class Distribution:
    """The figures and the histogram are of the finite values; `counts` is empty if none is finite."""

    values: int
    nans: int
    infinities: int
    low: float
    high: float
    mean: float
    std: float
    counts: NDArray[np.int64]
    whole: bool  # one bin for each whole number from `low` to `high`, or for `step` of them
    step: int


def as_floats(column: Any) -> Floats:
    """All numbers of a fixed or ragged column, flat. Complex numbers count by magnitude."""
    if isinstance(column, list):
        column = np.concatenate([np.ravel(row) for row in column])
    with np.errstate(over="ignore", invalid="ignore"):
        flat = np.abs(column) if column.dtype.kind == "c" else column
        return np.asarray(flat, dtype=np.float64).reshape(-1)


def measure(read: Callable[[], Iterable[Floats]]) -> Distribution:
    """Reads the blocks twice, for the range and then for the bins, so that memory stays small."""
    values = nans = finite_values = 0
    low, high, whole = math.inf, -math.inf, True
    for block in read():
        finite = _finite(block)
        values += block.size
        finite_values += finite.size
        if finite.size < block.size:
            nans += int(np.isnan(block).sum())
        if finite.size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
            whole = whole and bool((np.rint(finite) == finite).all())
    infinities = values - finite_values - nans
    if not finite_values:
        nan = math.nan
        return Distribution(values, nans, infinities, nan, nan, nan, nan, np.zeros(0, np.int64), False, 1)

    largest = max(abs(low), abs(high))
    whole = whole and largest < 2**31
    step = 2 ** math.ceil(math.log2(max((high - low + 1) / 64, 1))) if whole else 1
    bins = int(high - low) // step + 1 if whole else _BINS if high > low else 1
    # Dividing by a power of two is exact, and keeps sums of values near the float limit from overflowing.
    scale = math.ldexp(0.5, math.frexp(largest)[1])
    start, span = low / scale, high / scale - low / scale
    bin_width = step / scale if whole else span / bins or 1.0
    counts = np.zeros(bins, np.int64)
    total = squares = 0.0
    for scaled in _scaled(read(), scale):
        total += float(scaled.sum())
        scaled -= start
        squares += float(np.dot(scaled, scaled))
        counts += np.bincount(np.minimum((scaled / bin_width).astype(np.intp), bins - 1), minlength=bins)
    mean = total / finite_values
    std = math.sqrt(max(squares / finite_values - (mean - start) ** 2, 0.0)) if span else 0.0
    return Distribution(values, nans, infinities, low, high, mean * scale, std * scale, counts, whole, step)


def _finite(block: Floats) -> Floats:
    mask = np.isfinite(block)
    return block if mask.all() else block[mask]


def _scaled(blocks: Iterable[Floats], scale: float) -> Iterator[Floats]:
    return (_finite(block) / scale for block in blocks)
