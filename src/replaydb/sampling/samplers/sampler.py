"""What a sampler is, for users to subclass; and what the pipeline asks of one."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._engine.source import Floats, Ids
from replaydb.sampling.samplers.scope import Chosen, Rows, Scope

__all__ = ["Sampler"]


class Sampler:
    """Chooses which rows a batch has.

    Subclass it and write `draw`. That runs in the process that samples, whatever kind of buffer it is.

    `batch.weights` are 1, unless the call or the sampler has a `beta` for their exponent.
    """

    def draw(self, rows: Rows, size: int, rng: np.random.Generator) -> tuple[ArrayLike, ArrayLike]:
        """Returns `size` positions in `rows`, drawn independently, and the chance that each had.

        It is called for each partition that has a share of the batch. Take random numbers from `rng` alone,
        and a resumed run gives the same batches.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no draw(rows, size, rng), which a Sampler must define"
        )

    def chances(self, rows: Rows, positions: NDArray[np.int64]) -> ArrayLike:
        """The chance that `draw` gives each of these positions. A `Mixture` needs it."""
        return np.nan

    def masses(self, counts: NDArray[np.int64]) -> ArrayLike:
        """The odds of partitions with these numbers of rows, unless `partition` or `mix` sets them."""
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
