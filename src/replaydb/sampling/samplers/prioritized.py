"""Prioritized experience replay."""

from dataclasses import dataclass

from replaydb._engine.source import Floats, Ids, Source
from replaydb._kernels.rule import StartRule
from replaydb._store.format.manifest import SamplerRecord
from replaydb._values import as_real
from replaydb.sampling.samplers.by_mass import ByMass
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.samplers.scope import Scope

__all__ = ["Prioritized"]


@dataclass(frozen=True)
class Prioritized(ByMass):
    """Draws row i with P(i) ∝ (priority(i) + eps)^alpha.

    `batch.weights` is (N·P)^-beta, divided by the batch's largest. A row added without a priority gets the
    highest now in the buffer, or 1; when training on windows, the highest of a row that can start one.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6

    def __post_init__(self) -> None:
        for name, most in (("alpha", 100), ("beta", float("inf")), ("eps", 100)):
            vars(self)[name] = as_real(getattr(self, name), name, most)

    def _rule(self, source: Source, rule: StartRule, even_rule: StartRule) -> StartRule:
        stored = require_priorities(self, source)
        if self.alpha == stored.alpha and self.eps == stored.eps:
            return rule
        return rule._replace(exponent=(self.alpha, self.eps))

    def _chances_of(self, scope: Scope, ids: Ids) -> Floats:
        total = scope.totals(self._rule(scope.source, scope.rule, scope.even_rule)).mass
        return (scope.source.priorities(ids) + self.eps) ** self.alpha / (total or 1)


def require_priorities(sampler: Sampler, source: Source) -> SamplerRecord:
    stored = source.stored_sampler
    if stored is None:
        raise ValueError(
            f"{type(sampler).__name__} needs priorities, and this buffer keeps none: make or open it with "
            "sampler=rdb.Prioritized()"
        )
    return stored
