"""Stores a write once, though Ray sends a call again if its reply was lost."""

import itertools

import numpy as np

from replaydb._engine.source import Ids, Name
from replaydb._kernels import ROW_BITS

_REMEMBERED_WRITERS = 4096


class Deliveries:
    """The latest write of each recent handle: its time, and the first id that it took in each partition."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[int, Ids]] = {}

    def note(self, writer: str, time: int, ids: Ids) -> None:
        self._latest.pop(writer, None)
        self._latest[writer] = time, ids[np.sort(np.unique(ids >> ROW_BITS, return_index=True)[1])]
        if len(self._latest) > _REMEMBERED_WRITERS:
            del self._latest[next(iter(self._latest))]

    def repeated(self, writer: str, time: int, partition: Name | list[Name], rows: int) -> Ids | None:
        """The ids that this write was given, if it has come before."""
        latest = self._latest.get(writer)
        if latest is None or latest[0] != time:
            return None
        names = partition if isinstance(partition, list) else [partition] * rows
        counters = dict(zip(dict.fromkeys(names), map(itertools.count, latest[1].tolist()), strict=True))
        return np.array([next(counters[name]) for name in names], np.int64)
