"""A sharded buffer's rows: changing them. `_shard_reading.py` reads, and `_sharded.py` adds the store."""

import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from replaydb._kernels.table.streams import plain_name
from replaydb._kernels.write.writer import as_priorities
from replaydb._values import as_flag, as_ids
from replaydb.buffer import Buffer
from replaydb.distributed._names import Name, names_of, paired
from replaydb.distributed._ray import actors
from replaydb.distributed._ray.capacity import Limits
from replaydb.distributed._ray.group import Group
from replaydb.distributed._ray.ids import Ids, holders, joint_ends, positions_by_shard
from replaydb.distributed._ray.ledger import Ledger, Ledgers, Summary
from replaydb.distributed._ray.routing import CopyRouter, Router
from replaydb.distributed._ray.rows import TIME, Checker, joined, taken
from replaydb.errors import CapacityError, StateError
from replaydb.sampling.samplers.prioritized import Prioritized
from replaydb.schema import Field

_TRIMS_PER_CAPACITY = 32


class Address(NamedTuple):
    """All that a handle needs, and all of it that is pickled."""

    coordinator: actors.Actor
    shards: Sequence[actors.Actor]
    sampler: Prioritized | None
    declared: dict[str, Field]
    entropy: int


class Client:
    def _connect(self, address: Address, router: Router | None) -> None:
        """Only the first handle is given a router."""
        self._address, self._first = address, router is not None
        coordinator = address.coordinator
        self._shards = Group(address.shards, lambda: actors.call(coordinator, "recover"))
        self._closed = False
        self._token = uuid.uuid4().hex
        self._lock = threading.RLock()
        self._known_checker: Checker | None = None
        take_turns = partial(actors.call, coordinator, "take_turns")
        self._router = router or CopyRouter(self.shards, self._token, take_turns)
        self._ledgers = Ledgers(self.shards)
        self._seen: Sequence[Summary | None] = [None] * self.shards  # At this handle's last read.
        self._clock = 0
        self._untrimmed = 0
        self._known_limits: Limits | None = None

    def _check_open(self) -> None:
        if self._closed:
            raise StateError("the sharded buffer is closed")

    @property
    def _group(self) -> Group:
        self._check_open()
        return self._shards

    def _coordinate(self, method: str, *args: Any) -> Any:
        self._check_open()
        return actors.call(self._address.coordinator, method, *args)

    def _checker(self, proposed: Any = None) -> Checker | None:
        """None until some handle has added a row."""
        self._check_open()
        if self._known_checker is None and (schema := self._coordinate("settle", proposed)):
            self._known_checker = Checker(schema, self.sampler)
        return self._known_checker

    def _blank(self) -> Buffer:
        """An empty buffer with the same fields and sampler."""
        checker = self._checker()
        return checker.blank if checker else Buffer(1, sampler=self.sampler)

    def _trim_by(self, ledger: Ledger, written: int) -> bool:
        """`written` is how many untrimmed rows there were before the ledger was brought up to date."""
        over = ledger.trim(self._group)
        self._untrimmed, self._known_limits = max(self._untrimmed - written, 0), ledger.limits
        return over

    def _trim(self, ledger: Ledger) -> Ledger:
        written = self._untrimmed
        ledger.refresh(self._group)
        self._trim_by(ledger, written)
        return ledger

    def _trimmed(self) -> list[Summary]:
        with self._ledgers.borrowed() as ledger:
            return list(self._trim(ledger).summaries.values())

    def _summaries(self) -> list[Summary]:
        """A handle never sees the overshoot of its own writes, so its results do not depend on timing."""
        return self._trimmed() if self._untrimmed else self._group.all("summary")

    def _trim_own_writes(self) -> None:
        if self._untrimmed:
            self._trimmed()

    def _current_limits(self) -> Limits:
        limits: Limits = self._group.some("limits", {0: ()})[0]
        return limits

    def _limits(self) -> Limits:
        """As of this handle's last trim."""
        if self._known_limits is None:
            self._known_limits = self._current_limits()
        return self._known_limits

    def _as_ids(self, ids: ArrayLike) -> Ids:
        def ends() -> list[int]:
            eras, local_ends = zip(*self._group.all("id_ends"), strict=True)
            return joint_ends(local_ends, any(eras))

        return as_ids(ids, ends)

    @property
    def shards(self) -> int:
        return len(self._address.shards)

    @property
    def sampler(self) -> Prioritized | None:
        return self._address.sampler

    @property
    def capacity(self) -> int | None:
        """The most rows held by all shards together."""
        return self._current_limits().capacity

    @property
    def partition_capacity(self) -> int | dict[Name, int] | None:
        return self._current_limits().partitions

    @property
    def fields(self) -> dict[str, Field]:
        """Every field by flat name, with its shape and dtype. Empty before the first row."""
        return self._blank().fields

    @property
    def partitions(self) -> dict[Name, int]:
        """How many rows each partition holds over all shards. Empty ones are left out."""
        return self._trim(Ledger(self.shards)).sizes  # A new one lists them in the shards' own order.

    def __len__(self) -> int:
        return sum(summary.rows for summary in self._trimmed())

    def add(
        self,
        row: Mapping[str, Any] | None = None,
        /,
        *,
        stream: Name = 0,
        partition: Name = 0,
        priority: float | None = None,
        **fields: Any,
    ) -> int:
        """Stores one row and returns its id. It costs a round trip: `extend` spreads that over many rows."""
        return int(self._write(joined(row, fields), False, stream, partition, priority)[0])

    def extend(
        self,
        rows: Mapping[str, Any] | None = None,
        /,
        *,
        stream: Any = 0,
        partition: Any = 0,
        priority: ArrayLike | None = None,
        **fields: Any,
    ) -> Ids:
        """Stores many rows, each on its stream's shard, and returns their ids.

        With a sampler and no `priority`, it first asks every shard for its highest.
        """
        return self._write(joined(rows, fields), True, stream, partition, priority)

    def _write(self, rows: dict[str, Any], many: bool, stream: Any, partition: Any, priority: Any) -> Ids:
        where = {"stream": stream, "partition": partition, "priority": priority}
        with self._lock:
            checker = self._checker() or self._first_checker(rows, many, where)
            count, columns = checker.rows(rows, many, priority) if checker else (0, {})
            stream = names_of(stream, "stream", count if many else None)
            partition = names_of(partition, "partition", count if many else None)
            ids = np.empty(count, np.int64)
            if count == 0:
                return ids
            self._check_room(partition)
            if priority is not None:
                priority = as_priorities(priority)
            elif self.sampler is not None:
                priority = max((shard.highest for shard in self._summaries() if shard.rows), default=1.0)
            start = max(time.time_ns(), self._clock)
            self._clock = start + count
            columns[TIME] = start + np.arange(count)
            where = {"stream": self._router.renamed(stream), "partition": partition, "priority": priority}

            pairs = paired(stream, partition)
            placed = self._router.place(pairs)
            turns = self._router.turns(placed)
            split = positions_by_shard(np.broadcast_to([placed[pair] for pair in pairs], count))
            arguments = {
                shard: (self._token, columns, where, turns.get(shard))
                if len(split) == 1
                else (self._token, taken(columns, at), taken(where, at), turns.get(shard))
                for shard, at in split.items()
            }
            for shard, written in self._group.some("extend", arguments).items():
                ids[split[shard]] = written
            self._untrimmed += count
            capacity = self._limits().capacity
            if capacity is not None and self._untrimmed > capacity // _TRIMS_PER_CAPACITY:
                self._trimmed()
            return ids

    def _first_checker(self, rows: dict[str, Any], many: bool, where: dict[str, Any]) -> Checker | None:
        """Offers the fields of a good first row to the coordinator. Another handle's may have come first."""
        trial = Buffer(1, fields=self._address.declared, sampler=self.sampler)
        (trial.extend if many else trial.add)(rows, **where)
        return self._checker(trial._table.layout.plan.schema) if trial._table.layout else None

    def _check_room(self, partition: Name | list[Name]) -> None:
        limits = self._limits()
        names = partition if isinstance(partition, list) else [partition]
        others = [name for name in names if name not in limits.reserved] if limits.all_reserved else []
        if not others:
            return
        with self._ledgers.borrowed() as ledger:
            full = self._trim(ledger).limits.all_reserved and ledger.sizes == ledger.limits.reserved
        if full:
            raise CapacityError(
                f"there is no room for a row of partition {others[0]!r}: the partitions named in "
                "partition_capacity fill the buffer. Raise the capacity with buf.resize()"
            )

    def end_episode(self, stream: Name = 0, partition: Name = 0, *, gap: bool = False) -> None:
        """Cuts the episode of one of this handle's streams without marking it terminated."""
        stream, partition = plain_name(stream, "stream"), plain_name(partition, "partition")
        arguments = self._router.renamed(stream), partition, as_flag(gap, "gap")
        with self._lock:
            self._group.some("end_episode", {self._router.find((stream, partition)): arguments})

    def _change(self, method: str, ids: Ids, values: Any) -> int:
        self._trim_own_writes()
        arguments = {
            shard: (self._seen[shard], ids[positions], taken(values, positions))
            for shard, positions in holders(ids, self.shards).items()
        }
        return sum(self._group.some(method, arguments).values())

    def update(self, ids: ArrayLike, **fields: Any) -> int:
        """Rewrites mutable fields, and returns how many it changed. Skips as `update_priorities` does."""
        row_ids, checker = self._as_ids(ids), self._checker()
        if checker is None:
            return self._blank().update(row_ids, **fields)
        return self._change("update", row_ids.ravel(), checker.updates(row_ids, fields))

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Returns how many it changed. Skips evicted ids, and those read before their shard lost rows."""
        row_ids, values = self._as_ids(ids), as_priorities(priorities)
        self._blank().update_priorities(row_ids, values)
        return self._change("update_priorities", row_ids.ravel(), np.resize(values, row_ids.size))

    def clear(self) -> None:
        """Evicts every row. The fields stay, and ids go on from where they were."""
        self._group.all("clear")
