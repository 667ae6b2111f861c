"""Publishes one store's checkpoint in another by hard links, so that large rows are on disk only once.

A checkpoint's files never change and their names are unique, so two stores can have the same ones.
"""

import filecmp
import shutil
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from replaydb._store.disk import files
from replaydb._store.format.manifest import Identity, Manifest
from replaydb._store.local import checkpoint
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.local.directory import Directory
from replaydb._store.local.inventory import Inventory
from replaydb.errors import CorruptionError


@contextmanager
def store_for(manifest: Manifest, path: Path) -> Iterator[Directory]:
    """The store at `path`, made if need be, locked and ready for `publish`."""
    identity = Identity.of(manifest)
    with closing(Directory(path, writable=True, create=identity)) as target:
        target.prepare(identity)
        yield target


def publish(origin: Inventory, manifest: Manifest, target: Directory, keep: int | None) -> Checkpoint:
    """Makes a checkpoint of `origin` the newest of `target`."""
    for name in manifest.file_names():
        link(origin.segment_path(name), target.segment_path(name))
    manifest = replace(manifest, number=target.highest + 1, pinned=False)
    target.publish(manifest)
    target.retire(keep)
    target.remove_unneeded(())
    return checkpoint.listed(target, manifest)


def kept_metas(store: Inventory) -> list[Any] | None:
    """The meta of every checkpoint. None if one is damaged, since then nothing tells what it needs."""
    if store.damaged:
        return None
    try:
        return [checkpoint.listed(store, manifest).meta for manifest in store.intact()]
    except CorruptionError:
        return None


def link_named(source: Path, target: Path, names: Collection[str]) -> set[str]:
    """Links these files from one folder into another, durably. Returns the names that neither has."""
    files.make_directory(target)
    wanted = set(names).difference(files.names_in(target))
    # A name could be anything, so only those that are in the folder are followed.
    found = wanted.intersection(files.names_in(source))
    for name in found:
        link(source / name, target / name)
    files.sync(target)
    return wanted - found


def keep_only(folder: Path, names: Collection[str]) -> None:
    for name in set(files.names_in(folder)).difference(names):
        files.discard(folder / name)


def link(source: Path, target: Path) -> None:
    """Or copies, where the file system has no links."""
    try:
        is_there = files.link(source, target)
    except FileExistsError:
        # A copy made earlier may have been damaged since, or cut short by a kill.
        is_there = source.samefile(target) or filecmp.cmp(source, target)
    if not is_there:
        temporary = target.with_name("scratch-linked")  # A name that the store's next writer clears away.
        shutil.copy2(source, temporary)
        files.sync(temporary)
        files.rename(temporary, target)
