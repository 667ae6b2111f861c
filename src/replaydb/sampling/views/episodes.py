"""Whole episodes."""

from dataclasses import dataclass

from replaydb._engine.plans.plan import ToTheEnd
from replaydb._values import as_count
from replaydb.sampling.views.view import PlannedView

__all__ = ["Episodes"]


@dataclass(frozen=True)
class Episodes(PlannedView):
    """Episodes from their first step, zero-padded to the batch's longest. Fields are `[batch, steps, ...]`.

    Only those that have ended and lost no row are drawn, and `batch.ids` are their first rows. One that is
    longer than `max_length` gives that many steps.
    """

    max_length: int | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None:
            vars(self)["max_length"] = as_count(self.max_length, "max_length")

    def _plan(self) -> ToTheEnd:
        return ToTheEnd(self.max_length or 1 << 61)
