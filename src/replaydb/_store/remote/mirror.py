"""Keeps a remote store up with a local one, from a thread that nothing local waits for."""

import logging
import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

from replaydb._store.disk import files
from replaydb._store.disk.held import FolderLostError
from replaydb._store.disk.layout import CHECKPOINTS, IDENTITY, SEGMENTS, highest_number, is_store
from replaydb._store.format import manifest
from replaydb._store.format.manifest import Identity, Manifest
from replaydb._store.local import kept
from replaydb._store.local.directory import Directory
from replaydb._store.local.kept import Summary
from replaydb._store.remote import downloading
from replaydb._store.remote.location import MissingError
from replaydb._store.remote.remote_store import Listing, RemoteStore
from replaydb._store.remote.uploading import Upload, conflict, follows, foreign
from replaydb.errors import CorruptionError, RemoteError, ReplayError

logger = logging.getLogger("replaydb")

OPENING_PATIENCE_SECONDS = 5.0
"""How long a store that has checkpoints of its own waits to hear whether the mirror has newer ones."""
RETRY_SECONDS = (2.0, 60.0)
"""The first and the longest pause before a mirror that failed is tried again."""


def open_mirrored(path: Path, identity: Identity, store: RemoteStore) -> Directory:
    """Opens or creates the local store for writing, with any newer checkpoints that the mirror has."""
    check_apart(path, store.remote.folder)
    has_checkpoints = holds_checkpoints(path)
    try:
        listing = store.listing(OPENING_PATIENCE_SECONDS if has_checkpoints else None)
    except RemoteError as error:
        if not has_checkpoints:
            raise cannot_start(path, error) from None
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


def check_apart(path: Path, folder: Path | None) -> None:
    if folder and (files.is_within(folder, path) or files.is_within(path, folder)):
        raise ValueError(f"the mirror {folder} and the store {path} overlap: choose separate directories")


def holds_checkpoints(path: Path) -> bool:
    if not is_store(path):
        return False
    segments = files.names_in(path / SEGMENTS)
    return highest_number(files.names_in(path / CHECKPOINTS), segments) > 0


def cannot_start(path: Path, error: RemoteError) -> RemoteError:
    return RemoteError(
        f"{error}. {path} has no checkpoint, and starting empty could set aside a run that the mirror holds: "
        "check the URL and try again, or leave out mirror="
    )


def _claim(directory: Directory, store: RemoteStore, identity: Identity) -> None:
    """A mistyped bucket lists as empty. Only writing tells it from a new folder."""
    try:
        store.remote.write(IDENTITY, manifest.encode(identity))
    except MissingError as error:
        raise cannot_start(directory.path, error) from None
    except RemoteError as error:
        warnings.warn(f"{error}. Checkpoints stay local until that works", RuntimeWarning, stacklevel=5)


def _catch_up(directory: Directory, store: RemoteStore, listing: Listing) -> None:
    ours, theirs = directory.newest, listing.newest
    if ours and theirs and not follows(ours, theirs) and not follows(theirs, ours):
        raise conflict(store, ours, theirs)
    if not (ours and theirs) and directory.highest:  # One side has no manifest left to tell by.
        our_id = ours.state.store if ours else directory.identity and directory.identity.store
        if our_id != (theirs.state.store if theirs else listing.identity and listing.identity.store):
            raise foreign(store)
        if ours:
            return

    def newer(found: Listing) -> set[int]:
        numbers = {n for n in found.numbers if n > (ours.number if ours else 0)}
        return numbers - (directory.damaged.keys() & found.unreadable)

    def wanted(found: Listing) -> set[int]:
        return newer(found) | _lost_checkpoints(directory, found)

    lost_files = {
        name
        for name in directory.needed.names & listing.sizes.keys()
        if (files.size_of(directory.segment_path(name)) or 0) < listing.sizes[name]
    }
    if wanted(listing) or lost_files or not directory.highest:
        try:
            listing = downloading.fetch_segments(
                store,
                listing,
                directory.root,
                lambda found: downloading.files_of(found, wanted(found)) | lost_files,
            )
        except RemoteError as error:
            if not ours or newer(listing):
                raise
            message = f"{error}. Going on from {directory.path}, without the files that it has lost"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        else:
            if not directory.highest and listing.identity:
                files.publish(directory.root / IDENTITY, manifest.encode(listing.identity))
                directory.identity = listing.identity
            downloading.place_manifests(listing, directory.root, wanted(listing))
            directory.scan()
    released = kept.with_numbers(
        listing.newest.released if listing.newest else [],
        (number for number, found in listing.manifests.items() if not found.pinned),
    )
    for found in list(directory.summaries.values()):
        if found.pinned and kept.is_in(released, found.number):
            directory.set_pinned(found.number, False)


