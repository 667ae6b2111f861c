"""Samplers whose whole draw the engine makes, from each row's mass."""

import numpy as np

from replaydb._engine.source import Source
from replaydb._kernels.rule import StartRule
from replaydb.sampling.samplers.sampler import ChoosingSampler
from replaydb.sampling.samplers.scope import Chosen, Scope


class ByMass(ChoosingSampler):
    def _rule(self, source: Source, rule: StartRule, even_rule: StartRule) -> StartRule:
        """The view's valid starts, with this sampler's masses."""
        raise NotImplementedError

    def _choose(self, scope: Scope, size: int, rng: np.random.Generator) -> Chosen:
        return scope.draw_by_mass(self._rule(scope.source, scope.rule, scope.even_rule), size, rng)
