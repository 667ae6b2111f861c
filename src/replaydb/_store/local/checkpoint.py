"""What a caller learns about a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from replaydb._store.format import objects, parcel
from replaydb._store.format.manifest import Manifest
from replaydb._store.local.inventory import Inventory, NoSuchCheckpointError
from replaydb._store.local.kept import Summary
from replaydb._store.local.loading import read_meta
from replaydb.errors import CorruptionError


@dataclass(frozen=True)
class Checkpoint:
    """One durable state of a buffer, as `Buffer.checkpoint` returns it and `Buffer.checkpoints` lists it.

    Attributes:
        number: Rises with every checkpoint of the store, from 1. `open(path, checkpoint=number)` goes back to
            it.
        rows: How many rows it holds.
        time: When it was written, in Unix seconds.
        pinned: It is kept whatever `keep` says.
    """

    number: int
    rows: int
    time: float
    pinned: bool
    _encoded_meta: bytes | Callable[[], bytes | None] | None = field(default=None, repr=False, compare=False)

    @cached_property
    def meta(self) -> Any:
        """What was passed to `checkpoint`, or `{}`."""
        return parcel.plain_meta(encoded_meta(self))

    @cached_property
    def tracked(self) -> list[str]:
        """The names under which it holds the state of tracked objects."""
        return list(parcel.parts_of(encoded_meta(self)).tracked)


def encoded_meta(checkpoint: Checkpoint) -> bytes | None:
    encoded = checkpoint._encoded_meta
    return encoded() if callable(encoded) else encoded


def with_meta(checkpoint: Checkpoint, encoded: bytes | Callable[[], bytes | None] | None) -> Checkpoint:
    return replace(checkpoint, _encoded_meta=encoded)


def written(manifest: Manifest, meta: bytes | None) -> Checkpoint:
    return Checkpoint(manifest.number, manifest.state.rows, manifest.time, manifest.pinned, meta)


def listed(directory: Inventory, found: Manifest | Summary) -> Checkpoint:
    """Its meta, which may be large, is read on first use."""
    kept = found if isinstance(found, Summary) else Summary.of(found)
    return Checkpoint(
        kept.number, kept.rows, kept.time, kept.pinned, partial(_read_kept_meta, directory, kept)
    )


def _read_kept_meta(directory: Inventory, manifest: Summary) -> bytes | None:
    try:
        return read_meta(directory, manifest)
    except CorruptionError:
        if directory.manifest_path(manifest.number).exists():
            raise
        raise NoSuchCheckpointError(
            f"checkpoint {manifest.number} of {directory.path} is no longer kept"
        ) from None


def encode_meta(meta: Any) -> bytes | None:
    """For plain data. A user's meta goes through a `Tracker`, which keeps what tensors were."""
    return None if parcel.is_no_meta(meta) else objects.encode(meta, "meta")
