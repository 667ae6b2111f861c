"""Chooses a batch's ids with any sampler or mixture, under any mix, with their probabilities and weights."""

from typing import Any, NamedTuple

import numpy as np

from replaydb._engine.plans.reading import Reading
from replaydb._engine.source import Floats, Ids, Source
from replaydb._kernels.read.draw import importance_weights
from replaydb._kernels.refusals import too_few
from replaydb._values import as_real
from replaydb.sampling.distinct import choose_distinct
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.by_position import chooser_of
from replaydb.sampling.samplers.mixture import Mixture, components
from replaydb.sampling.samplers.queue import Queue, waiting
from replaydb.sampling.samplers.recent import Recent
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.samplers.scope import Scope
from replaydb.sampling.samplers.stored import BUILT_IN
from replaydb.sampling.shares import Allotment, allot, split

_NO_IDS = np.empty(0, np.int64)
Rng = np.random.Generator


class Choice(NamedTuple):
    ids: Ids
    probabilities: Any
    weights: Any
    queued: Ids  # Those that the queue has yet to move past.


class _Part(NamedTuple):
    """The rows that one sampler drew from one pool."""

    pool: int
    sampler: int
    ids: Ids
    chances: Floats


def choose(source: Source, sampler: Sampler, request: Request, reading: Reading, rng: Rng) -> Choice:
    shares = request.shares
    if isinstance(sampler, Queue):
        return _from_queue(source, request, reading, rng)
    is_one_pool = not shares.equally and shares.names is None
    if is_one_pool and request.replace and not isinstance(sampler, Mixture):
        scope = Scope(source, None, reading.rule, reading.even_rule)
        ids, chances = chooser_of(sampler)._choose(scope, request.size, rng)
        beta = _beta_of(sampler, request)
        weights = None if beta is None else importance_weights(np.full(len(ids), chances), beta)
        return Choice(ids, chances, weights, _NO_IDS)
    return _Mixing(source, sampler, request, reading, rng).choose()


def _beta_of(sampler: Sampler, request: Request) -> float | None:
    if isinstance(sampler, Queue):
        return None
    beta = getattr(sampler, "beta", None) if request.beta is None else request.beta
    return None if beta is None else as_real(beta, f"{type(sampler).__name__}'s beta")


def _from_queue(source: Source, request: Request, reading: Reading, rng: Rng) -> Choice:
    pools = allot(source, request.shares, reading.rule.evenly(waiting=True), request.size, False, rng)
    each = [
        waiting(Scope(source, pool.name, reading.rule, reading.even_rule), pool.size, rng) for pool in pools
    ]
    ids = np.concatenate(each)
    if len(ids) < request.size:
        raise too_few(None, reading.rule.evenly(waiting=True), len(ids), len(ids), request.size)
    return Choice(ids, 1.0, None, ids)


