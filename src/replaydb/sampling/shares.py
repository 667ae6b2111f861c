"""Splits a batch between partitions, for draws that no single kernel call can make."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from replaydb._engine.source import Ids, Name, Shares, Source, Totals
from replaydb._kernels.read.draw import Drawer, rows_needed
from replaydb._kernels.refusals import no_partition, too_few
from replaydb._kernels.rule import ANY_ROW, StartRule


class Allotment(NamedTuple):
    """The rows that one share is drawn from: a partition's, or with no name all of them."""

    name: Name | None
    share: float
    totals: Totals
    size: int  # Its rows in this batch.


def allot(
    source: Source, shares: Shares, rule: StartRule, size: int, replace: bool, rng: np.random.Generator
) -> list[Allotment]:
    """The pools that get any of the batch. It raises unless all have the rows that they might need."""
    if shares.equally and (each := source.by_partition(rule)).drawable.any():
        usable = np.flatnonzero(each.drawable)

        def pool(k: int, count: int) -> Allotment:
            totals = Totals(int(each.candidates[k]), int(each.drawable[k]), float(each.masses[k]))
            return Allotment(each.names[k], 1 / len(usable), totals, count)

        _require(source, pool(usable[each.drawable[usable].argmin()], 0), rule, size, replace)
        counts = split(np.full(len(usable), 1 / len(usable)), size, rng)
        return list(map(pool, usable[counts > 0].tolist(), counts[counts > 0].tolist()))
    names, fractions = shares.names or (None,), shares.fractions or (1.0,)
    pools = list(
        map(Allotment, names, fractions, source.totals(rule, names), split(fractions, size, rng).tolist())
    )
    for each_pool in pools:
        _require(source, each_pool, rule, size, replace)
    return [each_pool for each_pool in pools if each_pool.size]


def _require(source: Source, pool: Allotment, rule: StartRule, size: int, replace: bool) -> None:
    if pool.totals.drawable < (needed := rows_needed(pool.share, size, replace)):
        if pool.name is not None:
            _require_rows(source, pool.name)
        raise too_few(pool.name, rule, pool.totals.candidates, pool.totals.drawable, needed)


def _require_rows(source: Source, name: Name) -> None:
    each = source.by_partition(ANY_ROW)
    filled = [each.names[k] for k in np.flatnonzero(each.candidates).tolist()]
    if name not in filled:
        raise no_partition(name, "empty" if name in each.names else "unknown", filled)


def split(shares: ArrayLike, size: int, rng: np.random.Generator) -> Ids:
    """Each gets the whole part of its share, and the fractions are drawn without bias."""
    return Drawer(rng).split(np.array(shares, np.float64), size)
