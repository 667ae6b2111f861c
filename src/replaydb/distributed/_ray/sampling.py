"""Draws one batch from all shards, with the chances that one buffer holding all the rows would give."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.selection import Selection
from replaydb._kernels.table.streams import plain_name
from replaydb._values import as_real
from replaydb.batch import Batch
from replaydb.distributed._names import Name
from replaydb.distributed._ray.batches import Part, join
from replaydb.distributed._ray.group import Group, Outdated
from replaydb.distributed._ray.ledger import Summary
from replaydb.errors import NotEnoughRows
from replaydb.sampling.views.view import View

Floats = NDArray[np.float64]
# Candidates, those with a chance, and mass: by partition, or under None for all together.
Measures = Mapping[Name | None, tuple[int, int, float]]


class Measured(NamedTuple):
    summary: Summary
    measures: Measures
    ticket: int


class Reading(NamedTuple):
    """What to build around each row."""

    view: View | None = None
    fields: tuple[str, ...] | None = None
    agent: Name | None = None


class Request(NamedTuple):
    size: int
    replace: bool
    shares: Mapping[Name | None, float] | None  # None for equal ones.
    beta: float | None
    reading: Reading


class Runners(NamedTuple):
    """Rows in the order in which a draw without replacement reaches them, and when it does."""

    ids: NDArray[np.int64]
    chances: Floats
    times: Floats


class _Pool(NamedTuple):
    """The rows that one share of the batch is drawn from: a partition's, or with no name all of them."""

    name: Name | None
    share: float
    candidates: int
    drawable: int
    odds: Floats  # Each shard's part of the mass.


def sample(
    group: Group,
    measured: Sequence[Measured],
    request: Request,
    selection: Selection,
    generator: np.random.Generator,
) -> Batch:
    pools = _pools(group, [shard.measures for shard in measured], request)
    counts = _allot(pools, request, generator)
    drawing = _with_replacement if request.replace else _without_replacement
    parts, pool_of, within = drawing(group, pools, counts, request.reading, generator)

    order = generator.permutation(request.size)
    pool_of, within = pool_of[order], within[order]
    probabilities = within * np.array([pool.share for pool in pools])[pool_of]
    weights = None
    if request.beta is not None:
        relative = within * np.array([pool.candidates for pool in pools])[pool_of]
        ratios = np.divide(relative.min(), relative, out=np.ones(request.size), where=relative > 0)
        weights = (ratios**request.beta).astype(np.float32)
    numbered = all(shard.summary.numbered for shard in measured)
    return join(parts, order, selection, numbered, probabilities, weights)


def _pools(group: Group, measures: Sequence[Measures], request: Request) -> list[_Pool]:
    def pool(name: Name | None, share: float) -> _Pool:
        by_shard = [
            list(found.values()) if name is None else [found.get(name, (0, 0, 0.0))] for found in measures
        ]
        masses = np.array([sum(mass for _, _, mass in held) for held in by_shard], np.float64)
        candidates, drawable = (sum(entry[k] for held in by_shard for entry in held) for k in (0, 1))
        return _Pool(name, share, int(candidates), int(drawable), masses / (masses.sum() or 1))

    if request.shares is None:
        usable = [found for name in _filled(measures) if (found := pool(name, 1)).drawable]
        return [found._replace(share=1 / len(usable)) for found in usable] or [pool(None, 1)]
    if absent := [name for name in request.shares if not any(name in found for found in measures)]:
        filled = _filled([shard.measures for shard in group.all("measure", None, None, False)])
        listed = f"{filled[:20]}{' and more' if len(filled) > 20 else ''}"
        raise NotEnoughRows(f"partition {absent[0]!r} is unknown or empty; those with rows are {listed}")
    return [pool(name, share) for name, share in request.shares.items()]


def _filled(measures: Sequence[Measures]) -> list[Name | None]:
    return list(dict.fromkeys(name for found in measures for name in found))


def shares_of(partition: Any, mix: Any) -> Mapping[Name | None, float] | None:
    """As `Request` has them."""
    if partition is not None and mix is not None:
        raise ValueError("pass partition= or mix=, not both")
    if mix is None:
        return {None if partition is None else plain_name(partition, "partition"): 1}
    if isinstance(mix, str) and mix == "equal":
        return None
    if not isinstance(mix, Mapping):
        raise ValueError(f'mix is "equal" or a dict of shares by partition, not {mix!r}')
    shares = {
        plain_name(name, "partition"): as_real(share, f"the share of partition {name!r}")
        for name, share in mix.items()
    }
    if len(shares) < len(mix):
        raise ValueError(f"mix names a partition twice: {dict(mix)}")
    largest = max(shares.values(), default=0)
    if largest == 0:
        raise ValueError(f"the shares in mix are all zero: {dict(mix)}")
    total = math.fsum(share / largest for share in shares.values())
    return {name: share / largest / total for name, share in shares.items() if share}


def _allot(pools: list[_Pool], request: Request, generator: np.random.Generator) -> list[int]:
    """Each pool gets the whole part of its share. One systematic draw hands out the fractions."""
    owed = np.array([pool.share for pool in pools], np.float64) * request.size
    owed = np.where(abs(owed - owed.round()) < 1e-12 * request.size, owed.round(), owed)
    for pool, due in zip(pools, owed, strict=True):
        _require(pool, 1 if request.replace else max(math.ceil(due), 1), request.reading.view)
    counts = np.floor(owed).astype(np.int64)
    fractional = np.flatnonzero(owed != counts)
    marks = generator.random() + np.arange(request.size - counts.sum())
    reached = np.cumsum((owed - counts)[fractional])[:-1].searchsorted(marks, "right")
    np.add.at(counts, fractional[reached], 1)
    return [int(count) for count in counts]


