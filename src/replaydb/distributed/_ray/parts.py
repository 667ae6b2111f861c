"""One shard's parts of the commits: opening one, from the mirror if need be, and sending one there.

Ray may put a shard on any node, and one that is cut off may run on for a while. So a node's folder counts
only if it has the very part that a commit names, and a shard only adds files that have names of their own.
"""

import socket
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from replaydb._engine import opening
from replaydb._engine.engine import Engine
from replaydb._engine.options import checked_options
from replaydb._store.disk import files
from replaydb._store.disk.layout import CHECKPOINTS, IDENTITY, is_store, marker_name
from replaydb._store.format import manifest
from replaydb._store.format.manifest import Identity, Manifest
from replaydb._store.local.checkpoint import listed
from replaydb._store.local.directory import Directory
from replaydb._store.local.inventory import Inventory
from replaydb._store.remote import downloading, urls
from replaydb._store.remote.mending import mend
from replaydb._store.remote.remote_store import Listing, RemoteStore
from replaydb._store.remote.uploading import check_arrived, has_better_copy, send_segments
from replaydb.distributed._ray.commits import COMMITS, FIRST_PART, Part, shard_name, shard_path
from replaydb.errors import CorruptionError, RemoteError, StoreError


class Elsewhere(NamedTuple):
    """A mirror, or a copy. A str is a URL."""

    location: Path | str
    store_id: str  # Of its commits. A shard checks by this that it sees what the coordinator sees.

    def of_shard(self, index: int) -> Path | str:
        return urls.below(self.location, shard_name(index))

    def check_seen_by(self, index: int) -> None:
        commits = RemoteStore(urls.below(self.location, COMMITS))
        try:
            identity = commits.listing(every_text=False).identity
        finally:
            commits.remote.disconnect()
        if identity is None or identity.store != self.store_id:
            raise StoreError(
                f"{shard_on_node(index)} cannot see {urls.shown(self.location)}, or finds something else "
                "there: choose a URL or a directory that is the same for all of Ray's nodes"
            )


class Wanted(NamedTuple):
    """What a shard is told to open."""

    part: Part
    highest: int  # Of the numbers that commits have used for this shard, on whichever node.
    run: str
    mirror: Elsewhere | None


def shard_on_node(index: int) -> str:
    return f"shard {index} on {socket.gethostname()}"


def empty_shard(path: Path | None = None) -> Engine:
    return opening.create(checked_options(None, keep=1), path, keep_given=True)


def write_first_part(path: Path) -> None:
    if not (is_store(path) and Inventory.of(path).highest):
        new = empty_shard(path).checkpoints
        try:
            new.write(None, True)
        finally:
            new.close(False)


def open_part(root: Path, index: int, wanted: Wanted, verify: bool) -> Engine:
    """It is a `CorruptionError` if the part is damaged, or is not to be had."""
    path, part = shard_path(root, index), wanted.part
    if wanted.mirror is not None:
        _check_ours(root, index, wanted)
    elif not is_store(root / COMMITS):
        raise StoreError(
            f"shard {index} cannot see {root} from its machine: choose a path on a file system that all of "
            "Ray's nodes share, or pass mirror="
        )
    if part.number == FIRST_PART:
        write_first_part(path)
    try:
        try:
            opened = _load(path, part, verify)
        except (CorruptionError, FileNotFoundError):
            if wanted.mirror is None:
                raise
            opened = _load(path, _bring(path, index, part, wanted.mirror), verify)
    except FileNotFoundError as error:
        raise CorruptionError(f"shard {index} lacks its part of the checkpoint: {error}") from None
    assert opened.checkpoints.backing is not None
    opened.checkpoints.backing.directory.skip_numbers(wanted.highest)
    return opened


def _load(path: Path, part: Part, verify: bool) -> Engine:
    opened = opening.reopen(path, checkpoint=part.number, verify=verify)
    if opened.checkpoints.latest is None or not part.was_written_at(opened.checkpoints.latest.time):
        opened.checkpoints.close(False)
        raise FileNotFoundError(f"checkpoint {part.number} of {path} is another one")
    return opened


