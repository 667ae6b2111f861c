"""A store under a URL. It has the files of a local one, so any copying tool can move it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from replaydb._store.disk import files
from replaydb._store.disk.layout import (
    CHECKPOINTS,
    IDENTITY,
    LOCK,
    MANIFEST_NAME,
    MARKER_NAME,
    SEGMENT_NAME,
    SEGMENTS,
    STRAY,
    manifest_name,
    numbers_in,
)
from replaydb._store.format import manifest, segment
from replaydb._store.format.manifest import Identity, Manifest, NewerFormatError
from replaydb._store.local.kept import Summary
from replaydb._store.local.needed import NeededFiles
from replaydb._store.remote import urls
from replaydb._store.remote.connections import Info
from replaydb._store.remote.location import MissingError, Remote
from replaydb.errors import CorruptionError, RemoteError, StoreError

_LISTING_ATTEMPTS = 20
_MANIFESTS_AT_ONCE = 64


def manifest_key(number: int) -> str:
    return f"{CHECKPOINTS}/{manifest_name(number)}"


def segment_key(name: str) -> str:
    return f"{SEGMENTS}/{name}{segment.SUFFIX}"


@dataclass
class Listing:
    """What a remote store held at one moment. `needed` moves on with the store's next listing."""

    identity_text: bytes | None
    markers: list[int]
    numbers: set[int]  # Of every manifest, damaged or not.
    texts: dict[int, bytes]
    manifests: dict[int, Summary]  # Of those that could be read.
    needed: NeededFiles
    identity: Identity | None = None
    newest: Manifest | None = None
    sizes: dict[str, int] = field(default_factory=dict)  # Of the segments.
    leftovers: list[str] = field(default_factory=list)

    @property
    def highest(self) -> int:
        return max([0, *self.numbers, *self.markers])

    @property
    def unreadable(self) -> set[int]:
        return self.numbers - self.manifests.keys()

    @property
    def exists(self) -> bool:
        return self.identity_text is not None or self.highest > 0


class _Seen(NamedTuple):
    entry: Info  # Only a size, for a manifest that has been written and not listed since.
    summary: Summary | None  # None for a damaged one.