def _require(pool: _Pool, needed: int, view: View | None) -> None:
    if pool.drawable >= needed:
        return
    where = "the buffer" if pool.name is None else f"partition {pool.name!r}"
    windows = view is not None and view._window() is not None
    what = "valid window starts" if windows else "rows"
    if pool.candidates == 0 and windows:
        raise NotEnoughRows(
            f"{where} has no valid window start: no stream has that many consecutive steps in one episode. "
            "Add rows, or use a shorter Window, pad=True or cross_episodes=True"
        )
    if pool.candidates == 0:
        raise NotEnoughRows(f"{where} is empty: add rows before sampling")
    what += " with a priority above 0" * (pool.drawable < pool.candidates)
    if pool.drawable == 0:
        raise NotEnoughRows(f"{where} has no {what}: raise a priority, or the sampler's eps")
    raise NotEnoughRows(
        f"{where} has {pool.drawable:,} {what}, and drawing without replacement needs {needed:,}"
    )


def _ask(
    group: Group,
    method: str,
    pools: list[_Pool],
    wanted: NDArray[np.int64],
    reading: Reading,
    generator: np.random.Generator,
) -> dict[int, Any]:
    """`wanted[pool, shard]` rows from each shard, which gets a seed of its own."""
    seeds = generator.integers(1 << 63, size=len(group)).tolist()
    arguments = {
        shard: ([(pools[k].name, int(column[k])) for k in np.flatnonzero(column)], reading, seeds[shard])
        for shard, column in enumerate(wanted.T)
        if column.any()
    }
    return group.some(method, arguments)


def _with_replacement(
    group: Group, pools: list[_Pool], counts: list[int], reading: Reading, generator: np.random.Generator
) -> tuple[list[Part], NDArray[np.intp], Floats]:
    """The parts, and each of their rows' pool and chance within it."""
    wanted = np.zeros((len(pools), len(group)), np.int64)
    for k, (pool, count) in enumerate(zip(pools, counts, strict=True)):
        if count:
            holders = np.flatnonzero(pool.odds)
            wanted[k, holders] = generator.multinomial(count, pool.odds[holders])
    answers = _ask(group, "draw", pools, wanted, reading, generator)
    odds = np.array([pool.odds for pool in pools])
    pool_of = {shard: np.repeat(np.arange(len(pools)), wanted[:, shard]) for shard in answers}
    # The shard's odds as they were used, times the chance in it as it was used: true even while others write.
    within = [odds[pool_of[shard], shard] * chances for shard, (_, chances) in answers.items()]
    return [part for part, _ in answers.values()], np.concatenate([*pool_of.values()]), np.concatenate(within)


def _without_replacement(
    group: Group, pools: list[_Pool], counts: list[int], reading: Reading, generator: np.random.Generator
) -> tuple[list[Part], NDArray[np.intp], Floats]:
    """A race: each row arrives after an exponential time at the rate of its mass, and the first ones win.

    That is the same as drawing one row at a time from those left. Shards send only their leaders' ids.
    """
    wanted = np.array([(pool.odds > 0) * count for pool, count in zip(pools, counts, strict=True)], np.int64)
    answers = _ask(group, "race", pools, wanted, reading, generator)
    winners: dict[int, list[tuple[NDArray[np.int64], NDArray[np.intp], Floats]]] = {}
    for k in np.flatnonzero(counts):
        entered: dict[int, Runners] = {
            shard: answers[shard].pop(0) for shard in np.flatnonzero(wanted[k]).tolist()
        }
        times = np.concatenate([runners.times for runners in entered.values()])
        if len(times) < counts[k]:
            raise Outdated
        shard_of = np.repeat(list(entered), [len(runners.ids) for runners in entered.values()])
        wins = np.bincount(shard_of[np.argsort(times, kind="stable")[: counts[k]]])
        for shard in np.flatnonzero(wins).tolist():
            ids, chances, _ = (values[: wins[shard]] for values in entered[shard])
            won = (ids, np.full(len(ids), k), chances * pools[k].odds[shard])
            winners.setdefault(shard, []).append(won)  # type: ignore[arg-type]
    seeds = generator.integers(1 << 63, size=len(group)).tolist()
    arguments = {
        shard: (np.concatenate([ids for ids, _, _ in won]), reading, seeds[shard])
        for shard, won in winners.items()
    }
    parts = list(group.some("build", arguments).values())
    entries = [entry for won in winners.values() for entry in won]
    return (
        parts,
        np.concatenate([entry[1] for entry in entries]),
        np.concatenate([entry[2] for entry in entries]),
    )


def arrival_times(chances: Floats, mass: float, exhaustive: bool, generator: np.random.Generator) -> Floats:
    """When rows drawn in this order arrive. Each wait is exponential, at the rate of the mass still out."""
    undrawn = 0 if exhaustive else max(1 - math.fsum(chances), 0)
    with np.errstate(divide="ignore", over="ignore"):
        remaining = (np.cumsum(chances[::-1])[::-1] + undrawn) * mass
        return np.cumsum(generator.standard_exponential(len(chances)) / remaining)
