"""The slow paths of a connection's `add` and `extend`.

A *lane* is a number that stands for a stream and its partition in the ring. A *note* is a record there that
holds no rows: it names new lanes, ends an episode, or is a loader's update or count of rows.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np

from replaydb._agents import NewAgents
from replaydb._engine import opening
from replaydb._engine.inferring import with_agents
from replaydb._engine.options import declarations
from replaydb._engine.plans.plan import TO_COPY
from replaydb._engine.source import Ids, Name
from replaydb._engine.updates import priorities_for
from replaydb._kernels.memory.layout import Layout
from replaydb._kernels.write import update
from replaydb._kernels.write.intake import check_row
from replaydb._kernels.write.writer import check_options
from replaydb._store.format.fields import declared_records, layout_record
from replaydb._store.format.manifest import Options
from replaydb.batch import Parts
from replaydb.distributed._names import Pair, fingerprint, names_of, paired
from replaydb.distributed._processes.area import ATTENTION, HEAD, INSERTED, RING_BYTES, TAIL, Area
from replaydb.distributed._processes.client import Client
from replaydb.distributed._processes.outbox import Outbox
from replaydb.distributed._processes.rate_limit import admit_insert, attempts
from replaydb.schema import is_lossy

_RING_BYTES, _LARGEST_KEPT_RING_BYTES = 4 << 20, 256 << 20
_MAX_LANES = 1 << 16  # Beyond this they are numbered afresh, for users who name a stream for each episode.


class Publisher(Outbox):
    def __init__(self, client: Client, ring: Area, counts: Area | None) -> None:
        super().__init__(client.table, ring, counts)
        self._client, self._ring, self._counts = client, ring, counts
        self._lane_count, self._may_lack_room = 0, False
        self._sure_of_room = _sure_of_room(client.options)
        self._last_lanes: tuple[object, Any] = (None, None)
        self._only_counts = 0, 0  # The latest stretch of the ring with nothing but `count_used`'s notes.
        self._resize_ring(_RING_BYTES)

    def flush(self) -> None:
        self._client.call("flush")

    def end_episode(self, stream: Name, partition: Name, gap: bool) -> None:
        with self._client.lock:
            self._client.table.check_writable()
            self._check_owner()
            self._note(msgspec.msgpack.encode(("end", stream, partition, gap)))

    def update_priorities(self, ids: Ids, priorities: Any) -> None:
        client, values = self._client, priorities_for(ids, priorities)
        if "update_priorities" in client.overridden:  # It must not run under the owner's lock, as notes do.
            client.call("update_priorities", ids, values)
            return
        with client.lock:
            client.table.check_writable()
            update.update_priorities(client.table, ids, values)  # It has no rows, so this only checks them.
            self._check_owner()
            self._note(msgspec.msgpack.encode(("priorities", ids.tobytes(), values.tobytes())))

    def count_used(self, rows: int) -> None:
        """Tells the rate limit of rows that were drawn ahead, and are now handed out. Hold the lock."""
        if self._counts is not None:
            start = self._end_of_writes()
            self._note(msgspec.msgpack.encode(("used", rows)))
            self._only_counts = start, self._ring.load(HEAD)

    def _end_of_writes(self) -> int:
        """Where the last record ends that the user would miss."""
        head, (start, end) = self._ring.load(HEAD), self._only_counts
        return start if head == end else head

    def has_unsettled_rows(self) -> bool:
        return self._ring.load(TAIL) < self._end_of_writes()

    def close(self) -> None:
        self._ring.close()
        if self._counts is not None:
            self._counts.close()

    def _check_owner(self) -> None:
        if self._ring.load(ATTENTION):
            self._client.call("attend")
        if not self._client.in_call:  # A signal handler would take the wake-up that the call is waiting for.
            self._client.channel.check()

    def _learn_fields(
        self, row: Mapping[str, Any], stream: Any, partition: Any, priority: Any, many: bool
    ) -> bool:
        """Returns whether the buffer had fields already. If not, these rows are sent to settle them."""
        if self._client.has_fields():
            return True
        unlimited = msgspec.structs.replace(self._client.options, capacity=None, partition_capacity=None)
        scratch = opening.create(unlimited)
        try:
            insert: Any = scratch.extend if many else scratch.add
            ids = np.atleast_1d(insert(row, stream=stream, partition=partition, priority=priority))
            if len(ids) == 0:
                return False
            rows = Parts.of(scratch.reader.read(ids, TO_COPY, None)).fields
            lossy = declared_records({name: own for name, own in scratch.fields.items() if is_lossy(own)})
            priority = None if priority is None else scratch.priorities(ids)
        finally:
            scratch.checkpoints.close(False)
        if not self._admit(len(ids)):
            for _ in self._insert_attempts():
                self.flush()  # To notice if the owner goes.
                if self._admit(len(ids)):
                    break
        with self._client.lock:
            try:
                self._client.table.check_writable()
                lanes = np.broadcast_to(self._lanes_of(stream, partition, len(ids)), len(ids))
                self._client.call("first_rows", rows, lanes, priority, lossy)
            except Exception:
                if self._counts is not None:
                    self._counts.add(INSERTED, -len(ids))
                raise
        self._client.has_fields()
        return False

    def _learn_new_fields(
        self, known: Layout, row: Mapping[str, Any], many: bool, given: tuple[Any, ...], error: Exception
    ) -> bool:
        """For rows that did not fit. Returns whether the fields have changed, perhaps for their agents."""
        client = self._client
        client.has_fields()
        if client.table.layout is known and isinstance(error, NewAgents):
            plan = with_agents(known.plan, row, many, declarations(client.options))
            check_options(client.table, check_row(plan.compile(), row, many), many, *given)
            client.call("admit_agents", len(known.plan.groups), msgspec.json.encode(layout_record(plan)))
            client.has_fields()
        return client.table.layout is not known

    def _lanes_of(self, stream: Any, partition: Any, rows: int | None) -> Any:
        """The lane of all the rows, or an array with each one's. `rows` is None for `add`."""
        key = (fingerprint(stream), fingerprint(partition), rows)
        if None not in key[:2] and key == self._last_lanes[0]:  # A vector environment repeats itself.
            return self._last_lanes[1]
        streams, partitions = names_of(stream, "stream", rows), names_of(partition, "partition", rows)
        if isinstance(streams, list) or isinstance(partitions, list):
            pairs = paired(streams, partitions)
            self._open_lanes(pairs)
            lanes: Any = np.array([self._lanes[p][s] for s, p in pairs], np.int64)
        else:
            self._open_lanes([(streams, partitions)])
            lanes = self._lanes[partitions][streams]
        self._last_lanes = (key, lanes)
        return lanes

    def _open_lanes(self, pairs: list[Pair]) -> None:
        self._last_lanes = (None, None)
        if self._lane_count > _MAX_LANES:
            self._lanes.clear()
            self._lane_count = 0
        new = [(s, p) for s, p in dict.fromkeys(pairs) if s not in self._lanes.get(p, ())]
        if not new:
            return
        first = self._lane_count
        self._note(msgspec.msgpack.encode(("lanes", first, new)))
        self._lane_count += len(new)
        for lane, (stream, partition) in enumerate(new, first):
            self._lanes.setdefault(partition, {})[stream] = lane
        if self._sure_of_room is not None and any(p not in self._sure_of_room for _, p in new):
            self._needs_flush = self._may_lack_room = True  # Only the owner can tell, so each call asks.

    def _admit(self, rows: int) -> bool:
        return self._counts is None or admit_insert(self._counts, rows)

    def _insert_attempts(self) -> Iterator[None]:
        return attempts(self._client.rate_limit, "insert")

    def _grow_ring(self, size: int) -> None:
        self.flush()
        self._needs_flush |= size > _LARGEST_KEPT_RING_BYTES
        self._resize_ring(1 << (size - 1).bit_length())

    def _resize_ring(self, size: int) -> None:
        self._ring.reserve(size)
        self._ring.store(RING_BYTES, size)

    def _settle(self) -> None:
        """Learns whether the rows just published were refused. If they have to wait, that is no error."""
        self._client.call("len")
        if self._ring.load(HEAD) != self._ring.load(TAIL):
            return
        if self._ring.load(RING_BYTES) > _LARGEST_KEPT_RING_BYTES:
            self._resize_ring(_RING_BYTES)
            self._ring.discard_beyond(_RING_BYTES)
        self._needs_flush = self._may_lack_room


def _sure_of_room(options: Options) -> set[Name] | None:
    """The partitions that reserve the whole capacity between them, if some do."""
    limits, capacity = options.partition_capacity, options.capacity
    if isinstance(limits, list) and capacity and sum(limit for _, limit in limits) >= capacity:
        return {name for name, _ in limits}
    return None
