"""Every row alike."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._engine.source import Ids, Source
from replaydb._kernels.rule import StartRule
from replaydb.sampling.samplers.by_mass import ByMass
from replaydb.sampling.samplers.sampler import Sealed
from replaydb.sampling.samplers.scope import Rows, Scope

__all__ = ["Uniform"]


@dataclass(frozen=True)
class Uniform(ByMass, Sealed):
    """Draws each of the N valid starts with the chance 1 / N, even from a buffer that has priorities."""

    def draw(self, rows: Rows, size: int, rng: np.random.Generator) -> tuple[ArrayLike, ArrayLike]:
        """As `Sampler.draw`. A sampler of your own may call it."""
        return rng.integers(len(rows), size=size), 1 / len(rows)

    def chances(self, rows: Rows, positions: NDArray[np.int64]) -> ArrayLike:
        return 1 / len(rows)

    def _rule(self, source: Source, rule: StartRule, even_rule: StartRule) -> StartRule:
        return even_rule

    def _chances_of(self, scope: Scope, ids: Ids) -> float:
        return 1 / scope.size()
