"""Output is made in a scratch folder, and put in place, durably, only once it is whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replaydb._store.disk import files
from replaydb._store.disk.layout import IDENTITY
from replaydb._store.disk.scratch import Scratch
from replaydb.errors import StoreError

_OUTPUT = "output"


@contextmanager
def staged_beside(target: Path) -> Iterator[Path]:
    """Yields an unused path. What is made there becomes `target` on success, and is removed otherwise."""
    with Scratch(_anchor(target, near=target.parent), needs_lock=False) as scratch:
        yield (staging := scratch.path / _OUTPUT)
        for path in (*staging.rglob("*"), staging):
            files.sync(path)
        _move(staging, target)


@contextmanager
def staged_store(target: Path) -> Iterator[Path]:
    """The same for a store, which makes its own files durable. `target` may be an empty folder."""
    if target.exists() and not (target.is_dir() and all(n.startswith(".") for n in os.listdir(target))):
        raise StoreError(f"{target} already exists and is not an empty folder. Choose a new path.")
    anchor = _anchor(target, near=target)
    with Scratch(anchor) as scratch:
        yield (staging := scratch.path / _OUTPUT)
        if anchor != target:
            _move(staging, target)
            return
        # The folder may be a mount point or someone's working directory, so it stays.
        for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == IDENTITY):
            files.rename(entry, target / entry.name)
        files.sync(target)


def _anchor(target: Path, near: Path) -> Path:
    """The nearest directory that exists. It is on the target's file system, so a rename can reach it."""
    anchor = next(folder for folder in (near, *near.parents) if folder.exists())
    if not anchor.is_dir():
        raise StoreError(f"{target} cannot be created, because {anchor} is a file. Choose another path.")
    if not os.access(anchor, os.W_OK):
        raise PermissionError(f"{target} cannot be created, because {anchor} is not writable.")
    return anchor


def _move(staging: Path, target: Path) -> None:
    if not target.parent.is_dir():
        files.make_directory(target.parent)
    files.rename(staging, target)
    if os.access(target.parent, os.R_OK):
        files.sync(target.parent)
