"""What a subset knows of its rows between calls. It catches up only with what has changed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replaydb._engine.reader import Reader
from replaydb._engine.source import Floats, Ids, Source
from replaydb._kernels import ROW_BITS
from replaydb._kernels.index.chosen import Masses, Ranks, reprioritized
from replaydb._kernels.rule import ANY_ROW_EVENLY, StartRule
from replaydb.sampling.listing import Listing, Span

Exponent = tuple[float, float]

_KEPT_RULES, _KEPT_EXPONENTS = 8, 4


class Priorities:
    """Those of a listing's rows, with an index for each span that has been drawn from."""

    def __init__(self, listing: Listing) -> None:
        self._listing, self._stamp = listing, -1
        self._values: Floats = np.empty(0)
        self._marks: list[Any] = [None] * len(listing.names)
        self._masses: dict[Exponent, dict[Span, Masses]] = {}
        self._ranks: dict[Span, Ranks] = {}

    def catch_up(self, source: Source, stamp: int) -> None:
        if stamp == self._stamp:
            return
        ids, is_known = self._listing.ids, self._stamp >= 0
        self._stamp = -1  # If this is interrupted, the next call starts afresh.
        suspects = self._suspects(source)
        if not is_known:
            self._values, self._masses, self._ranks = source.priorities(ids), {}, {}
        elif suspects is None:
            values = source.priorities(ids)
            changed = np.flatnonzero(values != self._values)
            self._update(changed, values[changed])
        elif len(suspects):
            self._update(suspects, source.priorities(ids[suspects]))
        self._stamp = stamp

    def _suspects(self, source: Source) -> Ids | None:
        """The positions whose priorities may have changed, rising. Only this process's rows can tell."""
        if not isinstance(source, Reader):
            return None
        found = [
            reprioritized(source.chosen(name)[0], mark)
            for name, mark in zip(self._listing.names, self._marks, strict=True)
        ]
        self._marks = [mark for _, mark in found]
        known = [ids for ids, _ in found if ids is not None]
        if not known or len(known) < len(found):
            return None
        positions = self._listing.positions(np.sort(np.concatenate(known)))
        return positions[positions >= 0]

    def _update(self, positions: Ids, values: Floats) -> None:
        self._values[positions] = values
        every: list[Mapping[Span, Masses | Ranks]] = [self._ranks, *self._masses.values()]
        for indexes in every:
            for span, index in indexes.items():
                low, high = positions.searchsorted(span).tolist()
                if low < high:
                    index.update(positions[low:high] - span[0], values[low:high])

    def masses(self, span: Span, exponent: Exponent) -> Masses:
        if exponent not in self._masses and len(self._masses) == _KEPT_EXPONENTS:
            self._masses.clear()
        by_span = self._masses.setdefault(exponent, {})
        if span not in by_span:
            by_span[span] = Masses(self._values[slice(*span)], *exponent)
        return by_span[span]

    def ranks(self, span: Span) -> Ranks:
        if span not in self._ranks:
            self._ranks[span] = Ranks(self._listing.ids[slice(*span)], self._values[slice(*span)])
        return self._ranks[span]


class Grouping(NamedTuple):
    """A listing's rows by episode."""

    episode_of: Ids  # By position.
    ids: Ids  # Episode k has `counts[k]` of these, from `firsts[k]` on.
    firsts: Ids
    counts: Ids
    lasts: Listing  # The row that stands for each episode.


class Starts:
    """The chosen rows that are valid starts under one rule."""

    def __init__(self, chosen: Listing, valid: Any, rule: StartRule) -> None:
        self.valid, self.listing, self._rule = valid, chosen.kept(valid), rule
        self.priorities = Priorities(self.listing)
        self._grouping: Grouping | None = None

    def ungroup(self) -> None:
        """For when rows have gone, which may part an episode."""
        self._grouping = None

    def grouping(self, source: Source) -> Grouping:
        if self._grouping is None:
            ids = self.listing.ids
            keys = source.in_episode(ids, self._rule, np.ones(len(ids)))[0]
            _, episode_of, counts = np.unique(keys, return_inverse=True, return_counts=True)
            order, ends = episode_of.argsort(kind="stable"), counts.cumsum()
            is_last = np.zeros(len(ids), bool)
            is_last[order[ends - 1]] = True
            self._grouping = Grouping(
                episode_of, ids[order], ends - counts, counts, self.listing.kept(is_last)
            )
        return self._grouping


class _Counts(NamedTuple):
    """Of the partitions that hold the chosen rows. While they stay the same, so do the starts."""

    lost: int
    candidates: int
    harmful: int  # Changes with any loss that may cost a chosen row its start.


class _Checked(NamedTuple):
    starts: Starts
    stamp: int
    counts: _Counts | None  # Only this process's rows can tell cheaply.
    hopeful: Ids  # The positions of the live rows that are no starts yet.


class Members:
    def __init__(self, chosen: Listing) -> None:
        self.chosen = chosen
        self._by_rule: dict[StartRule, _Checked] = {}  # The latest to be checked is last.

    def starts(self, source: Source, rule: StartRule, stamp: int) -> Starts:
        """`rule` is even, and `stamp` the first of the source's."""
        if rule.waiting:  # The queue moves without changing the stamp.
            return Starts(self.chosen, source.are_starts(rule, self.chosen.ids), rule)
        checked = self._by_rule.get(rule)
        if checked is None or checked.stamp != stamp:
            checked = self._check(source, rule, stamp, checked)
            self._by_rule.pop(rule, None)
            if len(self._by_rule) == _KEPT_RULES:
                del self._by_rule[next(iter(self._by_rule))]
            self._by_rule[rule] = checked
        return checked.starts

    def _check(self, source: Source, rule: StartRule, stamp: int, before: _Checked | None) -> _Checked:
        ids, counts = self.chosen.ids, self._counts(source, rule) if isinstance(source, Reader) else None
        if before and before.counts and counts and counts.harmful == before.counts.harmful:
            hopeful = before.hopeful
            if counts == before.counts or not (now := source.are_starts(rule, ids[hopeful])).any():
                return _Checked(before.starts, stamp, counts, hopeful)
            valid = before.starts.valid.copy()  # Without a harmful loss, a start stays one.
            valid[hopeful] = now
            return _Checked(Starts(self.chosen, valid, rule), stamp, counts, hopeful[~now])
        valid = source.are_starts(rule, ids)
        hopeful = np.flatnonzero(~valid)
        if counts:
            hopeful = hopeful[source.are_starts(ANY_ROW_EVENLY, ids[hopeful])]
        if before and np.array_equal(valid, before.starts.valid):
            before.starts.ungroup()
            return _Checked(before.starts, stamp, counts, hopeful)
        return _Checked(Starts(self.chosen, valid, rule), stamp, counts, hopeful)

    def _counts(self, reader: Reader, rule: StartRule) -> _Counts:
        lost = harmful = 0
        for name in self.chosen.names:
            [partition], own = reader.chosen(name), self.chosen.of(name)
            gone, oldest = partition.end - len(partition), partition.index << ROW_BITS | partition.first
            is_by_age = partition.origins is None and not rule.before  # A start goes only with its own row.
            lost += gone
            harmful += int(own.searchsorted(oldest)) if is_by_age else len(own) + 1 + gone
        return _Counts(lost, sum(each.candidates for each in reader.totals(rule, self.chosen.names)), harmful)
