"""Chooses the shards for each of a loader's batches, and makes the batch from their parts."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from replaydb._engine.plans.reading import Reading
from replaydb._engine.source import Source
from replaydb._kernels.read.draw import importance_weights
from replaydb.batch import Batch, Parts
from replaydb.distributed._ray.batches import alone, join
from replaydb.distributed._ray.drawing import FittedPlan
from replaydb.distributed._ray.exchange import Exchange
from replaydb.distributed._ray.ledger import Overview
from replaydb.distributed._ray.link import Link
from replaydb.distributed._ray.orders import Ask, Scope, unpacked
from replaydb.distributed._ray.rows import Checker
from replaydb.distributed._ray.source import ShardSource
from replaydb.sampling import pipeline
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.shares import allot

_ROUNDS_UNHEARD = 4  # A shard is asked for its masses after this many batches for each shard, at the latest.


class _Pool(NamedTuple):
    """A pool's rows from one shard."""

    rows: int
    chance: float  # That a row of the batch is from this pool and this shard.
    odds: float  # That a row of this pool is from this shard, times the pool's valid starts.


class _Prepared(NamedTuple):
    request: Request
    checker: Checker
    reading: Reading
    plan: FittedPlan


class Drawing(NamedTuple):
    """A batch whose shards have been chosen."""

    prepared: _Prepared
    beta: float | None
    asks: dict[int, Ask | None]  # By shard. None asks only for its masses.
    pools: list[_Pool]  # In the order of the asks' rows.
    seed: int

    def batch(self, packed: Sequence[Parts | bytes], shards: Sequence[Overview]) -> Batch:
        request, _, reading, _ = self.prepared
        parts, with_attrs = [unpacked(part) for part in packed], request.shape.plan.with_attrs
        if len(self.pools) == 1 and isinstance(packed[0], bytes):  # Otherwise they are in Ray's own memory.
            joined, (_, chances, odds) = alone(parts[0], reading, shards, with_attrs), self.pools[0]
            within = parts[0].probabilities
        else:
            order = np.random.default_rng(self.seed).permutation(request.size)
            joined = join(parts, order, reading, shards, with_attrs)
            rows, *by_pool = zip(*self.pools, strict=True)
            chances, odds = (np.repeat(each, rows)[order] for each in by_pool)  # type: ignore[assignment]
            within = np.concatenate([part.probabilities for part in parts])[order]
        weights = None if self.beta is None else importance_weights(within * odds, self.beta)
        batch = joined._replace(probabilities=within * chances, weights=weights).batch()
        hindsight = request.shape.hindsight
        if hindsight is None:
            return batch
        return reading.finish(batch, hindsight.reward_fn, hindsight.terminated_fn)


class Planner:
    """Each batch's shards are chosen by mass, and independently of those of other batches."""

    def __init__(self, link: Link, exchange: Exchange, default: Sampler | None, fanout: int) -> None:
        self._link, self._exchange, self._default, self._fanout = link, exchange, default, fanout
        self._source = ShardSource(link)  # Only for the stored sampler.
        self._rng: np.random.Generator | None = None
        self._prepared: _Prepared | None = None
        self._drawings = 0
        self._asked = dict.fromkeys(range(link.shards), 0)  # At which drawing.
        self._all_asked_since = 0

    def can_plan(self, request: Request) -> bool:
        """Whether one shard can draw and read by itself."""
        sampler = pipeline.sampler_for(self._source, request, self._default)
        return request.replace and not request.shape.own and pipeline.is_by_mass(sampler)

    def plan(self, request: Request) -> Drawing:
        prepared, (scope, beta) = self._prepare(request), self._scope_and_beta(request)
        self._link.trim_own_writes()
        masses, rng = self._exchange.masses_for(scope), self._random()
        offset, turn = rng.random(2).tolist()
        wanted: dict[int, list[tuple[Any, _Pool]]] = {}
        for pool in allot(cast(Source, masses), request.shares, scope.rule, request.size, True, rng):
            chosen = masses.choose(pool.name, pool.size, self._fanout, offset, turn)
            for shard, (rows, chance) in chosen.items():
                own = _Pool(rows, chance * pool.share, chance * pool.totals.candidates)
                wanted.setdefault(shard, []).append((pool.name, own))

        asks: dict[int, Ask | None] = {}
        for shard, pools in wanted.items():
            by_pool = tuple((name, pool.rows) for name, pool in pools)
            asks[shard] = Ask(by_pool, scope.rule, prepared.plan, self._seed())
        self._add_unheard(asks)
        each = [pool for pools in wanted.values() for _, pool in pools]
        return Drawing(prepared, beta, asks, each, self._seed())

    def check_partitions(self, request: Request) -> None:
        """For a request that found too few rows: only a count of every partition tells what is wrong."""
        if request.shares.names is not None:
            rule = self._scope_and_beta(request)[0].rule
            allot(ShardSource(self._link), request.shares, rule, 1, True, self._random())

    def _prepare(self, request: Request) -> _Prepared:
        checker, last = self._link.checker(), self._prepared
        if last is None or last.request is not request or last.checker is not checker:
            plan = request.shape.plan
            fitted = checker.for_shards(plan), checker.digest
            last = self._prepared = _Prepared(request, checker, checker.prepare(plan), fitted)
        return last

    def _scope_and_beta(self, request: Request) -> tuple[Scope, float | None]:
        sampler, shares = pipeline.sampler_for(self._source, request, self._default), request.shares
        rule, beta = pipeline.rule_and_beta(self._source, request, sampler, self._prepare(request).reading)
        return Scope(rule, None if shares.equally else shares.names or (None,)), beta

    def _add_unheard(self, asks: dict[int, Ask | None]) -> None:
        """Or a shard that was empty would never be chosen."""
        self._drawings += 1
        long_ago = self._drawings - _ROUNDS_UNHEARD * self._link.shards
        if self._all_asked_since <= long_ago:
            shard = min(self._asked, key=self._asked.__getitem__)
            self._all_asked_since = self._asked[shard]
            if self._all_asked_since <= long_ago:
                asks.setdefault(shard, None)
        self._asked.update(dict.fromkeys(asks, self._drawings))

    def _random(self) -> np.random.Generator:
        """Seeded as one read of the buffer is."""
        if self._rng is None:
            self._rng = ShardSource(self._link).begin()[0]
        return self._rng

    def _seed(self) -> int:
        return self._random().bit_generator.random_raw()
