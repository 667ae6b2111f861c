"""The shards' sorted lists as one, which is never built: the row at a position, and the position of a row.

Rows are in order of their keys, then of their shards, and then as in their own lists.
"""

from collections.abc import Sequence

import numpy as np

from replaydb._engine.source import Ids, Outdated
from replaydb.distributed._ray.group import Group
from replaydb.distributed._ray.ids import holders, positions_by_shard
from replaydb.distributed._ray.sorted_lists import Extent, Keys, Sorting

_WAYS = 32  # Pivots for each wanted position. So a round keeps about a thirtieth of the rows in question.
_FEWEST_WAYS, _FEWEST_PIVOTS, _MOST_COUNTS = 4, 1024, 1 << 20
_ROWS_FETCHED_PER_PIVOT = 8
_MOST_ROUNDS = 64  # Lists that keep changing need not narrow.
_GOLDEN = (5**0.5 - 1) / 2


class Merged:
    """A gap is a stretch of each shard's list, among which some wanted position lies.

    `low[gap, shard]` and `high[gap, shard]` bound it. All of a gap's rows come before those of the next.
    """

    def __init__(self, group: Group, sorting: Sorting, extents: Sequence[Extent]) -> None:
        self._group, self._sorting, self._extents = group, sorting, extents
        self._sizes = np.array([extent.totals.candidates for extent in extents], np.int64)
        self._filled: list[int] = np.flatnonzero(self._sizes).tolist()

    def ids_at(self, positions: Ids) -> Ids:
        """Raises `Outdated` if one of the rows has gone since the lists were measured."""
        if not len(positions):
            return np.empty(0, np.int64)
        if positions.min() < 0 or positions.max() >= self._sizes.sum():
            raise Outdated
        wanted, order = np.unique(positions, return_inverse=True)
        if len(self._filled) == 1:
            ids, _ = self._entries(np.full(len(wanted), self._filled[0], np.int64), wanted)
        else:
            ids = self._select(wanted)
        if ids.min() < 0:
            raise Outdated
        return ids[order]

    def _select(self, wanted: Ids) -> Ids:
        shards = len(self._sizes)
        pivots = min(max(_WAYS * len(wanted), _FEWEST_PIVOTS), _MOST_COUNTS // shards)
        pivots = max(pivots, _FEWEST_WAYS * len(wanted))
        # The first few positions, which a queue wants, are thus always read in one go.
        most_fetched = max(_ROWS_FETCHED_PER_PIVOT * pivots, shards * len(wanted))
        bounds = np.array([0 * self._sizes, self._sizes])
        for _ in range(_MOST_ROUNDS):
            low, high, gap_of = _gaps(bounds, wanted)
            sizes = (high - low).sum(axis=1)
            if (rows := int(sizes.sum())) <= most_fetched:
                gap, shard, position = _located(low, high, np.arange(rows, dtype=np.int64))
                ids, keys = self._entries(shard, position)
                skipped = low.sum(axis=1) - (np.cumsum(sizes) - sizes)
                found: Ids = ids[np.lexsort((keys, gap))[wanted - skipped[gap_of]]]
                return found
            # Even steps would pick the same places in shards that were filled in turn.
            spread = np.unique(
                (np.arange(1, pivots + 1, dtype=np.int64) * _GOLDEN % 1 * rows).astype(np.int64)
            )
            gap, shard, position = _located(low, high, spread)
            before = self._counts(self._entries(shard, position)[1], shard).clip(low[gap], high[gap])
            is_own = shard[:, None] == np.arange(shards, dtype=np.int64)
            before[is_own] = position
            # Cutting on both sides of a pivot narrows its gap even if it is the first row there.
            bounds = np.sort(np.concatenate([low, high, before, before + is_own]), axis=0)
        raise Outdated

    def _entries(self, shard_of: Ids, positions: Ids) -> tuple[Ids, Keys]:
        split = positions_by_shard(shard_of)
        calls = {k: (self._sorting, self._extents[k], positions[at]) for k, at in split.items()}
        ids, keys = zip(*self._group.read("entries", calls).values(), strict=True)
        order = np.argsort(np.concatenate([*split.values()]), kind="stable")
        return np.concatenate(ids)[order], np.concatenate(keys)[order]

    def _counts(self, keys: Keys, shard_of: Ids) -> Ids:
        """`[row, shard]`: how many rows of each other shard come before rows with these keys and shards."""
        others = {k: at for k in self._filled if len(at := np.flatnonzero(shard_of != k))}
        calls = {k: (self._sorting, self._extents[k], keys[at], shard_of[at] > k) for k, at in others.items()}
        counts = np.zeros((len(keys), len(self._sizes)), np.int64)
        for shard, found in self._group.read("count_before", calls).items():
            counts[others[shard], shard] = found
        return counts

    def positions_of(self, ids: Ids) -> Ids:
        """The inverse of `ids_at`."""
        split = holders(ids, len(self._sizes))
        calls = {k: (self._sorting, self._extents[k], ids[at]) for k, at in split.items()}
        own, keys = map(np.concatenate, zip(*self._group.read("locate", calls).values(), strict=True))
        shard_of = np.repeat(list(split), [len(at) for at in split.values()])
        positions = np.where(own < 0, -1, own + self._counts(keys, shard_of).sum(axis=1))
        return positions[np.argsort(np.concatenate([*split.values()]))]


def _gaps(bounds: Ids, wanted: Ids) -> tuple[Ids, Ids, Ids]:
    """The gaps between these cuts through the lists that hold wanted positions, and which holds each."""
    cut_before = bounds.sum(axis=1).searchsorted(wanted, "right") - 1
    cuts, first, gap_of = np.unique(cut_before, return_index=True, return_inverse=True)
    low, high, last = bounds[cuts], bounds[cuts + 1], np.append(first[1:], len(wanted)) - 1
    # The first n rows of a gap are among the first n of each shard's stretch, and so for the last.
    high = np.minimum(high, low + (wanted[last] + 1 - low.sum(axis=1))[:, None])
    low = np.maximum(low, high - (high.sum(axis=1) - wanted[first])[:, None])
    return low, high, gap_of


def _located(low: Ids, high: Ids, offsets: Ids) -> tuple[Ids, Ids, Ids]:
    """The gap, shard and position at these offsets into all the stretches, laid end to end."""
    ends: Ids = np.cumsum(high - low)
    stretch = ends.searchsorted(offsets, "right")
    gap, shard = np.divmod(stretch, low.shape[1])
    return gap, shard, high[gap, shard] - (ends[stretch] - offsets)
