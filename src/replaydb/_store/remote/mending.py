"""Replaces a store's damaged files with its mirror's, where opening finds them."""

from contextlib import suppress
from pathlib import Path

from replaydb._store.disk.layout import SEGMENTS
from replaydb._store.format.manifest import Manifest
from replaydb._store.format.segment import Segment
from replaydb._store.local import loading
from replaydb._store.local.directory import Directory
from replaydb._store.local.loading import Loaded
from replaydb._store.remote.mirror import OPENING_PATIENCE_SECONDS
from replaydb._store.remote.remote_store import RemoteStore, segment_key
from replaydb.errors import CorruptionError, RemoteError


def load_or_mend(directory: Directory, store: RemoteStore, number: int | None, verify: bool) -> Loaded | None:
    """The given checkpoint, or the newest. None if it is damaged, once the mirror has mended what it can.

    Going on from an older one instead would let `keep` push out the mirror's copy, the only intact one.
    """
    found = directory.newest if number is None else directory.manifest_of(number)
    if found is None or found.number != (number or directory.highest):
        return None
    with suppress(CorruptionError):
        return loading.load_checkpoint(directory, found, verify, directory.path / SEGMENTS)
    with suppress(RemoteError):
        mend(directory, store, found)
    return None


def mend(directory: Directory, store: RemoteStore, checkpoint: Manifest) -> None:
    sizes = store.listing(OPENING_PATIENCE_SECONDS, every_text=False).sizes
    for name in sizes.keys() & checkpoint.file_names():
        if not _is_intact(path := directory.segment_path(name)):
            store.remote.download(segment_key(name), sizes[name], path)


def _is_intact(path: Path) -> bool:
    try:
        segment = Segment.read(path)
        for piece in segment.pieces:
            segment.verify(piece)
    except CorruptionError:
        return False
    return True
