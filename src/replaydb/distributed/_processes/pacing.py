"""The engine's `Limiter`: it makes the owner's own calls wait for the rate limit, and for a pause."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from replaydb._engine.engine import Engine
from replaydb.distributed._processes.area import INSERTED
from replaydb.distributed._processes.pause import Pause
from replaydb.distributed._processes.rate_limit import Balance, admit_insert, attempts
from replaydb.errors import StateError


class _Thread(threading.local):
    is_exempt = False


class Pacing:
    def __init__(
        self, engine: Engine, balance: Balance | None, pause: Pause, take_in: Callable[[], None]
    ) -> None:
        self._engine, self._balance, self._pause, self._take_in = engine, balance, pause, take_in
        self._limit, self._thread = balance.limit if balance else None, _Thread()
        self._set_aside = 0  # Rows that connections' loaders have drawn ahead.

    def insert(self, write: Callable[[], Any]) -> Any:
        balance, held_back = self._balance, attempts(self._limit, "insert")
        while True:
            if not self._pause.is_for_this_thread:  # A view that writes would wait for itself.
                self._pause.wait()
            with self._engine.lock:
                if self._pause.is_on and not self._pause.is_for_this_thread:
                    continue
                if balance is None:
                    return write()
                balance.review(len(self._engine))
                if admit_insert(balance.counts, 0):
                    ids = write()
                    balance.counts.add(INSERTED, 1 if isinstance(ids, int) else len(ids))
                    return ids
            next(held_back)

    @contextmanager
    def sampling(self, rows: int) -> Iterator[None]:
        if self._thread.is_exempt:
            yield
            return
        held_back = attempts(self._limit, "sample")
        while not self.admit_sample(rows):
            next(held_back)
        try:
            with self.exempt():
                yield
        except BaseException:
            self.uncount_sample(rows)
            raise

    @contextmanager
    def exempt(self) -> Iterator[None]:
        before = self._thread.is_exempt
        try:
            self._thread.is_exempt = True
            yield
        finally:
            self._thread.is_exempt = before

    def admit_sample(self, rows: int) -> bool:
        """Counts the rows, if they may be sampled."""
        if self._balance is None:
            return True
        with self._engine.lock:
            self._take_in()
            admitted = self._balance.may_sample(self._set_aside + rows, len(self._engine))
            if admitted:
                self._balance.count_sampled(rows, len(self._engine))
            return admitted

    def uncount_sample(self, rows: int) -> None:
        """For one that was admitted, and failed."""
        if self._balance is not None:
            with suppress(StateError), self._engine.lock:
                self._balance.count_sampled(-rows, len(self._engine))

    # Rows that are *set aside* are kept from other learners, and let the actors on only once they are used.
    # Hold the lock.

    def may_set_aside(self, rows: int) -> bool:
        return self._balance is None or self._balance.has_earned(self._set_aside + rows, len(self._engine))

    def set_aside(self, rows: int) -> int:
        """Returns how many will have to be settled."""
        if self._balance is None:
            return 0
        self._set_aside += rows
        return rows

    def settle(self, released: int, used: int) -> None:
        if self._balance is not None:
            self._set_aside -= released
            self._balance.count_sampled(used, len(self._engine))
