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
    """Gives each row, with probability `ratio`, a goal that its episode did achieve.

    The goal is `next_obs["achieved_goal"]` at this step or a later one (`"future"`), the last (`"final"`), or
    any (`"episode"`). `reward_fn` and `terminated_fn` take batches of (achieved, desired) goals, and are
    called on the relabelled rows only. If `info` names a field, they get that as a third argument.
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
