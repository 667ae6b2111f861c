"""Whole episodes."""

from dataclasses import dataclass

from replaydb._engine.plans.plan import ToTheEnd
from replaydb._values import as_count
from replaydb.sampling.views.view import PlannedView

__all__ = ["Episodes"]


@dataclass(frozen=True)
class Episodes(PlannedView):
    """Whole episodes. Every field becomes `[batch, steps, ...]`, padded with zeros to the batch's longest.

    The valid starts are the first rows of the episodes that have ended, by a flag or a cut, and have lost no
    row. `batch.ids` has those rows. `batch.mask`, `batch.first` and `batch.step_ids` are as for `Window`.

    Attributes:
        max_length: A longer episode gives only its first `max_length` steps.

    Examples:
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(obs=[1, 2, 3, 4], done=[False, True, True, False])
        >>> buf.count(rdb.Episodes())  # The third has not ended.
        2
        >>> buf.get([0, 2], view=rdb.Episodes())["obs"].tolist()
        [[1, 2], [3, 0]]
    """

    max_length: int | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None:
            vars(self)["max_length"] = as_count(self.max_length, "max_length")

    def _plan(self) -> ToTheEnd:
        return ToTheEnd(self.max_length or 1 << 61)
