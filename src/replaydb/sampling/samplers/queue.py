"""Each row once, oldest first."""

from dataclasses import dataclass

import numpy as np

from replaydb._engine.source import Ids
from replaydb._kernels.read.draw import Drawer
from replaydb.sampling.samplers.sampler import Sampler, Sealed
from replaydb.sampling.samplers.scope import Scope

__all__ = ["Queue"]


@dataclass(frozen=True)
class Queue(Sampler, Sealed):
    """Gives the oldest valid starts that it has not yet given, each once, or raises `NotEnoughRows`.

    Its position belongs to the buffer, and checkpoints save it. In a `Mixture`, the others fill in what it
    lacks. Several partitions give rows in proportion to what is waiting in them.
    """


def waiting(scope: Scope, most: int, rng: np.random.Generator) -> Ids:
    """What the queue would give next. It always takes a random number, by which others see that it moved."""
    rule = scope.rule.evenly(waiting=True)
    names, counts = scope.partitions(rule)
    total = int(counts.sum())
    if total == 0:
        return np.empty(0, np.int64)
    sizes = np.minimum(Drawer(rng).split(counts / total, min(most, total)), counts)
    each = [
        scope.source.oldest(rule, names[k], np.arange(sizes[k], dtype=np.int64))
        for k in np.flatnonzero(sizes).tolist()
    ]
    return np.concatenate([np.empty(0, np.int64), *each])
