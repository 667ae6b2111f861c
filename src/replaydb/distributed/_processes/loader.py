"""`ConnectionLoader`: a learner's batches and priority updates, without a round trip for each."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numpy.typing import ArrayLike
from typing_extensions import Self

from replaydb._engine.selection import checked_selection
from replaydb._engine.source import Ids
from replaydb._values import as_count
from replaydb.batch import Batch
from replaydb.distributed._processes.client import Client, Lot
from replaydb.distributed._processes.orders import Order, is_whole, order_of
from replaydb.distributed._processes.publisher import Publisher
from replaydb.distributed._processes.rollbacks import Run
from replaydb.errors import StateError
from replaydb.sampling.device import Device
from replaydb.sampling.request import Request, schedules_in

_LARGEST_LOT = 256  # More would save nothing, and the connection's other calls wait for a lot.


class ConnectionLoader:
    """An endless iterator of batches, made by `Connection.loader`.

    The owner draws about half of the `prefetch` batches while the other half are used. So a batch may lack
    the rows and priorities of the latest `prefetch` steps; its probabilities and weights are those with
    which it was drawn. It has no thread, and is safe from several.
    """

    def __init__(
        self, client: Client, publisher: Publisher, run: Run, current: Callable[[ArrayLike], Ids],
        owner_draws: bool, sample: Callable[..., Batch], batch_size: Any, prefetch: Any, device: Any,
        start: Any, options: dict[str, Any],
    ) -> None:  # fmt: skip
        """Connections make loaders; the arguments are not public."""
        inspect.signature(sample).bind(batch_size, **options)
        self._client, self._publisher, self._run, self._current = client, publisher, run, current
        self._sample, self._schedules = sample, schedules_in(options)
        self._options = fixed = {name: own for name, own in options.items() if name not in self._schedules}
        if "fields" in fixed:  # It may be an iterator.
            fixed["fields"], _ = checked_selection(fixed["fields"], fixed.get("agent"))
        self._size = Request(batch_size, **fixed).size
        prefetch = as_count(prefetch, "prefetch", 0)
        self._prefetch: int = prefetch if owner_draws else 0
        self._device = None if device is None else Device(device)
        with client.lock:  # It guards these.
            self._number = as_count(start, "start", 0)  # Of the next batch to hand out.
            self._ready = Lot()
            self._awaited: Lot | None = None  # Its batches come after those.
            self._closed = False

    def __repr__(self) -> str:
        return f"<ConnectionLoader: batches of {self._size}{', closed' * self._closed}>"

    def __reduce__(self) -> Any:
        raise TypeError("a loader cannot be pickled or copied. Pass the handle, and connect in that process")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._closed:
            raise StopIteration
        with self._client.lock:
            batch, number = self._take_ready(), self._number
            self._number += 1
        if batch is None:
            try:  # Not under the lock: the rate limit may wait for another thread's rows.
                batch = self._sample(self._size, **self._options_for(number))
            except BaseException:
                self._number -= 1
                raise
        if self._awaited is None and self._prefetch:
            with suppress(Exception):  # This batch must not be lost. A later call meets the error again.
                self._ask_ahead()
        return batch if self._device is None else self._device.send(batch)()

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """As `Buffer.update_priorities`, but it does not wait for the owner, and so returns no count.

        The update is published as a row is. `flush` waits for it.
        """
        self._check_open()
        self._publisher.update_priorities(self._current(ids), priorities)

    def flush(self) -> None:
        """Returns once the owner has made its updates."""
        self._check_open()
        self._publisher.flush()

    def close(self) -> None:
        """Ends the iteration, and drops the batches drawn ahead. Its updates stay published."""
        self._closed = True
        with suppress(StateError), self._client.lock:  # The connection or its owner may have gone.
            had_share = self._client.rate_limit and (self._ready.batches or self._awaited)
            self._drop_ahead()
            if had_share:
                self._client.call("release")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise StateError("the loader is closed")

    def _options_for(self, number: int) -> dict[str, Any]:
        return self._options | {name: schedule(number) for name, schedule in self._schedules.items()}

    def _take_ready(self) -> Batch | None:
        self._client.check()
        if not self._ready.batches and (lot := self._awaited) is not None:
            self._client.wait_for(lot)
            self._ready, self._awaited = lot, None
        if self._ready.batches and self._ready.drops != self._client.channel.drops:
            self._drop_ahead()
        if not self._ready.batches:
            return None
        self._publisher.count_used(self._size)
        return self._run.note(self._ready.batches.popleft())

    def _drop_ahead(self) -> None:
        awaited, self._awaited = self._awaited, None
        for lot in filter(None, (self._ready, awaited)):
            self._client.drop(lot)

    def _ask_ahead(self) -> None:
        with self._client.lock:
            ready = len(self._ready.batches)
            count = min(self._prefetch - ready, self._prefetch // 2 + 1, _LARGEST_LOT)
            if self._closed or self._awaited is not None or count < 1:
                return
            first = self._number + ready
            orders: list[Order] = []
            for number in range(first, first + (count if self._schedules else 1)):
                request = Request(self._size, **self._options_for(number))
                if not is_whole(request):
                    break
                orders.append(order_of(request))
            if orders:
                times = 1 if self._schedules else count
                self._awaited = self._client.ask_for_lot(tuple(orders), times, self._size)
