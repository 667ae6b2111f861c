"""Puts the owner's own calls under the rate limit. They are replaced on that buffer alone."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar

from replaydb._engine.reader import Reader
from replaydb._store.contents import Contents
from replaydb._values import as_count
from replaydb.batch import Batch
from replaydb.buffer import Buffer, Loader
from replaydb.distributed._processes.area import INSERTED
from replaydb.distributed._processes.rate_limit import Limiter, RateLimit, admit_insert, attempts
from replaydb.errors import StateError

if TYPE_CHECKING:
    from replaydb.distributed._processes.sharing import Sharing

T = TypeVar("T")
Call = Callable[..., Any]


def check_suits(buffer: Buffer, limit: RateLimit) -> None:
    if buffer.readonly:
        raise StateError("nothing can be inserted into a read-only buffer: share it without a rate limit")
    if limit.min_rows > (buffer.capacity or limit.min_rows):
        raise ValueError(
            f"min_rows is {limit.min_rows:,}, but the buffer can hold only {buffer.capacity:,}: lower it, or "
            "raise the capacity"
        )
    if any(not loader._closed for loader in buffer._loaders):
        raise StateError("an open loader would escape the rate limit: call share() before loader()")


class _Within(threading.local):
    """The limited call that this thread is in. A subclass's calls to itself must not wait or count again."""

    inserting = sampling = False
    rows_drawn = 0


class _CountingReader(Reader):
    """Tells how many rows a subclass's `sample` draws, whatever it takes and returns."""

    def __init__(self, contents: Contents, within: _Within) -> None:
        super().__init__(contents)
        self._within = within

    def _counted(self, draw: Callable[[], Batch]) -> Batch:
        before = self._within.rows_drawn  # One of the two methods may call the other.
        batch = draw()
        self._within.rows_drawn = before + len(batch.ids)
        return batch

    def plain(self, *arguments: Any, **options: Any) -> Batch:
        return self._counted(partial(super().plain, *arguments, **options))

    def sample(self, *arguments: Any, **options: Any) -> Batch:
        return self._counted(partial(super().sample, *arguments, **options))


class LimitedOwner:
    """Stands in front of the buffer's methods, and so of a subclass's, which run without the lock."""

    def __init__(self, sharing: "Sharing", limiter: Limiter) -> None:
        self._sharing, self._limiter, self._buffer = sharing, limiter, sharing.buffer
        self._within = _Within()
        self._counted = self._own_rows()
        buffer = self._buffer
        buffer._reader = _CountingReader(buffer._contents, self._within)
        inserting = self._by_rows_stored if sharing.subclass.inserts else self._by_ids_returned
        vars(buffer).update(
            add=inserting(buffer.add),
            extend=inserting(buffer.extend),
            sample=self._limited_sample(buffer.sample),
            loader=self._limited_loader(buffer.loader),
        )

    def _wait(self, call: str, admit: Callable[[], bool]) -> None:
        pauses = attempts(self._limiter.limit, call)
        while not admit():
            next(pauses)

    def _admit_insert(self) -> bool:
        with self._buffer._lock:
            self._limiter.review(len(self._buffer))
            return admit_insert(self._limiter.counts, 0)

    def _by_ids_returned(self, insert: Call) -> Call:
        @wraps(insert)
        def limited(*arguments: Any, **options: Any) -> Any:
            pauses = attempts(self._limiter.limit, "insert")
            while True:
                with self._buffer._lock:
                    if self._admit_insert():
                        ids = insert(*arguments, **options)
                        self._limiter.counts.add(INSERTED, 1 if isinstance(ids, int) else len(ids))
                        return ids
                next(pauses)

        return limited

    def _by_rows_stored(self, insert: Call) -> Call:
        """A subclass may store more rows than it was given, or fewer, and return anything."""

        @wraps(insert)
        def limited(*arguments: Any, **options: Any) -> Any:
            if self._within.inserting:
                return insert(*arguments, **options)
            self._wait("insert", self._admit_insert)
            try:
                self._within.inserting = True
                return insert(*arguments, **options)
            finally:
                self._within.inserting = False
                with suppress(StateError), self._buffer._lock:
                    before, self._counted = self._counted, self._own_rows()
                    self._limiter.counts.add(INSERTED, self._counted - before)

        return limited

    def _own_rows(self) -> int:
        return sum(partition.end for partition in self._buffer._table.partitions) - self._sharing.rows_taken

    def admit_sample(self, rows: int) -> bool:
        """Counts the rows, if they may be sampled."""
        with self._buffer._lock:
            self._sharing.take_in_if_possible()
            admitted = self._limiter.may_sample(rows, len(self._buffer))
            if admitted:
                self._limiter.count_sampled(rows, len(self._buffer))
            return admitted

    def drawn(self, admitted: int, draw: Callable[[], T]) -> T:
        """Runs a draw that was admitted, and puts the count right: to what it drew, or 0 if it failed."""
        before, rows = self._within.rows_drawn, 0
        try:
            batch = self._unlimited(draw)
            rows = self._within.rows_drawn - before
            return batch
        finally:
            if rows != admitted:
                with suppress(StateError), self._buffer._lock:
                    self._limiter.count_sampled(rows - admitted, len(self._buffer))

    def _unlimited(self, sample: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
        before = self._within.sampling
        try:
            self._within.sampling = True
            return sample(*arguments, **options)
        finally:
            self._within.sampling = before

    def _limited_sample(self, sample: Call) -> Call:
        @wraps(sample)
        def limited(*arguments: Any, **options: Any) -> Any:
            if self._within.sampling:
                return sample(*arguments, **options)
            rows = self._rows_asked_for(arguments[0] if arguments else options.get("batch_size"))
            self._wait("sample", partial(self.admit_sample, rows))
            return self.drawn(rows, partial(sample, *arguments, **options))

        return limited

    def _rows_asked_for(self, batch_size: Any) -> int:
        try:
            return as_count(batch_size, "batch_size")
        except (TypeError, ValueError):
            if not self._sharing.subclass.samples:
                raise
            return 1  # The subclass has arguments of its own. Its rows are counted once they are drawn.

    def _limited_loader(self, make: Call) -> Call:
        @wraps(make)
        def limited(*arguments: Any, **options: Any) -> Any:
            made = make(*arguments, **options)  # A subclass may return something around the loader.
            with self._buffer._lock:
                for loader in self._buffer._loaders:
                    if type(loader) is Loader:
                        _LimitedLoader.convert(loader, self)
            return made

        return limited


class _Unlimited:
    """What a loader draws from. It draws under the buffer's lock, where it must not wait."""

    def __init__(self, owner: LimitedOwner) -> None:
        self._buffer = owner._buffer
        self.sample = partial(owner._unlimited, owner._buffer.sample)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)


class _LimitedLoader(Loader):
    """A batch counts when it is handed out."""

    _admit: Callable[[], None]

    @classmethod
    def convert(cls, loader: Any, owner: LimitedOwner) -> None:
        loader._admit = partial(owner._wait, "sample", partial(owner.admit_sample, loader._batch_size))
        loader._buffer, loader.__class__ = _Unlimited(owner), cls

    def __next__(self) -> Batch:
        if not self._closed:
            self._admit()
        return super().__next__()
