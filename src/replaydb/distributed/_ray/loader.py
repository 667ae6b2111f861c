"""`ShardedLoader`: batches from a sharded buffer at one call each, however many shards there are."""

import inspect
import pickle
import threading
from collections import deque
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

from replaydb._engine.source import Floats, Ids, Source
from replaydb._kernels.read.draw import importance_weights
from replaydb._kernels.write.writer import as_priorities
from replaydb._values import as_count, as_ids
from replaydb.batch import Batch, Parts
from replaydb.distributed._ray import actors, pacing
from replaydb.distributed._ray.batches import alone, join
from replaydb.distributed._ray.group import ShardLost
from replaydb.distributed._ray.ids import holders
from replaydb.distributed._ray.ledger import Overview
from replaydb.distributed._ray.link import Link
from replaydb.distributed._ray.masses import Masses
from replaydb.distributed._ray.orders import Order, Reply, Scope, unpacked
from replaydb.distributed._ray.rows import Checker
from replaydb.distributed._ray.source import ShardSource, sample
from replaydb.errors import NotEnoughRows, SchemaError, StateError
from replaydb.sampling import pipeline
from replaydb.sampling.device import Device
from replaydb.sampling.request import Request, schedules_in
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.shares import allot

_ATTEMPTS = 50
_ROUNDS_UNHEARD = 4  # A shard is asked for its masses after this many batches for each shard, at the latest.
_MOST_WAITING_UPDATES = 64


class _Call(NamedTuple):
    shard: int
    order: Order
    reply: actors.Pending


class _Pool(NamedTuple):
    """A pool's rows from one shard."""

    rows: int
    chance: float  # That a row of the batch is from this pool and this shard.
    odds: float  # That a row of this pool is from this shard, times the pool's valid starts.


class _Drawing(NamedTuple):
    """A batch that the shards have been asked for."""

    request: Request
    checker: Checker
    beta: float | None
    calls: list[_Call]
    pools: list[_Pool]  # In the order of the calls' rows.


