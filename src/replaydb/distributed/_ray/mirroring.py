"""The coordinator's side of a mirror: a commit goes there once all of its parts have.

Only the coordinator removes anything from the mirror, and only the parts that no commit there names.
"""

import secrets
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replaydb._store.contents import Contents
from replaydb._store.disk import files
from replaydb._store.disk.layout import CHECKPOINTS, IDENTITY, STRAY, marker_name
from replaydb._store.format.manifest import Identity, Manifest
from replaydb._store.local import kept
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.opening import fetch_checkpoints
from replaydb._store.remote import urls
from replaydb._store.remote.location import Remote
from replaydb._store.remote.mending import load_or_mend
from replaydb._store.remote.mirror import (
    OPENING_PATIENCE_SECONDS,
    Mirror,
    cannot_start,
    holds_checkpoints,
    open_mirrored,
)
from replaydb._store.remote.remote_store import Listing, RemoteStore, segment_key
from replaydb._store.remote.uploading import conflict, follows
from replaydb.distributed._ray.commits import (
    COMMITS,
    FIRST_PART,
    SHARD_NAME,
    CommitRecord,
    Commits,
    check_root,
    check_shard_count,
    commit_options,
    read_record,
)
from replaydb.distributed._ray.group import Group
from replaydb.distributed._ray.parts import Elsewhere
from replaydb.errors import CorruptionError, RemoteError, StoreError

LONGEST_POLL_SECONDS = 0.25


class PartsElsewhere:
    """The shards' stores in a mirror or a copy."""

    def __init__(self, place: Elsewhere, shards: int) -> None:
        self._stores = [RemoteStore(place.of_shard(index)) for index in range(shards)]

    def keep_only(self, records: Collection[CommitRecord], check_wanted: Callable[[], None]) -> None:
        """No shard may be adding a part meanwhile."""

        def tidy(shard: str) -> None:
            store = self._stores[int(shard)]
            try:
                _keep_only(store, {record.parts[int(shard)] for record in records}, check_wanted)
            finally:
                store.remote.disconnect()  # Servers limit how many times a user may be logged in.

        self._stores[0].remote.for_each(dict.fromkeys(map(str, range(len(self._stores))), 0), tidy)


def _keep_only(store: RemoteStore, numbers: set[int], check_wanted: Callable[[], None]) -> None:
    def remove(key: str) -> None:
        check_wanted()
        store.remote.remove(key)

    listing = store.listing(every_text=False)
    for number in sorted(listing.numbers - numbers):
        check_wanted()
        store.retire(listing, number)
    unneeded = listing.leftovers + [
        f"{CHECKPOINTS}/{marker_name(n)}" for n in {*listing.markers} - numbers - {0}
    ]
    if numbers <= listing.manifests.keys():  # A damaged or missing manifest may need any of them.
        unneeded += map(segment_key, listing.sizes.keys() - listing.needed.names)
    store.remote.for_each(dict.fromkeys(unneeded, 0), remove)


def survey(location: Path | str, shards: int, patience: float | None = None) -> Listing:
    """Lists the commits there, and refuses a place that holds anything but such a sharded store."""
    top, store = Remote(location), RemoteStore(urls.below(location, COMMITS))
    try:
        names = {name for name in top.entries("", patience) if not STRAY.fullmatch(name)}
        if IDENTITY in names:
            raise StoreError(f"{top.shown} holds a plain Buffer's store, not a sharded one: choose another")
        if "" in names:
            raise StoreError(f"{top.shown} is a file, but a store is a folder: choose another URL")
        listing = store.listing(patience)
    finally:
        top.disconnect()
        store.remote.disconnect()
    if listing.newest or listing.identity:
        identity = Identity.of(listing.newest) if listing.newest else listing.identity
        assert identity is not None
        check_shard_count(identity.options, shards, top.shown)
    elif any(map(SHARD_NAME.fullmatch, names)) and not listing.exists:
        raise CorruptionError(f"{store.shown} is missing, so the shards' checkpoints cannot be matched up")
    elif not listing.exists and (others := sorted(names - {COMMITS})):
        raise StoreError(
            f"{top.shown} is not empty and is not a replaydb store (it holds {others[0]!r}): "
            "choose a new or empty folder"
        )
    return listing


