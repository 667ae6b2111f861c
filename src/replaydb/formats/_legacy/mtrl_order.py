"""Works out the order in which `mtrl` chunks were written, from their times or else their names."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

from replaydb.formats._legacy.files import times_survive
from replaydb.formats._source import warn


@dataclass(frozen=True, order=True)
class Chunk:
    """A file that holds the slots `first` to `last`, inclusive."""

    first: int
    last: int
    time: int
    path: Path

    @property
    def slots(self) -> range:
        return range(self.first, self.last + 1)


def subtract(runs: Iterable[range], taken: range) -> list[range]:
    """The parts of `runs` outside `taken`."""
    parts = (
        part
        for run in runs
        for part in (
            range(run.start, min(run.stop, taken.start)),
            range(max(run.start, taken.stop), run.stop),
        )
    )
    return [part for part in parts if part]


def write_order(files: Sequence[Chunk], readable: Collection[Chunk]) -> list[Chunk]:
    """The readable chunks that have rows, oldest first. The other files count only by their names."""
    chunks = sorted(chunk for chunk in files if chunk.slots)
    usable = [chunk for chunk in chunks if chunk in readable]
    if len(usable) < 2:
        return usable
    folder = chunks[0].path.parent
    names = _Names(chunks, max(chunk.last for chunk in chunks))
    by_name, certain = names.order()
    if times_survive([chunk.path for chunk in readable]):
        by_time = names.order_by_time(usable)
        if names.could_have_written(by_time, restarts=False):
            return by_time
        if not certain and names.could_have_written(by_time, restarts=True):
            return by_time
        warn(f"The modification times in {folder} look like a copy's, so the order is taken from the names.")
    # A save at position 0 writes an empty chunk, so the ring may have lapped under the same names.
    may_have_lapped = len(files) > len(chunks) and not names.unfollowed
    if not certain or may_have_lapped:
        warn(
            f"The modification times in {folder} are lost, and the names allow more than one order, so rows "
            "may be out of order or from an earlier lap. Import a copy that kept its times (cp -p, rsync -t)."
        )
    return [chunk for chunk in by_name if chunk in readable]


class _Names:
    """Which chunk can follow which."""

    def __init__(self, chunks: list[Chunk], top: int) -> None:
        self._chunks = chunks
        self._top = top
        self._ending: dict[int, list[Chunk]] = defaultdict(list)
        self._starting: dict[int, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            self._ending[chunk.last].append(chunk)
            self._starting[chunk.first].append(chunk)
        followed = {earlier for chunk in chunks for earlier in self._before(chunk)}
        self.unfollowed = [chunk for chunk in chunks if chunk not in followed]

    def _before(self, chunk: Chunk) -> list[Chunk]:
        if chunk.first == 0:
            return self._ending[self._top]
        # A resumed run starts on the last slot that it loaded.
        return self._ending[chunk.first - 1] or [c for c in self._ending[chunk.first] if c != chunk]

    def _next_slots(self, chunk: Chunk) -> tuple[int, int]:
        return 0 if chunk.last == self._top else chunk.last + 1, chunk.last

    def order(self) -> tuple[list[Chunk], bool]:
        """The order that the names give, and whether they allow no other."""
        overlaps = any(later.first < earlier.last for earlier, later in pairwise(self._chunks))
        if not self.unfollowed or (len(self.unfollowed) > 1 and not overlaps):
            return self._chunks, not overlaps and not self.unfollowed
        chain: dict[Chunk, None] = {}
        uncovered = [range(self._top + 1)]
        candidates, certain = self.unfollowed, True
        while candidates and uncovered:
            certain &= len(candidates) == 1
            chunk = max(candidates, key=lambda candidate: candidate.time)
            chain[chunk] = None
            uncovered = subtract(uncovered, chunk.slots)
            candidates = [earlier for earlier in self._before(chunk) if earlier not in chain]
        return [*(chunk for chunk in self._chunks if chunk not in chain), *reversed(chain)], certain

    def order_by_time(self, chunks: list[Chunk]) -> list[Chunk]:
        """Sorts by time. The chunks of one save can share a time, and then go by their names."""
        order: list[Chunk] = []
        for _, group in groupby(sorted(chunks, key=lambda c: -c.time), key=lambda c: c.time):
            tied = list(group)
            while tied:
                if order:
                    order.append(min(tied, key=lambda chunk: self._distance(chunk, order[-1])))
                else:
                    lost = list(set(self._chunks).difference(chunks))
                    by_name, _ = _Names(sorted(tied + lost), self._top).order()
                    order.append(next(chunk for chunk in reversed(by_name) if chunk in tied))
                tied.remove(order[-1])
        return order[::-1]

    def _distance(self, earlier: Chunk, later: Chunk) -> float:
        """How many slots lie between the two, going round. A resumed run is the next best to none."""
        return 0.5 if earlier.last == later.first > 0 else (later.first - 1 - earlier.last) % (self._top + 1)

    def could_have_written(self, order: list[Chunk], *, restarts: bool) -> bool:
        """Whether each chunk goes on from the one before. With `restarts`, any may go back to slot 0."""
        rank = dict.fromkeys(self._chunks, len(order)) | {chunk: index for index, chunk in enumerate(order)}
        # Loading a ring that had wrapped puts the position on the last slot, wherever it was.
        anywhere = {self._top, 0} if restarts else {self._top}
        shared = {time for time, count in Counter(chunk.time for chunk in order).items() if count > 1}
        uncovered = [range(self._top + 1)]
        for later, earlier in pairwise(reversed(order)):
            uncovered = subtract(uncovered, later.slots)
            if not uncovered and shared & {earlier.time, later.time}:
                continue  # Among overwritten chunks, names cannot always break a tie, and need not.
            if not (
                later.first in anywhere
                or self._leads_to(earlier, later, rank)
                or self._deleted(earlier, later)
            ):
                return False
        return True

    def _leads_to(self, earlier: Chunk, later: Chunk, rank: dict[Chunk, int]) -> bool:
        """Whether `later` comes next, or after chunks that are unreadable or that a later lap rewrote."""
        reached, seen = [earlier], {earlier}
        for chunk in reached:
            if later.first in self._next_slots(chunk):
                return True
            for slot in self._next_slots(chunk):
                reused = [c for c in self._starting[slot] if rank[c] > rank[later] and c not in seen]
                reached += reused
                seen.update(reused)
        return False

    def _deleted(self, earlier: Chunk, later: Chunk) -> bool:
        """Whether the slots between the two are in no file."""
        return earlier.last < later.first and not any(
            chunk.first < later.first and chunk.last > earlier.last for chunk in self._chunks
        )
