"""Which segment files a set of checkpoints needs, in memory that follows the files alone."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, KeysView
from itertools import accumulate

from replaydb._store.format.manifest import Manifest, listed

Span = tuple[str, int]  # A file, and the place of the first in a row of checkpoints that all name it.


class NeededFiles:
    """Checkpoints take places in the order in which they are added. Neighbours share most of their files, so
    a file is noted once for each unbroken span of checkpoints that name it, at that span's last place.
    """

    def __init__(self) -> None:
        self._places: dict[int, int] = {}  # By checkpoint number, in rising order of place.
        self._order: list[int] = []
        self._ended: dict[int, list[Span]] = {}
        self._running: dict[str, int] = {}  # The spans that the next checkpoint may carry on.
        self._running_gaps: dict[str, list[int]] = {}  # The same files, as a manifest lists them.
        self._spans: Counter[str] = Counter()

    @property
    def names(self) -> KeysView[str]:
        return self._spans.keys()

    def add(self, manifest: Manifest) -> None:
        self.remove(manifest.number)
        place = self._order[-1] + 1 if self._order else 0
        for token in self._running_gaps.keys() | manifest.segments.keys():
            left, joined = _change(self._running_gaps.get(token, []), manifest.segments.get(token, []))
            for name in (f"{token}-{n}" for n in left):
                self._ended[self._order[-1]].append((name, self._running.pop(name)))
            for name in (f"{token}-{n}" for n in joined):
                self._running[name] = place
                self._spans[name] += 1
        self._running_gaps = manifest.segments
        self._places[manifest.number], self._ended[place] = place, []
        self._order.append(place)
        if manifest.meta:
            self._ended[place].append((manifest.meta, place))
            self._spans[manifest.meta] += 1

    def remove(self, number: int) -> None:
        if number not in self._places:
            return
        place = self._places.pop(number)
        index = bisect_left(self._order, place)
        del self._order[index]
        previous, spans = self._order[index - 1] if index else -1, self._ended.pop(place)
        if index == len(self._order):
            spans += [(name, first) for name, first in self._running.items() if first > previous]
            self._running = {name: first for name, first in self._running.items() if first <= previous}
            self._running_gaps = listed(self._running)
        for name, first in spans:
            if first <= previous:
                self._ended[previous].append((name, first))
            elif self._spans[name] > 1:
                self._spans[name] -= 1
            else:
                del self._spans[name]

    def files_of(self, numbers: Collection[int]) -> set[str]:
        found: set[str] = set()
        latest = -1
        for number, place in self._places.items():
            latest = place if number in numbers else latest
            found.update(name for name, first in self._ending_at(place) if first <= latest)
        return found

    def needing(self, names: Collection[str]) -> dict[int, str]:
        """The checkpoints that name any of these files, each with one that it names."""
        found: dict[int, str] = {}
        earliest: Span | None = None
        for number, place in reversed(self._places.items()) if names else ():
            for name, first in self._ending_at(place):
                if name in names and (earliest is None or first < earliest[1]):
                    earliest = name, first
            if earliest is not None and earliest[1] <= place:
                found[number] = earliest[0]
        return found

    def _ending_at(self, place: int) -> list[Span]:
        return [*self._ended[place], *(self._running.items() if place == self._order[-1] else ())]


def _change(before: list[int], after: list[int]) -> tuple[set[int], set[int]]:
    """The file numbers that left and that joined, between two lists of gaps."""
    if after[: len(before)] == before and 0 not in after[len(before) :]:
        end = sum(before)
        return set(), {end + n for n in accumulate(after[len(before) :])}
    old, new = set(accumulate(before)), set(accumulate(after))
    return old - new, new - old
