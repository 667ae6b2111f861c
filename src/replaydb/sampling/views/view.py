"""What a view is, for users to subclass; and what the built-in ones have in common."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._engine.plans.plan import Consecutive, Goals, Picks, Returns, ToTheEnd
from replaydb.batch import Batch

__all__ = ["View", "ViewSource"]

Views: TypeAlias = "View | Sequence[View] | None"
Resize = Mapping[str, tuple[int, int]] | None
Names = Iterable[str] | str | None
Agents = int | str | Sequence[int | str] | None


class ViewSource(Protocol):
    """What a view reads from. Its calls are the buffer's own."""

    def get(self, ids: ArrayLike, *, fields: Names = None, view: Views = None) -> Batch:
        """These rows, as the `agent=` and any views earlier in the list give them."""

    def steps(self, ids: ArrayLike, offsets: ArrayLike) -> NDArray[np.int64]:
        """The ids that many steps along each row's episode, with -1 outside it."""

    def step_numbers(self, ids: ArrayLike) -> NDArray[np.int64]:
        """Each row's position in its episode, from 0."""

    def steps_left(self, ids: ArrayLike) -> NDArray[np.int64]:
        """How many steps follow each row in its episode, so far."""

    def random_ids(self, size: int) -> NDArray[np.int64]:
        """Ids drawn evenly from the whole buffer, with the batch's random numbers: for negatives or goals."""


class View:
    """Builds something around each drawn row, when reading. Stored rows never change.

    Subclass it and write `build`. That runs in the process that samples, whatever kind of buffer it is.
    """

    def build(
        self, source: ViewSource, ids: NDArray[np.int64], rng: np.random.Generator
    ) -> Mapping[str, Any]:
        """Returns the batch's fields, which may nest. Each has one entry for each of the `ids`.

        Take random numbers from `rng` alone, and a resumed run gives the same batches.
        """
        raise NotImplementedError(f"{type(self).__name__} is a View, and must define build(source, ids, rng)")


class PlannedView(View):
    """One that is a plan, which is carried out where the rows are."""

    def _plan(self) -> Consecutive | Picks | ToTheEnd | Returns | Goals:
        raise NotImplementedError

    def build(
        self, source: ViewSource, ids: NDArray[np.int64], rng: np.random.Generator
    ) -> Mapping[str, Any]:
        return source.get(ids, view=self)
