"""Publishes one store's checkpoint in another by hard links, so that large items are on disk only once."""

import errno
import filecmp
import os
import shutil
from pathlib import Path

from msgspec.structs import replace

from replaydb.buffer import Buffer
from replaydb.store import files
from replaydb.store.directory import Directory
from replaydb.store.manifest import Identity

_NO_LINKS = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS)


def link_checkpoint(source: Buffer, path: Path) -> None:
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
            _link(origin.segment_path(name), target.segment_path(name))
        target.publish(replace(manifest, number=target.highest + 1, pinned=False))
        target.retire(identity.options.keep)
        target.remove_unneeded(())
    finally:
        target.close()


def _link(source: Path, target: Path) -> None:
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
