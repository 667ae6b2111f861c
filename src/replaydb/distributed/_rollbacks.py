"""Keeps a learner that outlives the owner from updating rows that it never sampled.

A resumed buffer gives its new rows the ids of those that were lost. So each process remembers the ids of its
latest batches from every run of a store, and passes over them in a later run until it samples them there.
"""

import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._values import as_ids
from replaydb.batch import Batch

_KEPT_ARRAYS, _KEPT_RUNS = 256, 8


class Run:
    """One store, from an opening to its close, as this process has seen it."""

    def __init__(self, store: str, earlier: "list[Run]") -> None:
        self.store = store
        self._latest: deque[NDArray[np.int64]] = deque(maxlen=_KEPT_ARRAYS)
        self._stale_arrays = [weakref.ref(ids) for run in earlier for ids in run._latest.copy()]
        self._stale = {i for run in earlier for ids in run._latest.copy() for i in ids.ravel().tolist()}

    def note(self, batch: Batch) -> None:
        for ids in (batch.ids, batch.step_ids):
            if ids is not None:
                self._latest.append(ids)
                if self._stale:
                    self._stale.difference_update(ids.ravel().tolist())

    def current(self, given: Any) -> NDArray[np.int64]:
        """The ids, with -1, which updates skip, for those from before a rollback."""
        ids = as_ids(given)
        if any(given is stale() for stale in self._stale_arrays):
            ids[...] = -1
        elif self._stale:
            ids.put([at for at, i in enumerate(ids.ravel().tolist()) if i in self._stale], -1)
        return ids


_runs: dict[str, Run] = {}


def run_at(address: str, store: str) -> Run:
    if address not in _runs:
        _runs[address] = Run(store, [run for run in list(_runs.values()) if run.store == store])
        for oldest in list(_runs)[:-_KEPT_RUNS]:
            _runs.pop(oldest, None)
    return _runs[address]
