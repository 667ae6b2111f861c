"""History and action chunks."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from replaydb._engine.plans.plan import Picks
from replaydb._values import as_offsets
from replaydb.sampling.views.view import PlannedView

__all__ = ["Offsets"]


@dataclass(frozen=True)
class Offsets(PlannedView):
    """Chosen steps for each field, such as a short history of observations and a chunk of actions.

    Each named field becomes `[batch, len(its offsets), ...]`, and `batch.masks[name]` is true at its real
    steps. Other fields come from the drawn row. Only the values asked for are read, so a long chunk of
    actions decodes no more pictures.

    Attributes:
        offsets: Steps from the drawn row, by top-level or flat name as stored. A dict's name covers
            everything in it, and the more specific name wins. Steps may repeat, and come in any order.
        pad: Outside the episode, `"edge"` repeats the nearest real step and `"zero"` gives zeros. Every row
            is then a valid start. With None, only the rows that have every step are.

    Examples:
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(obs=[10, 11, 12], action=[0, 1, 2])
        >>> batch = buf.get(ids[1:2], view=rdb.Offsets({"obs": [-1, 0], "action": range(3)}))
        >>> batch["obs"].tolist(), batch["action"].tolist(), batch.masks["action"].tolist()
        ([[10, 11]], [[1, 2, 2]], [[True, True, False]])
    """

    offsets: Mapping[str, Any]
    _: KW_ONLY
    pad: Literal["edge", "zero"] | None = "edge"

    def __post_init__(self) -> None:
        if not isinstance(self.offsets, Mapping) or not all(isinstance(name, str) for name in self.offsets):
            raise TypeError(
                f'Offsets takes steps by field name, as in {{"obs": [-1, 0]}}, not {self.offsets!r}'
            )
        if not self.offsets:
            raise ValueError('Offsets is empty: name a field and its steps, as in {"obs": [-1, 0]}')
        if self.pad is not None and not (isinstance(self.pad, str) and self.pad in ("edge", "zero")):
            raise ValueError(f'pad must be "edge", "zero" or None, not {self.pad!r}')
        vars(self)["offsets"] = {name: _checked(name, steps) for name, steps in self.offsets.items()}

    def __hash__(self) -> int:
        return hash(frozenset(self.offsets))

    def _plan(self) -> Picks:
        return Picks(tuple(self.offsets.items()), self.pad)


def _checked(name: str, steps: Any) -> tuple[int, ...]:
    offsets = as_offsets(steps, f"the offsets of {name!r}")
    if offsets.ndim != 1:
        raise ValueError(f"the offsets of {name!r} must be a flat list of steps, not {steps!r}")
    return tuple(offsets.tolist())
