"""What a loader last heard of each shard's masses, and the choice of shards by them."""

from collections.abc import Sequence

import numpy as np

from replaydb._engine.source import ByPartition, Floats, Name, Totals
from replaydb._kernels.refusals import too_heavy
from replaydb._kernels.rule import StartRule
from replaydb.distributed._ray.orders import Scope


class Masses:
    """It has the two calls of a `Source` that `allot` needs."""

    def __init__(self, scope: Scope, shards: int) -> None:
        self.scope, self._shards = scope, shards
        self._totals: dict[Name | None, Floats] = {}  # By pool: [the items of `Totals`, shard].
        self._pools_on: list[Sequence[Name | None]] = [()] * shards

    def note(self, shard: int, totals: dict[Name | None, Totals]) -> None:
        for name in self._pools_on[shard]:
            self._totals[name][:, shard] = 0
        for name, own in totals.items():
            if name not in self._totals:
                self._totals[name] = np.zeros((3, self._shards))
            self._totals[name][:, shard] = own
        self._pools_on[shard] = list(totals)

    def totals(self, rule: StartRule, partitions: Sequence[Name | None]) -> list[Totals]:
        sums = [self._totals[n].sum(axis=1).tolist() if n in self._totals else (0, 0, 0) for n in partitions]
        return [Totals(int(candidates), int(drawable), mass) for candidates, drawable, mass in sums]

    def by_partition(self, rule: StartRule) -> ByPartition:
        names = tuple(name for name in self._totals if name is not None)
        candidates, drawable, masses = np.array(self.totals(rule, names), np.float64).reshape(-1, 3).T
        return ByPartition(names, candidates.astype(np.int64), drawable.astype(np.int64), masses)

    def choose(self, name: Name | None, rows: int, points: Floats, turn: int) -> dict[int, tuple[int, float]]:
        """By shard: how many of the pool's rows to draw there, and the chance that a given one is.

        Each of the `points` in [0, 1) picks the shard that lies there when the masses are laid end to end.
        The rows are dealt to the points in turn, from number `turn`.
        """
        masses = self._totals[name][2]
        with np.errstate(over="ignore"):
            ends = masses.cumsum()
        total = float(ends[-1])
        if not np.isfinite(total):
            raise too_heavy()
        places = np.minimum(points * total, np.nextafter(total, 0))
        each, odd = divmod(rows, len(points))
        counts: dict[int, int] = {}
        for point, shard in enumerate(ends.searchsorted(places, "right").tolist()):
            counts[shard] = counts.get(shard, 0) + each + ((point - turn) % len(points) < odd)
        return {shard: (count, float(masses[shard]) / total) for shard, count in counts.items() if count}
