"""Keeps a learner that outlives the owner from updating rows that it never sampled.

A resumed buffer gives its new rows the ids of those that were lost. So each process remembers the ids of its
latest batches from every run of a store. In a later run it passes over those that may have been lost, until
it samples them there.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.engine import Engine
from replaydb._engine.source import Ids
from replaydb._kernels import ROW_BITS
from replaydb._values import as_ids
from replaydb.batch import Batch

_KEPT_ARRAYS, _KEPT_RUNS = 256, 8


class Lineage(NamedTuple):
    """Which earlier runs a run's rows come from. Every opening of a store writes under a token of its own."""

    store: str
    writer: str
    # Earlier writers as far as they are known, latest first: by partition, the id after the last row kept.
    inherited: dict[str, Ids]


def lineage_of(engine: Engine) -> Lineage:
    store, backing = engine.contents.store_id, engine.checkpoints.backing
    if backing is None:
        return Lineage(store, "", {})
    writer, manifest = backing.directory.next_history()[-1][0], backing.opened_at
    if manifest is None or not manifest.history:
        return Lineage(store, writer, {})
    ends = [index << ROW_BITS | saved.added for index, saved in enumerate(manifest.state.partitions)]
    return Lineage(store, writer, {manifest.history[-1][0]: np.array(ends, np.int64)})


def _lower(ends: Ids, others: Ids) -> Ids:
    return np.minimum(ends[: len(others)], others[: len(ends)])


def _extended(lineage: Lineage, earlier: list[Lineage]) -> Lineage:
    """With what the runs that this process has seen had inherited in their turn."""
    inherited = dict(lineage.inherited)
    for other in reversed(earlier):
        if other.writer in inherited:
            for writer, ends in other.inherited.items():
                inherited.setdefault(writer, _lower(ends, inherited[other.writer]))
    return lineage._replace(inherited=dict(list(inherited.items())[:_KEPT_RUNS]))


def _shared_ends(lineage: Lineage, earlier: Lineage) -> Ids:
    """By partition: the ids below these name the same rows in both runs."""
    for writer, ends in lineage.inherited.items():
        if writer == earlier.writer:
            return ends
        if writer in earlier.inherited:
            return _lower(ends, earlier.inherited[writer])
    return np.empty(0, np.int64)


def _beyond(ids: Ids, ends: Ids) -> NDArray[np.bool_]:
    """Never true of padding."""
    return ids >= np.append(ends, 0).take(ids >> ROW_BITS, mode="clip")


class Run:
    """A *run* is one store, from an opening to its close, as this process has seen it."""

    def __init__(self, lineage: Lineage, earlier: "list[Run]") -> None:
        self.lineage: Lineage = _extended(lineage, [run.lineage for run in earlier])
        # The caller's arrays, which it may change, and copies of them.
        self._latest: deque[tuple[weakref.ref[Ids], Ids]] = deque(maxlen=_KEPT_ARRAYS)
        self._listed: weakref.WeakValueDictionary[int, Ids] = weakref.WeakValueDictionary()
        self._old_arrays: list[tuple[weakref.ref[Ids], Ids]] = []
        self._lost: set[int] = set()
        for run in earlier:
            ends, batches = _shared_ends(self.lineage, run.lineage), run._latest.copy()
            for array, ids in (*batches, *((weakref.ref(ids), ids) for ids in run._listed.values())):
                if _beyond(ids, ends).any():
                    self._old_arrays.append((array, ends))
            for _, ids in batches:
                lost = _beyond(ids, ends)
                self._lost.difference_update(ids[~lost].tolist())
                self._lost.update(ids[lost].tolist())
        self._lost_ends = {i >> ROW_BITS: i + 1 for i in sorted(self._lost)}

    def note(self, batch: Batch) -> Batch:
        for ids in (batch.ids, batch.step_ids):
            if ids is not None:
                self._remember(ids)
        return batch

    def note_steps(self, batch: Batch) -> Batch:
        """For a batch from `get`. Its ids are the caller's, and an old one vouches for no step near it."""
        if batch.step_ids is not None and self._lost.isdisjoint(batch.ids.ravel().tolist()):
            self._remember(batch.step_ids)
        return batch

    def _remember(self, ids: Ids) -> None:
        self._latest.append((weakref.ref(ids), ids.copy()))
        if self._lost:
            self._lost.difference_update(ids.ravel().tolist())

    def listed(self, ids: Ids) -> Ids:
        """For ids that the owner has just listed. That array and its slices are never passed over."""
        self._listed[id(ids)] = ids
        return ids

    def current(self, given: Any, ends: Callable[[], Iterable[int]]) -> Ids:
        """The ids, with -1, which updates skip, for lost rows. `ends` is as for `as_ids`."""
        ids = as_ids(given, lambda: self._with_lost(ends()))
        if id(given) in self._listed or id(getattr(given, "base", None)) in self._listed:
            return ids
        for array, shared_ends in self._old_arrays:
            if given is array():
                np.putmask(ids, _beyond(ids, shared_ends), -1)
        if self._lost:
            ids.put([at for at, i in enumerate(ids.ravel().tolist()) if i in self._lost], -1)
        return ids

    def _with_lost(self, ends: Iterable[int]) -> list[int]:
        """An id that was cut to 32 bits may be a lost row's too."""
        lost = (self._lost_ends.get(index, 0) for index in range(max(self._lost_ends, default=-1) + 1))
        return [max(pair) for pair in zip_longest(ends, lost, fillvalue=0)]


_runs: dict[str, Run] = {}


def run_at(address: str, lineage: Callable[[], Lineage]) -> Run:
    if address not in _runs:
        own = lineage()
        _runs[address] = Run(own, [run for run in list(_runs.values()) if run.lineage.store == own.store])
        for oldest in list(_runs)[:-_KEPT_RUNS]:
            _runs.pop(oldest, None)
    return _runs[address]
