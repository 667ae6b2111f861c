"""Every episode alike."""

from dataclasses import dataclass

import numpy as np

from replaydb._engine.source import Floats, Ids, Outdated
from replaydb.sampling.samplers.sampler import ChoosingSampler, Sealed
from replaydb.sampling.samplers.scope import Chosen, Scope

__all__ = ["ByEpisode"]


@dataclass(frozen=True)
class ByEpisode(ChoosingSampler, Sealed):
    """Draws an episode evenly, and then one of its valid starts. So a long episode counts as a short one.

    P(i) = 1 / (episodes with a valid start * valid starts in the episode of i)
    """

    def _choose(self, scope: Scope, size: int, rng: np.random.Generator) -> Chosen:
        if scope.rule.whole_episodes:
            return scope.draw_by_mass(scope.even_rule, size, rng)
        episodes, chances = scope.draw_by_mass(scope.rule.evenly(one_per_episode=True), size, rng)
        ids, counts = scope.source.in_episode(episodes, scope.rule, rng.random(size))
        if not counts.all():
            raise Outdated
        return ids, chances / counts

    def _chances_of(self, scope: Scope, ids: Ids) -> Floats | float:
        if scope.rule.whole_episodes:
            return 1 / scope.size()
        episodes = scope.totals(scope.rule.evenly(one_per_episode=True)).candidates
        return 1 / np.maximum(episodes * scope.source.in_episode(ids, scope.rule, np.ones(len(ids)))[1], 1)
