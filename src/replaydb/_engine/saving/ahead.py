"""Batches that were drawn ahead of their use. A checkpoint takes them back, so that resuming is exact."""

import weakref
from typing import Protocol


class Prefetcher(Protocol):
    def rewind(self) -> bool:
        """Takes back its newest batch, random numbers and all, if nothing has been drawn since."""

    def drop(self) -> None:
        """Drops the rest."""


class DrawnAhead:
    """Hold the lock."""

    def __init__(self) -> None:
        self.prefetchers: weakref.WeakSet[Prefetcher] = weakref.WeakSet()

    def forget(self) -> None:
        forget_batches(list(self.prefetchers))


def forget_batches(prefetchers: list[Prefetcher]) -> None:
    while any(prefetcher.rewind() for prefetcher in prefetchers):
        pass
    for prefetcher in prefetchers:
        prefetcher.drop()
