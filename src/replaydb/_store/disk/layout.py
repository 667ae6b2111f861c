"""The names of a store's files, and whether a directory has them."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from replaydb._store.disk import files
from replaydb.errors import StoreError

IDENTITY = "replaydb.json"
CHECKPOINTS = "checkpoints"
SEGMENTS = "segments"
LOCK = "lock"

MANIFEST_NAME = re.compile(r"([0-9]{9,18})\.json")
# An empty file that names the highest checkpoint, so that losing manifests does not go unnoticed.
# It is there, naming 0, before any segment is.
MARKER_NAME = re.compile(r"latest-([0-9]{1,18})")
SEGMENT_NAME = re.compile(r"([0-9a-f]{16}-[0-9]+)\.seg")
LEFTOVER = re.compile(r"scratch-\w{6}|(latest-)?[0-9a-f-]+(\.json|\.seg)?(\.[0-9a-f]{8})?\.tmp")
STRAY = re.compile(
    r"\.DS_Store|\._.*|\.nfs.*|\.(git)?keep|\.gitignore|\.directory|\.ipynb_checkpoints|"
    r"Thumbs\.db|desktop\.ini|lost\+found"
)


def manifest_name(number: int) -> str:
    return f"{number:09d}.json"


def marker_name(number: int) -> str:
    return f"latest-{number}"


def numbers_in(names: Iterable[str], pattern: re.Pattern[str]) -> list[int]:
    return sorted(int(match[1]) for name in names if (match := pattern.fullmatch(name)))


def highest_number(checkpoints: Collection[str], segments: Iterable[str]) -> int:
    """From the names in those two folders. Segments with no marker show that checkpoints have been lost."""
    numbers = [*numbers_in(checkpoints, MANIFEST_NAME), *numbers_in(checkpoints, MARKER_NAME)]
    return max(numbers, default=int(any(map(SEGMENT_NAME.fullmatch, segments))))


def is_store(path: Path) -> bool:
    """False for a missing or empty directory. Anything else that is no store is refused."""
    if path.exists() and not path.is_dir():
        raise StoreError(f"{path} is a file, but a store is a directory: choose another path")
    try:
        names = {name for name in files.names_in(path) if not STRAY.fullmatch(name)}
    except NotADirectoryError:
        raise StoreError(f"{path} lies under a file, not a directory: choose another path") from None
    if IDENTITY in names:
        return True
    inside = {name: files.names_in(path / name) for name in (CHECKPOINTS, SEGMENTS) if (path / name).is_dir()}
    if len(inside) == 2 and numbers_in(inside[CHECKPOINTS], MARKER_NAME):
        return True
    half_made = {LOCK, IDENTITY + files.TEMPORARY, *(name for name, held in inside.items() if not held)}
    if foreign := sorted(names - half_made):
        raise StoreError(
            f"{path} is not empty and is not a replaydb store (it holds {foreign[0]!r}): "
            "choose a new or empty directory, or convert it with rdb.import_from()"
        )
    return False
