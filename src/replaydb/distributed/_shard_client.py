"""A sharded buffer's rows: changing and reading them. `_sharded.py` adds the actors and the store."""

import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._kernels.streams import plain_name
from replaydb._kernels.writer import as_priorities
from replaydb._values import as_count, as_ids, as_real
from replaydb.batch import Batch
from replaydb.buffer import Buffer
from replaydb.buffer._rows import Name, Names
from replaydb.distributed import _ray, _shard_sampling
from replaydb.distributed._shard_batches import join
from replaydb.distributed._shard_capacity import Limits, Survey, sizes_of, surplus, trim
from replaydb.distributed._shard_group import Group, Outdated
from replaydb.distributed._shard_ids import Ids, holders, positions_by_shard
from replaydb.distributed._shard_rows import TIME, Checker, Router, joined, taken
from replaydb.distributed._shard_sampling import Reading, Request
from replaydb.errors import CapacityError, NotEnoughRows, StateError
from replaydb.sampling.prioritized import Prioritized
from replaydb.sampling.selection import Selection, checked_request
from replaydb.sampling.view import View
from replaydb.schema import Field

_SAMPLE_ATTEMPTS = 50
_TRIMS_PER_CAPACITY = 32


class Address(NamedTuple):
    """All that a handle needs, and all of it that is pickled."""

    coordinator: _ray.Actor
    shards: Sequence[_ray.Actor]
    sampler: Prioritized | None
    declared: dict[str, Field]
    entropy: int


