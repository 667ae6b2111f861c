"""Turns `view=`, `fields=` and `agent=` into one plan, and what is left for the caller to run."""

from typing import Any

from replaydb._engine.plans.pictures import checked_sizes
from replaydb._engine.plans.plan import Consecutive, Goals, ReadPlan, Returns
from replaydb._engine.selection import checked_selection
from replaydb.sampling.views.hindsight import Hindsight
from replaydb.sampling.views.view import PlannedView, View


class Shape:
    """What to make of each row.

    Attributes:
        plan: For the built-in views.
        hindsight: Its functions finish what the plan has read.
        own: The user's views. The last builds the batch, from what the others give.
    """

    hindsight: Hindsight | None = None
    own: tuple[View, ...] = ()
    planned: tuple[PlannedView, ...] = ()

    def __init__(
        self, view: Any, fields: Any, agent: Any, resize: Any = None, building: View | None = None
    ) -> None:
        """`building` is a subclass of a built-in view whose `build` is asking, so only its plan counts."""
        fields, agent = checked_selection(fields, agent)
        parts: dict[str, Any] = {} if resize is None else {"resize": checked_sizes(resize)}
        for each in view if isinstance(view, list | tuple) else () if view is None else (view,):
            if not isinstance(each, View):
                raise TypeError(
                    "view must be rdb.NStep(...), rdb.Window(...), rdb.Offsets(...), rdb.Episodes(), "
                    f"rdb.Hindsight(...), an rdb.View of your own, or a list of them; not {each!r}"
                )
            if isinstance(each, PlannedView):
                self._add(each, parts)
            if type(each).build is not PlannedView.build and not (
                each is building and isinstance(each, PlannedView)
            ):
                self.own += (each,)
        self.plan = plan = ReadPlan(fields, agent, **parts)
        if plan.goals and isinstance(plan.steps, Consecutive) and plan.steps.cross_episodes:
            raise ValueError(
                "Hindsight cannot be combined with cross_episodes=True: a goal belongs to one episode"
            )

    def _add(self, view: PlannedView, parts: dict[str, Any]) -> None:
        part = view._plan()
        role = _role_of(part)
        if self.own:
            raise ValueError(
                f"{type(self.own[0]).__name__} and {type(view).__name__} cannot be combined in that order: "
                "your own views build on the built-in ones, so put them last"
            )
        if role in parts:
            other = next(other for other in self.planned if _role_of(other._plan()) == role)
            raise ValueError(
                f"{type(other).__name__} and {type(view).__name__} cannot be combined: {_CLASHES[role]}"
            )
        parts[role] = part
        self.planned += (view,)
        if isinstance(view, Hindsight):
            self.hindsight = view


_CLASHES = {
    "steps": "each says which steps to read. Keep one",
    "returns": "a reward can be summed only once",
    "goals": "a row can have only one goal",
}


def _role_of(part: object) -> str:
    return "returns" if type(part) is Returns else "goals" if type(part) is Goals else "steps"
