"""The newest rows."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.read.draw import Drawer
from replaydb._values import as_count, as_real
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.samplers.scope import Rows

__all__ = ["Recent"]


@dataclass(frozen=True)
class Recent(Sampler):
    """Draws evenly from each partition's newest `rows`; or with a chance that halves every `half_life` rows.

    With a view, both count valid starts.
    """

    rows: int | None = None
    _: KW_ONLY
    half_life: float | None = None

    def __post_init__(self) -> None:
        if (self.rows is None) == (self.half_life is None):
            raise ValueError("give Recent either a number of rows or half_life=, as in Recent(10_000)")
        if self.rows is not None:
            vars(self)["rows"] = as_count(self.rows, "Recent's rows")
            return
        vars(self)["half_life"] = half_life = as_real(self.half_life, "half_life")
        if half_life < 1e-100:
            raise ValueError("half_life must be above 0")

    @property
    def _rate(self) -> float:
        return math.log(2) / (self.half_life or 1)

    def draw(self, rows: Rows, size: int, rng: np.random.Generator) -> tuple[Any, Any]:
        count = len(rows)
        if self.rows is not None:
            newest = min(self.rows, count)
            return Drawer(rng).between(count - newest, count, size), 1 / newest
        # An exponential age, cut off at the oldest row.
        rate = self._rate
        ages = np.log1p(rng.random(size) * math.expm1(-rate * count)) * (-1 / rate)
        positions = np.maximum(count - 1 - ages.astype(np.int64), 0)
        return positions, self.chances(rows, positions)

    def chances(self, rows: Rows, positions: NDArray[np.int64]) -> Any:
        count, rate = len(rows), self._rate
        if self.rows is not None:
            return (positions >= count - self.rows) / min(self.rows, count)
        return np.exp((positions - (count - 1)) * rate) * (math.expm1(-rate) / math.expm1(-rate * count))

    def masses(self, counts: NDArray[np.int64]) -> Any:
        return -np.expm1(-self._rate * counts) if self.rows is None else np.minimum(counts, self.rows)
