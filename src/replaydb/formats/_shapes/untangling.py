"""Sorts the rows of environments that take turns in no stated order, by where each observation came from."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_intdigest

from replaydb.formats._columns import leaves, renamed, step_endings
from replaydb.formats._steps import Steps, jumps_in

_FEWEST = 8


def digests(arrays: Iterable[NDArray[Any]], count: int) -> list[int]:
    """A number for each row, which equal rows share."""
    rows = np.hstack([np.ascontiguousarray(own).reshape(count, -1).view(np.uint8) for own in arrays])
    return list(map(xxh3_128_intdigest, rows))


class Untangler:
    def __init__(self, roles: Mapping[str, str]) -> None:
        self._roles = roles
        self._awaited: dict[int, list[int]] = {}  # The streams whose last row led to this observation.
        self._free: list[int] = []
        self.streams = self.starts = 0

    def _pairs(self, rows: Mapping[str, Any]) -> list[tuple[Any, Any]]:
        obs, following = self._roles["obs"], self._roles["next_obs"]
        return [(rows[name], rows.get(renamed(name, {obs: following}))) for name in leaves(rows, obs)]

    def is_needed_for(self, first: Steps) -> bool:
        """Only where nearly every cut row goes on from an earlier one, and no two rows could be mistaken."""
        rows, n = first.rows, first.count
        pairs = self._pairs(rows) if self._roles.keys() >= {"obs", "next_obs"} else []
        if not pairs or not all(_are_alike(*pair) for pair in pairs):
            return False
        ended = np.logical_or(*step_endings(rows, self._roles, n))
        if (jumps_in(rows, self._roles, n, {})[1:] & ~ended[:-1]).sum() < _FEWEST:
            return False
        trial = Untangler(self._roles)
        turns = int(np.count_nonzero(np.diff(trial.streams_of(first))))
        are_distinct = len(set(digests((after for _, after in pairs), n))) >= 0.99 * n
        return are_distinct and turns - trial.starts >= max(_FEWEST, 3 * trial.streams)

    def streams_of(self, steps: Steps) -> NDArray[np.int64]:
        before, after = (
            digests(arrays, steps.count) for arrays in zip(*self._pairs(steps.rows), strict=True)
        )
        ended = np.logical_or(*step_endings(steps.rows, self._roles, steps.count)).tolist()
        return np.fromiter(self._follow(zip(before, after, ended, strict=True)), np.int64, steps.count)

    def _follow(self, rows: Iterable[tuple[int, int, bool]]) -> Iterator[int]:
        for before, after, ends in rows:
            if waiting := self._awaited.get(before):
                stream = waiting.pop(0)
                if not waiting:
                    del self._awaited[before]
            else:
                self.starts += 1
                stream = self._free.pop(0) if self._free else self.streams
                self.streams = max(self.streams, stream + 1)
            (self._free if ends else self._awaited.setdefault(after, [])).append(stream)
            yield stream


def _are_alike(now: Any, after: Any) -> bool:
    are_arrays = isinstance(now, np.ndarray) and isinstance(after, np.ndarray)
    return are_arrays and bool(now.size) and (now.shape, now.dtype) == (after.shape, after.dtype)
