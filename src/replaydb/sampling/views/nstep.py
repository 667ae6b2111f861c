"""N-step returns."""

from dataclasses import dataclass

from replaydb._engine.plans.plan import Returns
from replaydb._values import as_count, as_real
from replaydb.sampling.views.view import PlannedView

__all__ = ["NStep"]


@dataclass(frozen=True)
class NStep(PlannedView):
    """`reward` becomes r(t) + gamma·r(t+1) + ... over k ≤ n steps, to the episode's end or its newest row.

    `next_*` and the flags come from the last of those steps. `batch.steps` is k. `batch.discount` is gamma^k,
    or 0 if the episode terminated. With flags per agent, each agent stops at its own end, and those two are
    `[batch, agents]`.
    """

    n: int
    gamma: float

    def __post_init__(self) -> None:
        vars(self).update(n=as_count(self.n, "n"), gamma=as_real(self.gamma, "gamma", 1))

    def _plan(self) -> Returns:
        return Returns(self.n, self.gamma)
