"""Draws by mass from all shards, with the chances that one buffer holding all the rows would give."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.plans.steps import MissingSteps
from replaydb._engine.source import Floats, Ids, Outdated
from replaydb._kernels.refusals import too_heavy
from replaydb._kernels.rule import StartRule
from replaydb.batch import Parts
from replaydb.distributed._ray.group import Group
from replaydb.sampling.shares import Allotment

FittedPlan = tuple[ReadPlan, int]  # With the digest of the fields that the handle has fitted it to.


class Drawn(NamedTuple):
    """The shards' parts, and for each of their rows, end to end, its pool and its chance within that."""

    parts: list[Parts]
    pool_of: Ids
    chances: Floats


class Runners(NamedTuple):
    """Rows in the order in which a draw without replacement reaches them, and when it does."""

    ids: Ids
    chances: Floats
    times: Floats


def seeds_for(group: Group, rng: np.random.Generator) -> list[int]:
    seeds: list[int] = rng.integers(1 << 63, size=len(group)).tolist()
    return seeds


class Draw:
    def __init__(
        self,
        group: Group,
        rule: StartRule,
        pools: Sequence[Allotment],
        masses: Floats,
        rng: np.random.Generator,
    ) -> None:
        """`masses[pool, shard]` is how much of each pool each shard holds."""
        self._group, self._rule, self._rng = group, rule, rng
        self._names = [pool.name for pool in pools]
        self._odds = np.array([_odds(own) for own in masses])

    def _ask(self, method: str, wanted: Ids, *args: Any) -> dict[int, Any]:
        """For `wanted[pool, shard]` rows. Each shard gets a seed of its own."""
        seeds = seeds_for(self._group, self._rng)
        arguments = {
            shard: ([(self._names[k], int(own[k])) for k in np.flatnonzero(own)], *args, seeds[shard])
            for shard, own in enumerate(wanted.T)
            if own.any()
        }
        return self._group.read(method, arguments)

    def with_replacement(self, counts: Ids, plan: FittedPlan) -> Drawn:
        wanted = np.zeros(self._odds.shape, np.int64)
        for k in np.flatnonzero(counts):
            holders = np.flatnonzero(self._odds[k])
            wanted[k, holders] = self._rng.multinomial(counts[k], self._odds[k, holders])
        parts = self._ask("draw", wanted, self._rule, plan)
        pool_of = {
            shard: np.repeat(np.arange(len(counts), dtype=np.int64), wanted[:, shard]) for shard in parts
        }
        # The shard's odds and the chance in it, each as it was used: true even while others write.
        chances = [self._odds[pool_of[shard], shard] * part.probabilities for shard, part in parts.items()]
        return Drawn([*parts.values()], np.concatenate([*pool_of.values()]), np.concatenate(chances))

    def without_replacement(self, counts: Ids, plan: FittedPlan) -> Drawn:
        """A race: each row arrives after an exponential time at the rate of its mass, and the first ones win.

        That is the same as drawing one row at a time from those left. Shards send only their leaders' ids.
        """
        wanted = (self._odds > 0) * counts[:, None]
        answers = self._ask("race", wanted, self._rule)
        winners: dict[int, list[tuple[Ids, Ids, Floats]]] = {}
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
                ids, chances = entered[shard].ids[: wins[shard]], entered[shard].chances[: wins[shard]]
                winners.setdefault(shard, []).append(
                    (ids, np.full(len(ids), k, np.int64), chances * self._odds[k, shard])
                )
        seeds = seeds_for(self._group, self._rng)
        calls = {
            k: (np.concatenate([ids for ids, _, _ in won]), plan, seeds[k]) for k, won in winners.items()
        }
        try:
            parts = self._group.read("read", calls)
        except (KeyError, MissingSteps):
            raise Outdated from None
        _, pool_of, within = zip(*(entry for won in winners.values() for entry in won), strict=True)
        return Drawn([*parts.values()], np.concatenate(pool_of), np.concatenate(within))


def _odds(masses: Floats) -> Floats:
    if not math.isfinite(sum(masses.tolist())):
        raise too_heavy()
    odds: Floats = masses / masses.sum()
    return odds


def arrival_times(chances: Floats, mass: float, exhaustive: bool, rng: np.random.Generator) -> Floats:
    """When rows drawn in this order arrive. Each wait is exponential, at the rate of the mass still out."""
    undrawn = 0 if exhaustive else max(1 - math.fsum(chances), 0)
    with np.errstate(divide="ignore", over="ignore"):
        remaining = (np.cumsum(chances[::-1])[::-1] + undrawn) * mass
        return np.cumsum(rng.standard_exponential(len(chances)) / remaining)