class ShardedLoader:
    """An endless iterator of batches, made by `ShardedBuffer.loader`.

    Each batch comes from at most `fanout` shards, chosen by the masses that their earlier replies carried.
    `batch.probabilities` are the chances with which its rows were really drawn.
    """

    def __init__(
        self, link: Link, default: Sampler | None, batch_size: Any, prefetch: Any, fanout: Any, device: Any,
        start: Any, options: dict[str, Any],
    ) -> None:  # fmt: skip
        """Buffers make loaders; the arguments are not public."""
        inspect.signature(Request).bind(batch_size, **options)
        self._link, self._default, self._schedules = link, default, schedules_in(options)
        fixed = {name: value for name, value in options.items() if name not in self._schedules}
        self._fixed, self._options = Request(batch_size, **fixed), fixed
        self._prefetch, self._fanout = as_count(prefetch, "prefetch", 0), as_count(fanout, "fanout")
        self._fanout = min(self._fanout, link.shards)
        self._number = as_count(start, "start", 0)  # Of the next batch to hand out.
        self._device = None if device is None else Device(device)
        link.check_open()
        self._source = ShardSource(link)  # Only for the stored sampler.
        self._lock, self._closed = threading.RLock(), False
        self._rng: np.random.Generator | None = None
        self._ahead: deque[_Drawing] = deque()
        self._masses: Masses | None = None
        self._overviews: dict[int, Overview] = {}
        self._updates: dict[int, list[tuple[Ids, Floats]]] = {}  # By shard: those that have yet to be sent.
        self._asked = dict.fromkeys(range(link.shards), 0)  # At which drawing. The longest ago is first.
        self._drawings = 0

    def __repr__(self) -> str:
        return f"<ShardedLoader: batches of {self._fixed.size}{', closed' * self._closed}>"

    def __reduce__(self) -> Any:
        raise TypeError("a loader cannot be pickled or copied. Pass the buffer, and call loader() on it")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._closed:
            raise StopIteration
        self._link.check_open()
        limit = self._link.address.rate_limit
        while True:
            seen = self._rows_seen()
            try:
                with pacing.sampling(self._link, self._fixed.size, seen), self._lock:
                    batch = self._next()
                    self._number += 1
                return batch if self._device is None else self._device.send(batch)()
            except NotEnoughRows:
                if limit is None or not self._rows_seen() < limit.min_rows <= seen:
                    raise  # Otherwise the rows have just gone, and it waits for new ones.

    def _rows_seen(self) -> int:
        return sum(shard.rows for shard in list(self._overviews.values()))

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """As `Buffer.update_priorities`, but it does not wait, and so returns no count.

        An update goes with this loader's next call to its shard, and is applied before that call draws.
        """
        self._check_open()
        row_ids, values = as_ids(ids, self._link.id_ends), as_priorities(priorities)
        self._link.checker().blank.update_priorities(row_ids, values)
        row_ids = row_ids.ravel()
        values = values.ravel() if values.size == row_ids.size else np.resize(values, row_ids.size)
        with self._lock:
            for shard, at in holders(row_ids, self._link.shards).items():
                self._updates.setdefault(shard, []).append((row_ids[at], values[at]))
            if any(len(waiting) > _MOST_WAITING_UPDATES for waiting in self._updates.values()):
                self.flush()

    def flush(self) -> None:
        """Returns once the shards have all its updates, so that any later checkpoint has them."""
        self._check_open()
        with self._lock:
            under_way = {call.shard for ahead in self._ahead for call in ahead.calls if call.order.updates}
            self._ask_now(under_way | self._updates.keys(), None)

    def close(self) -> None:
        """Flushes, and ends the iteration."""
        with self._lock:
            try:
                if not (self._closed or self._link.closed):
                    self.flush()
            finally:
                self._closed = True
                self._ahead.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        self._link.check_open()
        if self._closed:
            raise StateError("the loader is closed")

    def _request(self, number: int) -> Request:
        if not self._schedules:
            return self._fixed
        scheduled = {name: schedule(number) for name, schedule in self._schedules.items()}
        return Request(self._fixed.size, **self._options, **scheduled)

    def _next(self) -> Batch:
        for _ in range(_ATTEMPTS):
            if not self._ahead:
                request = self._request(self._number)
                if not self._can_order(request):
                    self.flush()
                    return sample(self._link, request, self._default)
                self._order_first(request)
            self._order_ahead()
            if (batch := self._collect(self._ahead.popleft())) is not None:
                return batch
            self._start_afresh()
        raise NotEnoughRows("rows are evicted faster than a batch can be read: raise the capacity")

    # Asking.

    def _can_order(self, request: Request) -> bool:
        """Whether one shard can draw and read by itself."""
        sampler = pipeline.sampler_for(self._source, request, self._default)
        return request.replace and not request.shape.own and pipeline.is_by_mass(sampler)

    def _order_first(self, request: Request) -> None:
        """An error may come from what the loader last heard, so it asks again before it gives up."""
        try:
            self._order(request)
        except (NotEnoughRows, SchemaError):
            self._start_afresh()
            try:
                self._order(request)
            except NotEnoughRows:
                if request.shares.names is not None:  # Only a count of every partition tells what is wrong.
                    allot(ShardSource(self._link), request.shares, self._scope.rule, 1, True, self._random())
                raise

    def _order_ahead(self) -> None:
        while len(self._ahead) <= self._prefetch:
            try:
                request = self._request(self._number + len(self._ahead))
                if not self._can_order(request):
                    return
                self._order(request)
            except Exception:  # It comes again when that batch is due.
                return

    def _random(self) -> np.random.Generator:
        """Seeded as one read of the buffer is."""
        if self._rng is None:
            self._rng = ShardSource(self._link).begin()[0]
        return self._rng

    def _order(self, request: Request) -> None:
        link, shares, source = self._link, request.shares, self._source
        checker = link.checker()
        sampler = pipeline.sampler_for(source, request, self._default)
        rule, beta = pipeline.rule_and_beta(source, request, sampler, checker.prepare(request.shape.plan))
        self._scope = scope = Scope(rule, None if shares.equally else shares.names or (None,))
        link.trim_own_writes()
        if self._masses is None or self._masses.scope != scope:
            masses = Masses(scope, link.shards)
            for shard, reply in self._ask_now(set(range(link.shards)), scope).items():
                masses.note(shard, reply.totals)
            self._masses = masses

        rng = self._random()
        offset, turn = rng.random(2).tolist()
        wanted: dict[int, list[tuple[Any, _Pool]]] = {}
        for pool in allot(cast(Source, self._masses), shares, rule, request.size, True, rng):
            chosen = self._masses.choose(pool.name, pool.size, self._fanout, offset, turn)
            for shard, (rows, chance) in chosen.items():
                own = _Pool(rows, chance * pool.share, chance * pool.totals.candidates)
                wanted.setdefault(shard, []).append((pool.name, own))

        self._drawings += 1
        plan, calls = (checker.for_shards(request.shape.plan), checker.digest), []
        for shard, pools in wanted.items():
            by_pool = tuple((name, pool.rows) for name, pool in pools)
            calls.append(self._send(shard, Order([], scope, by_pool, plan, int(rng.integers(1 << 63)))))
        unheard, since = next(iter(self._asked.items()))
        if self._drawings - since >= _ROUNDS_UNHEARD * link.shards:  # Or an empty shard would stay unheard.
            calls.append(self._send(unheard, Order([], scope)))
        each = [pool for pools in wanted.values() for _, pool in pools]
        self._ahead.append(_Drawing(request, checker, beta, calls, each))

    def _send(self, shard: int, order: Order) -> _Call:
        order = order._replace(updates=self._updates.get(shard, []))
        reply = actors.submit(self._link.address.shards[shard], "serve", pickle.dumps(order, 5))
        self._updates.pop(shard, None)
        del self._asked[shard]
        self._asked[shard] = self._drawings
        return _Call(shard, order, reply)

    def _ask_now(self, shards: set[int], scope: Scope | None) -> dict[int, Reply]:
        """With all their updates. Those under way may have met a dead shard, and are looked at first."""
        for drawing in reversed(self._ahead):
            for call in drawing.calls:
                if call.order.updates and call.shard in shards:
                    self._reply_to(call)
        orders = {shard: (pickle.dumps(Order(self._updates.get(shard, []), scope)),) for shard in shards}
        replies = {k: unpacked(reply) for k, reply in sorted(self._link.group.some("serve", orders).items())}
        for shard, reply in replies.items():
            self._updates.pop(shard, None)
            self._overviews[shard] = reply.overview
        return replies

    # Receiving.

    def _reply_to(self, call: _Call) -> Reply | BaseException:
        """Updates that may not have been made wait again, before any that came after them."""
        reply = actors.outcome(call.reply, None)
        if isinstance(reply, BaseException) and call.order.updates:
            self._updates[call.shard] = call.order.updates + self._updates.get(call.shard, [])
        call.order.updates.clear()
        return reply if isinstance(reply, BaseException) else unpacked(reply)

    def _start_afresh(self) -> None:
        self.flush()
        self._ahead.clear()
        self._masses = None
        self._link.current_checker()

    def _collect(self, drawing: _Drawing) -> Batch | None:
        """None if the shards are no longer as the loader had heard."""
        link, replies = self._link, [*map(self._reply_to, drawing.calls)]
        parts, seen, is_private = [], list(link.seen), False
        for call, reply in zip(drawing.calls, replies, strict=True):
            if isinstance(reply, ShardLost):
                return None
            if isinstance(reply, BaseException):
                raise reply
            self._overviews[call.shard] = seen[call.shard] = reply.overview
            if self._masses is not None and self._masses.scope == call.order.scope:
                self._masses.note(call.shard, reply.totals)
            if call.order.wanted:
                if reply.parts is None:
                    return None
                parts.append(reply.parts)
                is_private = reply.is_private
        link.seen = seen
        return self._batch(drawing, parts, is_private)

    def _batch(self, drawing: _Drawing, parts: list[Parts], is_private: bool) -> Batch:
        request, shards = drawing.request, [*self._overviews.values()]
        reading, with_attrs = drawing.checker.prepare(request.shape.plan), request.shape.plan.with_attrs
        if is_private and len(drawing.pools) == 1:
            joined, (_, chances, odds) = alone(parts[0], reading, shards, with_attrs), drawing.pools[0]
            within = parts[0].probabilities
        else:
            order, (rows, *by_pool) = (
                self._random().permutation(request.size),
                zip(*drawing.pools, strict=True),
            )
            joined = join(parts, order, reading, shards, with_attrs)
            chances, odds = (np.repeat(each, rows)[order] for each in by_pool)  # type: ignore[assignment]
            within = np.concatenate([part.probabilities for part in parts])[order]
        weights = None if drawing.beta is None else importance_weights(within * odds, drawing.beta)
        batch = joined._replace(probabilities=within * chances, weights=weights)
        hindsight = request.shape.hindsight
        if hindsight is None:
            return batch.batch()
        return reading.finish(batch.batch(), hindsight.reward_fn, hindsight.terminated_fn)
