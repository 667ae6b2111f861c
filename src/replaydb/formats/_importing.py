"""Turns a source in any known format into a buffer or a store."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from replaydb._kernels.write.writer import extend_marked
from replaydb._progress import Bar
from replaydb._roles import FIELD_ROLES
from replaydb._store.disk.scratch import Scratch
from replaydb._store.remote.urls import local_path, remote_url, shown
from replaydb._values import as_flag
from replaydb.buffer import Buffer, engine_of
from replaydb.errors import SchemaError, StoreError
from replaydb.formats._columns import plan_of
from replaydb.formats._files import Sources
from replaydb.formats._opening import Opened, open_source
from replaydb.formats._shapes.cameras import with_images_kept
from replaydb.formats._shapes.common import first_rows, peeked, with_rows_changed
from replaydb.formats._shapes.untangling import digests
from replaydb.formats._source import SKIP_BAD, Block, FormatError, Source
from replaydb.formats._staging import staged_store
from replaydb.formats._summary import ImportSummary, Tally
from replaydb.schema import PRESENCE, Field, checked_declarations, declaration_for, path_of


def import_from(
    source: Sources,
    path: str | os.PathLike[str] | None = None,
    *,
    format: str | None = None,
    name: str | None = None,
    fields: Mapping[str, Field] | None = None,
    roles: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Buffer:
    """Reads another program's dataset or replay files into a new `Buffer`, oldest row first.

    The source is never changed. What was understood is printed to standard error. What looks wrong gives a
    `SourceWarning`, which names the options to try. docs/datasets.md lists the formats, and the options that
    only one of them has.

    Args:
        source: A file, folder, archive or glob, or a list of them. Files are read in natural order.
        path: A new or empty directory for the store, which is checkpointed and returned open. It appears only
            if the import succeeds. Without it the buffer is in memory.
        format: One of `FORMATS`. By default it is detected.
        name: Picks among several buffers in one folder.
        fields: A `Field` by the name that it will have in the buffer. One with a shape or dtype replaces the
            importer's own; any other adds to it.
        roles: Which field means what, as for `Buffer`, by the names in the source.
        quiet: Print no summary.
        **options: Those below. docs/datasets.md#other-shapes has more for files of your own: `episodes`,
            `episode_ends`, `axes`, `num_envs` and `reset_row`.

    Keyword Args:
        standard_names (bool): Renames the fields to `obs`, `next_obs`, `action`, `reward`, `terminated`,
            `truncated` and `done`. Without it they keep the file's names.
        rename (dict): Renames fields or groups, as in `{"r": "reward"}`. A field keeps its role, unless its
            new name has another.
        exclude (list): Leaves out fields, groups or patterns such as `"obs/*_depth"`, by the file's names. A
            flag that is left out ends no episode.
        compress (bool | str): How to keep every image, as for `Field`. By default, frames that were encoded
            stay as they are, and others are compressed losslessly.
        partition (int | str): Puts every row in this partition.
        rows (int): Reads only this many first rows, as of an array that was never filled. With `axes`, it
            counts entries of the first axis. Of several flat files, it reads that many from each.
        skip_bad (bool): Leaves out each episode or file that cannot be read, with a `SkippedFileWarning`.
        max_episode_steps (int): Truncates each episode after this many steps, and sets `timeouts` there.
        add_next (bool): Takes missing next observations from the following rows.

    Raises:
        FormatError: The source is in no known format, or is damaged. The message names the file and the
            cause.
        ImportError: The format needs a library that is missing. The message gives the install command.

    Examples:
        >>> np.savez("demos.npz", observations=np.zeros((6, 3)), timeouts=np.arange(6) % 3 == 2)
        >>> buf = rdb.import_from("demos.npz", standard_names=True, quiet=True)
        >>> list(buf.fields), len(buf.episodes())
        (['obs', 'truncated'], 2)
    """
    quiet = as_flag(quiet, "quiet")
    buffer, summary = imported(source, path, format=format, name=name, fields=fields, roles=roles, **options)
    if not quiet and sys.stderr:
        print(summary, file=sys.stderr)
    return buffer


class CodecWords(NamedTuple):
    """`--compress video` is a codec for every image, unless a field has that name: then it is that field."""

    given: list[tuple[str, Field]]


def imported(
    source: Sources, path: str | os.PathLike[str] | None, **options: Any
) -> tuple[Buffer, ImportSummary]:
    if path is None:
        with _opened(source, Scratch, **options) as opened:
            return _build(opened, None)
    if remote_url(path):
        raise StoreError(f"Cannot import straight to {shown(path)}. Import to a folder, then call save(url).")
    with (
        staged_store(local_path(path)) as staging,
        _opened(source, lambda: Scratch(staging.parent), **options) as opened,
    ):
        buffer, summary = _build(opened, staging)
        with buffer:
            buffer.checkpoint(dict(opened.source.meta) if opened.source.meta else None)
        capacity = buffer.capacity
    return Buffer(capacity, path, verify=False), summary


def preview_import(source: Sources, **options: Any) -> ImportSummary:
    """What `import_from` would make of `source` with these `options`, as an `ImportSummary`.

    It gives the same warnings and errors. The whole source is read, but only a few bytes of each row are
    kept, and no store is written.
    """
    options.pop("quiet", None)
    with _opened(source, Scratch, **options) as opened:
        found, _ = peeked(opened.source)
        first = next(iter(found.blocks), None)
        with _new_buffer(found, None) as model:
            fill(model, first_rows(dataclasses.replace(found, blocks=[first] if first else []), 1024))
            found = dataclasses.replace(
                found, blocks=(b for own in ([first], found.blocks) for b in own if b)
            )
            slim, tally = _slimmed(found, model), Tally()
            with _new_buffer(slim, None) as buffer:
                fill(buffer, slim, tally.see)
                return tally.summary(opened, buffer, model)


@contextmanager
def _opened(
    source: Sources,
    scratch: Callable[[], Scratch],
    *,
    format: str | None = None,
    name: str | None = None,
    fields: Mapping[str, Field] | None = None,
    compress: Any = None,
    **options: Any,
) -> Iterator[Opened]:
    given = checked_declarations(fields)
    with open_source(source, format, options | ({} if name is None else {"name": name}), scratch) as opened:
        found = opened.source
        if isinstance(compress, CodecWords):
            found, first = peeked(found)
            names = {path_of(name)[0] for name in first}
            given |= {word: Field(compress=True) for word, _ in compress.given if word in names}
            compress = next((field for word, field in compress.given[::-1] if word not in names), None)
        found = with_images_kept(found, given, compress)
        yield opened._replace(source=dataclasses.replace(found, fields=_declarations(found.fields, given)))


def _new_buffer(source: Source, path: Path | None) -> Buffer:
    return Buffer(
        source.capacity,
        path,
        fields=source.fields,
        partition_capacity=source.partition_capacity,
        roles=source.roles,
        save_on_close=None if path is None else False,
    )


def _build(opened: Opened, path: Path | None) -> tuple[Buffer, ImportSummary]:
    buffer, tally = _new_buffer(opened.source, path), Tally()
    try:
        fill(buffer, opened.source, tally.see)
        engine_of(buffer).checkpoints.imported_meta = dict(opened.source.meta or {})
        return buffer, tally.summary(opened, buffer, buffer)
    except BaseException:
        buffer.close()
        raise


def _slimmed(source: Source, model: Buffer) -> Source:
    """With the same episodes. Flags stay, observations become checksums, and all else one byte."""
    if not model.fields:
        return source
    plan = plan_of(model)
    names, fields = plan.schema.names, plan.schema.fields
    kept = {names[index] for index in plan.roles.under(*FIELD_ROLES)}
    paired = {
        names[index] for pair in plan.roles.pairs if fields[pair[0]] == fields[pair[1]] for index in pair
    }

    def slim(name: str, values: Any) -> Any:
        if name in kept or name.startswith(PRESENCE):
            return values
        if name not in paired or not (isinstance(values, np.ndarray) and values.size):
            return np.zeros(len(values), np.bool_)
        sums = np.array([own >> 65 for own in digests([values], len(values))], np.int64)
        flat = values.reshape(len(values), -1)
        return np.where(((flat == 0) | (flat != flat)).all(axis=1), 0, sums)

    return dataclasses.replace(
        with_rows_changed(source, lambda rows: {name: slim(name, own) for name, own in rows.items()}),
        fields={name: field for name, field in model.fields.items() if name in kept},
    )


def _declarations(found: Mapping[str, Field], given: Mapping[str, Field]) -> dict[str, Field]:
    declared = {**found, **given}
    for name, own in found.items():
        key, asked = declaration_for(given, tuple(name.split("/")))
        if key is not None and asked.shape is None and asked.dtype is None:
            stacked = own if asked.stack_axis is None and not asked.mutable else asked
            declared[name] = dataclasses.replace(
                asked,
                stack_axis=stacked.stack_axis,
                stack_size=stacked.stack_size,
                shape=own.shape,
                dtype=own.dtype,
                mutable=asked.mutable or own.mutable,
                shared=asked.shared or own.shared,
            )
    return declared


def fill(buffer: Buffer, source: Source, see: Callable[[Block, Any], None] = lambda *_: None) -> None:
    """Appends the rows of `source`, with a progress bar on a terminal. `see` gets each block, and its ids."""
    with Bar(total=source.rows, desc="Importing", unit=" rows", disable=None, leave=False) as progress:
        for block in source.blocks:
            ids = _extend(buffer, block) if block.count else None
            if block.ends_episode:
                buffer.end_episode(block.stream, block.partition)
            see(block, ids)
            progress.update(block.count)


def _extend(buffer: Buffer, block: Block) -> Any:
    try:
        ids = extend_marked(
            buffer, block.rows, stream=block.stream, partition=block.partition, marks=block.marks
        )
    except SchemaError as error:
        if block.origin and ("cannot be decoded" in str(error) or "has frames of shape" in str(error)):
            raise FormatError(f"In {block.origin}, {error}. {SKIP_BAD}") from error
        raise
    for rows, attrs in block.attrs:
        buffer.annotate(ids[rows], **attrs)
    return ids