class RemoteStore:
    """Used by one thread at a time. It reads a file again only when its entry in the listing has changed."""

    def __init__(self, location: urls.PathLike) -> None:
        self.remote = Remote(location)
        self.shown = self.remote.shown
        self.compared: dict[str, int] = {}  # The sizes of segments that an upload need not look at again.
        self._identity: tuple[Info, bytes] | None = None
        self._seen: dict[int, _Seen] = {}
        self._written: set[int] = set()
        self._texts: dict[int, bytes] = {}
        self._needed = NeededFiles()

    def listing(self, patience: float | None = None, *, every_text: bool = True) -> Listing:
        """Without `every_text`, it has only the texts of the newest manifest and of damaged ones."""
        for _ in range(_LISTING_ATTEMPTS):
            with suppress(MissingError):  # Its writer has just retired a checkpoint.
                return self._list(patience, every_text)
        raise RemoteError(f"the writer of {self.shown} removes checkpoints faster than they can be listed")

    def _list(self, patience: float | None, every_text: bool) -> Listing:
        top = self.remote.entries("", patience)
        if "" in top:
            raise StoreError(f"{self.shown} is a file, but a store is a folder: choose another URL")
        # In this order: a segment arrives before the manifest that names it, and leaves after it.
        checkpoints = self.remote.entries(CHECKPOINTS) if top else {}
        newest = self._follow({n: checkpoints[manifest_name(n)] for n in _numbers(checkpoints)}, every_text)
        identity_text = self._identity_text(top.get(IDENTITY))
        segments = self.remote.entries(SEGMENTS) if top else {}

        found = Listing(
            identity_text,
            markers=numbers_in(checkpoints, MARKER_NAME),
            numbers=set(self._seen),
            texts=self._texts.copy(),
            manifests={number: seen.summary for number, seen in self._seen.items() if seen.summary},
            needed=self._needed,
            newest=newest,
        )
        if identity_text is not None:
            try:
                found.identity = manifest.decode(identity_text, Identity, f"{self.shown}/{IDENTITY}")
            except NewerFormatError:
                raise
            except CorruptionError:
                pass  # Every manifest repeats what it says.
        found.sizes = {m[1]: segments[m[0]]["size"] or 0 for m in map(SEGMENT_NAME.fullmatch, segments) if m}
        for folder, names in ((CHECKPOINTS, checkpoints), (SEGMENTS, segments)):
            found.leftovers += [f"{folder}/{name}" for name in names if name.endswith(files.TEMPORARY)]

        if found.identity_text is None and not found.markers:
            ours = {CHECKPOINTS, SEGMENTS, LOCK, IDENTITY + files.TEMPORARY}
            others = [*(top.keys() - ours), *checkpoints, *segments]
            if foreign := sorted(name for name in others if not STRAY.fullmatch(name)):
                raise StoreError(
                    f"{self.shown} is not empty and is not a replaydb store (it holds {foreign[0]!r}): "
                    "choose a new or empty folder"
                )
        return found

    def _identity_text(self, entry: Info | None) -> bytes | None:
        if entry is None:
            return None
        if self._identity is None or self._identity[0] != entry:
            self._identity = entry, self._read(IDENTITY, entry)
        return self._identity[1]

    def _read(self, key: str, entry: Info) -> bytes:
        size = entry["size"] or 0
        return self.remote.read(key, size) if size <= manifest.MAX_BYTES else b""

    def _follow(self, entries: dict[int, Info], every_text: bool) -> Manifest | None:
        """Catches up with the manifests listed, and returns the newest that can be read."""
        for number in self._seen.keys() - entries.keys():
            self._forget(number)
        # Of those just written only the newest is read back, since that is where another writer would show.
        for number in self._written - {max(entries, default=0)}:
            if entries[number]["size"] == self._seen[number].entry["size"]:
                self._seen[number] = self._seen[number]._replace(entry=entries[number])
        self._written.clear()
        changed = [
            number
            for number, entry in entries.items()
            if number not in self._seen
            or self._seen[number].entry != entry
            or (every_text and number not in self._texts)
        ]
        for start in range(0, len(changed), _MANIFESTS_AT_ONCE):
            self._take_in({n: entries[n] for n in changed[start : start + _MANIFESTS_AT_ONCE]})
            if not every_text:
                self._drop_texts()
        while (newest := self._newest_number()) and newest not in self._texts:
            self._take_in({newest: entries[newest]})
        if not every_text:
            self._drop_texts()
        return self._decode(newest, self._texts[newest]) if newest else None

    def _newest_number(self) -> int:
        return max((number for number, seen in self._seen.items() if seen.summary), default=0)

    def _drop_texts(self) -> None:
        newest = self._newest_number()
        self._texts = {n: text for n, text in self._texts.items() if n == newest or not self._seen[n].summary}

    def _take_in(self, entries: dict[int, Info]) -> None:
        keys = {manifest_key(number): entry for number, entry in entries.items()}
        sizes = {key: entry["size"] or 0 for key, entry in keys.items()}
        texts = self.remote.for_each(sizes, lambda key: self._read(key, keys[key]))
        for number, entry in entries.items():
            text = texts[manifest_key(number)]
            self._note(number, entry, self._decode(number, text))
            self._texts[number] = text

    def _decode(self, number: int, text: bytes) -> Manifest | None:
        try:
            found = manifest.decode(text, Manifest, f"{self.shown}/{manifest_key(number)}")
        except CorruptionError:
            return None
        return found if found.number == number else None

    def _note(self, number: int, entry: Info, found: Manifest | None) -> None:
        before = self._seen[number].summary if number in self._seen else None
        if found is None:
            self._needed.remove(number)
        elif before is None or before.time != found.time:
            self._needed.add(found)
        self._seen[number] = _Seen(entry, Summary.of(found) if found else None)

    def _forget(self, number: int) -> None:
        del self._seen[number]
        self._written.discard(number)
        self._texts.pop(number, None)
        self._needed.remove(number)

    def read_manifest(self, number: int) -> Manifest | None:
        return self._decode(number, self._read(manifest_key(number), self._seen[number].entry))

    def publish(self, listing: Listing, checkpoint: Manifest) -> None:
        """This and `retire` keep the latest listing true."""
        number = checkpoint.number
        self.remote.write(manifest_key(number), text := manifest.encode(checkpoint))
        self._note(number, {"size": len(text)}, checkpoint)
        self._written.add(number)
        self._texts.pop(number, None)
        listing.numbers.add(number)
        listing.manifests[number] = Summary.of(checkpoint)
        if listing.newest is None or number >= listing.newest.number:
            listing.newest = checkpoint

    def retire(self, listing: Listing, number: int) -> None:
        self.remote.remove(manifest_key(number))
        self._forget(number)
        listing.numbers.remove(number)
        listing.manifests.pop(number, None)


def _numbers(names: Collection[str]) -> list[int]:
    return [number for number in numbers_in(names, MANIFEST_NAME) if manifest_name(number) in names]
