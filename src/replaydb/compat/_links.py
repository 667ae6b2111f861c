"""Publishes one store's checkpoint in another by hard links, so that large items are on disk only once."""

import errno
import filecmp
import os
import shutil
from pathlib import Path

from msgspec.structs import replace

from replaydb._store.disk import files
from replaydb._store.format.manifest import Identity
from replaydb._store.local import checkpoint
from replaydb._store.local.directory import Directory
from replaydb.buffer import Buffer
from replaydb.compat._stores import KEEP
from replaydb.errors import CorruptionError
from replaydb.formats._source import warn

# A folder in a store, and the key under which a checkpoint's meta lists the files there that it needs.
ORIGINALS = "originals"

_NO_LINKS = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)


def link_checkpoint(source: Buffer, path: Path, keep: int | None = KEEP) -> checkpoint.Checkpoint:
    """Makes the checkpoint that `source` loaded or wrote last the newest of the store at `path`.

    A checkpoint's files never change and their names are unique, so two stores can share them.
    """
    assert source._backing is not None and source._backing.saved.checkpoint is not None
    origin = source._backing.directory
    manifest = origin.require(source._backing.saved.checkpoint.number)
    identity = Identity(manifest.state.store, manifest.state.options)
    target = Directory(path, writable=True, create=identity)
    try:
        target.prepare(identity)
        for name in manifest.file_names():
            link(origin.segment_path(name), target.segment_path(name))
        _link_originals(origin.path / ORIGINALS, path / ORIGINALS, source.meta.get(ORIGINALS, []))
        manifest = replace(manifest, number=target.highest + 1, pinned=False)
        target.publish(manifest)
        target.retire(keep)
        target.remove_unneeded(())
        _remove_unlisted_originals(target)
        return checkpoint.listed(target, manifest)
    finally:
        target.close()


def _link_originals(source: Path, target: Path, names: list[str]) -> None:
    if not names:
        return
    files.make_directory(target)
    wanted = set(names).difference(files.names_in(target))
    # A name in a store's meta could be anything, so only those that are in the folder are followed.
    found = wanted.intersection(files.names_in(source))
    for name in found:
        link(source / name, target / name)
    files.sync(target)
    if lost := wanted - found:
        warn(f"{source} lacks {len(lost)} of its item files, such as {min(lost)}. Fetching one will fail.")


def _remove_unlisted_originals(store: Directory) -> None:
    if store.damaged or not (store.path / ORIGINALS).is_dir():
        return
    try:
        metas = [checkpoint.listed(store, manifest).meta for manifest in store.intact()]
    except CorruptionError:
        return
    keep_only(store.path / ORIGINALS, {name for meta in metas for name in meta.get(ORIGINALS, [])})


def keep_only(folder: Path, names: set[str]) -> None:
    for name in set(files.names_in(folder)) - names:
        files.remove(folder / name)


def link(source: Path, target: Path) -> None:
    """Or copies, where the file system has no links."""
    try:
        os.link(source, target)
    except FileExistsError:
        # A copy made earlier may have been damaged since, or cut short by a kill.
        if not (source.samefile(target) or filecmp.cmp(source, target)):
            _copy(source, target)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        _copy(source, target)


def _copy(source: Path, target: Path) -> None:
    temporary = target.with_name("scratch-linked")  # A name that the store's next writer clears away.
    shutil.copy2(source, temporary)
    files.sync(temporary)
    files.rename(temporary, target)
