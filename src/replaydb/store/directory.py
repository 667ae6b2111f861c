"""A store's directory: which checkpoints it has, publishing another, and removing what none needs."""

import logging
import re
import secrets
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from replaydb.errors import CorruptionError, StoreError
from replaydb.store import files, manifest, segment
from replaydb.store.lock import WriterLock
from replaydb.store.manifest import Identity, Manifest, NewerFormatError

logger = logging.getLogger("replaydb")

IDENTITY = "replaydb.json"
CHECKPOINTS = "checkpoints"
SEGMENTS = "segments"
LOCK = "lock"

_WRITERS_REMEMBERED = 128

MANIFEST_NAME = re.compile(r"([0-9]{9,18})\.json")
# An empty file that names the highest checkpoint, so that losing manifests does not go unnoticed.
# It is there, naming 0, before any segment is.
MARKER_NAME = re.compile(r"latest-([0-9]{1,18})")
SEGMENT_NAME = re.compile(r"([0-9a-f]{16}-[0-9]+)\.seg")
_LEFTOVER = re.compile(r"scratch-\w{6}|(latest-)?[0-9a-f-]+(\.json|\.seg)?(\.[0-9a-f]{8})?\.tmp")
STRAY = re.compile(
    r"\.DS_Store|\._.*|\.nfs.*|\.(git)?keep|\.gitignore|\.directory|\.ipynb_checkpoints|"
    r"Thumbs\.db|desktop\.ini|lost\+found"
)


class NoSuchCheckpointError(StoreError, FileNotFoundError):
    pass


def manifest_name(number: int) -> str:
    return f"{number:09d}.json"


def numbers_in(names: Iterable[str], pattern: re.Pattern[str]) -> list[int]:
    return sorted(int(match[1]) for name in names if (match := pattern.fullmatch(name)))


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


