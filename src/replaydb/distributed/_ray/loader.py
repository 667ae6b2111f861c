"""`ShardedLoader`: batches from a sharded buffer at one call each or fewer, however many shards there are."""

import inspect
import threading
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

from replaydb._engine.selection import checked_selection
from replaydb._kernels.write.writer import as_priorities
from replaydb._values import as_count, as_ids
from replaydb.batch import Batch
from replaydb.distributed._ray import pacing
from replaydb.distributed._ray.exchange import Exchange
from replaydb.distributed._ray.ids import holders
from replaydb.distributed._ray.link import Link
from replaydb.distributed._ray.lookahead import Lookahead
from replaydb.distributed._ray.planning import Planner
from replaydb.distributed._ray.source import sample
from replaydb.errors import NotEnoughRows, SchemaError, StateError
from replaydb.sampling.device import Device
from replaydb.sampling.request import Request, schedules_in
from replaydb.sampling.samplers.sampler import Sampler

_ATTEMPTS = 50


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
        if "fields" in fixed:  # It may be an iterator.
            fixed["fields"], _ = checked_selection(fixed["fields"], fixed.get("agent"))
        self._fixed, self._options = Request(batch_size, **fixed), fixed
        prefetch, fanout = as_count(prefetch, "prefetch", 0), min(as_count(fanout, "fanout"), link.shards)
        self._number = as_count(start, "start", 0)  # Of the next batch to hand out.
        self._device = None if device is None else Device(device)
        link.check_open()
        self._lock, self._closed, self._removals = threading.RLock(), False, link.removals
        self._exchange = Exchange(link)
        self._planner = Planner(link, self._exchange, default, fanout)
        self._ahead = Lookahead(link, self._exchange, prefetch, fanout)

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
        return sum(shard.rows for shard in list(self._exchange.overviews.values()))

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
                self._exchange.add_update(shard, row_ids[at], values[at])

    def flush(self) -> None:
        """Returns once the shards have all its updates, so that any later checkpoint has them.

        It drops the batches drawn ahead, so every later one has seen those updates.
        """
        self._check_open()
        with self._lock:
            self._ahead.clear()
            self._exchange.flush()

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
        if self._removals != (removals := self._link.removals):
            self._start_afresh()
            self._removals = removals
        try:
            for _ in range(_ATTEMPTS):
                if not self._ahead:
                    request = self._request(self._number)
                    if not self._planner.can_plan(request):
                        self._exchange.flush()
                        return sample(self._link, request, self._default)
                    self._plan_first(request)
                self._plan_ahead()
                if (batch := self._ahead.take()) is not None:
                    return batch
                self._start_afresh()
        except BaseException:
            self._ahead.clear()  # Or they would be handed out under the numbers of other batches.
            raise
        raise NotEnoughRows("rows are evicted faster than a batch can be read: raise the capacity")

    def _plan_first(self, request: Request) -> None:
        """An error may come from what the loader last heard, so it asks again before it gives up."""
        try:
            self._ahead.append(self._planner.plan(request))
        except (NotEnoughRows, SchemaError):
            self._start_afresh()
            try:
                self._ahead.append(self._planner.plan(request))
            except NotEnoughRows:
                self._planner.check_partitions(request)
                raise

    def _plan_ahead(self) -> None:
        for _ in range(self._ahead.room()):
            try:
                request = self._request(self._number + len(self._ahead))
                if not self._planner.can_plan(request):
                    return
                self._ahead.append(self._planner.plan(request))
            except Exception:  # It comes again when that batch is due.
                return

    def _start_afresh(self) -> None:
        self._ahead.clear()
        self._exchange.masses = None
        self._link.current_checker()