class _Mixing:
    """Partitions and samplers each get their exact shares, and each partition its share of every sampler."""

    def __init__(
        self, source: Source, sampler: Sampler, request: Request, reading: Reading, rng: Rng
    ) -> None:
        self._request, self._rng = request, rng
        ordered = sorted(components(sampler), key=lambda component: _breadth(component[0]))
        self._samplers, self._shares = [c[0] for c in ordered], [c[1] for c in ordered]
        self._has_queue = isinstance(self._samplers[0], Queue)
        self._pools = allot(source, request.shares, reading.even_rule, request.size, request.replace, rng)
        self._scopes = [Scope(source, pool.name, reading.rule, reading.even_rule) for pool in self._pools]

    def choose(self) -> Choice:
        size, rng = self._request.size, self._rng
        pool_of = np.repeat(np.arange(len(self._pools), dtype=np.int64), [pool.size for pool in self._pools])
        sampler_of = _spread(split(self._shares, size, rng), rng)
        queued = self._take_from_queue(pool_of, sampler_of) if self._has_queue else {}
        parts: list[_Part] = []
        probabilities = []
        for k in range(len(self._pools)):
            own = self._draw_from(k, np.bincount(sampler_of[pool_of == k]).tolist(), queued.get(k, _NO_IDS))
            probabilities.append(self._probabilities(own, sum(map(len, queued.values()))))
            parts += own
        order, weights = rng.permutation(size), self._weights(parts)
        return Choice(
            np.concatenate([part.ids for part in parts])[order],
            np.concatenate(probabilities)[order],
            None if weights is None else weights[order],
            np.concatenate([_NO_IDS, *queued.values()]),
        )

    def _take_from_queue(self, pool_of: Ids, sampler_of: Ids) -> dict[int, Ids]:
        """By pool. The places that it cannot fill go to the other samplers."""
        queued, lacking = {}, []
        for k in np.unique(pool_of[sampler_of == 0]).tolist():
            places = np.flatnonzero((pool_of == k) & (sampler_of == 0))
            queued[k] = waiting(self._scopes[k], len(places), self._rng)
            lacking += places[len(queued[k]) :].tolist()
        # The others' places are shared out afresh, so that their shares of all of them are exact.
        places = np.union1d(np.flatnonzero(sampler_of), lacking).astype(np.int64)
        sizes = split(self._others_shares()[1:], len(places), self._rng)
        sampler_of[places] = 1 + _spread(sizes, self._rng)
        return queued

    def _others_shares(self) -> list[float]:
        """Of the places that no queue fills."""
        if not self._has_queue:
            return self._shares
        return [0.0, *(share / sum(self._shares[1:]) for share in self._shares[1:])]

    def _draw_from(self, k: int, sizes: list[int], queued: Ids) -> list[_Part]:
        parts = [_Part(k, 0, queued, np.ones(len(queued)))] if len(queued) else []
        for j, size in enumerate(sizes):
            if size == 0 or (self._has_queue and j == 0):
                continue
            sampler, scope = self._samplers[j], self._scopes[k]
            if self._request.replace:
                ids, chances = chooser_of(sampler)._choose(scope, size, self._rng)
            else:
                taken = np.concatenate([_NO_IDS, *(part.ids for part in parts)])
                ids, chances = choose_distinct(sampler, scope, size, taken, self._rng)
            parts.append(_Part(k, j, ids, np.full(size, chances)))
        return parts

    def _probabilities(self, parts: list[_Part], queued: int) -> Floats:
        """That any one place of the batch holds each of a pool's rows."""
        size, k = self._request.size, parts[0].pool
        ids, total = (
            np.concatenate([part.ids for part in parts]),
            np.zeros(sum(len(part.ids) for part in parts)),
        )
        own_queued = parts[0].ids if self._has_queue and parts[0].sampler == 0 else _NO_IDS
        for j, share in enumerate(self._others_shares()):
            if share and queued < size:
                total += share * self._chances_by(j, parts, ids)
        if not self._has_queue:
            return self._pools[k].share * total
        return np.isin(ids, own_queued) / size + total * (len(ids) - len(own_queued)) / size

    def _chances_by(self, j: int, parts: list[_Part], ids: Ids) -> Floats:
        own = next((part for part in parts if part.sampler == j), None)
        if own is not None and len(parts) == 1:
            return own.chances
        chances = np.full(
            len(ids), chooser_of(self._samplers[j])._chances_of(self._scopes[parts[0].pool], ids)
        )
        if own is not None and np.isnan(chances).any():  # It has told the chances of the rows that it drew.
            told = dict(zip(own.ids.tolist(), own.chances.tolist(), strict=True))
            rest = 0 if sum(told.values()) > 1 - 1e-9 else np.nan
            chances = np.array([told.get(row_id, rest) for row_id in ids.tolist()])
        return chances

    def _weights(self, parts: list[_Part]) -> Any:
        """Each part's by its own beta and its pool's N and P, over the largest of all."""
        betas = [_beta_of(self._samplers[part.sampler], self._request) for part in parts]
        if all(beta is None for beta in betas):
            return None
        odds = [_odds(self._pools[part.pool], part) for part in parts]
        largest = np.array([-(beta or 0) * np.log(own.min()) for own, beta in zip(odds, betas, strict=True)])
        scales = np.exp(largest - largest.max()).tolist()
        return np.concatenate(
            [
                importance_weights(own, beta or 0) * scale
                for own, beta, scale in zip(odds, betas, scales, strict=True)
            ]
        )


def _odds(pool: Allotment, part: _Part) -> Floats:
    return np.maximum(pool.totals.candidates * part.chances, 1e-300)


def _breadth(sampler: Sampler) -> float:
    """The queue goes first, for the others to fill in. Then those with the fewest rows to choose from."""
    if isinstance(sampler, Queue):
        return -1
    if isinstance(sampler, Recent) and sampler.rows is not None:
        return sampler.rows
    return np.inf if type(sampler) in BUILT_IN.values() else 1 << 62


def _spread(counts: Ids, rng: Rng) -> Ids:
    """`counts[k]` places for each k, evenly interleaved. Every place has the same odds."""
    labels = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
    ranks = np.arange(len(labels), dtype=np.int64) - np.repeat(np.cumsum(counts) - counts, counts)
    order = np.argsort((ranks + rng.random(len(counts))[labels]) / counts[labels])
    return np.roll(labels[order], int(rng.random() * len(labels)))
