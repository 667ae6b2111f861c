"""Splits a batch between partitions, for draws that no single kernel call can make."""

from typing import NamedTuple

import numpy as np

from replaydb._engine.source import Ids, Name, Shares, Source, Totals
from replaydb._kernels.read.draw import Drawer, rows_needed
from replaydb._kernels.refusals import no_partition, too_few
from replaydb._kernels.rule import ANY_ROW, StartRule


class Pool(NamedTuple):
    """The rows that one share is drawn from: a partition's, or with no name all of them."""

    name: Name | None
    share: float
    totals: Totals


def pools_of(source: Source, shares: Shares, rule: StartRule, size: int, replace: bool) -> list[Pool]:
    """Raises unless each has the rows that it may be asked for."""
    pools = []
    if shares.equally:
        each = source.by_partition(rule)
        usable = np.flatnonzero(each.drawable).tolist()
        pools = [
            Pool(each.names[k], 1 / len(usable), Totals(*(found[k].item() for found in each[1:])))
            for k in usable
        ]
    if not pools:
        names = shares.names or (None,)
        pools = list(map(Pool, names, shares.fractions or (1.0,), source.totals(rule, names)))
    for name, share, totals in pools:
        if totals.drawable < (needed := rows_needed(share, size, replace)):
            if name is not None:
                _require_rows(source, name)
            raise too_few(name, rule, totals.candidates, totals.drawable, needed)
    return pools


def _require_rows(source: Source, name: Name) -> None:
    each = source.by_partition(ANY_ROW)
    filled = [each.names[k] for k in np.flatnonzero(each.candidates).tolist()]
    if name not in filled:
        raise no_partition(name, "empty" if name in each.names else "unknown", filled)


def split(shares: list[float], size: int, rng: np.random.Generator) -> Ids:
    """Each gets the whole part of its share, and the fractions are drawn without bias."""
    return Drawer(rng).split(np.array(shares, np.float64), size)
