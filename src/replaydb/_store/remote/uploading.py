"""Copies checkpoints to a remote store: the segments that it lacks, and then the manifest."""

from collections.abc import Callable

from msgspec.structs import replace

from replaydb._store.disk import files
from replaydb._store.disk.layout import CHECKPOINTS, IDENTITY, marker_name
from replaydb._store.format import manifest
from replaydb._store.format.logs import needed_spans
from replaydb._store.format.manifest import Identity, Manifest
from replaydb._store.format.segment import Segment
from replaydb._store.local import kept
from replaydb._store.local.inventory import Inventory
from replaydb._store.local.kept import Summary
from replaydb._store.remote.downloading import is_whole
from replaydb._store.remote.location import Remote
from replaydb._store.remote.remote_store import Listing, RemoteStore, segment_key
from replaydb.errors import RemoteError, StoreError


def follows(later: Manifest, earlier: Manifest) -> bool:
    """Whether `later` is `earlier`, or was written to a store that had held it."""
    if later.number == earlier.number:
        return later.time == earlier.time and later.history == earlier.history
    return any(dict(later.history).get(writer, 0) >= number for writer, number in earlier.history[-1:])


def foreign(store: RemoteStore) -> StoreError:
    return StoreError(f"{store.shown} holds another buffer's store: choose another mirror or path")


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


def send_segments(
    remote: Remote,
    directory: Inventory,
    checkpoint: Manifest,
    names: set[str],
    check_wanted: Callable[[], None],
) -> dict[str, int]:
    """Uploads these files of a checkpoint, and returns their sizes."""
    spans = needed_spans(checkpoint.state)

    def send(name: str) -> int:
        check_wanted()
        segment = Segment.read(directory.segment_path(name))
        segment.verify_live(spans)  # Or damage here could push out intact checkpoints there.
        remote.upload(segment_key(name), segment.size, segment.path)
        return segment.size

    return remote.for_each({name: files.size_of(directory.segment_path(name)) or 0 for name in names}, send)


def check_arrived(store: RemoteStore, listing: Listing, sent: dict[str, int]) -> None:
    if short := [name for name, size in sent.items() if listing.sizes.get(name) != size]:
        raise RemoteError(f"{store.shown}/{segment_key(short[0])} did not arrive whole")


def has_better_copy(directory: Inventory, name: str, size_there: int) -> bool:
    path = directory.segment_path(name)
    return files.size_of(path) not in (None, size_there) and is_whole(path)


