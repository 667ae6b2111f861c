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
    """Each named field at these steps from the drawn row, as `[batch, len(offsets), ...]`.

    `Offsets({"obs": [-1, 0], "action": range(16)})` reads two observations and 16 actions, and nothing else
    of those steps. Other fields come from the drawn row. `batch.masks[name]` is true at real steps.

    Attributes:
        offsets: By top-level or flat name, as stored. A dict's name covers its leaves.
        pad: Outside the episode, `"edge"` repeats the nearest real step and `"zero"` gives zeros. None draws
            only rows that have every step.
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
