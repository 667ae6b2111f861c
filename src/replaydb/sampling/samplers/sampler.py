"""What a sampler is, for users to subclass; and what the pipeline asks of one."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._engine.source import Floats, Ids
from replaydb.sampling.samplers.scope import Chosen, Rows, Scope

__all__ = ["Sampler"]


class Sampler:
    """Chooses which rows a batch has, among the valid starts of its `View`.

    Give one to `Buffer` as its default, or to a single `Buffer.sample`. Without `partition=` or `mix=`, a
    sampler treats the buffer as one. With them, it works within each partition alone.

    **Indexes.** Some draws build an index over all rows the first time, so a schedule should change these
    settings rarely: the rule for valid starts (such as the length of a `Window`), the `alpha` of
    `Prioritized`, and whether `Ranked` is used. `beta`, `NStep`, `Recent` and the `alpha` of `Ranked` may
    change with every batch.

    **`replace=False`** works with every sampler. `Ranked`, `Recent`, `ByEpisode`, your own samplers and the
    parts of a `Mixture` draw again when a row repeats. If the chances are so steep that tens of thousands of
    draws give too few new rows, that call looks at every valid start. With `Recent`, it looks only at those
    that have any real chance.

    **For a sampler of your own**, subclass this and write `Sampler.draw`. That runs in the process that
    samples, whatever kind of buffer it is. Give it an attribute `beta` if `Batch.weights` should correct for
    it. See docs/extending.md#a-sampler.

    Examples:
        >>> class Newest(rdb.Sampler):
        ...     def draw(self, rows, size, rng):
        ...         return np.full(size, len(rows) - 1), 1.0
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(obs=[10, 11, 12])
        >>> buf.sample(2, sampler=Newest())["obs"].tolist()
        [12, 12]
    """

    def draw(self, rows: Rows, size: int, rng: np.random.Generator) -> tuple[ArrayLike, ArrayLike]:
        """Draws from one partition. The buffer calls it for each partition that has a share of the batch.

        Args:
            rows: The partition's valid starts, as `Rows`.
            size: How many to draw, independently of each other.
            rng: Take random numbers from this alone, and a resumed run gives the same batches.

        Returns:
            The positions in `rows`, as `[size]`; and the chance that each had, or one number for all.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no draw(rows, size, rng), which a Sampler must define"
        )

    def chances(self, rows: Rows, positions: NDArray[np.int64]) -> ArrayLike:
        """The chance that `draw` gives each of these `positions` in `rows`. Writing it is optional.

        Without it, a mixture's `probabilities` may be NaN for rows that its other samplers drew, and
        `replace=False` raises `NotEnoughRows` if new rows are too rare to wait for.
        """
        return np.nan

    def masses(self, counts: NDArray[np.int64]) -> ArrayLike:
        """The odds of partitions whose numbers of valid starts are `counts`. By default, those numbers.

        It is used where neither `partition=` nor `mix=` sets the shares. Writing it is optional.
        """
        return counts


class Chooser(Protocol):
    """A sampler as the pipeline uses it: on a whole scope, and by id."""

    def _choose(self, scope: Scope, size: int, rng: np.random.Generator) -> Chosen:
        """Independent draws."""

    def _chances_of(self, scope: Scope, ids: Ids) -> Floats | float:
        """NaN where they are not known."""


class ChoosingSampler(Sampler):
    """One that is its own `Chooser`, since the engine keeps an index for it."""

    def _choose(self, scope: Scope, size: int, rng: np.random.Generator) -> Chosen:
        raise NotImplementedError

    def _chances_of(self, scope: Scope, ids: Ids) -> Floats | float:
        raise NotImplementedError


class Sealed:
    """For a built-in sampler. The engine draws for it, and would ignore a subclass's methods."""

    def __init_subclass__(cls) -> None:
        if Sealed not in cls.__bases__:
            raise TypeError(f"{cls.__name__} cannot extend a built-in sampler: derive it from rdb.Sampler")


def draws_for_itself(sampler: Sampler) -> bool:
    """Whether its public `draw` has to be called. A subclass of `Prioritized` may have been given one."""
    is_ours = isinstance(sampler, Sealed) or type(sampler).draw is Sampler.draw
    return not (isinstance(sampler, ChoosingSampler) and is_ours)


def checked_sampler(sampler: Any) -> Sampler:
    if not isinstance(sampler, Sampler):
        raise TypeError(f"sampler must be None, rdb.Prioritized(...) or another rdb.Sampler, not {sampler!r}")
    return sampler