class Client:
    def _connect(self, address: Address, *, first: bool) -> None:
        self._address, self._first = address, first
        coordinator = address.coordinator
        self._shards = Group(address.shards, lambda: _ray.call(coordinator, "recover"))
        self._closed = False
        self._token = uuid.uuid4().hex
        self._lock = threading.RLock()
        self._known_checker: Checker | None = None
        self._known_router: Router | None = None
        self._eras: list[int | None] = [None] * len(address.shards)  # As of this handle's last read.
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
        return _ray.call(self._address.coordinator, method, *args)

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

    def _router(self) -> Router:
        if self._known_router is None:
            offset, token = (0, None) if self._first else (self._coordinate("next_offset"), self._token)
            self._known_router = Router(self.shards, offset, token)
        return self._known_router

    def _trimmed(self, surveys: list[Survey] | None = None) -> list[Survey]:
        written = self._untrimmed
        surveys = trim(self._group, surveys or self._group.all("survey"))
        self._untrimmed, self._known_limits = max(self._untrimmed - written, 0), surveys[0].limits
        return surveys

    def _limits(self) -> Limits:
        """As of this handle's last trim."""
        return self._known_limits or self._trimmed()[0].limits

    def _trim_own_writes(self) -> None:
        """A handle never sees the overshoot of its own writes, so its results do not depend on timing."""
        if self._untrimmed:
            self._trimmed()

    @property
    def shards(self) -> int:
        return len(self._address.shards)

    @property
    def sampler(self) -> Prioritized | None:
        return self._address.sampler

    @property
    def capacity(self) -> int | None:
        """The most rows held by all shards together."""
        survey: Survey = self._group.some("survey", {0: ()})[0]
        return survey.limits.capacity

    @property
    def partition_capacity(self) -> int | dict[Name, int] | None:
        survey: Survey = self._group.some("survey", {0: ()})[0]
        return survey.limits.partitions

    @property
    def fields(self) -> dict[str, Field]:
        """Every field by flat name, with its shape and dtype. Empty before the first row."""
        return self._blank().fields

    @property
    def partitions(self) -> dict[Name, int]:
        """How many rows each partition holds over all shards. Empty ones are left out."""
        return sizes_of(self._trimmed())

    def __len__(self) -> int:
        return sum(self.partitions.values())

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
            count, columns = checker.rows(rows, many, **where) if checker else (0, {})
            ids = np.empty(count, np.int64)
            if count == 0:
                return ids
            shard_of, stream, partition = self._router().route(stream, partition, count)
            self._check_room(partition)
            if priority is not None:
                priority = as_priorities(priority)
            elif self.sampler is not None:
                priority = max((survey.highest for survey in self._trimmed() if survey.spans), default=1.0)
            start = max(time.time_ns(), self._clock)
            self._clock = start + count
            columns[TIME] = start + np.arange(count)
            where = {"stream": stream, "partition": partition, "priority": priority}

            split = positions_by_shard(shard_of)
            arguments = {
                shard: (self._token, columns, where)
                if len(split) == 1
                else (self._token, taken(columns, positions), taken(where, positions))
                for shard, positions in split.items()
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
        reserved = self._limits().reserved
        if sum(reserved.values()) != self._limits().capacity:
            return
        others = [
            name
            for name in (partition if isinstance(partition, list) else [partition])
            if name not in reserved
        ]
        if others and self.partitions == reserved and sum(reserved.values()) == self._limits().capacity:
            raise CapacityError(
                f"there is no room for a row of partition {others[0]!r}: the partitions named in "
                "partition_capacity fill the buffer. Raise the capacity with buf.resize()"
            )

    def end_episode(self, stream: Name = 0, partition: Name = 0, *, gap: bool = False) -> None:
        """Cuts the episode of one of this handle's streams without marking it terminated."""
        stream, partition = plain_name(stream, "stream"), plain_name(partition, "partition")
        with self._lock:
            shard_of, stream, partition = self._router().route(stream, partition, 1)
            self._group.some("end_episode", {int(shard_of[0]): (stream, partition, gap)})

    def _change(self, method: str, ids: Ids, values: Any) -> int:
        self._trim_own_writes()
        arguments = {
            shard: (self._eras[shard], ids[positions], taken(values, positions))
            for shard, positions in holders(ids, self.shards).items()
        }
        return sum(self._group.some(method, arguments).values())

    def update(self, ids: ArrayLike, **fields: Any) -> int:
        """Rewrites mutable fields, and returns how many it changed. Skips as `update_priorities` does."""
        row_ids, checker = as_ids(ids), self._checker()
        if checker is None:
            return self._blank().update(row_ids, **fields)
        return self._change("update", row_ids.ravel(), checker.updates(row_ids, fields))

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Returns how many it changed. Skips evicted ids, and those read before their shard's rollback."""
        row_ids, values = as_ids(ids), as_priorities(priorities)
        self._blank().update_priorities(row_ids, values)
        return self._change("update_priorities", row_ids.ravel(), np.resize(values, row_ids.size))

    def clear(self) -> None:
        """Evicts every row. The fields stay, and ids go on from where they were."""
        self._group.all("clear")

    def ids(self, partition: Name | None = None) -> Ids:
        """The live ids, oldest first within each partition."""
        partition = None if partition is None else plain_name(partition, "partition")
        self._trimmed()
        answers = self._group.all("ids", partition)
        self._eras = [era for era, _ in answers]
        ordered = [np.empty(0, np.int64)]
        for name in dict.fromkeys(name for _, held in answers for name in held):
            ids, times = map(
                np.concatenate, zip(*(held[name] for _, held in answers if name in held), strict=True)
            )
            ordered.append(ids[np.argsort(times, kind="stable")])
        return np.concatenate(ordered)

    def _fetch(self, method: str, ids: Ids, *args: Any) -> tuple[list[Any], NDArray[np.intp]]:
        """Each holder's answer, and where in the answers, end to end, each id is."""
        flat = ids.ravel()
        split = holders(flat, self.shards)
        answers = self._group.some(method, {shard: (flat[at], *args) for shard, at in split.items()})
        return list(answers.values()), np.argsort(np.concatenate([*split.values()])).reshape(ids.shape)

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """The rows' priorities, as they were given."""
        row_ids = as_ids(ids)
        if self.sampler is None or not row_ids.size:
            return self._blank().priorities(row_ids)
        self._trim_own_writes()
        answers, order = self._fetch("priorities", row_ids)
        return np.asarray(np.concatenate(answers)[order])

    def get(self, ids: ArrayLike, *, fields: Names = None) -> Batch:
        """The rows with these ids. An evicted id is a `KeyError`."""
        row_ids, blank = as_ids(ids), self._blank()
        fields, _ = checked_request(fields, None)
        if not row_ids.size or not blank.fields:
            return blank.get(row_ids, fields=fields)
        selection = blank._reader.selection(fields)
        surveys = self._trimmed() if self._untrimmed else self._group.all("survey")
        parts, order = self._fetch("get", row_ids, Reading(fields=fields))
        self._eras = [survey.era for survey in surveys]
        sizes = sizes_of(surveys)
        numbered = all(isinstance(name, int) for name in sizes)
        return join(parts, order, selection, numbered, 1 / max(sum(sizes.values()), 1))

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        partition: Name | None = None,
        mix: Literal["equal"] | Mapping[Any, float] | None = None,
        view: View | None = None,
        agent: Name | None = None,
        fields: Names = None,
        beta: float | None = None,
    ) -> Batch:
        """As `Buffer.sample`. Probabilities, weights and shares are those of the whole buffer."""
        size, reading = as_count(batch_size, "batch_size"), Reading(view, *checked_request(fields, agent))
        reader = self._blank()._reader
        selection = reader.selection(reading.fields, reading.agent)
        if view is not None:
            reader._check_view(view, selection)
        beta = None if beta is None else as_real(beta, "beta")
        beta = None if self.sampler is None else self.sampler.beta if beta is None else beta
        partition = None if partition is None else plain_name(partition, "partition")
        for _ in range(_SAMPLE_ATTEMPTS):
            with suppress(Outdated):
                return self._sample_once(
                    Request(size, bool(replace), partition, mix, beta, reading), selection
                )
        raise NotEnoughRows("rows are evicted faster than a batch can be read: raise the capacity")

    def _sample_once(self, request: Request, selection: Selection) -> Batch:
        group, view = self._group, request.reading.view
        answers = group.some("measure", {shard: (view, shard == 0) for shard in range(self.shards)})
        surveys, measures, (ticket, *_) = map(list, zip(*answers.values(), strict=True))
        if self._untrimmed:
            over = surplus(sizes_of(surveys), surveys[0].limits)
            self._trimmed(surveys)
            if over:
                surveys, measures, _ = map(list, zip(*group.all("measure", view, False), strict=True))
        generator = np.random.default_rng([self._address.entropy, surveys[0].era, ticket])
        try:
            batch = _shard_sampling.sample(group, measures, request, selection, generator)
        except Exception:
            group.some("return_ticket", {0: (ticket,)})
            raise
        self._eras = [survey.era for survey in surveys]
        return batch
