"""What a loader last heard of each shard's masses, and the choice of shards by them."""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np

from replaydb._engine.source import ByPartition, Name, Totals
from replaydb._kernels.refusals import too_heavy
from replaydb._kernels.rule import StartRule
from replaydb.distributed._ray.orders import Scope

_NOTHING = Totals(0, 0, 0.0)


class Masses:
    """It has the two calls of a `Source` that `allot` needs."""

    def __init__(self, scope: Scope, shards: int) -> None:
        self.scope = scope
        self._by_shard: list[dict[Name | None, Totals]] = [{}] * shards

    def note(self, shard: int, totals: dict[Name | None, Totals]) -> None:
        self._by_shard[shard] = totals

    def _of(self, name: Name | None) -> list[Totals]:
        return [totals.get(name, _NOTHING) for totals in self._by_shard]

    def totals(self, rule: StartRule, partitions: Sequence[Name | None]) -> list[Totals]:
        return [Totals(*map(sum, zip(*self._of(name), strict=True))) for name in partitions]

    def by_partition(self, rule: StartRule) -> ByPartition:
        names = tuple(name for name in dict.fromkeys(itertools.chain(*self._by_shard)) if name is not None)
        candidates, drawable, masses = np.array(self.totals(rule, names), np.float64).reshape(-1, 3).T
        return ByPartition(names, candidates.astype(np.int64), drawable.astype(np.int64), masses)

    def choose(
        self, name: Name | None, rows: int, fanout: int, offset: float, turn: float
    ) -> dict[int, tuple[int, float]]:
        """By shard: how many of the pool's rows to draw there, and the chance that a given one is.

        The masses are laid end to end, and `fanout` evenly spaced points each pick the shard that they fall
        in. The rows are dealt to the points. `offset` and `turn` are random in [0, 1): they place the first
        point, and choose the one that is dealt to first.
        """
        masses = [totals.mass for totals in self._of(name)]
        ends = list(itertools.accumulate(masses))
        if not math.isfinite(total := ends[-1]):
            raise too_heavy()
        each, odd = divmod(rows, fanout)
        counts: dict[int, int] = {}
        for point in range(fanout):
            shard = bisect.bisect(ends, min((point + offset) / fanout * total, math.nextafter(total, 0)))
            counts[shard] = counts.get(shard, 0) + each + ((point - int(turn * fanout)) % fanout < odd)
        return {shard: (count, masses[shard] / total) for shard, count in counts.items() if count}
