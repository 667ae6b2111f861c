"""Sequences of consecutive steps."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.index.links import follow
from replaydb._kernels.read.gather import gather
from replaydb._kernels.table.table import Table
from replaydb._values import as_count, as_flag
from replaydb.sampling.selection import Selection
from replaydb.sampling.view import Built, View

__all__ = ["Window"]


@dataclass(frozen=True)
class Window(View):
    """`length` consecutive steps of one stream. Fields are `[batch, length, ...]`.

    Starts are drawn from the rows that have enough steps after them; with `pad`, from all rows, and the rest
    is zeros. A window stays within an episode unless `cross_episodes`, and never crosses a gap.
    """

    length: int
    pad: bool = field(default=False, kw_only=True)
    cross_episodes: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", as_count(self.length, "a window's length"))
        for name in ("pad", "cross_episodes"):
            object.__setattr__(self, name, as_flag(getattr(self, name), name))

    def _window(self) -> tuple[int, bool] | None:
        return None if self.pad or self.length == 1 else (self.length, bool(self.cross_episodes))

    def _is_multi_step(self) -> bool:
        return self.length > 1

    def _build(
        self, table: Table, selection: Selection, ids: NDArray[np.int64], generator: np.random.Generator
    ) -> Built:
        step_ids, _, _, first = follow(table, ids, self.length, self.cross_episodes, True)
        values = gather(table, selection.columns, step_ids, True)
        return Built(values, step_ids.shape, {"step_ids": step_ids, "mask": step_ids >= 0, "first": first})
