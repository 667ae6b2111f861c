"""A loader's calls to the shards. Its updates ride on them, in order, and the replies bring the masses."""

import itertools
import pickle
from collections import deque
from collections.abc import Iterable

import numpy as np

from replaydb._engine.source import Floats, Ids
from replaydb.distributed._ray import actors
from replaydb.distributed._ray.ledger import Overview
from replaydb.distributed._ray.link import Link
from replaydb.distributed._ray.masses import Masses
from replaydb.distributed._ray.orders import Ask, Order, Reply, Scope, reply_of

_MOST_UNSENT_UPDATES = 64


class Call:
    def __init__(self, shard: int, updates: list[int], scope: Scope | None, pending: actors.Pending) -> None:
        self.shard, self.updates, self.scope, self.pending = shard, updates, scope, pending
        self.outcome: Reply | BaseException | None = None


class _Line:
    """To one shard. After a call has failed, its updates and all later ones go again, to keep their order."""

    def __init__(self) -> None:
        self.under_way: deque[Call] = deque()
        self.updates: dict[int, tuple[Ids, Floats]] = {}  # By number, until the shard is known to have them.
        self.last_sent = 0

    def unsent(self) -> list[int]:
        return [number for number in self.updates if number > self.last_sent]

    def order(self, numbers: list[int], asks: list[Ask], scope: Scope | None) -> bytes:
        """With these updates as one. Of a row's several priorities, the shard keeps the last."""
        columns = zip(*(self.updates[number] for number in numbers), strict=True)
        return pickle.dumps(Order([np.concatenate(column) for column in columns], asks, scope), 5)

    def confirm(self, numbers: list[int]) -> None:
        for number in numbers:
            if number == next(iter(self.updates), None):
                del self.updates[number]


class Exchange:
    """Any step may be interrupted, and no update is lost: at worst it is made twice.

    Attributes:
        masses, overviews: As of each shard's latest reply that has been looked at.
    """

    def __init__(self, link: Link) -> None:
        self._link, self._numbers = link, itertools.count(1)
        self._lines = [_Line() for _ in range(link.shards)]
        self.masses: Masses | None = None
        self.overviews: dict[int, Overview] = {}

    @property
    def _scope(self) -> Scope | None:
        return None if self.masses is None else self.masses.scope

    def add_update(self, shard: int, ids: Ids, priorities: Floats) -> None:
        line = self._lines[shard]
        line.updates[next(self._numbers)] = ids, priorities
        if len(line.updates) > _MOST_UNSENT_UPDATES and len(line.unsent()) > _MOST_UNSENT_UPDATES:
            self._call_now([shard], self.masses)

    def send(self, shard: int, asks: list[Ask]) -> Call:
        line, scope = self._lines[shard], self._scope
        numbers = line.unsent()
        order = line.order(numbers, asks, scope)
        pending = actors.submit(self._link.address.shards[shard], "serve", order, results=len(asks) or 1)
        line.under_way.append(call := Call(shard, numbers, scope, pending))
        line.last_sent = max(numbers, default=line.last_sent)
        return call

    def wait_for(self, call: Call) -> Reply | BaseException:
        while call.outcome is None:
            self._receive_oldest(self._lines[call.shard])
        return call.outcome

    def _receive_oldest(self, line: _Line) -> None:
        call = line.under_way[0]
        outcome = actors.outcome(call.pending, None)
        if isinstance(outcome, BaseException):
            line.last_sent = 0
        else:
            outcome = reply_of(outcome)
            line.confirm(call.updates)
            self._note(call.shard, outcome, self.masses if call.scope == self._scope else None)
        call.outcome = outcome
        line.under_way.popleft()

    def _note(self, shard: int, reply: Reply, masses: Masses | None) -> None:
        self.overviews[shard] = reply.overview
        if masses is not None:
            masses.note(shard, reply.totals)

    def _drain(self, shards: Iterable[int]) -> None:
        for shard in shards:
            while self._lines[shard].under_way:
                self._receive_oldest(self._lines[shard])

    def _call_now(self, shards: list[int], masses: Masses | None) -> None:
        """With all their updates. A shard that has died is brought back first."""
        self._drain(shards)
        scope, lines = None if masses is None else masses.scope, self._lines
        orders = {k: (lines[k].order([*lines[k].updates], [], scope),) for k in shards}
        for shard, reply in self._link.group.some("serve", orders).items():
            lines[shard].updates.clear()
            self._note(shard, reply_of(reply), masses)

    def _with_updates(self) -> list[int]:
        return [shard for shard, line in enumerate(self._lines) if line.updates]

    def flush(self) -> None:
        self._drain(self._with_updates())
        self._call_now(self._with_updates(), self.masses)

    def masses_for(self, scope: Scope) -> Masses:
        """Asks every shard, unless it has them."""
        if self.masses is None or self.masses.scope != scope:
            masses = Masses(scope, self._link.shards)
            self._call_now(list(range(self._link.shards)), masses)
            self.masses = masses
        return self.masses
