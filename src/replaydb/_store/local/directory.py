"""A store's directory: publishing a checkpoint, removing what none needs, and mending what a purge took."""

import logging
import secrets
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from replaydb._store.disk import files
from replaydb._store.disk.held import FolderLostError, HeldFolder
from replaydb._store.disk.layout import (
    CHECKPOINTS,
    IDENTITY,
    LEFTOVER,
    LOCK,
    MANIFEST_NAME,
    MARKER_NAME,
    SEGMENT_NAME,
    SEGMENTS,
    STRAY,
    is_store,
    manifest_name,
    marker_name,
    numbers_in,
)
from replaydb._store.format import manifest, segment
from replaydb._store.format.manifest import Identity, Manifest
from replaydb._store.local import kept
from replaydb._store.local.inventory import Inventory, NoSuchCheckpointError, no_store
from replaydb.errors import CorruptionError

__all__ = ["IDENTITY", "Directory", "NoSuchCheckpointError", "is_store"]

logger = logging.getLogger("replaydb")

_WRITERS_REMEMBERED = 128
_REPLACED = "has had its files replaced"


class Directory(Inventory):
    """An inventory that can change its store, and so keeps itself up to date. It must be closed.

    The methods here need `writable`, and but for `check_held` and `holding`, are for one thread.
    """

    def __init__(self, path: Path, *, writable: bool, create: Identity | None = None) -> None:
        self._folder: HeldFolder | None = None
        if not is_store(path):
            if create is None:
                raise no_store(path)
            files.make_directory(path)
        super().__init__(path)  # It reads the identity before the lock, to leave a newer format untouched.
        self._token, self._segments_made = secrets.token_hex(8), 0
        self._marker: int | None = None
        self._on_disk: set[str] = set()
        self._holds: list[tuple[int, list[str]]] = []
        self._holds_lock = threading.Lock()
        self._doomed: set[int] = set()  # Failed or retired, but perhaps still on disk.
        self._has_told_of_loss = False
        try:
            if writable:
                self._folder = HeldFolder(path, LOCK)
                self.root = self._folder.root
            if create is not None and not is_store(path):
                self._write_identity(create)
            self.identity = self._read_identity()
            self.scan()
            if writable and self._marker is None and not self.highest:
                files.make_directory(self.root / CHECKPOINTS)
                self._move_marker(0)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._folder is not None:
            self._folder.close()

    __del__ = close  # Its paths, which keep the folder held, may outlive it.

    def scan(self) -> None:
        super().scan()
        self._marker = max(numbers_in(self._listed, MARKER_NAME), default=None)

    def _write_identity(self, identity: Identity) -> None:
        files.sync_ancestors(self.path)
        for name in (CHECKPOINTS, SEGMENTS):
            files.make_directory(self.root / name)
        files.publish(self.root / IDENTITY, manifest.encode(identity))
        self.identity = identity

    def _has_folders(self) -> bool:
        return all(files.size_of(self.root / name) is not None for name in (CHECKPOINTS, SEGMENTS))

    def prepare(self, identity: Identity) -> None:
        """Clears away what a killed writer left. Where there is damage, it leaves all for `repair`."""
        if self.identity is None or not self._has_folders():
            self._write_identity(self.identity or identity)
        for folder in (self.root / CHECKPOINTS, self.root / SEGMENTS):
            for name in files.names_in(folder):
                if match := SEGMENT_NAME.fullmatch(name):
                    self._on_disk.add(match[1])
                elif LEFTOVER.fullmatch(name):
                    files.discard(folder / name)
        # A killed writer may not have synced its last changes, which what follows builds on.
        files.sync(self.root)
        files.sync(self.root / CHECKPOINTS)
        self._note_missing(self.needed.names - self._on_disk)
        if not self.damaged:
            self.remove_unneeded(())

    def new_segment(self, room: int) -> segment.Segment:
        self._confirm()
        self._segments_made += 1
        name = f"{self._token}-{self._segments_made}"
        self._on_disk.add(name)
        return segment.Segment(self.segment_path(name), room)

    @contextmanager
    def holding(self, number: int) -> Iterator[Manifest | None]:
        """A checkpoint, whose files stay even if it is retired meanwhile; None if it is no longer kept."""
        found = self.manifest_of(number)
        hold = number, found.file_names() if found else []
        with self._holds_lock:
            self._holds.append(hold)
        try:
            yield found if number in self.summaries else None
        finally:
            with self._holds_lock:
                self._holds.remove(hold)

    def held_numbers(self) -> set[int]:
        with self._holds_lock:
            return {number for number, _ in self._holds}

    def skip_numbers(self, up_to: int) -> None:
        """Later checkpoints get higher ones, since these name checkpoints in other copies of the store."""
        self.highest = max(self.highest, up_to)

    def next_history(self) -> list[tuple[str, int]]:
        earlier = [entry for entry in self.newest.history if entry[0] != self._token] if self.newest else []
        return [*earlier, (self._token, self.highest + 1)][-_WRITERS_REMEMBERED:]

    def publish(self, new: Manifest) -> None:
        """The commit point. The manifest's segments have been synced. It fills in `released`."""
        self._confirm(thoroughly=True)
        if missing := self._missing({*new.file_names()}):
            raise CorruptionError(
                f"{self.segment_path(min(missing))} was removed while the checkpoint was being written: "
                "checkpoint again, or keep the rows with buf.save(another_path)"
            )
        new.released = kept.with_numbers(self.released, [] if new.pinned else [new.number])
        data = manifest.encode(new)
        files.sync(self.root / SEGMENTS)
        self.highest = new.number
        self.needed.add(new)
        self._listed.add(manifest_name(new.number))
        try:
            files.publish(self.manifest_path(new.number), data)
        except OSError:
            self._doomed.add(new.number)
            with suppress(OSError):
                files.remove(self.manifest_path(new.number))
            raise
        self._remember(new)
        self.released = new.released
        try:
            self._move_marker(new.number)
        except FolderLostError:
            raise
        except OSError as error:
            logger.warning(
                "checkpoint %d is safe, but could not be marked as the latest: %s", new.number, error
            )
        self.check_held()

    def _move_marker(self, number: int) -> None:
        folder = self.root / CHECKPOINTS
        self._listed.add(marker_name(number))
        if self._marker is None:
            files.write_at(folder / marker_name(number), 0, [])
            self._marker = number
            files.sync(folder)
        else:
            files.rename(folder / marker_name(self._marker), folder / marker_name(number))
            self._listed.discard(marker_name(self._marker))
            self._marker = number

    def set_pinned(self, number: int, pinned: bool) -> None:
        self._confirm(thoroughly=True)
        found = self.manifest_of(number) or self.require(number)  # One that has lost files can be unpinned.
        if not pinned and self.newest is not None:
            released = kept.with_numbers(self.released, [number])
            if number == self.newest.number:
                found = replace(found, released=released)
            elif self.newest.number in self.summaries and not kept.is_in(self.newest.released, number):
                self._rewrite(replace(self.newest, released=released))  # The one unpinned may soon be gone.
            self.released = released
        self._rewrite(replace(found, pinned=pinned))

    def _rewrite(self, changed: Manifest) -> None:
        files.publish(self.manifest_path(changed.number), manifest.encode(changed))
        self._remember(changed)

    def retire(self, keep: int | None) -> None:
        """Gives up the checkpoints beyond `keep`, for `remove_unneeded` to remove."""
        for number in kept.surplus(self.summaries.values(), self.damaged, keep):
            self._give_up(number)

    def _give_up(self, number: int) -> None:
        self._forget(number)
        self._doomed.add(number)

    def remove_unneeded(self, in_use: Collection[str]) -> None:
        """A failure here costs only space, and the next call tries again."""
        try:
            self._confirm()
            gone = [
                number for number in sorted(self._doomed) if self._try_removing(self.manifest_path(number))
            ]
            if gone:
                files.sync(self.root / CHECKPOINTS)  # Or a power cut could revive them without their files.
        except FolderLostError as error:
            if not self._has_told_of_loss:
                logger.warning("%s: this buffer's checkpoints are no longer there", error.cause)
            self._has_told_of_loss = True
            return
        except OSError as error:
            logger.warning("old checkpoints could not be removed: %s", error)
            return
        for number in gone:
            self._doomed.remove(number)
            self._listed.discard(manifest_name(number))
            self.needed.remove(number)
        with self._holds_lock:
            unneeded = self._on_disk.difference(self.needed.names, in_use, *(n for _, n in self._holds))
        self._on_disk -= {name for name in unneeded if self._try_removing(self.segment_path(name))}

    @staticmethod
    def _try_removing(path: Path) -> bool:
        try:
            return files.discard(path)
        except OSError as error:
            logger.warning("a file that nothing needs could not be removed: %s", error)
            return False

    # What others may have done to the folder.

    def check_held(self) -> None:
        """Raises `FolderLostError` if the path no longer leads to the folder that this writer opened."""
        if self._folder is not None:
            self._folder.check()

    def _confirm(self, *, thoroughly: bool = False) -> None:
        """Stops if the store in the folder is not this writer's, and puts back what has been purged.

        Only a thorough look, or a quick one that finds something amiss, lists the files.
        """
        assert self._folder is not None
        had_lock = self._folder.check()
        identity, newest = self._read_identity(), self.newest
        if identity and self.identity and identity.store != self.identity.store:
            raise self._folder.give_up(_REPLACED)
        marker = self.root / CHECKPOINTS / marker_name(self._marker or 0)
        has_marker = self._marker is None or files.size_of(marker) is not None
        has_basis = (identity or not self.identity) and self._has_folders()
        if had_lock and has_marker and has_basis and not thoroughly:
            return

        names = set(files.names_in(self.root / CHECKPOINTS))
        newest_there = None
        with suppress(CorruptionError, FileNotFoundError):
            newest_there = newest and self._read(newest.number)
        if (
            any(MANIFEST_NAME.fullmatch(name) or MARKER_NAME.fullmatch(name) for name in names - self._listed)
            or (newest and newest_there and newest_there.time != newest.time)
            or (not identity and self._holds_only_other_files())
        ):
            raise self._folder.give_up(_REPLACED)

        self._folder.restore_lock()
        if self.identity and not has_basis:
            self._write_identity(self.identity)
        if self._marker is not None and not has_marker:
            number, self._marker = self._marker, None
            self._move_marker(number)
        self._count_losses(numbers_in(self._listed - names, MANIFEST_NAME))

    def _holds_only_other_files(self) -> bool:
        names = {name for name in files.names_in(self.root) if not STRAY.fullmatch(name)}
        return bool(names) and names.isdisjoint({IDENTITY, LOCK, CHECKPOINTS, SEGMENTS})

    def _count_losses(self, unlisted: list[int]) -> None:
        """A checkpoint that has lost a file no longer counts as kept, unless that can be written again."""
        lost = {*self._note_missing(self._missing({*self.needed.names}))}
        for number in unlisted:
            if number in self.summaries and files.size_of(self.manifest_path(number)) is None:
                if number not in self.damaged and (remembered := self.manifest_of(number)):
                    self._rewrite(remembered)
                else:
                    self._give_up(number)
                    lost.add(number)
        if lost:
            logger.warning("%s has had files removed, and has lost checkpoints %s", self.path, sorted(lost))

    def segment_sizes(self, names: Collection[str]) -> dict[str, int | None]:
        """None for one that is missing."""
        sizes = files.sizes_of(self.root / SEGMENTS, [name + segment.SUFFIX for name in names])
        return dict(zip(names, sizes, strict=True))

    def _missing(self, names: set[str]) -> set[str]:
        return {name for name, size in self.segment_sizes(names).items() if size is None}

    def _note_missing(self, names: set[str]) -> list[int]:
        """Returns the checkpoints that were not known to be damaged."""
        needing = self.needed.needing(names)
        numbers = sorted((needing.keys() & self.summaries.keys()) - self.damaged.keys())
        for number in numbers:
            self.damaged[number] = f"{self.segment_path(needing[number])} is damaged: it is missing"
        return numbers
