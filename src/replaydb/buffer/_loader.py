"""Sampling ahead, without giving up repeatable runs or exact resuming."""

import inspect
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from typing_extensions import Self

from replaydb._engine.engine import Engine
from replaydb._engine.saving.ahead import forget_batches
from replaydb._engine.selection import checked_selection
from replaydb._store.format.manifest import RandomState
from replaydb._store.writer_thread import WriterThread
from replaydb._values import as_count, as_flag
from replaydb.batch import Batch
from replaydb.sampling.device import Device
from replaydb.sampling.request import schedules_in

__all__ = ["Loader"]


@dataclass
class _Drawn:
    receive: Future[Callable[[], Batch]]
    before: RandomState
    after: RandomState


class _Ahead:
    """A loader's batches that have yet to be handed out. The buffer's lock guards them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.batches: deque[_Drawn] = deque()

    def draw(self, sample: Callable[[], Batch]) -> tuple[Future[Callable[[], Batch]], Batch]:
        contents = self._engine.contents
        before = contents.random_state
        with (
            self._engine.reader.tentatively()
        ):  # Rows from the queue could be lost, so those wait for `next`.
            batch = sample()
        self.batches.append(_Drawn(Future(), before, contents.random_state))
        return self.batches[-1].receive, batch

    def rewind(self) -> bool:
        contents = self._engine.contents
        if not self.batches or self.batches[-1].after != contents.random_state:
            return False
        contents.random_state = self.batches.pop().before
        return True

    def drop(self) -> None:
        self.batches.clear()


class Loader:
    """An endless iterator of batches, made by `Buffer.loader`. Leaving a `with` block closes it.

    It draws ahead in a thread, and yet seeded runs repeat. That is because `next` returns only once the
    thread holds the buffer's lock, so those draws come before any later call, whatever the timing.

    A checkpoint drops the batches drawn ahead, and takes their random numbers back. From there on, this
    loader and a new one on the reopened store give the same batches.
    """

    def __init__(
        self, engine: Engine, sample: Callable[..., Batch], batch_size: Any, prefetch: Any, device: Any,
        start: Any, options: dict[str, Any],
    ) -> None:  # fmt: skip
        inspect.signature(sample).bind(batch_size, **options)
        self._schedules = schedules_in(options)
        self._options = options = {
            name: value for name, value in options.items() if name not in self._schedules
        }
        options["fields"], _ = checked_selection(options.get("fields"), options.get("agent"))
        options["replace"] = as_flag(options.get("replace", True), "replace")
        self._lock, self._limit, self._sample = engine.lock, engine.limit, sample
        self._batch_size = as_count(batch_size, "batch_size")
        self._prefetch = as_count(prefetch, "prefetch", 0)
        self._number = as_count(start, "start", 0)  # Of the next batch to hand out.
        self._device = None if device is None else Device(device)
        self._ahead, self._closed = _Ahead(engine), False
        with self._lock:
            engine.checkpoints.ahead.prefetchers.add(self._ahead)
        self._start_thread()

    def _start_thread(self) -> None:
        # An executor would take no work once the main thread has returned.
        self._thread, self._process = WriterThread("replaydb-loader"), os.getpid()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._closed:
            raise StopIteration
        limiter = self._limit.limiter
        if limiter is None:
            return self._next()
        with limiter.sampling(self._batch_size):  # A batch counts when it is handed out.
            return self._next()

    def _next(self) -> Batch:
        with self._lock:
            if self._process != os.getpid():  # A fork leaves the thread, and its work, behind.
                forget_batches([self._ahead])
                self._start_thread()
            ready = self._ahead.batches.popleft().receive if self._ahead.batches else None
            drawn = None if ready else self._draw()
            self._number += 1
        if self._prefetch:
            locked = threading.Event()
            self._thread.submit(lambda: self._draw_ahead(locked))
            locked.wait()
        receive = ready.result() if ready else self._send(drawn)
        return receive()

    def _draw(self) -> Batch:
        number = self._number + len(self._ahead.batches)
        scheduled = {name: schedule(number) for name, schedule in self._schedules.items()}
        limiter = self._limit.limiter
        with nullcontext() if limiter is None else limiter.exempt():
            return self._sample(self._batch_size, **self._options | scheduled)

    def _send(self, batch: Any) -> Callable[[], Batch]:
        return (lambda: batch) if self._device is None else self._device.send(batch)

    def _draw_ahead(self, locked: threading.Event) -> None:
        """A draw that fails is left for `next` to repeat, and so to report or to find put right."""
        drawn = []
        try:
            with self._lock:
                locked.set()
                while len(self._ahead.batches) < self._prefetch:
                    drawn.append(self._ahead.draw(self._draw))
        finally:
            locked.set()
            for future, batch in drawn:
                try:
                    future.set_result(self._send(batch))
                except Exception as error:
                    future.set_exception(error)

    def close(self) -> None:
        """Ends the iteration and stops the thread."""
        self._closed = True
        if self._process == os.getpid():
            self._thread.close()
        if not self._lock.refusal:
            with self._lock:
                forget_batches([self._ahead])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
