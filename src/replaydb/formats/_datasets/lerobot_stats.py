"""The statistics that LeRobot keeps for each episode and for the whole dataset, in bounded memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_KEPT_VALUES = 1 << 21


class Tally:
    """Of `[count, width]` blocks. The quantiles of more than two million values come from a random share."""

    def __init__(self) -> None:
        self._count, self._share = 0, 1.0
        self._kept: list[NDArray[Any]] = []
        self._kept_values = 0
        self._rng: np.random.Generator | None = None
        self._mean: Any = 0.0
        self._squares: Any = 0.0
        self._low: Any = np.inf
        self._high: Any = -np.inf

    def add(self, given: NDArray[Any]) -> None:
        block, count, more = given.astype(np.float64), self._count, len(given)
        with np.errstate(all="ignore"):  # NaN and infinities show in the results.
            step = block.mean(axis=0) - self._mean
            self._squares += block.var(axis=0) * more + step**2 * (count * more / (count + more))
            self._mean += step * (more / (count + more))
        self._low = np.minimum(self._low, block.min(axis=0))
        self._high = np.maximum(self._high, block.max(axis=0))
        self._count += more
        self._kept.append(self._thinned(given, self._share))
        self._kept_values += self._kept[-1].size
        while self._kept_values > max(_KEPT_VALUES, 64 * given.shape[1]):
            self._kept, self._share = [self._thinned(np.concatenate(self._kept), 0.5)], self._share / 2
            self._kept_values = self._kept[0].size

    def _thinned(self, block: NDArray[Any], share: float) -> NDArray[Any]:
        if share == 1:
            return block
        self._rng = self._rng or np.random.default_rng(0)
        return block[self._rng.random(len(block)) < share]

    def stats(self, rows: int, shape: tuple[int, ...], scale: float) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            quantiles = np.quantile(
                np.concatenate(self._kept, dtype=np.float64), [*_QUANTILES.values()], axis=0
            )
        found = {
            "min": self._low,
            "max": self._high,
            "mean": self._mean,
            "std": np.sqrt(self._squares / self._count),
            **dict(zip(_QUANTILES, quantiles, strict=True)),
        }
        return {name: (own / scale).reshape(shape).tolist() for name, own in found.items()} | {
            "count": [rows]
        }
