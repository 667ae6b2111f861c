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
    """What `View.build` reads from."""

    def get(self, ids: ArrayLike, *, fields: Names = None, view: Views = None) -> Batch:
        """As `Buffer.get`, with the call's `agent=` and the views earlier in the list applied.

        `view` adds to those views.
        """

    def steps(self, ids: ArrayLike, offsets: ArrayLike) -> NDArray[np.int64]:
        """As `Buffer.steps`. It gives -1 outside the episode, which `get` refuses."""

    def step_numbers(self, ids: ArrayLike) -> NDArray[np.int64]:
        """As `Buffer.step_numbers`."""

    def steps_left(self, ids: ArrayLike) -> NDArray[np.int64]:
        """As `Buffer.steps_left`."""

    def random_ids(self, size: int) -> NDArray[np.int64]:
        """Draws `size` ids evenly from all the buffer's rows, whatever the call's partition or views.

        It uses the batch's random numbers. That suits negatives, and goals from anywhere.
        """


class View:
    """Says what is read around each drawn row. It works when reading, so stored rows never change.

    A view also says which rows may be drawn: its *valid starts*. A `Sampler` chooses among those. Steps are
    numbered from the episode's true start, even once that has been evicted. A step that has been evicted or
    removed counts as outside the episode, and so do the steps beyond it.

    **A list combines views.** It may have one of `Window`, `Offsets` and `Episodes`, one `NStep` and one
    `Hindsight`, in any order. Your own views come after those.

    - `NStep` with `Window` or `Episodes`: every step has its own return, which may reach past the window.
      `batch.discount` and `batch.steps` are `[batch, steps]`, and are padded like the fields.
    - `NStep` with `Offsets`: `batch.discount` and `batch.steps` have the offsets of `reward`, if it has any.
    - `Hindsight` with any other: one goal is picked for the drawn row, and applies to every step that is
      read. Returns use the new rewards, and stop at a new termination. Every field is read at every step that
      the list can reach. `cross_episodes` is refused.

    **For a view of your own**, subclass this and write `View.build`. That runs in the process that samples,
    whatever kind of buffer it is. See docs/extending.md#a-view.

    Examples:
        >>> class WithStepNumber(rdb.View):
        ...     def build(self, source, ids, rng):
        ...         return {**source.get(ids), "t": source.step_numbers(ids)}
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(done=[False, True, False])
        >>> buf.get(ids, view=WithStepNumber())["t"].tolist()
        [0, 1, 0]
    """

    def build(
        self, source: ViewSource, ids: NDArray[np.int64], rng: np.random.Generator
    ) -> Mapping[str, Any]:
        """Makes a batch's fields. The buffer calls it.

        The batch keeps `discount`, `mask` and the like from `source.get(ids)`, and `fields=` chooses among
        the fields afterwards.

        Args:
            source: The `ViewSource` to read from.
            ids: The drawn rows, as int64 `[batch]`.
            rng: Take random numbers from this alone, and a resumed run gives the same batches.

        Returns:
            A dict of fields, which may nest. Each is an array or a list, with one entry for each id.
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
