"""Moves the queue on all the shards that gave rows to a batch, or on none."""

from collections.abc import Mapping
from contextlib import suppress

from replaydb._engine.reader import Reader, Receipt
from replaydb._engine.source import Ids, Outdated
from replaydb._kernels.rule import StartRule
from replaydb.distributed._ray.group import Group, ShardLost

# A shard's era, and how often it has taken rows back. Rows that seemed the oldest waiting ones are so no
# longer once either has changed.
Setbacks = tuple[int, int]

_REMEMBERED_BATCHES = 4096


def give(shards: Group, batch: str, rule: StartRule, rows: Mapping[int, tuple[Ids, Setbacks]]) -> None:
    """The coordinator's side, for one batch at a time. `batch` is a name that no other has."""
    try:
        shards.read("give", {shard: (batch, rule, *own) for shard, own in rows.items()})
    except Exception as error:
        with suppress(ShardLost):
            shards.read("take_back", dict.fromkeys(rows, (batch,)))
        if isinstance(error, ShardLost):
            raise Outdated from None
        raise


class QueueMoves:
    """A shard's side. Ray sends a call again if its reply was lost, so a repeat of either does nothing."""

    def __init__(self, reader: Reader, era: int) -> None:
        self._reader = reader
        self.setbacks, self.count = (era, 0), 0
        self._given: dict[str, None] = {}
        self._latest: tuple[str, Receipt] | None = None

    def give(self, batch: str, rule: StartRule, ids: Ids, seen: Setbacks) -> None:
        if batch in self._given:
            return
        if seen != self.setbacks:
            raise Outdated
        self._latest = batch, self._reader.give(ids, rule)
        self._given[batch], self.count = None, self.count + 1
        if len(self._given) > _REMEMBERED_BATCHES:
            del self._given[next(iter(self._given))]

    def take_back(self, batch: str) -> None:
        if self._latest is not None and self._latest[0] == batch:
            self._reader.take_back(self._latest[1])
            del self._given[batch]
            self._latest, self.count = None, self.count - 1
            self.setbacks = self.setbacks[0], self.setbacks[1] + 1
