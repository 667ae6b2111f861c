"""The newest rows."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.read.draw import Drawer
from replaydb._kernels.read.recency import recent_chances, recent_masses
from replaydb._values import as_count, as_real
from replaydb.sampling.samplers.sampler import Sampler, Sealed
from replaydb.sampling.samplers.scope import Rows

__all__ = ["Recent"]


@dataclass(frozen=True)
class Recent(Sampler, Sealed):
    """Draws each partition's newest rows. Give it either `rows` or `half_life`.

    With a view, both numbers count valid starts.

    Attributes:
        rows: Draw evenly from this many of the newest.
        half_life: Draw with a chance in proportion to `0.5 ** (age / half_life)`, where a row's age is the
            number of newer ones in its partition.

    Examples:
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(step=np.arange(100))
        >>> sorted(buf.sample(3, sampler=rdb.Recent(3), replace=False)["step"].tolist())
        [97, 98, 99]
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
        if not 1e-100 < half_life < 1e100:
            raise ValueError(f"half_life must be a number of rows above 0, not {half_life:g}")

    def _law(self) -> tuple[int, float]:
        """As the kernels take it."""
        return (self.rows or 0, 0.0) if self.half_life is None else (0, math.log(2) / self.half_life)

    def _reach(self, size: int) -> int:
        """The newest rows that `size` different ones come from. Older ones have a chance below 2^-64."""
        return self.rows or size + int(min(64 * (self.half_life or 0), 1 << 62))

    def draw(self, rows: Rows, size: int, rng: np.random.Generator) -> tuple[Any, Any]:
        ages = Drawer(rng).ages(self._law(), len(rows), size)
        return len(rows) - 1 - ages, recent_chances(self._law(), len(rows), ages)

    def chances(self, rows: Rows, positions: NDArray[np.int64]) -> Any:
        return recent_chances(self._law(), len(rows), len(rows) - 1 - np.asarray(positions, np.int64))

    def masses(self, counts: NDArray[np.int64]) -> Any:
        return recent_masses(self._law(), np.array(counts, np.int64))
