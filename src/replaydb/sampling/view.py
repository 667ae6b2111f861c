"""What every view has in common."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.table.table import Table
from replaydb.sampling.selection import Selection


@dataclass(slots=True)
class Built:
    """A value for each selected column, and the batch attributes that the view gives."""

    values: list[Any]
    lead: tuple[int, ...]
    attributes: dict[str, Any] = field(default_factory=dict)


class View:
    """Builds something around each drawn row, when reading. Stored rows never change."""

    def _check(self, selection: Selection) -> None:
        """Raises if the fields do not suit. It runs before anything random is drawn."""

    def _window(self) -> tuple[int, bool] | None:
        """The steps that a drawn row must have, and whether they may cross episodes. None for any row."""
        return None

    def _is_multi_step(self) -> bool:
        return True

    def _build(
        self, table: Table, selection: Selection, ids: NDArray[np.int64], generator: np.random.Generator
    ) -> Built:
        raise NotImplementedError
