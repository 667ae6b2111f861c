"""One handle's changes to rows: each is checked here, split, and sent to the shards that it concerns."""

import threading
import time
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from replaydb._engine.source import Ids, Name
from replaydb._kernels.refusals import no_room
from replaydb._kernels.table.streams import plain_name
from replaydb._kernels.write.writer import as_priorities
from replaydb._values import as_flag, as_ids
from replaydb.distributed._names import names_of, paired
from replaydb.distributed._ray.ids import holders, positions_by_shard
from replaydb.distributed._ray.link import Link
from replaydb.distributed._ray.routing import CopyRouter, Router
from replaydb.distributed._ray.rows import taken
from replaydb.distributed._ray.times import TIME


class ShardWriter:
    def __init__(self, link: Link, router: Router | None) -> None:
        """Only the first handle is given a router."""
        self._link, self._token, self._lock = link, uuid.uuid4().hex, threading.RLock()
        self._router = router or CopyRouter(link.shards, self._token, partial(link.coordinate, "take_turns"))
        self._clock = 0

    def write(
        self, row: Any, fields: dict[str, Any], many: bool, stream: Any, partition: Any, priority: Any
    ) -> Ids:
        link = self._link
        with self._lock:
            checker = link.checker()
            if checker.schema is None:  # Another handle's first row may yet come before this one.
                where = {"stream": stream, "partition": partition, "priority": priority}
                checker = link.checker(checker.inferred(row, fields | where, many))
            count, columns = checker.rows(row, fields, many, priority)
            stream = names_of(stream, "stream", count if many else None)
            partition = names_of(partition, "partition", count if many else None)
            if count == 0:
                return np.empty(0, np.int64)
            self._check_room(partition)
            if priority is not None:
                priority = as_priorities(priority)
            elif link.address.options.sampler is not None:
                priority = max((shard.highest for shard in link.overviews() if shard.rows), default=1.0)
            start = max(time.time_ns(), self._clock)
            self._clock = start + count
            ids = self._send(columns | {TIME: start + np.arange(count)}, stream, partition, priority)
            link.note_written(count)
            return ids

    def _check_room(self, partition: Name | list[Name]) -> None:
        link, limits = self._link, self._link.limits()
        names = partition if isinstance(partition, list) else [partition]
        others = [name for name in names if name not in limits.reserved] if limits.all_reserved else []
        if not others:
            return
        with link.ledgers.borrowed() as ledger:
            full = link.trim(ledger).limits.all_reserved and ledger.sizes == ledger.limits.reserved
        if full:
            raise no_room(others[0], limits.capacity)

    def _send(
        self, columns: dict[str, Any], stream: Name | list[Name], partition: Name | list[Name], priority: Any
    ) -> Ids:
        ids, pairs = np.empty(len(columns[TIME]), np.int64), paired(stream, partition)
        where = {"stream": self._router.renamed(stream), "partition": partition, "priority": priority}
        placed = self._router.place(pairs)
        turns = self._router.turns(placed)
        split = positions_by_shard(np.broadcast_to([placed[pair] for pair in pairs], len(ids)))
        arguments = {
            shard: (self._token, columns, where, turns.get(shard))
            if len(split) == 1
            else (self._token, taken(columns, at), taken(where, at), turns.get(shard))
            for shard, at in split.items()
        }
        for shard, written in self._link.group.some("extend", arguments).items():
            ids[split[shard]] = written
        return ids

    def end_episode(self, stream: Name, partition: Name, gap: bool) -> None:
        stream, partition = plain_name(stream, "stream"), plain_name(partition, "partition")
        arguments = self._router.renamed(stream), partition, as_flag(gap, "gap")
        with self._lock:
            self._link.group.some("end_episode", {self._router.find((stream, partition)): arguments})

    def update(self, ids: ArrayLike, fields: Mapping[str, Any]) -> int:
        row_ids = as_ids(ids, self._link.id_ends)
        return self._change("update", row_ids.ravel(), self._link.checker().updates(row_ids.shape, fields))

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        row_ids, values = as_ids(ids, self._link.id_ends), as_priorities(priorities)
        self._link.checker().blank.update_priorities(row_ids, values)
        return self._change("update_priorities", row_ids.ravel(), np.resize(values, row_ids.size))

    def _change(self, method: str, ids: Ids, values: Any) -> int:
        link = self._link
        link.trim_own_writes()
        arguments = {
            shard: (link.seen[shard], ids[positions], taken(values, positions))
            for shard, positions in holders(ids, link.shards).items()
        }
        return sum(link.group.some(method, arguments).values())
