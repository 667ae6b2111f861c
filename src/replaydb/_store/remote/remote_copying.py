"""Opens a remote store through a temporary copy, and saves to one through another."""

import logging
from collections.abc import Iterable
from pathlib import Path

from replaydb._store.contents import Snapshot
from replaydb._store.disk.layout import SEGMENTS
from replaydb._store.disk.scratch import Scratch
from replaydb._store.format.manifest import Manifest
from replaydb._store.local import loading
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.local.copying import Copier, another_store
from replaydb._store.local.directory import Directory
from replaydb._store.local.inventory import Inventory
from replaydb._store.local.loading import Loaded
from replaydb._store.remote import downloading
from replaydb._store.remote.remote_store import Listing, RemoteStore
from replaydb._store.remote.uploading import Upload
from replaydb.errors import CorruptionError, RemoteError, StoreError

logger = logging.getLogger("replaydb")

_STAGES_KEPT = 2


def load(
    store: RemoteStore, path: Path, number: int | None, verify: bool, *, writable: bool
) -> tuple[Directory, Loaded]:
    """A reader downloads one checkpoint, unless that is damaged; a writer all that are kept."""

    def one_checkpoint(listing: Listing) -> Iterable[str]:
        metas = [found.meta for found in listing.manifests.values() if found.meta]
        return downloading.files_of(listing, [number or listing.highest]).union(metas)

    listing = downloading.existing(store)
    try:
        if not writable and listing.highest:
            listing = downloading.copy_store(store, listing, path, one_checkpoint)
            directory = Directory(path, writable=False)
            chosen = directory.highest if number is None else number
            try:
                return directory, loading.load(directory, chosen, verify, "")
            except CorruptionError:
                if number is not None:
                    raise
        downloading.copy_store(store, listing, path, downloading.everything)
        directory = Directory(path, writable=writable)
        try:
            return directory, loading.load(directory, number, verify, path / SEGMENTS if writable else "")
        except BaseException:
            directory.close()
            raise
    except (CorruptionError, StoreError) as error:
        raise type(error)(str(error).replace(str(path), store.shown)) from None


class _Stage:
    """A local copy of a remote store's newest checkpoint, to which the next is added and then uploaded."""

    def __init__(self, url: str) -> None:
        self.store, self.scratch, self.copier = RemoteStore(url), Scratch(), Copier()
        self.holds: Manifest | None = None

    def close(self) -> None:
        self.scratch.close()
        self.store.remote.disconnect()

    def save(self, snapshot: Snapshot, meta: bytes | None, pin: bool, overwrite: bool) -> Checkpoint:
        def reusable(listing: Listing) -> list[str]:
            newest = listing.newest
            return newest.file_names() if newest and newest.state.store == snapshot.state.store else []

        listing = self.store.listing(every_text=False)
        newest = listing.newest
        if listing.highest and not overwrite and (not newest or newest.state.store != snapshot.state.store):
            raise another_store(self.store.shown)
        if self.holds is None or self.holds != newest or self.holds.number != listing.highest:
            self.scratch.close()
            self.scratch = Scratch()
            if listing.highest:
                downloading.copy_store(self.store, listing, self.scratch.path, reusable)
        self.holds = None
        saved = self.copier.save(self.scratch.path, snapshot, meta, pin, overwrite)
        directory = Inventory.of(self.scratch.path)
        written = directory.require(saved.number)
        upload = Upload(self.store, directory, written)
        upload.send(written)
        try:
            upload.tidy()
        except RemoteError as error:
            logger.warning("checkpoint %d is safe, but older files remain: %s", saved.number, error)
        self.holds = written
        return saved


class RemoteCopier:
    """One buffer's copies under URLs. It keeps the latest stages, or each save would begin by downloading."""

    def __init__(self) -> None:
        self._stages: dict[str, _Stage] = {}

    def save(
        self, url: str, snapshot: Snapshot, meta: bytes | None, pin: bool, overwrite: bool
    ) -> Checkpoint:
        self._stages[url] = stage = self._stages.pop(url, None) or _Stage(url)
        for stale in list(self._stages)[:-_STAGES_KEPT]:
            self._stages.pop(stale).close()
        return stage.save(snapshot, meta, pin, overwrite)

    def close(self) -> None:
        while self._stages:
            self._stages.popitem()[1].close()
