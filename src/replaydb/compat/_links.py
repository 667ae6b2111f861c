"""Hard-links a drop-in's checkpoint into another store, with the original's item files that it lists."""

from pathlib import Path

from replaydb._store.local import linking
from replaydb._store.local.checkpoint import Checkpoint
from replaydb.buffer import Buffer, engine_of
from replaydb.compat._stores import KEEP
from replaydb.formats._source import warn

# A folder in a store, and the key under which a checkpoint's meta lists the files there that it needs.
ORIGINALS = "originals"


def link_checkpoint(source: Buffer, path: Path, keep: int | None = KEEP) -> Checkpoint:
    """Makes the checkpoint that `source` loaded or wrote last the newest of the store at `path`."""
    backing = engine_of(source).checkpoints.backing
    assert backing is not None and backing.saved.checkpoint is not None
    origin = backing.directory
    manifest = origin.require(backing.saved.checkpoint.number)
    with linking.store_for(manifest, path) as target:
        _link_originals(origin.path / ORIGINALS, path / ORIGINALS, source.meta.get(ORIGINALS, []))
        linked = linking.publish(origin, manifest, target, keep)
        if (path / ORIGINALS).is_dir() and (metas := linking.kept_metas(target)) is not None:
            linking.keep_only(path / ORIGINALS, {name for meta in metas for name in meta.get(ORIGINALS, [])})
        return linked


def _link_originals(source: Path, target: Path, names: list[str]) -> None:
    if names and (lost := linking.link_named(source, target, names)):
        warn(f"{source} lacks {len(lost)} of its item files, such as {min(lost)}. Fetching one will fail.")
