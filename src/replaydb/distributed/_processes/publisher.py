"""A connection's calls to the owner, and the slow paths of its `add` and `extend`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from replaydb._engine.options import declarations
from replaydb._store.contents import Contents
from replaydb._store.format.manifest import LayoutRecord, Options
from replaydb._store.format.plan import Plan
from replaydb._values import as_array
from replaydb.buffer import Buffer
from replaydb.distributed._names import Name, Pair, names_of, paired
from replaydb.distributed._processes import messages
from replaydb.distributed._processes.area import ATTENTION, HEAD, INSERTED, RING_BYTES, TAIL, Area
from replaydb.distributed._processes.channel import Channel
from replaydb.distributed._processes.outbox import Outbox
from replaydb.distributed._processes.rate_limit import RateLimit, admit_insert, attempts
from replaydb.errors import StateError
from replaydb.sampling.samplers.prioritized import Prioritized
from replaydb.schema import Schema

_RING_BYTES, _LARGEST_KEPT_RING_BYTES = 4 << 20, 256 << 20
_MAX_LANES = 1 << 16  # Beyond this they are numbered afresh, for users who name a stream for each episode.

_FORKED = (
    "this connection belongs to the process that made it, and cannot be used in a forked child. Call "
    "handle.connect() there"
)


class Publisher(Outbox):
    def __init__(self, channel: Channel, ring: Area, counts: Area | None = None) -> None:
        self._channel, self._ring, self._counts = channel, ring, counts
        self._in_call = False
        described = self._exchange(("describe",), None)
        self._options = msgspec.json.decode(described["options"], type=Options)
        self._rate_limit = described["rate_limit"] and RateLimit(**described["rate_limit"])

        contents = Contents(self._options)
        contents.configure(self._options)
        self._table, self._lock = contents.table, contents.table.lock
        self._table.write_refusal, self._lock.refusal_after_fork = described["write_refusal"], _FORKED
        self._adopt_layout(described)
        super().__init__(self._table, ring, counts)
        self._lane_count, self._may_lack_room = 0, False
        self._sure_of_room = _sure_of_room(self._options)
        self._last_lanes: tuple[object, Any] = (None, None)
        self._resize_ring(_RING_BYTES)

    def flush(self) -> None:
        """Returns once the owner holds every row that this connection has added."""
        self._call("flush")

    def _call(self, *request: Any, functions: object = None) -> Any:
        with self._lock:
            return self._exchange(request, functions)

    def _exchange(self, request: tuple[Any, ...], functions: object) -> Any:
        if self._in_call:
            raise StateError("a view's function or a signal handler cannot use the connection in mid-call")
        try:
            self._in_call = True
            self._finish_interrupted()
            self._channel.send(request)
            kind, content = self._channel.receive()
            while kind == "call":
                name, arguments = content
                result = as_array(getattr(functions, name)(*arguments), name.removesuffix("_fn"))
                self._channel.send((True, result))
                kind, content = self._channel.receive()
        except BaseException:
            if functions is not None:  # The owner may be holding its lock for our answer.
                with suppress(StateError):
                    self._finish_interrupted()
            raise
        finally:
            self._in_call = False
        if kind == "error":
            raise messages.error_of(content)
        return content

    def _finish_interrupted(self) -> None:
        """Sees out a call that Ctrl-C or an error broke off."""
        channel = self._channel
        while not channel.has_turn or channel.is_asked:
            if channel.has_turn:
                channel.send((False, None))
            channel.wake()
            channel.receive()

    def _check_owner(self) -> None:
        if self._ring.load(ATTENTION):
            self._call("attend")
        self._channel.check()

    def _has_unsettled_rows(self) -> bool:
        return self._ring.load(HEAD) != self._ring.load(TAIL)

    def _adopt_layout(self, described: dict[str, Any]) -> None:
        if described["layout"] is not None and self._table.layout is None:
            record = msgspec.json.decode(described["layout"], type=LayoutRecord)
            schema = Schema(record.tree, [field.field() for field in record.fields])
            self._table.set_layout(Plan(schema).compile())

    def _knows_fields(self) -> bool:
        with self._lock:
            if self._table.layout is None:
                self._adopt_layout(self._call("describe"))
            return self._table.layout is not None

    def _learn_fields(
        self, row: Mapping[str, Any], stream: Any, partition: Any, priority: Any, many: bool
    ) -> bool:
        """Returns whether the buffer had fields already. If not, these rows are sent to settle them."""
        if self._knows_fields():
            return True
        saved = self._options.sampler
        sampler = Prioritized(**msgspec.structs.asdict(saved)) if saved else None
        with Buffer(None, fields=declarations(self._options), sampler=sampler) as scratch:
            insert: Any = scratch.extend if many else scratch.add
            ids = np.atleast_1d(insert(row, stream=stream, partition=partition, priority=priority))
            if len(ids) == 0:
                return False
            rows, priority = scratch.get(ids)._fields, None if priority is None else scratch.priorities(ids)
        if not self._admit(len(ids)):
            for _ in self._insert_attempts():
                self.flush()  # To notice if the owner goes.
                if self._admit(len(ids)):
                    break
        with self._lock:
            try:
                self._table.check_writable()
                lanes = np.broadcast_to(self._lanes_of(stream, partition, len(ids)), len(ids))
                self._call("first_rows", rows, lanes, priority)
            except Exception:
                if self._counts is not None:
                    self._counts.add(INSERTED, -len(ids))
                raise
        self._knows_fields()
        return False

    def _lanes_of(self, stream: Any, partition: Any, rows: int | None) -> Any:
        """The lane of all the rows, or an array with each one's. `rows` is None for `add`."""
        key = (_fingerprint(stream), _fingerprint(partition), rows)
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
        return attempts(self._rate_limit, "insert")

    def _grow_ring(self, size: int) -> None:
        self.flush()
        self._needs_flush |= size > _LARGEST_KEPT_RING_BYTES
        self._resize_ring(1 << (size - 1).bit_length())

    def _resize_ring(self, size: int) -> None:
        self._ring.reserve(size)
        self._ring.store(RING_BYTES, size)

    def _settle(self) -> None:
        """Learns whether the rows just published were refused. If they have to wait, that is no error."""
        self._call("len")
        if self._has_unsettled_rows():
            return
        if self._ring.load(RING_BYTES) > _LARGEST_KEPT_RING_BYTES:
            self._resize_ring(_RING_BYTES)
            self._ring.discard_beyond(_RING_BYTES)
        self._needs_flush = self._may_lack_room


def _fingerprint(names: Any) -> object:
    if type(names) is np.ndarray and names.dtype.kind in "iu":
        return names.dtype, names.shape, names.tobytes()
    return names if type(names) in (int, str) else None


def _sure_of_room(options: Options) -> set[Name] | None:
    """The partitions that reserve the whole capacity between them, if some do."""
    limits, capacity = options.partition_capacity, options.capacity
    if isinstance(limits, list) and capacity and sum(limit for _, limit in limits) >= capacity:
        return {name for name, _ in limits}
    return None
