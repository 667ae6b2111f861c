"""N-step returns."""

from dataclasses import dataclass

from replaydb._engine.plans.plan import Returns
from replaydb._values import as_count, as_real
from replaydb.sampling.views.view import PlannedView

__all__ = ["NStep"]


@dataclass(frozen=True)
class NStep(PlannedView):
    """N-step returns. Every row is a valid start.

    From the drawn step t it takes k steps. That is n, unless the episode's end or the stream's newest row
    comes first:

        batch["reward"] = r[t] + gamma * r[t+1] + ... + gamma ** (k-1) * r[t+k-1]
        batch.discount  = gamma ** k, or 0 if the episode terminated
        batch.steps     = k

    `next_obs`, other next values and the flags come from the last of those steps. So the target is
    `batch["reward"] + batch.discount * V(batch["next_obs"])`, with no further mask. The reward and the
    discount are float32, unless the stored reward is float64.

    If a field has the role `discount`, each step's value of it is multiplied into the later rewards and into
    `batch.discount`. NaN there counts as 1.

    With flags for each agent, every agent stops at its own end, and takes its part of the next values from
    there. `batch.discount` and `batch.steps` are then `[batch, agents]`, and so is a single reward for the
    team. For dicts, the agents come in the order of `buf.roles["agents"]`, and a missing agent has 0.

    Attributes:
        n: The most steps, at least 1.
        gamma: The discount for each step, from 0 to 1.

    Examples:
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(obs=[0, 1, 2], reward=[1, 1, 1], next_obs=[1, 2, 3], terminated=[0, 0, 1])
        >>> batch = buf.get(ids, view=rdb.NStep(2, gamma=0.5))
        >>> batch["reward"].tolist(), batch["next_obs"].tolist(), batch.discount.tolist()
        ([1.5, 1.5, 1.0], [2, 3, 3], [0.25, 0.0, 0.0])
    """

    n: int
    gamma: float

    def __post_init__(self) -> None:
        vars(self).update(n=as_count(self.n, "n"), gamma=as_real(self.gamma, "gamma", 1))

    def _plan(self) -> Returns:
        return Returns(self.n, self.gamma)
