"""What one handle knows of the actors: how to reach them, their fields and limits, and when to trim them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from replaydb._store.format.manifest import Options
from replaydb.distributed._ray import actors
from replaydb.distributed._ray.capacity import Limits
from replaydb.distributed._ray.group import Group
from replaydb.distributed._ray.ids import joint_ends
from replaydb.distributed._ray.ledger import Ledger, Ledgers, Overview
from replaydb.distributed._ray.rows import Checker
from replaydb.errors import StateError
from replaydb.schema import Schema

_TRIMS_PER_CAPACITY = 32


class Address(NamedTuple):
    """All that a handle needs to find the rows."""

    coordinator: actors.Actor
    shards: Sequence[actors.Actor]
    options: Options  # Their sampler and declared fields never change. The limits may have.
    entropy: int


class Link:
    """A handle never sees the overshoot of its own writes, so its results do not depend on timing."""

    def __init__(self, address: Address) -> None:
        self.address, self.shards, self.closed = address, len(address.shards), False
        self.seen: Sequence[Overview | None] = [None] * self.shards  # When this handle last read rows.
        self.untrimmed = 0  # The rows that it has written since it last trimmed.
        self.ledgers = Ledgers(self.shards)
        self._group = Group(address.shards, lambda: actors.call(address.coordinator, "recover"))
        self._checker = Checker(address.options, None)
        self._limits: Limits | None = None

    def check_open(self) -> None:
        if self.closed:
            raise StateError("the sharded buffer is closed")

    @property
    def group(self) -> Group:
        self.check_open()
        return self._group

    def coordinate(self, method: str, *args: Any) -> Any:
        self.check_open()
        return actors.call(self.address.coordinator, method, *args)

    def checker(self, proposed: Schema | None = None) -> Checker:
        """It has no fields until some handle has proposed those of its first row."""
        self.check_open()
        if self._checker.schema is None and (schema := self.coordinate("settle", proposed)):
            self._checker = Checker(self.address.options, schema)
        return self._checker

    def id_ends(self) -> list[int]:
        eras, local_ends = zip(*self.group.all("id_ends"), strict=True)
        return joint_ends(local_ends, any(eras))

    def current_limits(self) -> Limits:
        limits: Limits = self.group.some("limits", {0: ()})[0]
        return limits

    def limits(self) -> Limits:
        """As of this handle's last trim."""
        if self._limits is None:
            self._limits = self.current_limits()
        return self._limits

    def trim_by(self, ledger: Ledger, written: int) -> bool:
        """`written` is how many untrimmed rows there were before the ledger was brought up to date."""
        over = ledger.trim(self.group)
        self.untrimmed, self._limits = max(self.untrimmed - written, 0), ledger.limits
        return over

    def trim(self, ledger: Ledger) -> Ledger:
        written = self.untrimmed
        ledger.refresh(self.group)
        self.trim_by(ledger, written)
        return ledger

    def trimmed(self) -> list[Overview]:
        with self.ledgers.borrowed() as ledger:
            return list(self.trim(ledger).overviews.values())

    def overviews(self) -> list[Overview]:
        return self.trimmed() if self.untrimmed else self.group.all("overview")

    def trim_own_writes(self) -> None:
        if self.untrimmed:
            self.trimmed()

    def note_written(self, rows: int) -> None:
        self.untrimmed += rows
        capacity = self.limits().capacity
        if capacity is not None and self.untrimmed > capacity // _TRIMS_PER_CAPACITY:
            self.trimmed()
