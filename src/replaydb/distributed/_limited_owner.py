"""Puts the owner's own calls under the rate limit. They are replaced on that buffer alone."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

from replaydb._values import as_count
from replaydb.batch import Batch
from replaydb.buffer import Buffer, Loader
from replaydb.distributed._area import INSERTED
from replaydb.distributed._rate_limit import Limiter, RateLimit, admit_insert, attempts
from replaydb.errors import StateError

if TYPE_CHECKING:
    from replaydb.distributed._sharing import Sharing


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


def install(sharing: "Sharing", limiter: Limiter) -> None:
    buffer = sharing.buffer

    def inserting(insert: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(insert)
        def limited(*arguments: Any, **options: Any) -> Any:
            def attempt() -> Any:
                with buffer._lock:
                    limiter.review(len(buffer))
                    if not admit_insert(limiter.counts, 0):
                        return None
                    ids = insert(*arguments, **options)
                    limiter.counts.add(INSERTED, 1 if isinstance(ids, int) else len(ids))
                    return ids

            return _repeated(attempt, limiter.limit, "insert")

        return limited

    def admitted(batch_size: int, draw: Callable[[], Any]) -> Any:
        def attempt() -> Any:
            with buffer._lock:
                sharing.take_in_if_possible()
                return sharing.sampled(batch_size, draw)

        return _repeated(attempt, limiter.limit, "sample")

    @wraps(buffer.sample)
    def sample(batch_size: int, **options: Any) -> Any:
        size = as_count(batch_size, "batch_size")
        return admitted(size, partial(Buffer.sample, buffer, size, **options))

    @wraps(buffer.loader)
    def loader(batch_size: int, **options: Any) -> Loader:
        unlimited = Buffer.loader(buffer, batch_size, **options)
        unlimited._buffer = _Unlimited(buffer)  # type: ignore[assignment]
        return _LimitedLoader(unlimited, partial(admitted, unlimited._batch_size, lambda: True))

    calls: Mapping[str, Any] = {"add": inserting(buffer.add), "extend": inserting(buffer.extend)}
    vars(buffer).update(calls, sample=sample, loader=loader)


def _repeated(attempt: Callable[[], Any], limit: RateLimit, call: str) -> Any:
    result = attempt()
    pauses = attempts(limit, call)
    while result is None:
        next(pauses)
        result = attempt()
    return result


class _Unlimited:
    """What a loader draws from. It draws under the buffer's lock, where it must not wait."""

    def __init__(self, buffer: Buffer) -> None:
        self._lock, self._contents = buffer._lock, buffer._contents
        self.sample = partial(Buffer.sample, buffer)


class _LimitedLoader(Loader):
    """A batch counts when it is handed out."""

    def __init__(self, loader: Loader, admit: Callable[[], object]) -> None:
        self._loader, self._admit = loader, admit

    def __next__(self) -> Batch:
        if not self._loader._closed:
            self._admit()
        return next(self._loader)

    def close(self) -> None:
        self._loader.close()
