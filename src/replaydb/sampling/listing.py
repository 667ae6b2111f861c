"""A list of rows in the order in which samplers count them: by partition, and then oldest first."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.source import Ids, Name, Source

Span = tuple[int, int]

IDS_ALONE = ReadPlan(fields=(), with_attrs=False)


class Listing:
    """Partition k has `ids[bounds[k] : bounds[k + 1]]`. It never changes."""

    def __init__(self, ids: Ids, names: tuple[Name, ...], bounds: Ids) -> None:
        self.ids, self.names, self.bounds = ids, names, bounds
        self._spans: dict[Name | None, Span] = dict(zip(names, pairwise(bounds.tolist()), strict=True))
        self._spans[None] = 0, len(ids)

    def __reduce__(self) -> tuple[object, ...]:
        return Listing, (self.ids, self.names, self.bounds)

    def span(self, partition: Name | None) -> Span:
        return self._spans.get(partition, (0, 0))

    def of(self, partition: Name | None) -> Ids:
        return self.ids[slice(*self.span(partition))]

    def kept(self, mask: NDArray[np.bool_]) -> "Listing":
        if mask.all():
            return self
        positions = np.flatnonzero(mask)
        return Listing(self.ids[positions], self.names, positions.searchsorted(self.bounds))

    @cached_property
    def _by_id(self) -> Ids | None:
        """None where the ids rise, as they do but for shards."""
        return None if (self.ids[1:] > self.ids[:-1]).all() else self.ids.argsort()

    def positions(self, ids: Ids) -> Ids:
        """-1 for an id that is not listed."""
        if not len(self.ids):
            return np.full(ids.shape, -1, np.int64)
        found = np.minimum(self.ids.searchsorted(ids, sorter=self._by_id), len(self.ids) - 1)
        found = found if self._by_id is None else self._by_id[found]
        return np.where(self.ids[found] == ids, found, -1)

    def having(self, ids: Ids) -> NDArray[np.bool_]:
        """Which of the listed rows are among these."""
        mask = np.zeros(len(self.ids) + 1, bool)
        mask[self.positions(ids)] = True
        return mask[:-1]


def listing_of(source: Source, ordered: Ids) -> Listing:
    """For live ids that are in order already."""
    if not len(ordered):
        return Listing(ordered, (), np.zeros(1, np.int64))
    partitions = source.read(ordered, IDS_ALONE, None).partitions
    firsts = np.flatnonzero(np.r_[True, partitions[1:] != partitions[:-1]])
    return Listing(ordered, tuple(partitions[firsts].tolist()), np.append(firsts, len(ordered)))
