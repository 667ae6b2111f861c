"""Turns a source in any known format into a buffer or a store."""

import inspect
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from replaydb.buffer import Buffer
from replaydb.errors import StoreError
from replaydb.formats._registry import find_importer
from replaydb.formats._source import Importer, Source
from replaydb.schema import Field
from replaydb.store.urls import local_path, remote_url, shown


def import_from(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str] | None = None,
    *,
    format: str | None = None,
    name: str | None = None,
    fields: Mapping[str, Field] | None = None,
    **options: Any,
) -> Buffer:
    """Reads another program's replay files or dataset into a new buffer, oldest row first.

    The source is never changed. Each file that cannot be used gives a `SkippedFileWarning`.

    Args:
        source: The folder or file to read.
        path: A new or empty directory for the store, which is checkpointed and returned open. It appears
            only if the import succeeds. Without it the buffer is in memory.
        format: One of `replaydb.formats.FORMATS`. By default it is detected.
        name: Picks among several buffers in one folder.
        fields: Declarations that replace the importer's own, such as `Field(compress=True)`.
        options: Passed to the format's reader.
    """
    if remote_url(source):
        raise ValueError(f"Cannot import straight from {shown(source)}. Download it to a folder first.")
    source = Path(source).expanduser()
    if not source.exists():
        raise FileNotFoundError(f"There is nothing to import at {source}.")
    importer = find_importer(source, format)
    if name is not None:
        options["name"] = name
    _check_options(importer, options)
    if path is None:
        with importer.open(source, **options) as opened:
            return build(opened, fields=fields)
    with _staged(path) as staging, importer.open(source, **options) as opened:
        with build(opened, staging, fields=fields) as buffer:
            buffer.checkpoint(dict(opened.meta) if opened.meta else None)
        capacity = buffer.capacity
    return Buffer(capacity, path, verify=False)


def build(source: Source, path: Path | None = None, *, fields: Mapping[str, Field] | None = None) -> Buffer:
    """A buffer that holds all of `source`."""
    buffer = Buffer(
        source.capacity,
        path,
        fields={**source.fields, **(fields or {})},
        partition_capacity=source.partition_capacity,
        save_on_close=None if path is None else False,
    )
    try:
        fill(buffer, source)
        buffer._unsaved_meta = dict(source.meta or {})
    except BaseException:
        buffer.close()
        raise
    return buffer


def fill(buffer: Buffer, source: Source) -> None:
    """Appends the rows of `source`, with a progress bar on a terminal."""
    with tqdm(total=source.rows, desc="Importing", unit=" rows", disable=None, leave=False) as progress:
        for block in source.blocks:
            if block.count:
                buffer._extend_marked(
                    block.rows, stream=block.stream, partition=block.partition, marks=block.marks
                )
                progress.update(block.count)


def _check_options(importer: Importer, options: Mapping[str, Any]) -> None:
    known = list(inspect.signature(importer.open).parameters)[1:]
    for option in options:
        if option not in known:
            hint = f"Its options are: {', '.join(known)}." if known else "Leave it out."
            raise ValueError(f"The format {importer.name!r} has no option {option!r}. {hint}")


@contextmanager
def _staged(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a hidden directory that becomes `path` on success, and is removed otherwise."""
    if remote_url(path):
        raise StoreError(f"Cannot import straight to {shown(path)}. Import to a folder, then call save(url).")
    target = local_path(path)
    if target.exists() and not (target.is_dir() and all(n.startswith(".") for n in os.listdir(target))):
        raise StoreError(f"{path} already exists and is not an empty folder. Import to a new path.")
    # The nearest directory that exists is on the target's file system, so a rename can reach it.
    anchor = next(folder for folder in (target, *target.parents) if folder.exists())
    if not anchor.is_dir():
        raise StoreError(f"{path} cannot be created, because {anchor} is a file. Import to another path.")
    staging = anchor / f".replaydb-import-{uuid.uuid4().hex}"
    try:
        yield staging
        if anchor == target:
            # The folder may be a mount point or someone's working directory, so it stays.
            for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == "replaydb.json"):
                entry.rename(target / entry.name)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(target)
        for folder in (target, *target.parents):
            _sync(folder)
            if folder == anchor:
                break
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