def _catch_up(root: Path, store: RemoteStore, listing: Listing | None, fresh: Identity) -> None:
    """Gives the folder every commit that the mirror has. The parts of its newer ones may have been lost."""
    names = files.names_in(root) if root.is_dir() else []
    has_shards_alone = all(
        SHARD_NAME.fullmatch(name) or STRAY.fullmatch(name) for name in {*names} - {COMMITS}
    )
    if not (names and has_shards_alone and listing and listing.exists):  # As on a node that had only shards.
        check_root(root)
    identity = listing.identity if listing and listing.identity else fresh
    with closing(open_mirrored(root / COMMITS, identity, store)) as directory:
        if listing is not None and (older := listing.manifests.keys() - directory.summaries.keys()):
            released = directory.released
            fetch_checkpoints(directory, store, store.listing(), older)
            for number in older & directory.summaries.keys():
                if directory.summaries[number].pinned and kept.is_in(released, number):
                    directory.set_pinned(number, False)
        if loaded := load_or_mend(directory, store, None, True):
            loaded.contents.close()


class MirroredCommits(Commits):
    def __init__(
        self, root: Path, shards: int, keep: Any, location: Path | str, senders: Group | None
    ) -> None:
        """`senders` upload each commit's parts. Without them, the parts are there before it is made."""
        self._location = urls.below(location, COMMITS)
        store, listing = RemoteStore(self._location), None
        has_commits = (root / COMMITS).is_dir() and holds_checkpoints(root / COMMITS)
        try:
            listing = survey(location, shards, OPENING_PATIENCE_SECONDS if has_commits else None)
        except RemoteError as error:
            if not has_commits:
                raise cannot_start(root, error) if senders else error from None
        options = commit_options(shards, keep)
        _catch_up(root, store, listing, Identity(Contents(options).store_id, options))
        super().__init__(root, shards, keep)
        self.place = Elsewhere(location, self.store_id)
        self._senders, self._parts = senders, PartsElsewhere(self.place, shards)
        self._uploaded: dict[int, CommitRecord] = {}  # The mirror keeps them for longer than the folder may.
        self.mirror = Mirror(store, self._directory, parts=self)

    def commit(self, record: CommitRecord, meta: bytes | None, pin: bool) -> Checkpoint:
        written = super().commit(record, meta, pin)
        self.mirror.request()
        return written

    def unpin(self, number: int) -> None:
        super().unpin(number)
        self.mirror.request()

    def close(self) -> None:
        self.mirror.stop()
        super().close()

    def before(self, record: CommitRecord) -> list[CommitRecord]:
        """The commits that led up to this one, in the folder or the mirror, newest first.

        The empty store comes last, unless the mirror has a commit: then a part that it lacks is damage.
        """
        found = {other.number: other for other in self.needed()}
        store = RemoteStore(self._location)  # The mirror's own is for its thread.
        try:
            listing, newest = store.listing(every_text=False), self._directory.newest
        finally:
            store.remote.disconnect()
        if newest and listing.newest and not follows(newest, listing.newest):
            raise conflict(store, newest, listing.newest)
        for number in listing.manifests.keys() - found.keys():
            with suppress(CorruptionError):
                found[number] = self._record_of(number)
        earlier = [found[number] for number in sorted(found, reverse=True) if record.follows(found[number])]
        empty = replace(record, number=0, parts=[FIRST_PART] * len(record.parts), times=[])
        return earlier if listing.highest else [*earlier, empty]

    def _record_of(self, number: int) -> CommitRecord:
        return self._records.get(number) or self._uploaded.get(number) or read_record(self._location, number)

    # For the mirror's thread.

    def send(self, checkpoint: Manifest) -> None:
        record = self._records[checkpoint.number]
        if self._senders is not None:
            ticket, shards = secrets.token_hex(8), range(len(self._senders))
            arguments = {shard: (ticket, self.place, record.part(shard)) for shard in shards}
            try:
                self._senders.poll("has_uploaded", arguments, LONGEST_POLL_SECONDS)
            except CorruptionError as error:
                raise CorruptionError(f"checkpoint {record.number} cannot be uploaded: {error}") from None
        self._uploaded[record.number] = record

    def tidy(self, listing: Listing, check_wanted: Callable[[], None]) -> None:
        with suppress(
            CorruptionError
        ):  # A damaged commit may name any part, so all stay for as long as it does.
            self._uploaded = {number: self._record_of(number) for number in listing.numbers}
            self._parts.keep_only(self._uploaded.values(), check_wanted)
