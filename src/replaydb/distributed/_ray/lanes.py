"""Numbers a writer's lanes, each one stream of one partition, and remembers their shards."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replaydb._engine.source import Ids
from replaydb.distributed._names import Pair, fingerprint, is_one_per_row, names_of, paired
from replaydb.distributed._ray.parcels import Lane
from replaydb.distributed._ray.routing import Router


class Lanes:
    """
    Attributes:
        placed: By number, each with its shard.
    """

    def __init__(self, router: Router, on_placing: Callable[[int], None]) -> None:
        """`on_placing` is given each new lane's shard."""
        self._router, self._on_placing = router, on_placing
        self.placed: list[tuple[Lane, int]] = []
        self._numbers: dict[Pair, int] = {}
        self._known: dict[object, int | Ids] = {}  # By the arguments, which most callers repeat.
        self._last_array: object = None

    def of(self, stream: Any, partition: Any, many: bool) -> int | Ids:
        """For a call's arguments: one number, or one for each row."""
        key = fingerprint(stream), fingerprint(partition), many
        found = self._known.get(key)
        if found is None:
            found = self._look_up(stream, partition, many)
            if None not in key:
                self._remember(key, found)
        return found

    def _remember(self, key: object, lanes: int | Ids) -> None:
        if not isinstance(lanes, int):
            self._known.pop(self._last_array, None)
            self._last_array = key
        self._known[key] = lanes

    def _look_up(self, stream: Any, partition: Any, many: bool) -> int | Ids:
        lengths = [len(names) for names in (stream, partition) if many and is_one_per_row(names)]
        rows = lengths[0] if lengths else None
        numbers = self.numbers(
            paired(names_of(stream, "stream", rows), names_of(partition, "partition", rows))
        )
        return np.array(numbers, np.int64) if lengths else numbers[0]

    def numbers(self, pairs: list[Pair]) -> list[int]:
        if new := [pair for pair in pairs if pair not in self._numbers]:
            for pair, shard in self._router.place(new).items():
                self._on_placing(shard)
                stored: Any = self._router.renamed(pair[0])
                self.placed.append((Lane(pair[0], stored, pair[1]), shard))
                self._numbers[pair] = len(self.placed) - 1
        return [self._numbers[pair] for pair in pairs]
