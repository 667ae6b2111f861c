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
    """Gives each valid start once, oldest first. If too few are waiting, it raises `NotEnoughRows`.

    `buf.count(queued=True)` says how many are waiting. Several partitions give rows in proportion to what is
    waiting in them. Its probabilities are 1.

    The buffer keeps the queue's position: one in each stream, which all views share and checkpoints save. A
    call that fails does not move it. For `Buffer.close`, moving it counts as only sampling. A loader does not
    draw ahead with it, and `ReplayDataset` refuses it.

    In a `Mixture`, the other samplers fill in what it lacks, and each row that it gave has `1 / batch_size`
    added to its probability.

    Examples:
        >>> buf = rdb.Buffer(100, sampler=rdb.Queue())
        >>> ids = buf.extend(step=np.arange(5))
        >>> buf.sample(2)["step"].tolist(), buf.sample(2)["step"].tolist(), buf.count(queued=True)
        ([0, 1], [2, 3], 1)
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
