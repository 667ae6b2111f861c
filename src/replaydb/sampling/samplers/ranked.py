"""Prioritized replay by rank."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from replaydb._engine.source import Floats, Ids
from replaydb._values import as_real
from replaydb.sampling.samplers.prioritized import require_priorities
from replaydb.sampling.samplers.sampler import ChoosingSampler, Sealed
from replaydb.sampling.samplers.scope import Chosen, Scope

__all__ = ["Ranked"]

_SUMMED_RANKS = np.arange(1.0, 257.0)


@dataclass(frozen=True)
class Ranked(ChoosingSampler, Sealed):
    """Prioritized replay by rank, so that one huge priority cannot take over the batches.

        P(i) = rank[i] ** -alpha / (the sum of that over the valid starts)

    Rank 1 has the highest priority, and of equals the highest id. The order never lags: it follows every add
    and update. Priorities are kept and given as for `Prioritized`.

    Attributes:
        alpha: How much the rank matters. 0 draws evenly.
        beta: The exponent of `Batch.weights`.
    """

    alpha: float = 0.7
    beta: float = 0.5

    def __post_init__(self) -> None:
        vars(self).update(alpha=as_real(self.alpha, "alpha", 100), beta=as_real(self.beta, "beta"))

    def _choose(self, scope: Scope, size: int, rng: np.random.Generator) -> Chosen:
        require_priorities(self, scope.source)
        count = scope.size()
        ranks = self._draw_ranks(count, size, rng)
        ids = scope.source.highest(scope.rule, scope.partition, ranks.astype(np.int64) - 1)
        return ids, ranks**-self.alpha / self._total(count)

    def _chances_of(self, scope: Scope, ids: Ids) -> Floats:
        require_priorities(self, scope.source)
        ranks = scope.source.ranks(scope.rule, scope.partition, ids) + 1.0
        return ranks**-self.alpha / self._total(scope.size())

    def _area(self, x: Any) -> Any:
        """Under t^-alpha, from 1 to x."""
        power = 1 - self.alpha
        return np.expm1(power * np.log(x)) / power if power else np.log(x)

    def _draw_ranks(self, count: int, size: int, rng: np.random.Generator) -> Floats:
        """By rejection-inversion (Hörmann and Derflinger, 1996), which is exact and seldom rejects."""
        power, low, high = 1 - self.alpha, self._area(1.5) - 1, self._area(count + 0.5)
        kept = np.empty(0)
        while len(kept) < size:
            areas = rng.uniform(low, high, size - len(kept) + 8)
            with np.errstate(divide="ignore", over="ignore"):
                x = np.exp(np.log1p(np.maximum(power * areas, -1)) / power if power else areas)
            ranks = np.rint(x).clip(1, count)
            kept = np.concatenate([kept, ranks[areas >= self._area(ranks + 0.5) - ranks**-self.alpha]])
        return kept[:size]

    def _total(self, count: int) -> float:
        """Of rank^-alpha: the first terms summed, and the rest by the Euler-Maclaurin formula."""
        alpha, summed = self.alpha, len(_SUMMED_RANKS)
        total = float((_SUMMED_RANKS[:count] ** -alpha).sum())
        if count <= summed:
            return total

        def edge(x: int) -> float:
            return math.pow(x, -alpha) * (
                1 / 2 - alpha / (12 * x) + alpha * (alpha + 1) * (alpha + 2) / (720 * x**3)
            )

        return total + float(self._area(count) - self._area(summed)) + edge(count) - edge(summed)