class Upload:
    """One visit to a remote store by the writer of `directory`, whose newest checkpoint is `head`."""

    def __init__(
        self,
        store: RemoteStore,
        directory: Inventory,
        head: Manifest,
        check_wanted: Callable[[], None] = lambda: None,
    ) -> None:
        self._store, self._remote, self._directory = store, store.remote, directory
        self._head, self._check_wanted = head, check_wanted
        self.changed = False
        self._look()

    def _look(self) -> None:
        self.listing = listing = self._store.listing(every_text=False)
        if listing.newest and not follows(self._head, listing.newest):
            raise conflict(self._store, self._head, listing.newest)
        if listing.highest and not listing.newest and listing.identity:
            own = self._directory.identity
            if listing.identity.store not in (self._head.state.store, own and own.store):
                raise foreign(self._store)
        if listing.highest > self._head.number:
            raise StoreError(
                f"checkpoint {listing.highest} of {self._store.shown} is damaged, and newer than this "
                "buffer's: check it with `replaydb verify`, or use another URL"
            )
        compared = self._store.compared
        self._store.compared = self._good = {
            name: size
            for name, size in listing.sizes.items()
            if compared.get(name) == size or not has_better_copy(self._directory, name, size)
        }
        self._incomplete = set(listing.needed.needing(listing.needed.names - self._good.keys()))
        self._is_outdated = False

    def send(self, checkpoint: Manifest, send_first: Callable[[Manifest], None] | None = None) -> None:
        """The caller keeps its files from being removed. `send_first` sends what it names elsewhere."""
        self._check_wanted()
        listing, number = self.listing, checkpoint.number
        if listing.identity is None or (
            not listing.highest and listing.identity.store != checkpoint.state.store
        ):
            identity = Identity.of(checkpoint)
            self._remote.write(IDENTITY, manifest.encode(identity))
            listing.identity = identity
        if not listing.markers:
            self._mark(0)
        if send_first is not None:
            send_first(checkpoint)
        if missing := {*checkpoint.file_names()} - self._good.keys():
            sent = send_segments(self._remote, self._directory, checkpoint, missing, self._check_wanted)
            self._confirm(sent, number)
        self._incomplete.discard(number)
        listing = self.listing
        if number not in listing.manifests or self._tells_of_more_unpinning(checkpoint):
            self._publish(checkpoint)
        if number > max(listing.markers, default=0):
            self._mark(number)

    def _tells_of_more_unpinning(self, checkpoint: Manifest) -> bool:
        theirs = self.listing.newest
        if theirs is None or theirs.number != checkpoint.number:
            return False
        return kept.joined(theirs.released, checkpoint.released) != theirs.released

    def _mark(self, number: int) -> None:
        self._remote.write(f"{CHECKPOINTS}/{marker_name(number)}", b"")
        self.listing.markers.append(number)

    def lacks(self, checkpoint: Summary) -> bool:
        """Whether the remote store would keep this checkpoint, and does not have all of it."""
        there, keep = self.listing.manifests, self._head.state.options.keep
        if checkpoint.number in there and checkpoint.number not in self._incomplete:
            return False
        if checkpoint.pinned or keep is None:
            return True
        newer = [n for n, found in there.items() if n > checkpoint.number and not found.pinned]
        return len({*newer} - self._incomplete) < keep

    def _confirm(self, sent: dict[str, int], number: int) -> None:
        """An upload takes a while, in which another writer may come, so the newest checkpoint looks again.

        Older ones ask only after their own files, or catching up would take a listing for each.
        """
        if number < self.listing.highest:
            there = self._remote.for_each(dict.fromkeys(sent, 0), lambda n: self._remote.size(segment_key(n)))
            if there == sent:
                self._good |= sent
                self._is_outdated = True
                return
        self._look()
        check_arrived(self._store, self.listing, sent)

    def _publish(self, checkpoint: Manifest) -> None:
        self._check_wanted()
        self._store.publish(self.listing, checkpoint)
        self.changed = True

    def follow_unpinning(self) -> None:
        """Only where the store says so. That it lacks a pinned checkpoint may mean that it has lost it."""
        for number in [number for number, found in self.listing.manifests.items() if found.pinned]:
            ours = self._directory.summaries.get(number)
            is_released = kept.is_in(self._directory.released, number) and not (ours and ours.pinned)
            if is_released and (theirs := self._store.read_manifest(number)):
                self._publish(replace(theirs, pinned=False))

    def tidy(self) -> None:
        """Removes the checkpoints beyond `keep`, and then the files that no other needs."""
        if self._is_outdated:
            self._look()
        listing, keep = self.listing, self._head.state.options.keep
        damaged = listing.unreadable | (self._incomplete & listing.numbers)
        for number in kept.surplus(listing.manifests.values(), damaged, keep):
            self._check_wanted()
            self._store.retire(listing, number)
        unneeded = listing.leftovers + [f"{CHECKPOINTS}/{marker_name(n)}" for n in listing.markers[:-1]]
        if not listing.unreadable:  # A damaged manifest may need any of them.
            unneeded += map(segment_key, listing.sizes.keys() - listing.needed.names)
        self._remote.for_each(dict.fromkeys(unneeded, 0), self._remove)

    def _remove(self, key: str) -> None:
        self._check_wanted()
        self._remote.remove(key)
