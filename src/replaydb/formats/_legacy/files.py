"""What the readers of the research buffers share: listing, scanning and judging files."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import IO, Any, Generic, TypeVar, cast

from replaydb._progress import Bar
from replaydb.formats._pickles import unpickle

T = TypeVar("T")

_KEPT_BYTES = 128 << 20


def matching(folder: Path, pattern: re.Pattern[str]) -> list[tuple[Path, re.Match[str]]]:
    """The files in `folder` whose whole name matches."""
    if not folder.is_dir():
        return []
    matches = ((folder / name, pattern.fullmatch(name)) for name in sorted(os.listdir(folder)))
    return [(path, match) for path, match in matches if match and path.is_file()]


def scanning(files: Collection[T]) -> Iterable[T]:
    """`files`, behind a progress bar on a terminal."""
    return Bar(files, desc="Checking", unit=" files", disable=None, leave=False)


def load_pickle(path: Path) -> Any:
    size = path.stat().st_size
    with (
        path.open("rb") as file,
        Bar.wrapattr(file, "read", size, desc="Reading", disable=None, leave=False, delay=0.5) as watched,
    ):
        return unpickle.load(cast("IO[bytes]", watched), size, path)


def times_survive(files: Collection[Path]) -> bool:
    """Whether the modification times lie further apart than a copy or a checkout would have put them."""
    stats = [path.stat() for path in files]
    times = [stat.st_mtime for stat in stats]
    seconds_to_copy = 0.5 + min(60, sum(stat.st_size for stat in stats) / 50e6)
    return max(times) - min(times) > seconds_to_copy


class TwoPasses(Generic[T]):
    """Reads each file once to check it and once for its rows, or just once while the files are small."""

    def __init__(self, read: Callable[[Path], T]) -> None:
        self._read = read
        self._kept: dict[Path, T] = {}
        self._room = _KEPT_BYTES

    def first(self, path: Path) -> T:
        content = self._read(path)
        if (size := path.stat().st_size) <= self._room:
            self._room -= size
            self._kept[path] = content
        return content

    def second(self, path: Path) -> T:
        return self._kept.pop(path) if path in self._kept else self._read(path)
