"""Keeps a remote store up with a local one, from a thread that nothing local waits for."""

import logging
import threading
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from replaydb.errors import CorruptionError, RemoteError, ReplayError, StoreError
from replaydb.store import downloading, files, manifest
from replaydb.store.directory import IDENTITY, Directory, is_store
from replaydb.store.manifest import Identity, Manifest
from replaydb.store.remote import MissingError
from replaydb.store.remote_store import Listing, RemoteStore
from replaydb.store.uploading import Upload, conflict, follows

logger = logging.getLogger("replaydb")

OPENING_PATIENCE_SECONDS = 5.0
"""How long a store that has checkpoints of its own waits to hear whether the mirror has newer ones."""
RETRY_SECONDS = (2.0, 60.0)
"""The first and the longest pause before a mirror that failed is tried again."""


def open_mirrored(path: Path, identity: Identity, store: RemoteStore) -> Directory:
    """Opens or creates the local store for writing, with any newer checkpoints that the mirror has."""
    if (folder := store.remote.folder) and (folder.is_relative_to(path) or path.is_relative_to(folder)):
        raise ValueError(f"the mirror {folder} and the store {path} overlap: choose separate directories")
    has_checkpoints = is_store(path) and Directory(path, writable=False).highest > 0
    try:
        listing = store.listing(OPENING_PATIENCE_SECONDS if has_checkpoints else None)
    except RemoteError as error:
        if not has_checkpoints:
            raise _cannot_start(path, error) from None
        warnings.warn(
            f"{error}. Going on from {path}, without knowing whether its mirror has newer checkpoints",
            RuntimeWarning,
            stacklevel=4,
        )
        return Directory(path, writable=True)
    if listing.sizes and not (has_checkpoints or listing.markers or listing.highest):
        raise CorruptionError(f"{store.shown} has lost its checkpoints: choose another mirror to start anew")
    with ExitStack() as on_failure:
        directory = Directory(path, writable=True, create=identity)
        on_failure.callback(directory.close)
        if listing.highest:
            _catch_up(directory, store, listing)
        elif not directory.highest and not listing.exists:
            _claim(directory, store, directory.identity or identity)
        on_failure.pop_all()
    return directory


def _cannot_start(path: Path, error: RemoteError) -> RemoteError:
    return RemoteError(
        f"{error}. {path} has no checkpoint, and starting empty could set aside a run that the mirror holds: "
        "check the URL and try again, or leave out mirror="
    )


def _claim(directory: Directory, store: RemoteStore, identity: Identity) -> None:
    """A mistyped bucket lists as empty. Only writing tells it from a new folder."""
    try:
        store.remote.write(IDENTITY, manifest.encode(identity))
    except MissingError as error:
        raise _cannot_start(directory.path, error) from None
    except RemoteError as error:
        warnings.warn(f"{error}. Checkpoints stay local until that works", RuntimeWarning, stacklevel=5)


def _catch_up(directory: Directory, store: RemoteStore, listing: Listing) -> None:
    ours, theirs = directory.newest, listing.newest
    if ours and theirs and not follows(ours, theirs) and not follows(theirs, ours):
        raise conflict(store, ours, theirs)
    if not (ours and theirs) and directory.highest:  # One side has no manifest left to tell by.
        our_id = ours.state.store if ours else directory.identity and directory.identity.store
        if our_id != (theirs.state.store if theirs else listing.identity and listing.identity.store):
            raise StoreError(f"{store.shown} holds another buffer's store: choose another mirror or path")
        if ours:
            return

    def wanted(found: Listing) -> set[int]:
        newer = {n for n in found.texts if n > (ours.number if ours else 0)} - directory.damaged.keys()
        return newer | (directory.damaged.keys() & found.manifests.keys())

    if wanted(listing) or not directory.highest:
        listing = downloading.fetch_segments(
            store, listing, directory.path, lambda found: downloading.files_of(found, wanted(found))
        )
        if not directory.highest and listing.identity:
            files.publish(directory.path / IDENTITY, manifest.encode(listing.identity))
            directory.identity = listing.identity
        downloading.place_manifests(listing, directory.path, wanted(listing))
        directory.scan()
    for number, found in listing.manifests.items():
        if not found.pinned and any(kept.number == number and kept.pinned for kept in directory.intact()):
            directory.set_pinned(number, False)


class _StoppedError(Exception):
    pass


