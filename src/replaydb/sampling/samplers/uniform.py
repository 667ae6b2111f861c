"""Every row alike."""

from dataclasses import dataclass

from replaydb._engine.source import Ids, Source
from replaydb._kernels.rule import StartRule
from replaydb.sampling.samplers.by_mass import ByMass
from replaydb.sampling.samplers.scope import Scope

__all__ = ["Uniform"]


@dataclass(frozen=True)
class Uniform(ByMass):
    """Draws evenly, even from a buffer that has priorities."""

    def _rule(self, source: Source, rule: StartRule, even_rule: StartRule) -> StartRule:
        return even_rule

    def _chances_of(self, scope: Scope, ids: Ids) -> float:
        return 1 / scope.size()
