"""What becomes of a buffer's changes since its last checkpoint, when it is closed."""

import logging
import weakref
from contextlib import suppress
from typing import NamedTuple

from replaydb._engine.saving.tracker import Tracker
from replaydb._store.backing import Backing
from replaydb._store.contents import Contents
from replaydb._store.disk.held import FolderLostError
from replaydb._store.format.manifest import RandomState

logger = logging.getLogger("replaydb")


class _Moment(NamedTuple):
    version: int
    random: RandomState


class MetaUse(NamedTuple):
    """Decides what closing saves by default, for a sharded buffer too.

    Rows saved without the meta that goes with them make a program resume at an earlier step, on top of
    them. So they are saved only for a program that does not count on meta.
    """

    has_meta: bool
    wrote_since_reading: bool
    sampled_since_reading: bool
    tracking: bool = False

    def reason_not_to_save(self, stopped: bool) -> str | None:
        if self.tracking:
            return "the objects that it tracks may be partway through a step"
        if self.has_meta:
            return "they would not match the meta saved with it"
        if self.wrote_since_reading and (stopped or self.sampled_since_reading):  # So no plain recording.
            return "the program read buf.meta but saved none, so it would start again on top of them"
        return None

    def warning_after_saving(self, path: object) -> str | None:
        if not self.wrote_since_reading:
            return None
        return (
            f"{path} was saved without meta, so a program that resumes from buf.meta will start again on top "
            "of its rows. Call checkpoint(meta) before closing; or, to record only, pass save_on_close=True"
        )


class Unsaved:
    """Has no reference to the buffer, so that it can finish for one that was dropped."""

    def __init__(self, contents: Contents, backing: Backing, save_on_close: bool | None) -> None:
        self.contents, self.backing, self.save_on_close = contents, backing, save_on_close
        self.meta_read: _Moment | None = None  # When the program first asked where to resume.
        self._reported_version: int | None = None
        self._random_on_opening = contents.random_state
        self._tracking = False
        self._tracker: weakref.ref[Tracker] | None = None  # A tracked object may hold the buffer.

    def follow(self, tracker: Tracker) -> None:
        self._tracking, self._tracker = tracker.is_tracking, weakref.ref(tracker)

    def note_meta_read(self) -> None:
        if self.meta_read is None:
            self.meta_read = _Moment(self.contents.table.version, self.contents.random_state)

    def settle(self, save: bool | None, *, stopped: bool) -> None:
        """Saves the changes, or says that it does not. Hold the lock, with no checkpoint in flight.

        `stopped`: the program is not known to have reached its end.
        """
        save = self.save_on_close if save is None else save
        if save is False:
            return
        meta, tracker = self.backing.saved.meta, self._tracker and self._tracker()
        if save and tracker:
            meta = tracker.encode_again(meta, rows_changed=self._has_changed())
        elif save and self._tracking:
            self.report_loss("it was dropped together with the objects that it tracked. Call close()")
            return
        if not (self._has_changed() or (save and (self._has_drawn() or meta != self.backing.saved.meta))):
            self._replace_if_purged()
            return
        if save is None and (reason := self.reason_not_to_save(stopped)):
            self.report_loss(f"{reason}. To keep them, call checkpoint(meta), or pass save_on_close=True")
            return
        self._checkpoint(meta)
        if save is None and (warning := self._meta_use().warning_after_saving(self.backing.directory.path)):
            logger.warning("%s", warning)

    def _checkpoint(self, meta: bytes | None) -> None:
        self.backing.take_placements()
        self.backing.checkpoint(self.contents.snapshot(), meta, False).result()

    def _replace_if_purged(self) -> None:
        """Only the store's newest checkpoint: writing an older one again would roll the run back."""
        ours, newest = self.backing.saved.checkpoint, self.backing.directory.newest
        with suppress(FolderLostError):  # Closing logs that.
            if ours and newest and ours.number == newest.number and self.backing.lacks_files():
                self._checkpoint(self.backing.saved.meta)

    def reason_not_to_save(self, stopped: bool) -> str | None:
        return self._meta_use().reason_not_to_save(stopped)

    def _meta_use(self) -> MetaUse:
        now = _Moment(self.contents.table.version, self.contents.random_state)
        read = self.meta_read or now
        wrote, sampled = read.version != now.version, read.random != now.random
        return MetaUse(self.backing.saved.meta is not None, wrote, sampled, self._tracking)

    def report_loss(self, reason: str) -> None:
        """Says nothing if there is no loss, or it was asked for, or it has been said."""
        table = self.contents.table
        if self.save_on_close is False or not self._has_changed() or self._reported_version == table.version:
            return
        self._reported_version = table.version
        added = self.contents.rows_added() - self.backing.saved.added
        logger.warning(
            "closing %s without the changes since its last checkpoint (%d new rows): %s",
            self.backing.directory.path, added, reason,
        )  # fmt: skip

    def _has_changed(self) -> bool:
        return self.backing.saved.version != self.contents.table.version

    def _has_drawn(self) -> bool:
        latest = self.backing.saved.checkpoint
        if latest is None:
            return False
        # Of those that a buffer is at, only the one that it opened can have been retired.
        manifest = self.backing.directory.manifest_of(latest.number)
        return (manifest.state.random if manifest else self._random_on_opening) != self.contents.random_state
