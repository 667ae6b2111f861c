"""Turns a source in any known format into a buffer or a store."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from replaydb._kernels.write.writer import extend_marked
from replaydb._store.remote.urls import local_path, remote_url, shown
from replaydb.buffer import Buffer, engine_of
from replaydb.errors import StoreError
from replaydb.formats._opening import open_source
from replaydb.formats._source import Source
from replaydb.formats._staging import staged_store
from replaydb.schema import Field, checked_declarations, declaration_for


def import_from(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str] | None = None,
    *,
    format: str | None = None,
    name: str | None = None,
    fields: Mapping[str, Field] | None = None,
    roles: Mapping[str, Any] | None = None,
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
        fields: Declarations such as `Field(compress=True)`. One with a shape or dtype replaces the
            importer's own; any other adds to it.
        roles: Which field means what, as for `Buffer`, by the names in the source.
        options: Passed to the format's reader.
    """
    given = {**options, "roles": roles} | ({} if name is None else {"name": name})
    if path is None:
        with open_source(source, format, given) as opened:
            return build(opened, fields=fields)
    if remote_url(path):
        raise StoreError(f"Cannot import straight to {shown(path)}. Import to a folder, then call save(url).")
    with staged_store(local_path(path)) as staging, open_source(source, format, given) as opened:
        with build(opened, staging, fields=fields) as buffer:
            buffer.checkpoint(dict(opened.meta) if opened.meta else None)
        capacity = buffer.capacity
    return Buffer(capacity, path, verify=False)


def build(
    source: Source,
    path: Path | None = None,
    *,
    fields: Mapping[str, Field] | None = None,
) -> Buffer:
    """A buffer that holds all of `source`."""
    buffer = Buffer(
        source.capacity,
        path,
        fields=_declarations(source.fields, checked_declarations(fields)),
        partition_capacity=source.partition_capacity,
        roles=source.roles,
        save_on_close=None if path is None else False,
    )
    try:
        fill(buffer, source)
        engine_of(buffer).checkpoints.imported_meta = dict(source.meta or {})
    except BaseException:
        buffer.close()
        raise
    return buffer


def _declarations(found: Mapping[str, Field], given: Mapping[str, Field]) -> dict[str, Field]:
    declared = {**found, **given}
    for name, own in found.items():
        key, asked = declaration_for(given, tuple(name.split("/")))
        if key is not None and asked.shape is None and asked.dtype is None:
            declared[name] = dataclasses.replace(
                asked,
                shape=own.shape,
                dtype=own.dtype,
                mutable=asked.mutable or own.mutable,
                shared=asked.shared or own.shared,
            )
    return declared


def fill(buffer: Buffer, source: Source) -> None:
    """Appends the rows of `source`, with a progress bar on a terminal."""
    with tqdm(total=source.rows, desc="Importing", unit=" rows", disable=None, leave=False) as progress:
        for block in source.blocks:
            if block.count:
                ids = extend_marked(
                    buffer, block.rows, stream=block.stream, partition=block.partition, marks=block.marks
                )
                for rows, attrs in block.attrs:
                    buffer.annotate(ids[rows], **attrs)
                progress.update(block.count)
            if block.ends_episode:
                buffer.end_episode(block.stream, block.partition)
