"""A connection's calls to the owner, and what it remembers of the answers."""

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import msgspec

from replaydb._engine.reader import Reader
from replaydb._engine.source import Name
from replaydb._store.contents import Contents
from replaydb._store.format.fields import LayoutRecord, plan_of
from replaydb._store.format.manifest import Options
from replaydb.batch import Batch
from replaydb.distributed._processes import messages
from replaydb.distributed._processes.area import FIELD_CHANGES, Area
from replaydb.distributed._processes.channel import Channel
from replaydb.distributed._processes.orders import Order
from replaydb.distributed._processes.rate_limit import RateLimit
from replaydb.errors import StateError

_FORKED = (
    "this connection belongs to the process that made it, and cannot be used in a forked child. Call "
    "handle.connect() there"
)


@dataclass(eq=False)
class Lot:
    """Batches that the owner was asked to draw ahead. There are none if it could not, or they were lost."""

    batch_size: int = 0
    batches: deque[Batch] = field(default_factory=deque)
    drops: int = 0  # The channel's, when they were drawn.


class Client:
    """Safe from several threads.

    Attributes:
        table: Empty, with the owner's fields and options, so that rows and plans can be checked here.
        reader: That table's.
        overridden: The methods that the owner's subclass of `Buffer` has replaced.
    """

    def __init__(self, channel: Channel, ring: Area) -> None:
        self.channel, self.in_call = channel, False
        self._awaited: Lot | None = None  # The answer that is on its way.
        self._counted: weakref.WeakSet[Lot] | None = None  # Under a rate limit, the lots that are held.
        self._ring, self._field_changes = ring, ring.load(FIELD_CHANGES)
        described = self._exchange(("describe",))
        self.options = msgspec.json.decode(described["options"], type=Options)
        self.rate_limit: RateLimit | None = described["rate_limit"] and RateLimit(**described["rate_limit"])
        self._counted = weakref.WeakSet() if self.rate_limit else None
        self.overridden: tuple[str, ...] = described["overridden"]
        contents = Contents(self.options)
        contents.configure(self.options)
        self.table, self.lock, self.reader = contents.table, contents.table.lock, Reader(contents)
        self.table.write_refusal, self.lock.refusal_after_fork = described["write_refusal"], _FORKED
        self._adopt_layout(described)
        self._partition_names: tuple[Name, ...] = ()  # By index, as far as the owner has told them.

    def call(self, *request: Any) -> Any:
        """The name of a session's call, and its arguments."""
        with self.lock:
            return self._exchange(request)

    def call_for_batch(self, *request: Any) -> tuple[Batch | None, Any]:
        """For a call that answers with a batch or None, and something else."""
        with self.lock:
            if self._awaited is not None:  # It may bring names.
                self.wait_for(self._awaited)
            new_names, rest, *parts = self._exchange((*request, len(self._partition_names)))
            self._partition_names += new_names or ()
            return messages.batch_of(parts, self._partition_names) if parts else None, rest

    def ask_for_lot(self, orders: tuple[Order, ...], times: int, batch_size: int) -> Lot:
        """It does not wait: `wait_for` or the next call puts the answer in the lot. Hold the lock."""
        self._refuse_in_call()
        try:
            self.in_call = True
            self._take_turn()
            lot = Lot(batch_size)
            if self._counted is not None:
                self._counted.add(lot)
            self._send(("lot", orders, times, len(self._partition_names)))
            self._awaited = lot
        finally:
            self.in_call = False
        return lot

    def wait_for(self, lot: Lot) -> None:
        """Hold the lock."""
        if lot is self._awaited:
            self._refuse_in_call()
            try:
                self.in_call = True
                self._take_turn()
            finally:
                self.in_call = False

    def drop(self, lot: Lot) -> None:
        """Under a rate limit, the next call frees its share. Hold the lock."""
        lot.batches.clear()
        if self._counted is not None:
            self._counted.discard(lot)

    def check(self) -> None:
        """Raises if the owner has gone. Hold the lock."""
        self._refuse_in_call()  # Or it could take the wake-up that the call is waiting for.
        self.channel.check()

    def _refuse_in_call(self) -> None:
        if self.in_call:
            raise StateError("a signal handler cannot use the connection in mid-call")

    def _take_turn(self) -> None:
        """Sees out a request for a lot, or a call that Ctrl-C or an error broke off."""
        if not self.channel.has_turn:
            if self._awaited is None:  # The break may have come before the owner was woken.
                self.channel.wake()
            self.channel.wait_for_turn()
        lot, self._awaited = self._awaited, None
        if lot is not None:
            succeeded, content = self.channel.receive()
            if succeeded:
                new_names, lot.drops, *each = content
                self._partition_names += new_names or ()
                lot.batches = deque([messages.batch_of(parts, self._partition_names) for parts in each])

    def _send(self, request: tuple[Any, ...]) -> None:
        if self._counted is not None:  # The whole count, so that a loader that was never closed is forgotten.
            self.channel.tell_rows_ahead(sum(len(lot.batches) * lot.batch_size for lot in self._counted))
        self.channel.send(request)

    def _exchange(self, request: tuple[Any, ...]) -> Any:
        self._refuse_in_call()
        channel = self.channel
        try:
            self.in_call = True
            self._take_turn()
            self._send(request)
            succeeded, content = channel.receive()
        finally:
            self.in_call = False
        if not succeeded:
            raise messages.error_of(content)
        return content

    def has_fields(self) -> bool:
        """It brings them up to date, which takes a call only if they have changed or are not settled."""
        with self.lock:
            changes = self._ring.load(FIELD_CHANGES)
            if self.table.layout is None or changes != self._field_changes:
                described = self.call("describe")
                self.options = msgspec.json.decode(described["options"], type=Options)
                self._adopt_layout(described)
                self._field_changes = changes
            return self.table.layout is not None

    def _adopt_layout(self, described: dict[str, Any]) -> None:
        if described["layout"] is not None:
            record = msgspec.json.decode(described["layout"], type=LayoutRecord)
            self.reader.forget_readings()
            self.table.set_layout(plan_of(record).compile())
