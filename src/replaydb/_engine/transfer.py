"""Copies rows between buffers, with their episodes' boundaries."""

import dataclasses
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from replaydb._engine.engine import Engine
from replaydb._engine.episodes import live_ids, step_words
from replaydb._engine.options import declarations
from replaydb._kernels import BEGINS, CONTINUES, GAP, STEP_BITS
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.table import MAX_PARTITIONS
from replaydb._kernels.write.writer import extend_marked
from replaydb._store.format.fields import declared_records
from replaydb.errors import CapacityError, SchemaError
from replaydb.schema import Field, Schema, declaration_for, is_object, is_ragged, value_bytes

_BATCH_BYTES = 16 << 20
_VARIABLE_BATCH_ROWS = 256


def batch_rows(schema: Schema) -> int:
    """How many rows to move at once."""
    rows = max(_BATCH_BYTES // max(sum(map(value_bytes, schema.fields)), 1), 1)
    return min(
        rows, _VARIABLE_BATCH_ROWS if any(is_object(f) or is_ragged(f) for f in schema.fields) else 65536
    )


def marks_of(partition: Partition, words: NDArray[np.uint32], kept: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The kept rows' marks. One whose stream's previous row is not kept begins an episode, after a gap.

    An episode that has only lost its first rows to eviction stays as it is, step numbers and all.
    """
    streams = words >> STEP_BITS
    order = np.argsort(streams, kind="stable")
    is_oldest, follows = np.ones(len(words), bool), np.zeros(len(words), bool)
    is_oldest[order[1:]] = streams[order[1:]] != streams[order[:-1]]
    follows[order[1:]] = ~is_oldest[order[1:]] & kept[order[:-1]]
    marks = np.where(follows, words & (BEGINS | GAP), BEGINS | GAP).astype(np.int64)
    evicted = np.array(partition.streams.evicted_steps(), np.int64)
    headless = is_oldest & (words & BEGINS == 0) & (streams < len(evicted))
    marks[headless] = evicted[streams[headless]] << STEP_BITS | CONTINUES
    return marks[kept]


def copy_rows(
    source: Engine,
    target: Engine,
    partition: Partition,
    kept: NDArray[np.bool_] | None = None,
    stream_prefix: str | None = None,
    words: NDArray[np.uint32] | None = None,
) -> None:
    """Appends a partition's rows, or those `kept`. Hold the source's lock."""
    words = step_words(partition) if words is None else words
    kept = np.ones(len(words), bool) if kept is None else kept
    ids, marks, streams = (
        live_ids(partition)[kept],
        marks_of(partition, words, kept),
        words[kept] >> STEP_BITS,
    )
    names: Any = {
        index: partition.streams.names[index] if stream_prefix is None else f"{stream_prefix}{index}"
        for index in np.unique(streams).tolist()
    }
    step = batch_rows(source.table.layout.plan.schema) if source.table.layout else 1
    for start in range(0, len(ids), step):
        part = slice(start, start + step)
        extend_marked(
            target,
            source.reader.read_checked(ids[part]),
            stream=[names[index] for index in streams[part].tolist()],
            partition=partition.name,
            priority=source.priorities(ids[part])
            if source.table.prioritized and target.table.prioritized
            else None,
            marks=marks[part],
        )
    for name in names.values():
        target.end_episode(name, partition.name, gap=True)


def fields_to_hold(source: Engine, target: Engine) -> dict[str, Field]:
    """The target's fields. With none yet it takes the source's, but for what it has declared."""
    if target.table.layout is not None or source.table.layout is None:
        return target.fields
    schema, declared = source.table.layout.plan.schema, declarations(target.contents.options)
    fields: dict[str, Field] = schema.by_name()
    for path, name, theirs in zip(schema.paths, schema.names, schema.fields, strict=True):
        declared_as, own = declaration_for(declared, path)
        if declared_as is not None:
            fields[name] = dataclasses.replace(
                own,
                shape=theirs.shape if own.shape is None and not is_object(own) else own.shape,
                dtype=theirs.dtype if own.dtype is None else own.dtype,
            )
    return fields


def adopt_fields(source: Engine, target: Engine) -> None:
    options = target.contents.options
    if target.table.layout is None:
        declared = declared_records(fields_to_hold(source, target))
        target.contents.options = replace(options, declared=options.declared | declared)


def adopt_settings(source: Engine, target: Engine) -> None:
    """The capacities, `keep` and the random state. The samplers already agree."""
    target.contents.configure(source.contents.options, sampler_changed=False)
    target.contents.random_state = source.contents.random_state


def copy_subset(source: Engine, target: Engine, rows: int) -> None:
    """Fills an empty buffer with a random subset, and makes it a copy in every other way."""
    contents = source.contents
    generator = np.random.Generator(contents.drawer.generator.bit_generator.jumped())  # type: ignore[attr-defined]
    kept = np.zeros(len(source), bool)
    kept[generator.choice(len(source), min(rows, len(source)), replace=False, shuffle=False)] = True
    adopt_fields(source, target)
    for partition in source.table.partitions:
        own, kept = kept[: len(partition)], kept[len(partition) :]
        copy_rows(source, target, partition, own)
    adopt_settings(source, target)
    target.contents.store_id = contents.store_id


def merge(target: Engine, source: Engine, into: Any = None) -> None:
    """Hold both locks."""
    if source.table.layout is None or not len(source):
        return
    _check_fits(target, source)
    options = target.contents.options
    adopt_fields(source, target)
    # Streams of their own keep the rows apart from the target's episodes, past and future.
    prefix = f"merged-{target.contents.rows_added()}-"
    try:
        for partition in source.table.partitions:
            copy_rows(source, target, partition, stream_prefix=prefix)
    finally:
        target.contents.options = options


def _check_fits(target: Engine, source: Engine) -> None:
    """Everything that could stop the merge halfway, but for a full disk."""
    ours, theirs = fields_to_hold(source, target), source.fields
    if ours.keys() != theirs.keys():
        raise SchemaError(f"cannot merge rows with fields {list(theirs)} into a buffer with {list(ours)}")
    for name, field in ours.items():
        other, shape, other_shape = theirs[name], field.shape or (), theirs[name].shape or ()
        fits = len(shape) == len(other_shape) and all(
            a in (None, b) for a, b in zip(shape, other_shape, strict=True)
        )
        exact = np.can_cast(other.dtype, field.dtype) and (
            other.dtype.kind not in "iu" or other.dtype.itemsize < 8
        )
        casts = field.dtype == other.dtype or field.dtype.kind == other.dtype.kind == "f" or exact
        if not fits or not casts or is_object(field) != is_object(other):
            raise SchemaError(
                f"cannot merge: field {name!r} is {field} here, but {other} in the other buffer"
            )
    if source.table.prioritized and target.table.prioritized:
        target.table.check_priority(source.table.highest_priority())
    if len(target.table.by_name.keys() | source.partitions.keys()) > MAX_PARTITIONS:
        raise CapacityError(f"a buffer may have at most {MAX_PARTITIONS:,} partitions")
    for log in source.contents.logs().values():
        log.read(log.start, log.end)  # Checks what `verify=False` left unchecked.
    limits = target.partition_capacity
    if isinstance(limits, dict) and sum(limits.values()) == target.contents.options.capacity:
        held, coming = target.partitions, source.partitions
        fills = all(held.get(name, 0) + coming.get(name, 0) >= limit for name, limit in limits.items())
        if fills and (homeless := [name for name in coming if name not in limits]):
            raise CapacityError(
                f"no room for partition {homeless[0]!r}: the partitions named in partition_capacity would "
                "hold every row. Raise the capacity with resize()"
            )