def _lost_checkpoints(directory: Directory, listing: Listing) -> set[int]:
    """Those whose manifests only the mirror can read, and that the directory was not meant to give up."""
    return {
        number
        for number in listing.manifests.keys() - directory.summaries.keys()
        if number in directory.damaged
        or (listing.manifests[number].pinned and not kept.is_in(directory.released, number))
    }


class _StoppedError(Exception):
    pass


class Parts(Protocol):
    """What a store's checkpoints name in other stores. It is uploaded before them, and removed after."""

    def send(self, checkpoint: Manifest) -> None: ...
    def tidy(self, listing: Listing, check_wanted: Callable[[], None]) -> None: ...


class Mirror:
    """Each round uploads the checkpoints that the directory has by then, so a slow link skips some."""

    def __init__(
        self, store: RemoteStore, directory: Directory, *, required: bool = False, parts: Parts | None = None
    ) -> None:
        """`required` is for a temporary directory, whose checkpoints last only once they are uploaded."""
        self.store, self._directory, self.required = store, directory, required
        self._parts, self._send_parts = parts, parts.send if parts else None
        self._changed = threading.Condition()
        # Requests are counted. A round serves all that were made before it began.
        self._requested = self._tried = self._served = self._warned_at = 0
        self._running = self._stopped = self._untidy = False
        self._error: Exception | None = None
        self._uploaded = directory.highest if required else 0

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
                message += "with this mirror uploads them"
                if isinstance(self._error, FolderLostError):
                    message = f"the mirror is not up to date, since {self._error.cause}"
                warnings.warn(message, RuntimeWarning, stacklevel=4)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        self.store.remote.disconnect()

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
        self._directory.check_held()

    def _round(self, serving: int) -> None:
        self._check_wanted()
        while summaries := self._directory.intact_summaries():
            with self._directory.holding(summaries[-1].number) as latest:
                if latest is not None:
                    self._visit(latest, summaries[:-1], serving)
                    return
            if summaries == self._directory.intact_summaries():  # Or else it has just been retired.
                raise CorruptionError(f"{self._directory.manifest_path(summaries[-1].number)} cannot be read")

    def _visit(self, latest: Manifest, older: list[Summary], serving: int) -> None:
        with self.store.remote.writing():
            upload = Upload(self.store, self._directory, self._directory.newest or latest, self._check_wanted)
            try:
                try:
                    upload.send(latest, self._send_parts)
                except CorruptionError:
                    self._send_older(upload, older, serving)
                    raise
                self._uploaded = latest.number
                self._send_older(upload, older, serving)
                upload.follow_unpinning()
            finally:
                self._untidy |= upload.changed
            if self._untidy:  # A buffer that has uploaded nothing may be beside the real writer.
                upload.tidy()
                if self._parts is not None:
                    self._parts.tidy(upload.listing, self._check_wanted)
                self._untidy = False

    def _send_older(self, upload: Upload, older: list[Summary], serving: int) -> None:
        for summary in reversed(older):
            outdated = self._requested > serving and not summary.pinned  # A newer one is waiting.
            if outdated or not upload.lacks(summary):
                continue
            try:
                with self._directory.holding(summary.number) as checkpoint:
                    if checkpoint is not None:
                        upload.send(checkpoint, self._send_parts)
            except CorruptionError as error:
                logger.warning("checkpoint %d cannot be mirrored: %s", summary.number, error)