class Directory:
    """Reads the manifests once. A writer's stays true, since only it changes them, from one thread."""

    def __init__(self, path: Path, *, writable: bool, create: Identity | None = None) -> None:
        self.path = path
        if not is_store(path):
            if create is None:
                raise FileNotFoundError(f"there is no replaydb store at {path}")
            files.make_directory(path)
        self.manifests: dict[int, Manifest] = {}
        self.damaged: dict[int, str] = {}
        self.highest = 0
        self._token, self._segments_made = secrets.token_hex(8), 0
        self._marker: int | None = None
        self._on_disk: set[str] = set()
        self._needed: Counter[str] = Counter()
        self._needed_lock = threading.Lock()
        self._doomed: dict[int, Manifest] = {}  # Failed or retired, but perhaps still on disk.

        self.identity = self._read_identity()  # Before the lock, to leave a newer format untouched.
        self._lock = WriterLock(path / LOCK) if writable else None
        try:
            if create is not None and not is_store(path):
                self._write_identity(create)
            self.identity = self._read_identity()
            self.scan()
            if writable and self._marker is None and not self.highest:
                files.make_directory(path / CHECKPOINTS)
                self._move_marker(0)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _read_identity(self) -> Identity | None:
        try:
            return manifest.read(self.path / IDENTITY, Identity)
        except NewerFormatError:
            raise
        except (CorruptionError, FileNotFoundError):
            return None  # Every manifest repeats what it says.

    def _write_identity(self, identity: Identity) -> None:
        files.sync_ancestors(self.path)
        for name in (CHECKPOINTS, SEGMENTS):
            files.make_directory(self.path / name)
        files.publish(self.path / IDENTITY, manifest.encode(identity))
        self.identity = identity

    def scan(self) -> None:
        has_segments = any(map(SEGMENT_NAME.fullmatch, files.names_in(self.path / SEGMENTS)))
        names = files.names_in(self.path / CHECKPOINTS)
        numbers, markers = numbers_in(names, MANIFEST_NAME), numbers_in(names, MARKER_NAME)
        self.manifests, self.damaged = {}, {}
        self._marker = markers[-1] if markers else None
        self.highest = max([*numbers, *markers], default=1 if has_segments else 0)
        for number in sorted({*numbers, self.highest} - {0}):
            path = self.manifest_path(number)
            try:
                found = manifest.read(path, Manifest)
                if found.number != number:
                    raise CorruptionError(f"{path} is damaged: it holds checkpoint {found.number}")
                self.manifests[number] = found
            except CorruptionError as error:
                self.damaged[number] = str(error)
            except FileNotFoundError:
                if number == self.highest:  # Any other was removed by a writer just now.
                    self.damaged[number] = f"{path} is missing"

    def manifest_path(self, number: int) -> Path:
        return self.path / CHECKPOINTS / manifest_name(number)

    def segment_path(self, name: str) -> Path:
        return self.path / SEGMENTS / (name + segment.SUFFIX)

    def intact(self) -> list[Manifest]:
        """The checkpoints not known to be damaged, oldest first."""
        return [
            found for number, found in sorted(self.manifests.copy().items()) if number not in self.damaged
        ]

    @property
    def newest(self) -> Manifest | None:
        """The highest manifest that could be read, whatever state its segments are in."""
        manifests = self.manifests.copy()
        return manifests[max(manifests)] if manifests else None

    def require(self, number: int) -> Manifest:
        if number in self.damaged:
            raise CorruptionError(f"checkpoint {number} cannot be opened: {self.damaged[number]}")
        if number not in self.manifests:
            kept = [found.number for found in self.intact()]
            raise NoSuchCheckpointError(f"{self.path} has no checkpoint {number!r}; it keeps {kept}")
        return self.manifests[number]

    def disk_bytes(self) -> int:
        total = 0
        for folder in (self.path / CHECKPOINTS, self.path / SEGMENTS):
            for name in files.names_in(folder):
                with suppress(FileNotFoundError):
                    total += (folder / name).stat().st_size
        return total

    # The rest is for the writer.

    def prepare(self, identity: Identity) -> None:
        """Clears away what a killed writer left. Where there is damage, it leaves all for `repair`."""
        if self.identity is None or not all((self.path / name).is_dir() for name in (CHECKPOINTS, SEGMENTS)):
            self._write_identity(self.identity or identity)
        for found in self.manifests.values():
            self.hold(found.file_names())
        for folder in (self.path / CHECKPOINTS, self.path / SEGMENTS):
            for name in files.names_in(folder):
                if match := SEGMENT_NAME.fullmatch(name):
                    self._on_disk.add(match[1])
                elif _LEFTOVER.fullmatch(name):
                    files.remove(folder / name)
        # A killed writer may not have synced its last changes, which what follows builds on.
        files.sync(self.path)
        files.sync(self.path / CHECKPOINTS)
        if not self.damaged:
            self.remove_unneeded(())

    def new_segment(self, room: int) -> segment.Segment:
        self._segments_made += 1
        name = f"{self._token}-{self._segments_made}"
        self._on_disk.add(name)
        return segment.Segment(self.segment_path(name), room)

    def hold(self, names: Collection[str]) -> None:
        """Keeps segment files until `let_go`. Any thread may call these two."""
        with self._needed_lock:
            self._needed.update(names)

    def let_go(self, names: Collection[str]) -> None:
        with self._needed_lock:
            self._needed -= Counter(names)

    @contextmanager
    def holding_intact(self) -> Iterator[list[Manifest]]:
        """`intact`, whose files stay even if the checkpoints are retired meanwhile. For any thread."""
        with self._needed_lock:
            kept = self.intact()
            names = {name for found in kept for name in found.file_names()}
            self._needed.update(names)
        try:
            yield kept
        finally:
            self.let_go(names)

    def next_history(self) -> list[tuple[str, int]]:
        earlier = [entry for entry in self.newest.history if entry[0] != self._token] if self.newest else []
        return [*earlier, (self._token, self.highest + 1)][-_WRITERS_REMEMBERED:]

    def publish(self, new: Manifest) -> None:
        """The commit point. The manifest's segments have been synced."""
        data = manifest.encode(new)
        files.sync(self.path / SEGMENTS)
        self.highest = new.number
        self.hold(new.file_names())
        try:
            files.publish(self.manifest_path(new.number), data)
        except OSError:
            self._doomed[new.number] = new
            with suppress(OSError):
                files.remove(self.manifest_path(new.number))
            raise
        self.manifests[new.number] = new
        try:
            self._move_marker(new.number)
        except OSError as error:
            logger.warning(
                "checkpoint %d is safe, but could not be marked as the latest: %s", new.number, error
            )

    def _move_marker(self, number: int) -> None:
        folder = self.path / CHECKPOINTS
        if self._marker is None:
            files.write_at(folder / f"latest-{number}", 0, [])
            self._marker = number
            files.sync(folder)
        else:
            files.rename(folder / f"latest-{self._marker}", folder / f"latest-{number}")
            self._marker = number

    def set_pinned(self, number: int, pinned: bool) -> None:
        changed = msgspec.structs.replace(self.require(number), pinned=pinned)
        files.publish(self.manifest_path(number), manifest.encode(changed))
        self.manifests[number] = changed

    def retire(self, keep: int | None) -> None:
        """Removes the checkpoints beyond `keep`, and damaged ones older than all that are kept."""
        unpinned = [found.number for found in self.intact() if not found.pinned]
        surplus = unpinned[:-keep] if keep else []
        if keep and len(unpinned) >= keep:
            pinned = {number for number, found in self.manifests.items() if found.pinned}
            surplus += [
                number for number in self.damaged if number < unpinned[-keep] and number not in pinned
            ]
        for number in surplus:
            if number in self.manifests:
                self._doomed[number] = self.manifests.pop(number)
            else:
                self._try_removing(self.manifest_path(number))
            self.damaged.pop(number, None)

    def remove_unneeded(self, in_use: Collection[str]) -> None:
        """A failure here costs only space, and the next call tries again."""
        gone = [number for number in self._doomed if self._try_removing(self.manifest_path(number))]
        try:
            if gone:
                files.sync(self.path / CHECKPOINTS)  # Or a power cut could revive them without their files.
        except OSError as error:
            logger.warning("old checkpoints could not be removed: %s", error)
            return
        for number in gone:
            self.let_go(self._doomed.pop(number).file_names())
        with self._needed_lock:
            unneeded = self._on_disk.difference(self._needed, in_use)
        self._on_disk -= {name for name in unneeded if self._try_removing(self.segment_path(name))}

    @staticmethod
    def _try_removing(path: Path) -> bool:
        try:
            files.remove(path)
        except OSError as error:
            logger.warning("a file that nothing needs could not be removed: %s", error)
            return False
        return True
