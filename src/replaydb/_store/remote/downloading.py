"""Copies a remote store's files to a directory. They go as they are, so that opening judges any damage."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from replaydb._store.disk import files
from replaydb._store.disk.layout import (
    CHECKPOINTS,
    IDENTITY,
    MARKER_NAME,
    SEGMENTS,
    manifest_name,
    marker_name,
)
from replaydb._store.disk.scratch import Scratch
from replaydb._store.format import segment
from replaydb._store.format.segment import Segment
from replaydb._store.remote.location import MissingError
from replaydb._store.remote.remote_store import Listing, RemoteStore, segment_key
from replaydb.errors import CorruptionError, RemoteError

_ATTEMPTS = 20

Choice = Callable[[Listing], Iterable[str]]


def files_of(listing: Listing, numbers: Iterable[int]) -> set[str]:
    return listing.needed.files_of({*numbers})


def fetch_segments(store: RemoteStore, listing: Listing, path: Path, choose: Choice) -> Listing:
    """Follows a live writer until all that is chosen has arrived, and returns the listing by then."""
    files.make_directory(path / SEGMENTS)
    for _ in range(_ATTEMPTS):
        absent = {name for name in choose(listing) if not is_whole(_segment_path(path, name))}
        with suppress(MissingError):
            _download(store, {name: listing.sizes[name] for name in absent & listing.sizes.keys()}, path)
        absent = {name for name in absent if files.size_of(_segment_path(path, name)) is None}
        if absent:
            before, listing = listing, store.listing()
        # What an unchanged store lacks is damage, and not a checkpoint that was retired meanwhile.
        if not absent or (listing.manifests == before.manifests and not absent & listing.sizes.keys()):
            files.sync(path / SEGMENTS)
            return listing
    raise RemoteError(f"the writer of {store.shown} removes checkpoints faster than they can be downloaded")


def _download(store: RemoteStore, sizes: dict[str, int], path: Path) -> None:
    store.remote.for_each(
        sizes, lambda name: store.remote.download(segment_key(name), sizes[name], _segment_path(path, name))
    )


def _segment_path(path: Path, name: str) -> Path:
    return path / SEGMENTS / (name + segment.SUFFIX)


def is_whole(path: Path) -> bool:
    try:
        Segment.read(path)
    except CorruptionError:
        return False
    return True


def place_manifests(listing: Listing, path: Path, numbers: Collection[int]) -> None:
    """Oldest first, so that an interrupted copy is simply an older one."""
    folder = path / CHECKPOINTS
    files.make_directory(folder)
    for number in sorted(listing.texts.keys() & numbers):
        files.publish(folder / manifest_name(number), listing.texts[number])
    markers = {int(match[1]) for match in map(MARKER_NAME.fullmatch, files.names_in(folder)) if match}
    if (listing.markers or listing.highest) and listing.highest > max(markers, default=-1):
        files.write_at(folder / marker_name(listing.highest), 0, [])
        for number in markers:
            files.remove(folder / marker_name(number))
        files.sync(folder)


def copy_store(store: RemoteStore, listing: Listing, path: Path, choose: Choice) -> Listing:
    """Gives a scratch directory the manifests that the listing has the texts of, and the chosen segments."""
    listing = fetch_segments(store, listing, path, choose)
    for name in files.names_in(path / CHECKPOINTS):
        files.remove(path / CHECKPOINTS / name)
    if listing.identity_text is not None:
        files.publish(path / IDENTITY, listing.identity_text)
    place_manifests(listing, path, listing.texts)
    return listing


def existing(store: RemoteStore) -> Listing:
    listing = store.listing()
    if not listing.exists:
        raise FileNotFoundError(f"there is no replaydb store at {store.shown}")
    return listing


def everything(listing: Listing) -> Iterable[str]:
    """With a damaged manifest, any segment may be of use to `repair`."""
    damaged = listing.highest not in listing.numbers or listing.unreadable
    return {*listing.needed.names, *(listing.sizes if damaged else ())}


@contextmanager
def downloaded(url: str) -> Iterator[Path]:
    """The whole store, in a directory that lasts as long as the `with`."""
    store = RemoteStore(url)
    listing = existing(store)
    with Scratch() as scratch:
        copy_store(store, listing, scratch.path, everything)
        yield scratch.path
