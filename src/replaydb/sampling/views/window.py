"""Sequences of consecutive steps."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from replaydb._engine.plans.plan import Consecutive
from replaydb._values import as_count, as_flag
from replaydb.sampling.views.view import PlannedView

__all__ = ["Window"]


@dataclass(frozen=True)
class Window(PlannedView):
    """Consecutive steps of one stream, for recurrent agents and world models.

    Every field becomes `[batch, before + length, ...]`, with the drawn row at index `before`. For each step,
    `batch.mask` says whether it is real, `batch.first` whether it begins an episode, and `batch.step_ids` has
    its id.

    Attributes:
        length: How many steps to read, from the drawn row on.
        pad: With False, only rows that have all `length` steps are valid starts. Otherwise any row will do:
            True or `"zero"` fills the missing steps with zeros, and `"edge"` repeats the nearest real step.
        cross_episodes: Lets the window run on into the stream's other episodes. It never crosses a gap.
        before: Steps of history to put in front, such as a burn-in. Missing history is padded whatever `pad`
            says.
        stride: Only steps 0, stride, 2 * stride and so on of an episode are valid starts.

    Examples:
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(obs=[10, 11, 12])
        >>> batch = buf.get(ids[:1], view=rdb.Window(2, before=1))
        >>> batch["obs"].tolist(), batch.mask.tolist()
        ([[0, 10, 11]], [[False, True, True]])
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
