"""Opens a store: in a directory, which may have a mirror, or at a URL."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from replaydb._store.backing import Backing
from replaydb._store.contents import Contents
from replaydb._store.disk.layout import SEGMENTS, is_store
from replaydb._store.disk.scratch import Scratch
from replaydb._store.format.manifest import Identity
from replaydb._store.local import loading
from replaydb._store.local.directory import Directory
from replaydb._store.local.inventory import Inventory
from replaydb._store.local.loading import Loaded
from replaydb._store.remote import downloading, remote_copying
from replaydb._store.remote.mending import load_or_mend
from replaydb._store.remote.mirror import OPENING_PATIENCE_SECONDS, Mirror, open_mirrored
from replaydb._store.remote.remote_store import Listing, RemoteStore
from replaydb._store.remote.uploading import conflict, follows
from replaydb._store.remote.urls import PathLike, local_path, remote_url
from replaydb.errors import CorruptionError, RemoteError


def open_store(
    location: PathLike,
    number: int | None,
    verify: bool,
    *,
    writable: bool,
    mirror: PathLike | None = None,
    create: Identity | None = None,
    adjust: Callable[[Loaded], None] | None = None,
) -> tuple[Contents, Backing]:
    """`create` is for a store that need not exist. `adjust` may change or refuse what was loaded."""
    uploader, scratch = None, None
    with ExitStack() as on_failure:
        if mirror is None and (url := remote_url(location)):
            remote, scratch = RemoteStore(url), on_failure.enter_context(Scratch())
            directory, loaded = remote_copying.load(remote, scratch.path, number, verify, writable=writable)
            on_failure.callback(directory.close)
            uploader = Mirror(remote, directory, required=True) if writable else None
        elif mirror is None:
            directory = Directory(local_path(location), writable=writable, create=create)
            on_failure.callback(directory.close)
            loaded = loading.load(directory, number, verify, directory.path / SEGMENTS if writable else "")
        else:
            path, remote = local_path(location), RemoteStore(mirror)
            directory = open_mirrored(path, create or _existing_identity(path, remote), remote)
            on_failure.callback(directory.close)
            if number is not None and number not in directory.manifests:
                fetch_checkpoints(directory, remote, remote.listing(), {number})
            loaded = load_or_mend(directory, remote, number, verify) or loading.load(
                directory, number, verify, directory.path / SEGMENTS
            )
            uploader = Mirror(remote, directory)
        if adjust is not None:
            adjust(loaded)
        backing = Backing(directory, loaded, writable=writable, mirror=uploader, scratch=scratch)
        on_failure.pop_all()
    return loaded.contents, backing


def _existing_identity(path: Path, remote: RemoteStore) -> Identity:
    """The store's, or else its mirror's. Asked first, so that nothing is created where neither exists."""
    local = Inventory.of(path) if is_store(path) else None
    found = local if local and (local.identity or local.newest) else remote.listing()
    if found.identity:
        return found.identity
    if found.newest:
        return Identity.of(found.newest)
    if local or found.highest:
        raise CorruptionError(f"neither {path} nor its mirror {remote.shown} has an intact checkpoint")
    raise FileNotFoundError(f"there is no replaydb store at {path}, nor at its mirror {remote.shown}")


def fetch_checkpoints(directory: Directory, remote: RemoteStore, listing: Listing, numbers: set[int]) -> None:
    """Catching up brings only the newer checkpoints, and the mirror may keep older ones too."""
    if numbers & listing.manifests.keys():
        listing = downloading.fetch_segments(
            remote, listing, directory.path, lambda found: downloading.files_of(found, numbers)
        )
        downloading.place_manifests(listing, directory.path, numbers)
        directory.scan()


def copy_to_read(path: Path, mirror: PathLike, number: int | None) -> PathLike:
    """Which of a store and its mirror has the checkpoint, or the newer one. A reader changes neither."""
    local, remote = Inventory.of(path) if is_store(path) else None, RemoteStore(mirror)
    ours = local.newest if local else None
    if local is None or ours is None:
        return path if local and not remote.listing().highest else mirror
    if number in local.manifests:
        return path
    try:
        listing = remote.listing(OPENING_PATIENCE_SECONDS)
    except RemoteError as error:
        if number is not None:
            raise
        message = f"{error}. Reading {path}, without knowing whether its mirror has newer checkpoints"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return path
    theirs = listing.newest
    if theirs is None:
        return path
    if not follows(ours, theirs) and not follows(theirs, ours):
        raise conflict(remote, ours, theirs)
    has_it = theirs.number > ours.number if number is None else number in listing.manifests
    return mirror if has_it else path