class Mirror:
    """Each round uploads the checkpoints that the directory has by then, so a slow link skips some."""

    def __init__(self, store: RemoteStore, directory: Directory, *, required: bool = False) -> None:
        """`required` is for a temporary directory, whose checkpoints last only once they are uploaded."""
        self.store, self._directory, self.required = store, directory, required
        self._changed = threading.Condition()
        # Requests are counted. A round serves all that were made before it began.
        self._requested = self._tried = self._served = self._warned_at = 0
        self._running = self._stopped = self._untidy = False
        self._error: Exception | None = None
        self._uploaded = directory.highest if required else 0
        self._damaged_here = set(directory.damaged)

    def request(self) -> None:
        with self._changed:
            self._requested += 1
            self._changed.notify_all()
            if self._running or self._stopped:
                return
            self._running = True
        try:
            threading.Thread(target=self._serve, name="replaydb-mirror", daemon=True).start()
        except RuntimeError:  # The interpreter is shutting down.
            self._serve(once=True)

    def wait(self, timeout: float | None = None) -> None:
        """Until the mirror has all that was asked for so far, or a fresh try has failed."""
        with self._changed:
            needed = self._requested
            if self._served >= needed:
                return
            if self._error is not None:
                self.request()
            last_try = self._requested
            if not self._changed.wait_for(
                lambda: self._served >= needed or self._tried >= last_try or self._stopped, timeout
            ):
                raise TimeoutError(f"the upload to {self.store.shown} is still going on")
            if self._served < needed:
                kind = type(self._error) if isinstance(self._error, ReplayError) else RemoteError
                raise kind(f"the mirror is not up to date: {self._error or 'the buffer was closed'}")

    def finish(self) -> None:
        """The last upload. Its failure is only a warning, since the local store is whole."""
        if self._warned_at == self._requested:
            return
        try:
            self.wait()
        except ReplayError as error:
            self._warned_at = self._requested
            if not self.required:  # Or else `checkpoint` has raised it.
                message = f"{error}. The checkpoints are safe in {self._directory.path}, and opening it "
                warnings.warn(message + "with this mirror uploads them", RuntimeWarning, stacklevel=4)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def stats(self) -> dict[str, Any]:
        return {
            "mirror_checkpoint": self._uploaded,
            "mirror_uploaded_bytes": self.store.remote.bytes_sent,
            "mirror_error": self._error and str(self._error),
        }

    def _serve(self, once: bool = False) -> None:
        pause = RETRY_SECONDS[0]
        while True:
            serving, error = self._requested, None
            try:
                self._round(serving)
            except Exception as caught:
                error = caught.with_traceback(None)
            with self._changed:
                self._report(error)
                self._tried = serving
                self._served = self._served if error else serving
                self._changed.notify_all()
                if error and not once and not self._stopped and self._requested == serving:
                    self._changed.wait(pause)
                pause = min(2 * pause, RETRY_SECONDS[1]) if error else RETRY_SECONDS[0]
                if once or self._stopped or self._served == self._requested:
                    self._running = False
                    return

    def _report(self, error: Exception | None) -> None:
        if self._stopped:
            return
        if error is not None and type(error) is not type(self._error):
            logger.warning("%s is not being mirrored: %s", self._directory.path, error)
        elif error is None and self._error is not None:
            logger.warning("the mirror %s is up to date again", self.store.shown)
        self._error = error

    def _check_wanted(self) -> None:
        if self._stopped:
            raise _StoppedError

    def _round(self, serving: int) -> None:
        with self._directory.holding_intact() as kept:
            head = self._directory.newest
            if head is None or not kept:
                return
            with self.store.remote.writing():
                upload = Upload(self.store, self._directory, head, self._check_wanted)
                try:
                    self._send(upload, kept, serving)
                finally:
                    self._untidy |= upload.changed
                if self._untidy:  # A buffer that has uploaded nothing may be beside the real writer.
                    upload.tidy()
                    self._untidy = False

    def _send(self, upload: Upload, kept: list[Manifest], serving: int) -> None:
        upload.send(kept[-1])
        self._uploaded = kept[-1].number
        for older in kept[-2::-1]:
            outdated = self._requested > serving and not older.pinned  # A newer one is waiting.
            try:
                if upload.would_keep(older) and not outdated:
                    upload.send(older)
            except CorruptionError as error:
                logger.warning("checkpoint %d cannot be mirrored: %s", older.number, error)
        upload.unpin_all_but(self._damaged_here.union(found.number for found in kept if found.pinned))
