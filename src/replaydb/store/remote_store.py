"""A store under a URL. It has the files of a local one, so any copying tool can move it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from replaydb.errors import CorruptionError, RemoteError, StoreError
from replaydb.store import files, manifest, segment, urls
from replaydb.store.directory import (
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
from replaydb.store.manifest import Identity, Manifest, NewerFormatError
from replaydb.store.remote import Info, MissingError, Remote, for_each

_LISTING_ATTEMPTS = 20


def manifest_key(number: int) -> str:
    return f"{CHECKPOINTS}/{manifest_name(number)}"


def segment_key(name: str) -> str:
    return f"{SEGMENTS}/{name}{segment.SUFFIX}"


@dataclass
class Listing:
    """What a remote store held at one moment."""

    identity_text: bytes | None = None
    identity: Identity | None = None
    texts: dict[int, bytes] = field(default_factory=dict)  # Of every manifest, damaged or not.
    manifests: dict[int, Manifest] = field(default_factory=dict)
    markers: list[int] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # Of the segments.
    leftovers: list[str] = field(default_factory=list)

    @property
    def highest(self) -> int:
        return max([0, *self.texts, *self.markers])

    @property
    def newest(self) -> Manifest | None:
        return self.manifests[max(self.manifests)] if self.manifests else None

    @property
    def exists(self) -> bool:
        return self.identity_text is not None or self.highest > 0


class RemoteStore:
    """Used by one thread at a time."""

    def __init__(self, location: urls.PathLike) -> None:
        self.remote = Remote(location)
        self.shown = self.remote.shown
        self._texts: dict[str, tuple[Info, bytes]] = {}

    def listing(self, patience: float | None = None) -> Listing:
        for _ in range(_LISTING_ATTEMPTS):
            with suppress(MissingError):  # Its writer has just retired a checkpoint.
                return self._list(patience)
        raise RemoteError(f"the writer of {self.shown} removes checkpoints faster than they can be listed")

    def _list(self, patience: float | None) -> Listing:
        top = self.remote.entries("", patience)
        if "" in top:
            raise StoreError(f"{self.shown} is a file, but a store is a folder: choose another URL")
        # In this order: a segment arrives before the manifest that names it, and leaves after it.
        checkpoints = self.remote.entries(CHECKPOINTS) if top else {}
        infos = {manifest_key(n): checkpoints[manifest_name(n)] for n in _manifest_numbers(checkpoints)}
        texts = self._read(infos | {name: top[name] for name in top.keys() & {IDENTITY}})
        segments = self.remote.entries(SEGMENTS) if top else {}

        found = Listing(texts.get(IDENTITY), markers=numbers_in(checkpoints, MARKER_NAME))
        if found.identity_text is not None:
            try:
                found.identity = manifest.decode(found.identity_text, Identity, f"{self.shown}/{IDENTITY}")
            except NewerFormatError:
                raise
            except CorruptionError:
                pass  # Every manifest repeats what it says.
        for number in _manifest_numbers(checkpoints):
            found.texts[number] = text = texts[manifest_key(number)]
            with suppress(CorruptionError):
                decoded = manifest.decode(text, Manifest, f"{self.shown}/{manifest_key(number)}")
                if decoded.number == number:
                    found.manifests[number] = decoded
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

    def _read(self, infos: dict[str, Info]) -> dict[str, bytes]:
        """Fetches only the files whose entry in the listing has changed."""
        known = {key: held for key, held in self._texts.items() if infos.get(key) == held[0]}
        sizes = {key: info["size"] or 0 for key, info in infos.items() if key not in known}

        def read(key: str) -> None:
            text = self.remote.read(key, sizes[key]) if sizes[key] <= manifest.MAX_BYTES else b""
            known[key] = (infos[key], text)

        for_each(sizes, read)
        self._texts = known
        return {key: text for key, (_, text) in known.items()}


def _manifest_numbers(names: Collection[str]) -> list[int]:
    return [number for number in numbers_in(names, MANIFEST_NAME) if manifest_name(number) in names]
