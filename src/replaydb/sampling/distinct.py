"""Draws without replacement from any sampler: as if each draw were repeated until it gave a new row."""

import numpy as np

from replaydb._engine.source import Floats, Ids
from replaydb._kernels.refusals import too_few
from replaydb.errors import NotEnoughRows
from replaydb.sampling.samplers.by_position import chooser_of
from replaydb.sampling.samplers.recent import Recent
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.samplers.scope import Scope

_MOST_DRAWS, _MOST_DRAWS_PER_ROW = 1 << 16, 64


def choose_distinct(
    sampler: Sampler, scope: Scope, size: int, taken: Ids, rng: np.random.Generator
) -> tuple[Ids, Floats]:
    """None of them is among those `taken`. The chances are those of a first draw."""
    if (count := scope.size()) < size + len(taken):
        raise too_few(scope.partition, scope.rule, count, count, size + len(taken))
    ids, chances, draws = taken, np.zeros(len(taken)), size + size // 4 + 8
    wanted = len(taken) + size
    while len(ids) < wanted and draws < _MOST_DRAWS + _MOST_DRAWS_PER_ROW * size:
        more, their_chances = chooser_of(sampler)._choose(scope, draws, rng)
        ids, chances = np.append(ids, more), np.append(chances, np.broadcast_to(their_chances, draws))
        firsts = np.sort(np.unique(ids, return_index=True)[1])[:wanted]
        ids, chances, draws = ids[firsts], chances[firsts], 4 * draws
    if len(ids) < wanted:
        more, their_chances = _race(sampler, scope, wanted - len(ids), ids, rng)
        ids, chances = np.append(ids, more), np.append(chances, their_chances)
        if len(ids) < wanted:
            raise NotEnoughRows(
                f"the sampler gives only {len(ids) - len(taken):,} different rows, and drawing without "
                f"replacement needs {size:,}"
            )
    return ids[len(taken) :], chances[len(taken) :]


def _race(
    sampler: Sampler, scope: Scope, size: int, taken: Ids, rng: np.random.Generator
) -> tuple[Ids, Floats]:
    """For when new rows have become too rare to wait for."""
    ids = np.setdiff1d(_candidates(sampler, scope, size + len(taken)), taken)
    chances = np.broadcast_to(chooser_of(sampler)._chances_of(scope, ids), len(ids))
    ids, chances = ids[chances > 0], chances[chances > 0]
    winners = np.argsort(-np.log(chances) - rng.gumbel(size=len(ids)))[:size]
    return ids[winners], chances[winners]


def _candidates(sampler: Sampler, scope: Scope, size: int) -> Ids:
    if not isinstance(sampler, Recent):
        return scope.source.starts(scope.even_rule, scope.partition)
    names, counts = scope.partitions(scope.even_rule)
    newest = [
        scope.source.oldest(
            scope.even_rule, name, np.arange(max(count - sampler._reach(size), 0), count, dtype=np.int64)
        )
        for name, count in zip(names, counts.tolist(), strict=True)
        if count
    ]
    return np.concatenate(newest)
