"""Sequences of consecutive steps."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from replaydb._engine.plans.plan import Consecutive
from replaydb._values import as_count, as_flag
from replaydb.sampling.views.view import PlannedView

__all__ = ["Window"]


@dataclass(frozen=True)
class Window(PlannedView):
    """`length` consecutive steps of one stream, from the drawn row on, as `[batch, before + length, ...]`.

    Attributes:
        pad: False draws only rows that have all `length` steps. Otherwise any row will do, and the rest is
            zeros (True) or repeats the nearest real step (`"edge"`).
        cross_episodes: Lets it run on into the stream's next episode. It never crosses a gap.
        before: Steps of history to put in front, such as a burn-in. They are padded where there are none.
        stride: Only steps 0, stride, 2·stride... of an episode are drawn.
    """

    length: int
    _: KW_ONLY
    pad: bool | Literal["zero", "edge"] = False
    cross_episodes: bool = False
    before: int = 0
    stride: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.pad, str):
            pad = as_flag(self.pad, "pad")
        elif self.pad in ("zero", "edge"):
            pad = self.pad == "zero" or self.pad  # type: ignore[assignment]
        else:
            raise ValueError(f'pad must be True, False or "edge", not {self.pad!r}')
        vars(self).update(
            length=as_count(self.length, "a window's length"),
            pad=pad,
            cross_episodes=as_flag(self.cross_episodes, "cross_episodes"),
            before=as_count(self.before, "before", 0),
            stride=as_count(self.stride, "stride"),
        )

    def _plan(self) -> Consecutive:
        padding: Literal["zero", "edge"] | None = (
            "edge" if self.pad == "edge" else "zero" if self.pad else None
        )
        return Consecutive(self.length, self.before, padding, self.cross_episodes, self.stride)
