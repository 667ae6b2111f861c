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
    """Prioritized experience replay: draws rows in proportion to their priorities.

        P(i) = (priority[i] + eps) ** alpha / (the sum of that over the valid starts)

    The buffer must keep priorities, so make it with `sampler=Prioritized()`. A single call may then use other
    settings. Set priorities with `Buffer.update_priorities`. A window or an episode has the priority of its
    drawn row.

    A row that is added without a priority gets the highest now in the buffer, or 1. Training on windows is
    the exception, since rows that cannot start a window are never updated, and would keep that number high.
    So if the last update followed a draw of windows by `Prioritized` or `Ranked`, a new row gets the highest
    priority that a valid start had then.

    Attributes:
        alpha: How much priorities matter. 0 draws evenly.
        beta: The exponent of `Batch.weights`. 1 undoes the bias fully.
        eps: It is added to each priority, so that a row with priority 0 can still be drawn.

    Examples:
        >>> buf = rdb.Buffer(100, sampler=rdb.Prioritized(alpha=1, beta=1, eps=0))
        >>> ids = buf.extend(reward=[0.0, 1.0], priority=[1, 3])
        >>> batch = buf.sample(2, replace=False)
        >>> sorted(batch.probabilities.round(2).tolist())
        [0.25, 0.75]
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
