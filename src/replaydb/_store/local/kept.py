"""What is remembered of each kept checkpoint, and which of them `keep` lets go."""

from bisect import bisect_right
from collections.abc import Callable, Collection, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from typing import NamedTuple, overload

from replaydb._store.format.manifest import Manifest

Runs = list[tuple[int, int]]  # The first and last of each, in order.


class Summary(NamedTuple):
    """Unlike a manifest, it does not grow with the partitions or the files."""

    number: int
    time: float
    pinned: bool
    rows: int
    meta: str | None

    @classmethod
    def of(cls, manifest: Manifest) -> "Summary":
        return cls(manifest.number, manifest.time, manifest.pinned, manifest.state.rows, manifest.meta)


class Manifests(Sequence[Manifest]):
    """Reads each when it is asked for. Iterating passes over those that have gone meanwhile."""

    def __init__(self, numbers: list[int], read: Callable[[int], Manifest | None]) -> None:
        self._numbers, self._read = numbers, read

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> Manifest: ...
    @overload
    def __getitem__(self, index: slice) -> "Manifests": ...
    def __getitem__(self, index: int | slice) -> "Manifest | Manifests":
        if isinstance(index, slice):
            return Manifests(self._numbers[index], self._read)
        if (found := self._read(self._numbers[index])) is None:
            raise IndexError(f"checkpoint {self._numbers[index]} is no longer kept")
        return found

    def __iter__(self) -> Iterator[Manifest]:
        return filter(None, map(self._read, self._numbers))

    def __reversed__(self) -> Iterator[Manifest]:
        return iter(self[::-1])


class ManifestsByNumber(Mapping[int, Manifest]):
    """Reads each when it is asked for. Its items and values leave out those that have gone meanwhile."""

    def __init__(self, numbers: list[int], read: Callable[[int], Manifest | None]) -> None:
        self._numbers, self._read = numbers, read

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[int]:
        return iter(self._numbers)

    def __getitem__(self, number: int) -> Manifest:
        if (found := self._read(number)) is None:
            raise KeyError(number)
        return found

    def items(self) -> ItemsView[int, Manifest]:
        return {found.number: found for found in Manifests(self._numbers, self._read)}.items()

    def values(self) -> ValuesView[Manifest]:
        return dict(self.items()).values()


def surplus(summaries: Collection[Summary], damaged: Collection[int], keep: int | None) -> list[int]:
    """The checkpoints beyond `keep`. Damaged ones do not count, and go once older than all that do."""
    if not keep:
        return []
    counted = sorted(found.number for found in summaries if not found.pinned and found.number not in damaged)
    if len(counted) < keep:
        return []
    pinned = {found.number for found in summaries if found.pinned}
    return sorted(number for number in {*counted, *damaged} - pinned if number < counted[-keep])


def joined(runs: Runs, others: Iterable[tuple[int, int]]) -> Runs:
    result: Runs = []
    for first, last in sorted([*runs, *others]):
        if result and first <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(result[-1][1], last)
        else:
            result.append((first, last))
    return result


def with_numbers(runs: Runs, numbers: Iterable[int]) -> Runs:
    return joined(runs, ((number, number) for number in numbers))


def is_in(runs: Runs, number: int) -> bool:
    index = bisect_right(runs, number, key=lambda run: run[0])
    return index > 0 and number <= runs[index - 1][1]