def _check_ours(root: Path, index: int, wanted: Wanted) -> None:
    """Or another run's checkpoints, left on this node under the same path, would be taken for old ones."""
    path, run = shard_path(root, index), None
    if not is_store(path) or (local := Inventory.of(path)).highest <= FIRST_PART:
        return
    with suppress(CorruptionError):
        run = listed(local, local.newest).meta.get("run", "") if local.newest else None
    beside = Inventory.of(root / COMMITS).identity if run == "" and is_store(root / COMMITS) else None
    if beside and wanted.mirror and beside.store == wanted.mirror.store_id:
        return  # The first release did not name the run, and kept the shards beside their commits.
    if run not in (None, wanted.run):
        raise StoreError(
            f"{shard_on_node(index)} finds another buffer's store at {path}: choose another path, or remove "
            "that folder from the node"
        )


def _bring(path: Path, index: int, part: Part, mirror: Elsewhere) -> Part:
    """Gives the folder the part, and returns it as it is known there."""
    if part.number == FIRST_PART:
        written = empty_shard().checkpoints.copy_to(path, None, True, True)
        return Part(written.number, written.time)
    store = RemoteStore(mirror.of_shard(index))
    try:
        if is_store(path):
            with closing(Directory(path, writable=True)) as directory:
                if (own := directory.manifest_of(part.number)) and part.was_written_at(own.time):
                    mend(directory, store, own)
                    return part
        mirror.check_seen_by(index)
        _download(path, store, part)
        return part
    except RemoteError as error:
        raise RemoteError(f"{shard_on_node(index)} needs its part from the mirror, and {error}") from None
    finally:
        store.remote.disconnect()


def _download(path: Path, store: RemoteStore, part: Part) -> None:
    listing = store.listing(every_text=False)
    found = store.read_manifest(part.number) if _lists(listing, part) else None
    if found is None:
        raise FileNotFoundError(f"it is neither in {path} on {socket.gethostname()}, nor in {store.shown}")
    with closing(Directory(path, writable=True, create=Identity.of(found))) as directory:
        downloading.fetch_segments(store, listing, directory.root, lambda _: found.file_names())
        files.make_directory(directory.root / CHECKPOINTS)
        files.publish(directory.manifest_path(found.number), manifest.encode(found))


def _lists(listing: Listing, part: Part) -> bool:
    return part.number in listing.manifests and part.was_written_at(listing.manifests[part.number].time)


def mirror_part(
    directory: Directory, store: RemoteStore, part: Part, check_wanted: Callable[[], None]
) -> None:
    """It is a `CorruptionError` if neither the folder nor the mirror has the part."""
    listing = store.listing(every_text=False)
    with directory.holding(part.number) as own:
        if own is not None and part.was_written_at(own.time):
            upload(directory, store, listing, own, check_wanted)
        elif not _lists(listing, part) or listing.needed.files_of({part.number}) - listing.sizes.keys():
            raise CorruptionError(
                "it has lost its part of this checkpoint, with the node that it was on. The next checkpoint "
                "can be uploaded"
            )


def upload(
    directory: Inventory,
    store: RemoteStore,
    listing: Listing,
    part: Manifest,
    check_wanted: Callable[[], None],
) -> None:
    """The files that the store lacks, and then the manifest. It removes nothing."""
    if listing.identity is None:
        store.remote.write(IDENTITY, manifest.encode(Identity.of(part)))
    if not listing.markers:
        store.remote.write(f"{CHECKPOINTS}/{marker_name(0)}", b"")
    there = listing.sizes
    if missing := {n for n in part.file_names() if n not in there or has_better_copy(directory, n, there[n])}:
        sent = send_segments(store.remote, directory, part, missing, check_wanted)
        listing = store.listing(every_text=False)
        check_arrived(store, listing, sent)
    if not _lists(listing, Part(part.number, part.time)):
        check_wanted()
        store.publish(listing, part)
