"""What one handle knows of the actors: how to reach them, their fields and limits, and when to trim them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from replaydb._engine.engine import Engine
from replaydb._engine.source import Name
from replaydb._kernels.refusals import no_room
from replaydb._store.format.manifest import Options
from replaydb.distributed._names import names_of
from replaydb.distributed._processes.rate_limit import RateLimit
from replaydb.distributed._ray import actors
from replaydb.distributed._ray.capacity import TRIMS_PER_CAPACITY, Limits
from replaydb.distributed._ray.fields import Fields
from replaydb.distributed._ray.group import Group
from replaydb.distributed._ray.ids import joint_ends
from replaydb.distributed._ray.ledger import Ledger, Ledgers, Overview
from replaydb.distributed._ray.rows import Checker
from replaydb.errors import SchemaError, StateError

T = TypeVar("T")


class Address(NamedTuple):
    """All that a handle needs to find the rows."""

    coordinator: actors.Actor
    shards: Sequence[actors.Actor]
    options: Options  # The limits and declared fields may have changed.
    entropy: int
    rate_limit: RateLimit | None = None


class Fitted(NamedTuple):
    """A write that suits the fields."""

    checker: Checker
    row: dict[str, Any]  # With every agent.
    size: int
    columns: dict[str, Any]
    stream: Name | list[Name]
    partition: Name | list[Name]


class Recovery:
    """The call that brings dead shards back. It must not refer to the link, whose end frees the actors."""

    def __init__(self, coordinator: actors.Actor) -> None:
        self._coordinator = coordinator
        self.fields: Fields | None = None  # The handle's last with a layout, in case the actors lose theirs.

    def __call__(self) -> None:
        actors.call(self._coordinator, "recover", self.fields)


class Link:
    """A handle never sees the overshoot of its own writes, so its results do not depend on timing."""

    def __init__(self, address: Address) -> None:
        self.address, self.shards, self.closed = address, len(address.shards), False
        self.seen: Sequence[Overview | None] = [None] * self.shards  # When this handle last read rows.
        self.untrimmed = 0  # The rows that it has written since it last trimmed.
        self.removals = 0  # Its calls that took rows out. Its loaders then drop what they have drawn.
        self.ledgers = Ledgers(self.shards)
        self.recovery = Recovery(address.coordinator)
        self._group = Group(address.shards, self.recovery)
        self._checker = Checker(address.options, Fields(address.options.declared, None))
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

    def checker(self) -> Checker:
        """For the fields as this handle last heard of them. Another may have added some since."""
        self.check_open()
        return self.newest_checker() if self._checker.plan is None else self._checker

    def newest_checker(self) -> Checker:
        """It waits for a change of fields, or a checkpoint, that is under way."""
        return self._adopt(self.coordinate("fields"))

    def current_checker(self) -> Checker:
        known = self._checker
        if known.plan is not None and self.group.some("overview", {0: ()})[0].fields == known.digest:
            return known
        return self.newest_checker()

    def _adopt(self, fields: Fields) -> Checker:
        checker = self._checker
        if fields != checker.fields:
            checker = self._checker = Checker(self.address.options, fields)
            if fields.layout is not None:
                self.recovery.fields = fields
        return checker

    def checked(self, check: Callable[[Checker], T]) -> T:
        """A call that does not suit the fields is tried again if they have changed."""
        checker = self.checker()
        while True:
            try:
                return check(checker)
            except SchemaError:
                known, checker = checker, self.current_checker()
                if checker is known:
                    raise

    def agree_on(self, known: Checker, wanted: Checker) -> bool:
        """Gives all shards the wanted fields, unless another handle has changed them first."""
        if wanted is known:
            return True
        return (
            self._adopt(self.coordinate("change_fields", known.fields, wanted.fields)).fields == wanted.fields
        )

    def fitted(self, row: dict[str, Any], many: bool, stream: Any, partition: Any, priority: Any) -> Fitted:
        """Checks a write in full, and gives the shards any fields that it brings."""

        def check(known: Checker) -> Fitted | None:
            """None if another handle has changed the fields just as these rows would."""
            fitted, whole = known.fitted_to(row, many)
            count, columns = fitted.rows(whole, many, priority)
            rows = count if many else None
            names = names_of(stream, "stream", rows), names_of(partition, "partition", rows)
            return Fitted(fitted, whole, count, columns, *names) if self.agree_on(known, fitted) else None

        while (checked := self.checked(check)) is None:
            pass
        return checked

    def check_room(self, partitions: list[Name]) -> None:
        limits = self.limits()
        others = [name for name in partitions if name not in limits.reserved] if limits.all_reserved else []
        if not others:
            return
        with self.ledgers.borrowed() as ledger:
            full = self.trim(ledger).limits.all_reserved and ledger.sizes == ledger.limits.reserved
        if full:
            raise no_room(others[0], limits.capacity)

    def change_fields(self, change: Callable[[Engine], object]) -> None:
        known = self.newest_checker()
        while not self.agree_on(known, known.after(change)):
            known = self._checker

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
        limits = self.limits()
        capacity = limits.capacity or (limits.smallest if limits.depends_on_timing else None)
        if capacity is not None and self.untrimmed > capacity // TRIMS_PER_CAPACITY:
            self.trimmed()
