"""Sampling ahead, without giving up repeatable runs or exact resuming."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Self

from replaydb._store.format.manifest import RandomState
from replaydb._store.writer_thread import WriterThread
from replaydb.batch import Batch
from replaydb.buffer._device import Device
from replaydb.buffer._rows import Rows

__all__ = ["Loader"]


@dataclass
class _Ahead:
    receive: Future[Callable[[], Batch]]
    before: RandomState
    after: RandomState


class Loader:
    """An endless iterator of batches, made by `Buffer.loader`.

    `next` returns only once the background thread holds the buffer's lock, so the batches drawn ahead come
    before any later call, whatever the timing. A checkpoint drops them and takes their random numbers back;
    from there on this loader and a new one on the reopened store give the same batches.
    """

    def __init__(
        self, buffer: Rows, batch_size: int, prefetch: int, device: Any, options: dict[str, Any]
    ) -> None:
        self._buffer, self._batch_size, self._options = buffer, batch_size, options
        self._prefetch, self._device = prefetch, None if device is None else Device(device)
        self._ahead: deque[_Ahead] = deque()  # Guarded by the buffer's lock.
        self._closed = False
        self._start_thread()

    def _start_thread(self) -> None:
        # An executor would take no work once the main thread has returned.
        self._thread, self._process = WriterThread("replaydb-loader"), os.getpid()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._closed:
            raise StopIteration
        with self._buffer._lock:
            if self._process != os.getpid():  # A fork leaves the thread, and its work, behind.
                forget_batches_ahead([self])
                self._start_thread()
            ready = self._ahead.popleft().receive if self._ahead else None
            drawn = None if ready else self._buffer.sample(self._batch_size, **self._options)
        if self._prefetch:
            locked = threading.Event()
            self._thread.submit(lambda: self._draw_ahead(locked))
            locked.wait()
        receive = ready.result() if ready else self._send(drawn)
        return receive()

    def _send(self, batch: Any) -> Callable[[], Batch]:
        return (lambda: batch) if self._device is None else self._device.send(batch)

    def _draw_ahead(self, locked: threading.Event) -> None:
        """A draw that fails is left for `next` to repeat, and so to report or to find put right."""
        contents, drawn = self._buffer._contents, []
        try:
            with self._buffer._lock:
                locked.set()
                while len(self._ahead) < self._prefetch:
                    before = contents.random_state
                    batch = self._buffer.sample(self._batch_size, **self._options)
                    self._ahead.append(_Ahead(Future(), before, contents.random_state))
                    drawn.append((self._ahead[-1].receive, batch))
        finally:
            locked.set()
            for future, batch in drawn:
                try:
                    future.set_result(self._send(batch))
                except Exception as error:
                    future.set_exception(error)

    def _rewind(self) -> bool:
        """Takes back the newest batch drawn ahead, if nothing has been drawn since. Hold the lock."""
        contents = self._buffer._contents
        if not self._ahead or self._ahead[-1].after != contents.random_state:
            return False
        contents.random_state = self._ahead.pop().before
        return True

    def close(self) -> None:
        """Ends the iteration and stops the thread."""
        self._closed = True
        if self._process == os.getpid():
            self._thread.close()
        if not self._buffer._lock.refusal:
            with self._buffer._lock:
                forget_batches_ahead([self])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def forget_batches_ahead(loaders: list[Loader]) -> None:
    """Hold the buffer's lock."""
    while any(loader._rewind() for loader in loaders):
        pass
    for loader in loaders:
        loader._ahead.clear()
