"""The checkpoints that a store's directory has. Any thread may ask; only the writer's changes them."""

from contextlib import suppress
from pathlib import Path

from replaydb._store.disk import files
from replaydb._store.disk.held import FolderLostError
from replaydb._store.disk.layout import (
    CHECKPOINTS,
    IDENTITY,
    MANIFEST_NAME,
    SEGMENTS,
    highest_number,
    is_store,
    manifest_name,
    numbers_in,
)
from replaydb._store.format import manifest, segment
from replaydb._store.format.manifest import Identity, Manifest, NewerFormatError
from replaydb._store.local import kept
from replaydb._store.local.kept import Manifests, ManifestsByNumber, Summary
from replaydb._store.local.needed import NeededFiles
from replaydb.errors import CorruptionError, StoreError

_MANIFESTS_IN_MEMORY = 8


class NoSuchCheckpointError(StoreError, FileNotFoundError):
    pass


def no_store(path: Path) -> FileNotFoundError:
    return FileNotFoundError(f"there is no replaydb store at {path}")


class Inventory:
    """All that a reader needs of a store. It takes no lock, and changes no file.

    It reads every manifest once, and keeps the latest few whole and a summary of the rest.
    """

    @staticmethod
    def of(path: Path) -> "Inventory":
        if not is_store(path):
            raise no_store(path)
        found = Inventory(path)
        found.scan()
        return found

    def __init__(self, path: Path) -> None:
        """It knows no checkpoint until `scan`."""
        self.path = path
        self.root = path  # What `files` is given. A writer's leads to the folder that it holds.
        self.identity = self._read_identity()
        self.highest = 0
        self.summaries: dict[int, Summary] = {}  # Of the manifests that could be read.
        self.damaged: dict[int, str] = {}
        self.needed = NeededFiles()
        self.released: kept.Runs = []  # The numbers that are known not to be pinned.
        self._latest: dict[int, Manifest] = {}
        self._listed: set[str] = set()  # The names in the checkpoints' folder.

    def _read_identity(self) -> Identity | None:
        try:
            return manifest.read(self.root / IDENTITY, Identity)
        except NewerFormatError:
            raise
        except (CorruptionError, FileNotFoundError):
            return None  # Every manifest repeats what it says.

    def scan(self) -> None:
        segments = files.names_in(self.root / SEGMENTS)
        self._listed = names = set(files.names_in(self.root / CHECKPOINTS))
        self.summaries, self.damaged, self._latest, self.needed = {}, {}, {}, NeededFiles()
        self.highest = highest_number(names, segments)
        for number in sorted({*numbers_in(names, MANIFEST_NAME), self.highest} - {0}):
            try:
                self._remember(found := self._read(number))
                self.needed.add(found)
            except CorruptionError as error:
                self.damaged[number] = str(error)
            except FileNotFoundError:
                if number == self.highest:  # Any other was removed by a writer just now.
                    self.damaged[number] = f"{self.manifest_path(number)} is missing"
        unpinned = [number for number, found in self.summaries.items() if not found.pinned]
        self.released = kept.with_numbers(self.newest.released if self.newest else [], unpinned)

    def _read(self, number: int) -> Manifest:
        path = self.manifest_path(number)
        found = manifest.read(path, Manifest)
        if found.number != number:
            raise CorruptionError(f"{path} is damaged: it holds checkpoint {found.number}")
        return found

    def _remember(self, found: Manifest) -> None:
        self._latest = dict(sorted((self._latest | {found.number: found}).items())[-_MANIFESTS_IN_MEMORY:])
        self.summaries[found.number] = Summary.of(found)

    def _forget(self, number: int) -> None:
        self.summaries.pop(number, None)
        if number != max(self._latest, default=0):  # The newest still tells what this store follows from.
            self._latest = {other: found for other, found in self._latest.items() if other != number}
        self.damaged.pop(number, None)

    def manifest_path(self, number: int) -> Path:
        return self.root / CHECKPOINTS / manifest_name(number)

    def segment_path(self, name: str) -> Path:
        return self.root / SEGMENTS / (name + segment.SUFFIX)

    def manifest_of(self, number: int) -> Manifest | None:
        """None unless it is kept, and can still be read."""
        summary, found = self.summaries.get(number), self._latest.get(number)
        if summary is not None and found is None:
            with suppress(CorruptionError, FileNotFoundError, FolderLostError):
                found = self._read(number)
        return found if summary and found and found.time == summary.time else None

    @property
    def manifests(self) -> ManifestsByNumber:
        """All that can be read, whatever state their segments are in."""
        return ManifestsByNumber(sorted(self.summaries), self.manifest_of)

    def intact_summaries(self) -> list[Summary]:
        """The checkpoints not known to be damaged, oldest first."""
        return [found for found in sorted(self.summaries.copy().values()) if found.number not in self.damaged]

    def intact(self) -> Manifests:
        """The manifests of `intact_summaries`."""
        return Manifests([found.number for found in self.intact_summaries()], self.manifest_of)

    @property
    def newest(self) -> Manifest | None:
        """The highest manifest that could be read, whatever state its segments are in."""
        return next(reversed(self._latest.values()), None)

    def require(self, number: int) -> Manifest:
        if number in self.damaged:
            raise CorruptionError(f"checkpoint {number} cannot be opened: {self.damaged[number]}")
        if (found := self.manifest_of(number)) is None:
            others = [other.number for other in self.intact_summaries() if other.number != number]
            raise NoSuchCheckpointError(f"{self.path} has no checkpoint {number!r}; it keeps {others}")
        return found

    def disk_bytes(self) -> int:
        try:
            return files.bytes_in(self.root / CHECKPOINTS) + files.bytes_in(self.root / SEGMENTS)
        except FolderLostError:
            return 0
