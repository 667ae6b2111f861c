"""Hindsight experience replay."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from replaydb._engine.plans.goals import GoalFunction
from replaydb._engine.plans.plan import Goals
from replaydb._values import as_real
from replaydb.sampling.views.view import PlannedView

__all__ = ["Hindsight"]


@dataclass(frozen=True)
class Hindsight(PlannedView):
    """Hindsight experience replay: gives rows a goal that their episode did achieve.

    `obs` and `next_obs` must be dicts with `achieved_goal` and `desired_goal`. A relabelled row gets a step's
    `next_obs["achieved_goal"]` as its `desired_goal`, and a new reward. Every row is a valid start. A draw's
    cost grows with the length of its episode.

    Attributes:
        reward_fn: Takes batches of achieved and desired goals, and returns a reward for each. It is called on
            the relabelled rows only.
        strategy: Which step gives the goal. `"future"` is this step or a later one, `"final"` is the
            episode's last, and `"episode"` is any.
        ratio: Each row's chance of being relabelled.
        terminated_fn: Takes the same arguments, and says whether the new goal ends the episode there.
        info: The name of a field, which both functions then get as a third argument.

    Examples:
        >>> at, goal = np.arange(4.0)[:, None], np.full((3, 1), 9.0)
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(
        ...     obs={"achieved_goal": at[:-1], "desired_goal": goal},
        ...     next_obs={"achieved_goal": at[1:], "desired_goal": goal},
        ...     reward=np.zeros(3),
        ... )
        >>> def reached(achieved, desired):
        ...     return (achieved == desired).all(axis=1).astype(float)
        >>> batch = buf.get(ids, view=rdb.Hindsight(reached, strategy="final", ratio=1))
        >>> batch["obs"]["desired_goal"].tolist(), batch["reward"].tolist()
        ([[3.0], [3.0], [3.0]], [0.0, 0.0, 1.0])
    """

    reward_fn: GoalFunction
    _: KW_ONLY
    strategy: Literal["future", "final", "episode"] = "future"
    ratio: float = 0.8
    terminated_fn: GoalFunction | None = None
    info: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.strategy, str) or self.strategy not in ("future", "final", "episode"):
            raise ValueError(f'strategy is "future", "final" or "episode", not {self.strategy!r}')
        if not callable(self.reward_fn) or not (self.terminated_fn is None or callable(self.terminated_fn)):
            raise TypeError("reward_fn and terminated_fn are functions of (achieved, desired)")
        if not isinstance(self.info, str | None):
            raise TypeError(f'info is the name of a field, such as "info", not {self.info!r}')
        vars(self)["ratio"] = as_real(self.ratio, "ratio", 1)

    def _plan(self) -> Goals:
        return Goals(self.strategy, self.ratio, self.info, self.terminated_fn is not None)
