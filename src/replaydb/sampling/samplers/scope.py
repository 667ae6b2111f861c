"""What one share of a batch is drawn from, and the same as a user's sampler sees it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from replaydb._engine.plans.plan import NO_FIELD
from replaydb._engine.source import Floats, Ids, Name, Shares, Source, Totals
from replaydb._kernels.refusals import too_few
from replaydb._kernels.rule import StartRule
from replaydb._values import as_option_array

__all__ = ["Rows"]

Chosen = tuple[Ids, Floats | float]  # Ids, and each one's chance within the scope.


class Scope(NamedTuple):
    source: Source
    partition: Name | None  # None for all of them as one.
    rule: StartRule  # The view's.
    even_rule: StartRule

    def totals(self, rule: StartRule) -> Totals:
        return self.source.totals(rule, [self.partition])[0]

    def size(self) -> int:
        """How many valid starts it has. It raises if there are none."""
        count = self.totals(self.even_rule).candidates
        if count == 0:
            raise too_few(self.partition, self.rule, 0, 0, 1)
        return count

    def partitions(self, rule: StartRule) -> tuple[tuple[Name, ...], Ids]:
        """Their names, and how many valid starts each has, if any."""
        if self.partition is not None:
            return (self.partition,), np.array([self.totals(rule).candidates], np.int64)
        return self.source.by_partition(rule)[:2]

    def draw_by_mass(self, rule: StartRule, size: int, rng: np.random.Generator) -> Chosen:
        shares = Shares(None if self.partition is None else (self.partition,))
        batch = self.source.draw(rule, shares, size, True, None, NO_FIELD, rng)
        return batch.ids, batch.probabilities


class Rows:
    """One partition's valid starts, oldest first, as `Sampler.draw` gets them.

    A position is a number from 0 to `len(rows) - 1`. So a sampler needs to know nothing of views or eviction.

    Attributes:
        partition: The partition's name.
    """

    def __init__(self, scope: Scope, partition: Name, count: int) -> None:
        """Buffers make these; the arguments are not public."""
        self._scope, self.partition, self._count = scope, partition, count

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"<Rows: {self._count:,} of partition {self.partition!r}>"

    def ids(self, positions: ArrayLike) -> Ids:
        """The ids of the rows at these `positions`, which may have any shape."""
        wanted = checked_positions(positions, self._count, "rows was given")
        return self._scope.source.oldest(self._scope.even_rule, self.partition, wanted.ravel()).reshape(
            wanted.shape
        )

    def priorities(self, positions: ArrayLike) -> Floats:
        """The priorities of the rows at these `positions`, as they were given."""
        return self._scope.source.priorities(self.ids(positions))


def checked_positions(positions: ArrayLike, count: int, whose: str) -> Ids:
    array = as_option_array(positions, "positions")
    if array.dtype.kind not in "iu" and array.size:
        raise ValueError(f"{whose} positions that are {array.dtype} values, and they must be integers")
    if array.size and not 0 <= array.min() <= array.max() < count:
        wrong = array.min() if array.min() < 0 else array.max()
        raise ValueError(
            f"{whose} the position {wrong}, but the {count:,} rows have positions 0 to {count - 1:,}"
        )
    return array.astype(np.int64, "C")
