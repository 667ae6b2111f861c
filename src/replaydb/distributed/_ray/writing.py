"""One handle's changes to rows: each is checked here, split, and sent to the shards that it concerns."""

import threading
import time
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from replaydb._engine.episodes import ids_of
from replaydb._engine.source import Ids, Name
from replaydb._kernels.table.streams import plain_name
from replaydb._kernels.write.writer import as_priorities
from replaydb._store.attrs import checked_attrs
from replaydb._values import as_flag, as_ids
from replaydb.distributed._names import called_as, joined_row, paired
from replaydb.distributed._ray.fields import TIME
from replaydb.distributed._ray.ids import holders, no_such_row, positions_by_shard
from replaydb.distributed._ray.link import Link
from replaydb.distributed._ray.pacing import Allowance
from replaydb.distributed._ray.routing import CopyRouter, Router
from replaydb.distributed._ray.rows import taken


class ShardWriter:
    def __init__(self, link: Link, router: Router | None) -> None:
        """Only the first handle is given a router."""
        self._link, self._token, self._lock = link, uuid.uuid4().hex, threading.RLock()
        self._router = router or CopyRouter(link.shards, self._token, partial(link.coordinate, "take_turns"))
        self._clock = 0

    def write(
        self, row: Any, fields: dict[str, Any], many: bool, stream: Any, partition: Any, priority: Any
    ) -> Ids:
        link, row = self._link, joined_row(row, fields)

        with self._lock:
            _, _, count, columns, stream, partition = link.fitted(row, many, stream, partition, priority)
            if count == 0:
                return np.empty(0, np.int64)
            link.check_room(partition if isinstance(partition, list) else [partition])
        allowance = Allowance(link)
        if allowance.left <= 0:  # Not under the lock: another thread may have to go on meanwhile.
            allowance.renew(lambda: None)
        try:
            ids = self._write(count, columns, stream, partition, priority)
            allowance.left -= count
        finally:
            allowance.give_back(wait=True)
        return ids

    def _write(self, count: int, columns: dict[str, Any], stream: Any, partition: Any, priority: Any) -> Ids:
        link = self._link
        with self._lock:
            if priority is not None:
                priority = as_priorities(priority)
            elif link.address.options.sampler is not None:
                priority = max((shard.highest for shard in link.overviews() if shard.rows), default=1.0)
            start = max(time.time_ns(), self._clock)
            self._clock = start + count
            ids = self._send(
                columns | {TIME: start + np.arange(count, dtype=np.int64)}, stream, partition, priority
            )
            link.note_written(count)
            return ids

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

    def end_episode(self, stream: Name, partition: Name, gap: bool, attrs: Any) -> None:
        stream, partition = plain_name(stream, "stream"), plain_name(partition, "partition")
        own = self._router.renamed(stream)
        arguments = own, partition, as_flag(gap, "gap"), None if attrs is None else checked_attrs(attrs)
        with self._lock, called_as(stream, own):
            self._link.group.some("end_episode", {self._router.find((stream, partition)): arguments})

    def annotate(self, episode: Any, attrs: Mapping[str, Any]) -> None:
        ids = ids_of(episode, self._link.id_ends)
        if not self._change_known("annotate", ids, checked_attrs(attrs)) and len(ids):
            raise no_such_row(int(ids[0]))

    def remove(self, rows: Any) -> int:
        try:
            return self._change_known("remove", ids_of(rows, self._link.id_ends))
        finally:
            self._link.removals += 1

    def _change_known(self, method: str, ids: Ids, *more: Any) -> int:
        """No shard changes unless all know their ids."""
        link = self._link
        link.trim_own_writes()
        held = {shard: ids[at] for shard, at in holders(ids, link.shards).items()}
        if len(held) > 1:
            link.group.some("count_live", {shard: (own,) for shard, own in held.items()})
        return sum(link.group.some(method, {shard: (own, *more) for shard, own in held.items()}).values())

    def clear(self, partition: Name | None) -> int:
        self._link.trim_own_writes()
        try:
            return sum(self._link.group.all("clear", partition))
        finally:
            self._link.removals += 1

    def update(self, ids: ArrayLike, fields: Mapping[str, Any]) -> int:
        row_ids = as_ids(ids, self._link.id_ends)
        return self._change(
            "update",
            row_ids.ravel(),
            self._link.checked(lambda checker: checker.updates(row_ids.shape, fields)),
        )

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
