"""Copies checkpoints to a remote store: the segments that it lacks, and then the manifest."""

from collections.abc import Callable, Collection

import msgspec

from replaydb.errors import RemoteError, StoreError
from replaydb.store import manifest
from replaydb.store.directory import CHECKPOINTS, IDENTITY, Directory
from replaydb.store.logs import live_ranges
from replaydb.store.manifest import Identity, Manifest
from replaydb.store.remote import for_each
from replaydb.store.remote_store import Listing, RemoteStore, manifest_key, segment_key
from replaydb.store.segment import Segment


def follows(later: Manifest, earlier: Manifest) -> bool:
    """Whether `later` is `earlier`, or was written to a store that had held it."""
    if later.number == earlier.number:
        return later.time == earlier.time and later.history == earlier.history
    return any(dict(later.history).get(writer, 0) >= number for writer, number in earlier.history[-1:])


def conflict(store: RemoteStore, ours: Manifest, theirs: Manifest) -> StoreError:
    if ours.state.store != theirs.state.store:
        problem = "holds another buffer's store"
    else:
        problem = (
            f"has a checkpoint {theirs.number} from another writer, which this buffer's checkpoint "
            f"{ours.number} does not follow from"
        )
    return StoreError(
        f"{store.shown} {problem}, so neither copy was changed. To go on from that one, open it with an "
        "empty path; to go on from this one, give it another URL"
    )


class Upload:
    """One visit to a remote store by the writer of `directory`, whose newest checkpoint is `head`."""

    def __init__(
        self,
        store: RemoteStore,
        directory: Directory,
        head: Manifest,
        check_wanted: Callable[[], None] = lambda: None,
    ) -> None:
        self._store, self._remote, self._directory = store, store.remote, directory
        self._head, self._check_wanted = head, check_wanted
        self.changed = False
        self.listing = self._list()

    def _list(self) -> Listing:
        listing = self._store.listing()
        if listing.newest and not follows(self._head, listing.newest):
            raise conflict(self._store, self._head, listing.newest)
        if listing.highest > self._head.number:
            raise StoreError(
                f"checkpoint {listing.highest} of {self._store.shown} is damaged, and newer than this "
                "buffer's: check it with `replaydb verify`, or use another URL"
            )
        return listing

    def send(self, checkpoint: Manifest) -> None:
        """The caller keeps its files from being removed."""
        self._check_wanted()
        listing, number = self.listing, checkpoint.number
        if listing.identity is None or (
            not listing.highest and listing.identity.store != checkpoint.state.store
        ):
            identity = Identity(checkpoint.state.store, checkpoint.state.options)
            self._remote.write(IDENTITY, manifest.encode(identity))
            listing.identity = identity
        if not listing.markers:
            self._mark(0)
        sizes = {name: self._size(name) for name in checkpoint.file_names()}
        if missing := {name: size for name, size in sizes.items() if listing.sizes.get(name) != size}:
            ranges = live_ranges(checkpoint.state)
            for_each(missing, lambda name: self._send_segment(name, ranges))
            self.listing = listing = self._list()  # That took a while, in which another writer may have come.
            if short := [name for name, size in sizes.items() if listing.sizes.get(name) != size]:
                raise RemoteError(f"{self._store.shown}/{segment_key(short[0])} did not arrive whole")
        theirs = listing.manifests.get(number)
        if theirs is None or (theirs.pinned and not checkpoint.pinned):
            self._publish(checkpoint)
        if number > max(listing.markers, default=0):
            self._mark(number)

    def _mark(self, number: int) -> None:
        self._remote.write(f"{CHECKPOINTS}/latest-{number}", b"")
        self.listing.markers.append(number)

    def would_keep(self, checkpoint: Manifest) -> bool:
        keep = self._head.state.options.keep
        newer = [
            n for n, found in self.listing.manifests.items() if n > checkpoint.number and not found.pinned
        ]
        return checkpoint.pinned or keep is None or len(newer) < keep

    def _size(self, name: str) -> int:
        try:
            return self._directory.segment_path(name).stat().st_size
        except FileNotFoundError:
            return -1  # Reading it says so.

    def _send_segment(self, name: str, ranges: dict[int, tuple[int, int]]) -> None:
        self._check_wanted()
        segment = Segment.read(self._directory.segment_path(name))
        for piece in segment.pieces:  # Or damage here could push out intact checkpoints there.
            segment.verify(piece, ranges.get(piece.log, (0, 0))[0])
        self._remote.upload(segment_key(name), segment.size, segment.path)

    def _publish(self, checkpoint: Manifest) -> None:
        self._check_wanted()
        text = manifest.encode(checkpoint)
        self._remote.write(manifest_key(checkpoint.number), text)
        self.listing.manifests[checkpoint.number], self.listing.texts[checkpoint.number] = checkpoint, text
        self.changed = True

    def unpin_all_but(self, pinned: Collection[int]) -> None:
        for number, theirs in self.listing.manifests.copy().items():
            if theirs.pinned and number not in pinned:
                self._publish(msgspec.structs.replace(theirs, pinned=False))

    def tidy(self) -> None:
        """Removes the checkpoints beyond `keep`, and then the files that no other needs."""
        listing, keep = self.listing, self._head.state.options.keep
        unpinned = sorted(number for number, found in listing.manifests.items() if not found.pinned)
        if keep and len(unpinned) >= keep:
            damaged = listing.texts.keys() - listing.manifests.keys()
            for number in sorted({*unpinned, *damaged}):
                if number < unpinned[-keep]:
                    self._remove(manifest_key(number))
                    del listing.texts[number]
                    listing.manifests.pop(number, None)
        unneeded = listing.leftovers + [f"{CHECKPOINTS}/latest-{n}" for n in listing.markers[:-1]]
        if listing.texts.keys() == listing.manifests.keys():  # A damaged manifest may need any of them.
            needed = {name for found in listing.manifests.values() for name in found.file_names()}
            unneeded += [segment_key(name) for name in listing.sizes.keys() - needed]
        for_each(dict.fromkeys(unneeded, 0), self._remove)

    def _remove(self, key: str) -> None:
        self._check_wanted()
        self._remote.remove(key)
