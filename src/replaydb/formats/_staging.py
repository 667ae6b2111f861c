"""Output is made under a hidden name, and put in place, durably, only once it is whole."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from replaydb._store.disk import files
from replaydb._store.local.directory import IDENTITY
from replaydb.errors import StoreError


@contextmanager
def staged_beside(target: Path) -> Iterator[Path]:
    """Yields an unused path. What is made there becomes `target` on success, and is removed otherwise."""
    with _hidden(target, near=target.parent) as staging:
        yield staging
        for path in (*staging.rglob("*"), staging):
            files.sync(path)
        _move(staging, target)


@contextmanager
def staged_store(target: Path) -> Iterator[Path]:
    """The same for a store, which makes its own files durable. `target` may be an empty folder."""
    if target.exists() and not (target.is_dir() and all(n.startswith(".") for n in os.listdir(target))):
        raise StoreError(f"{target} already exists and is not an empty folder. Choose a new path.")
    with _hidden(target, near=target) as staging:
        yield staging
        if staging.parent != target:
            _move(staging, target)
            return
        # The folder may be a mount point or someone's working directory, so it stays.
        for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == IDENTITY):
            files.rename(entry, target / entry.name)
        files.sync(target)


@contextmanager
def _hidden(target: Path, near: Path) -> Iterator[Path]:
    # The nearest directory that exists is on the target's file system, so a rename can reach it.
    anchor = next(folder for folder in (near, *near.parents) if folder.exists())
    if not anchor.is_dir():
        raise StoreError(f"{target} cannot be created, because {anchor} is a file. Choose another path.")
    if not os.access(anchor, os.W_OK):
        raise PermissionError(f"{target} cannot be created, because {anchor} is not writable.")
    staging = anchor / f".replaydb-{uuid.uuid4().hex}"
    try:
        yield staging
    finally:
        if staging.is_dir():
            shutil.rmtree(staging, ignore_errors=True)
        else:
            staging.unlink(missing_ok=True)


def _move(staging: Path, target: Path) -> None:
    if not target.parent.is_dir():
        files.make_directory(target.parent)
    files.rename(staging, target)
    if os.access(target.parent, os.R_OK):
        files.sync(target.parent)
