"""What all shards hold, kept up to date from what has changed, so that a trim visits few partitions."""

import bisect
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from replaydb._engine.source import Name
from replaydb.distributed._ray.capacity import Limits, Spans, oldest, surplus
from replaydb.distributed._ray.group import Group
from replaydb.distributed._ray.victims import asking, choose

Mark = tuple[str, int]  # A point in one shard's changes.


class Overview(NamedTuple):
    """One shard as a whole."""

    era: int
    added: int
    rows: int
    highest: float
    numbered: bool  # Every partition is named by an int.
    stamp: tuple[int, int]  # As `Source.stamp`.
    attr_names: tuple[str, ...]
    fields: int  # Their digest.


class Report(NamedTuple):
    """What a shard tells a ledger."""

    overview: Overview
    mark: Mark
    spans: Spans  # Of the partitions that have changed since the mark that was given,
    limits: Limits | None  # or, if this is there, of all.


class ChangedPartitions:
    """A shard's side: its partitions, in the order in which they last changed."""

    def __init__(self) -> None:
        self._token, self._count = secrets.token_hex(8), 0
        self._latest: dict[Name, int] = {}

    @property
    def mark(self) -> Mark:
        return self._token, self._count

    def note(self, names: Iterable[Name]) -> None:
        self._count += 1
        for name in names:
            self._latest.pop(name, None)
            self._latest[name] = self._count

    def since(self, mark: Mark | None) -> list[Name] | None:
        """None for a mark that is not one of these."""
        if mark is None or mark[0] != self._token:
            return None
        names = []
        for name, count in reversed(self._latest.items()):
            if count <= mark[1]:
                break
            names.append(name)
        return names


class Ledger:
    """A local record of each partition's rows on each shard.

    It is for one thread at a time, and after an exception it may be half updated.
    """

    def __init__(self, shards: int) -> None:
        self.marks: list[Mark | None] = [None] * shards
        self.overviews: dict[int, Overview] = {}
        self.limits = Limits(None, None)
        self.sizes: dict[Name, int] = {}
        self.rows = 0
        self._spans: list[Spans] = [{} for _ in range(shards)]
        self._ranked: list[tuple[int, bool, Name]] = []  # From the end, in the order of losing rows.
        self._unchecked: set[Name] = set()  # They may be over a limit of their own.

    def refresh(self, group: Group) -> None:
        self.take(group.some("report", {shard: (mark,) for shard, mark in enumerate(self.marks)}))

    def take(self, reports: Mapping[int, Report]) -> None:
        for shard, report in reports.items():
            held, spans = self._spans[shard], report.spans
            if report.limits is not None:
                spans = dict.fromkeys(held, (0, 0)) | spans
                if shard == 0:
                    self._set_limits(report.limits)
            for name, (first, end) in spans.items():
                old_first, old_end = held.pop(name, (0, 0))
                if first < end:
                    held[name] = first, end
                self._grow(name, end - first - (old_end - old_first))
            self.marks[shard], self.overviews[shard] = report.mark, report.overview

    def _set_limits(self, limits: Limits) -> None:
        self.limits, self._unchecked = limits, set(self.sizes)
        self._ranked = sorted(_rank(*item) for item in self.sizes.items() if item[0] not in limits.reserved)

    def _grow(self, name: Name, rows: int) -> None:
        if not rows:
            return
        old, ranked = self.sizes.get(name, 0), name not in self.limits.reserved
        self.sizes[name], self.rows = old + rows, self.rows + rows
        if ranked and old:
            del self._ranked[bisect.bisect_left(self._ranked, _rank(name, old))]
        if not self.sizes[name]:
            del self.sizes[name]
        elif ranked:
            bisect.insort(self._ranked, _rank(name, old + rows))
        if rows > 0:
            self._unchecked.add(name)

    def surplus(self) -> dict[Name, int]:
        """As `surplus` of all the sizes, from just those that could lose rows."""
        capacity = self.limits.capacity
        sizes = {name: self.sizes[name] for name in self._unchecked if name in self.sizes}
        if capacity is not None:
            sizes |= self._largest_checked(self.rows - capacity)
            capacity -= self.rows - sum(sizes.values())
        owed = surplus(sizes, replace(self.limits, capacity=capacity))
        self._unchecked = set(owed)
        return owed

    def _largest_checked(self, owed: int) -> dict[Name, int]:
        """Enough of the largest to give that many rows before any other would have to."""
        found: dict[Name, int] = {}
        rows = 0
        for size, _, name in reversed(self._ranked):
            if max(len(found), rows - size * len(found)) >= owed:
                break
            if name not in self._unchecked:
                found[name], rows = size, rows + size
        return found

    def trim(self, group: Group) -> bool:
        """Evicts what was over the limits when the shards were last heard from. Returns whether any was."""
        owed = self.surplus()
        if not self.limits.is_oldest_first:
            self._trim_by_urgency(group, owed)
            return bool(owed)
        over, eras = bool(owed), self._eras()
        spans = [{name: held[name] for name in owed if name in held} for held in self._spans]
        while owed and eras == self._eras():
            cuts: dict[int, dict[Name, int]] = {}
            for name, counts in oldest(group, spans, owed).items():
                for shard, count in counts.items():
                    first, end = spans[shard].pop(name)
                    if first + count < end:
                        spans[shard][name] = first + count, end
                    cuts.setdefault(shard, {})[name] = first + count
                    owed[name] -= count
            self.take(group.some("evict", {k: (eras[k], cut, self.marks[k]) for k, cut in cuts.items()}))
            owed = {name: count for name, count in owed.items() if count}
        return over

    def _trim_by_urgency(self, group: Group, owed: Mapping[Name, int]) -> None:
        """Victims come with their partitions' sizes, so that trims which overlap evict no row too many."""
        attempt, (added, lost) = 0, self._counts()
        enough = lost + sum(owed.values())
        while owed:
            is_full = self.limits.capacity is not None and self.rows > self.limits.capacity
            wanted = asking(self._spans, self.sizes, owed, self.limits, attempt)
            answers = group.some("victims", {k: (rows, self.marks[k]) for k, rows in wanted.items()})
            self.take({k: report for k, (report, _) in answers.items()})
            going, is_all = choose(
                {k: own for k, (_, own) in answers.items()}, self.sizes, self.limits, is_full
            )
            calls = {k: (self.overviews[k].era, victims, self.marks[k]) for k, victims in going.items()}
            self.take(group.some("evict_victims", calls))
            added_now, lost = self._counts()
            is_all |= added_now != added and lost >= enough  # Or writers could keep it going for ever.
            owed, attempt = {} if is_all else self.surplus(), attempt + 1

    def _counts(self) -> tuple[int, int]:
        """The rows that have been added, and those lost."""
        added = sum(overview.added for overview in self.overviews.values())
        return added, added - self.rows

    def _eras(self) -> dict[int, int]:
        return {shard: overview.era for shard, overview in self.overviews.items()}


class Ledgers:
    """Lends each caller a ledger, which is the last one's if that has been given back whole."""

    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._spare: list[Ledger] = []

    @contextmanager
    def borrowed(self) -> Iterator[Ledger]:
        try:
            ledger = self._spare.pop()
        except IndexError:
            ledger = Ledger(self._shards)
        yield ledger
        self._spare = [ledger]


def _rank(name: Name, size: int) -> tuple[int, bool, Name]:
    return size, isinstance(name, str), name
