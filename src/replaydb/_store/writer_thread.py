"""Runs a store's or a loader's jobs in order, on one thread.

Not an executor: Ctrl-C can stop its caller with a lock held or a thread half started, and a signal handler
that checkpoints can deadlock on it. Here the caller's side takes only steps that are atomic.
"""

import _thread
import atexit
import concurrent.futures.thread  # noqa: F401  # Its exit hook must be registered before ours.
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from replaydb._platform.processes import after_fork

T = TypeVar("T")

_alive: "weakref.WeakSet[WriterThread]" = weakref.WeakSet()
_exiting = False


class Job(Future[T]):
    """Knows whether anyone has been told how it ended."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        self.observed = self.finished = False
        self._work: Callable[[], T] | None = work
        self._gate = threading.Lock()
        self._gate.acquire()
        self.set_running_or_notify_cancel()

    def run(self) -> None:
        work, self._work = self._work, None
        try:
            if work is not None:
                self.set_result(work())
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold on to the snapshot's memory.
            self.set_exception(error)
        finally:
            del work
            self.finished = True
            self._gate.release()

    def wait(self, timeout: float | None = None) -> None:
        if self.finished:
            return
        if timeout is None:
            with self._gate:
                return
        super().exception(timeout)

    def result(self, timeout: float | None = None) -> T:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.wait(timeout)
        self.observed = True
        return super().exception()

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """On a thread of its own, since it may want the lock of a buffer that is waiting for the writer."""

        def call(_: Future[T]) -> None:
            try:
                threading.Thread(target=fn, args=(self,), daemon=False).start()
            except RuntimeError:  # The interpreter is shutting down.
                fn(self)

        super().add_done_callback(fn if self.done() else call)


class WriterThread:
    def __init__(self, name: str = "replaydb-writer") -> None:
        self._name = name
        self.at_exit: Callable[[], object] | None = None  # Called after the last job, unless closed.
        self._jobs: deque[Job[Any]] = deque()
        self._turn = threading.Lock()
        self._wake: SimpleQueue[bool] = SimpleQueue()
        self._started = False
        self._stop = weakref.finalize(self, self._wake.put, False)
        _alive.add(self)

    def submit(self, work: Callable[[], T]) -> Job[T]:
        job = Job(work)
        self._jobs.append(job)
        self._nudge()
        return job

    def wait(self, timeout: float | None = None, *, all_but: int = 0) -> None:
        """Until the jobs submitted so far have ended, but for the last few."""
        jobs = list(self._jobs)
        if len(jobs) > all_but:
            self._nudge()  # In case `submit` was interrupted.
            jobs[-1 - all_but].wait(timeout)

    def close(self) -> None:
        self.wait()
        _alive.discard(self)
        self._stop()

    def _nudge(self) -> None:
        if _exiting or not self._stop.alive:
            _run_all(self._jobs, self._turn)
            return
        self._wake.put(True)
        if not self._started:
            arguments = (self._jobs, self._turn, self._wake)
            thread = threading.Thread(target=_serve, args=arguments, name=self._name, daemon=True)
            try:
                _thread.start_new_thread(_start, (thread,))
                self._started = True
            except RuntimeError:  # Some versions of Python start none once the main thread has returned.
                _run_all(self._jobs, self._turn)


def _start(thread: threading.Thread) -> None:
    """`start` waits on a condition, so it is called where no signal handler runs."""
    try:
        thread.start()
    except RuntimeError:  # There is no thread to spare but this one.
        thread.run()


def _serve(jobs: deque[Job[Any]], turn: threading.Lock, wake: SimpleQueue[bool]) -> None:
    while wake.get():
        _run_all(jobs, turn)
    _run_all(jobs, turn)  # One may have been submitted while another thread closed.
    wake.put(False)  # An interrupted start may have left a second thread.


def _run_all(jobs: deque[Job[Any]], turn: threading.Lock) -> None:
    with turn:
        while jobs:
            jobs[0].run()
            jobs.popleft()


def _forget_all() -> None:
    global _exiting
    _exiting = False
    _alive.clear()


def _finish_all(last_chance: bool = True) -> None:
    global _exiting
    _exiting |= last_chance
    for writer in list(_alive):
        writer.wait()
        if writer.at_exit is not None:
            writer.at_exit()


def exit_handlers_will_run() -> bool:
    """A child that `multiprocessing` forked ends without them."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is None or multiprocessing.parent_process() is None


def when_main_returns(action: Callable[[], None]) -> None:
    """Earlier than `atexit`. By then executors take no more work, and an upload needs one to find a host."""
    global _exiting
    try:
        getattr(threading, "_register_atexit", atexit.register)(action)
    except RuntimeError:  # It has returned already, so this may be an exit handler itself.
        _exiting = True


after_fork(_forget_all)
atexit.register(_finish_all)
when_main_returns(lambda: _finish_all(last_chance=not exit_handlers_will_run()))
