"""Copies rows between buffers, with their episodes' boundaries."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from replaydb._engine.curation import set_attrs
from replaydb._engine.engine import Engine
from replaydb._engine.episodes import step_words
from replaydb._engine.options import declarations
from replaydb._engine.plans.plan import TO_COPY
from replaydb._engine.source import Ids, Name
from replaydb._kernels import BEGINS, CONTINUES, FOLLOWS, GAP, LOSES_NEXT, ROW_BITS, STEP_BITS
from replaydb._kernels.index.origins import to_places
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.table import MAX_PARTITIONS
from replaydb._kernels.write.update import read_priorities
from replaydb._kernels.write.writer import extend_marked
from replaydb._roles import ENDING_ROLES
from replaydb._store.format.fields import declared_records
from replaydb._store.origins import Origins, origins_of
from replaydb._warnings import warn
from replaydb.errors import CapacityError, SchemaError
from replaydb.schema import (
    Field,
    Schema,
    declaration_for,
    has_default,
    is_lossy,
    is_object,
    is_ragged,
    may_be_added,
    value_bytes,
)

_BATCH_BYTES = 16 << 20
_VARIABLE_BATCH_ROWS = 256


def batch_rows(schema: Schema) -> int:
    """How many rows to move at once."""
    rows = max(_BATCH_BYTES // max(sum(map(value_bytes, schema.fields)), 1), 1)
    return min(
        rows, _VARIABLE_BATCH_ROWS if any(is_object(f) or is_ragged(f) for f in schema.fields) else 65536
    )


def marks_of(words: NDArray[np.uint32], origins: Origins, kept: NDArray[np.bool_]) -> NDArray[np.int64]:
    """For each kept row: what a copy must be told, to give it the same episode and step number.

    Where a stream has lost no more than its oldest rows, the marks need no origins in the copy.
    """
    order = np.argsort(words >> STEP_BITS, kind="stable")
    at = np.flatnonzero(kept[order])  # Of the kept rows, stream by stream.
    own, before, after = order[at], order[at - 1], order[(at + 1) % len(order)]
    streams, episodes = words >> STEP_BITS, origins.episodes
    is_first = np.diff(streams[own], prepend=-1) != 0
    follows = ~is_first & kept[before] & (words[own] & GAP == 0)
    goes_on = ~is_first & (episodes[own] == np.roll(episodes[own], 1))
    begins = words[own] & BEGINS != 0
    resumes = origins.steps[own] << STEP_BITS | CONTINUES | np.where(goes_on | is_first, 0, BEGINS)
    loses_next = (at + 1 < len(order)) & (episodes[after] == episodes[own]) & ~kept[after]
    marks = np.empty(len(words), np.int64)
    marks[own] = np.where(follows, np.where(begins, BEGINS, FOLLOWS), np.where(begins, BEGINS | GAP, resumes))
    marks[own] |= LOSES_NEXT * (loses_next | origins.loses_next[own])
    return marks[kept]


def _need_origins(marks: NDArray[np.int64], streams: NDArray[Any]) -> bool:
    resumes = marks & CONTINUES != 0
    resumes[np.unique(streams, return_index=True)[1]] = False
    return bool(resumes.any() or (marks & LOSES_NEXT).any())


def copy_rows(
    source: Engine,
    target: Engine,
    partition: Partition,
    kept: NDArray[np.bool_] | None = None,
    stream_prefix: str | None = None,
    words: NDArray[np.uint32] | None = None,
    into: Name | None = None,
) -> None:
    """Appends a partition's rows, or those at the places `kept`, with their attrs. Hold the source's lock."""
    words = step_words(partition) if words is None else words
    origins, into = origins_of(partition, words), partition.name if into is None else into
    kept = ~origins.is_hole if kept is None else kept & ~origins.is_hole
    if not kept.any():
        return
    base = partition.index << ROW_BITS
    places, streams = base + partition.first + np.flatnonzero(kept), words[kept] >> STEP_BITS
    marks, ids = marks_of(words, origins, kept), np.empty_like(places)
    names: Any = {
        index: partition.streams.names[index] if stream_prefix is None else f"{stream_prefix}{index}"
        for index in np.unique(streams).tolist()
    }
    attrs = _attrs_by_first_row(source, partition, origins.episodes[kept], marks)
    step = batch_rows(source.table.layout.plan.schema) if source.table.layout else 1
    plan = replace(TO_COPY, encoded=_stay_encoded(source.fields, fields_to_hold(source, target)))
    has_priorities, curates = source.table.prioritized and target.table.prioritized, target.table.curates
    target.table.curates |= bool(attrs) or _need_origins(marks, streams)
    try:
        for part in (slice(start, start + step) for start in range(0, len(places), step)):
            ids[part] = extend_marked(
                target,
                source.reader.read_checked(places[part], plan),
                stream=[names[index] for index in streams[part].tolist()],
                partition=into,
                priority=read_priorities(source.table, places[part]) if has_priorities else None,
                marks=marks[part],
            )
    finally:
        target.table.curates = curates
    if attrs:  # An episode's key is the id of its first row.
        set_attrs(target.contents, {int(ids[first]): own for first, own in attrs.items()})
    for name in names.values():
        target.end_episode(name, into, gap=True)


def _stay_encoded(theirs: Mapping[str, Field], ours: Mapping[str, Field]) -> tuple[str, ...]:
    """The lossy fields whose frames the target can take as they are."""
    return tuple(
        name
        for name, field in theirs.items()
        if is_lossy(field)
        and ours[name].compress == field.compress
        and (ours[name].stack_axis is None) == (field.stack_axis is None)
        and ours[name].stack_size in (None, field.stack_size)
    )


def _attrs_by_first_row(
    source: Engine, partition: Partition, keys: Ids, marks: Ids
) -> dict[int, Mapping[str, Any]]:
    """By position among the rows whose episodes have these keys."""
    attrs = source.contents.journals.attrs
    if partition.origins is None or not attrs.names:
        return {}
    # A repair may have to cut an episode, and then each part gets them.
    firsts = np.union1d(np.unique(keys, return_index=True)[1], np.flatnonzero(marks & BEGINS))
    found = zip(firsts.tolist(), attrs.of(partition.index << ROW_BITS | keys[firsts]), strict=True)
    return {first: own for first, own in found if own}


def fields_to_hold(source: Engine, target: Engine) -> dict[str, Field]:
    """The target's fields. With none yet it takes the source's, but for what it has declared."""
    if target.table.layout is not None or source.table.layout is None:
        return target.fields
    schema, declared = source.table.layout.plan.schema, declarations(target.contents.options)
    of_agents = source.table.layout.plan.teams.keyed_fields()
    fields: dict[str, Field] = schema.by_name()
    for path, name, theirs in zip(schema.paths, schema.names, schema.fields, strict=True):
        declared_as, own = declaration_for(declared, path)
        is_apart = declared_as != name and may_be_added(theirs) and name not in of_agents
        if declared_as is not None and name in fields and not (is_apart and not has_default(own)):
            fields[name] = dataclasses.replace(
                own,
                shape=theirs.shape if own.shape is None and not is_object(own) else own.shape,
                dtype=theirs.dtype if own.dtype is None else own.dtype,
            )
    return fields


def adopt_fields(source: Engine, target: Engine) -> None:
    """And their roles, but for those that the target has declared."""
    options = target.contents.options
    if target.table.layout is None and source.table.layout is not None:
        declared = declared_records(fields_to_hold(source, target))
        roles = {**source.table.layout.plan.roles.for_copies(), **(options.roles or {})} or None
        target.contents.options = replace(options, declared=options.declared | declared, roles=roles)


def adopt_settings(source: Engine, target: Engine) -> None:
    """The capacities, `keep` and the random state. The samplers already agree."""
    target.contents.lottery = source.contents.lottery
    target.contents.configure(source.contents.options, sampler_changed=False)
    target.contents.random_state = source.contents.random_state


def random_ids(source: Engine, ids: Ids, rows: int) -> Ids:
    """The buffer's random state decides them, and stays as it is."""
    generator = np.random.Generator(source.contents.drawer.generator.bit_generator.jumped())  # type: ignore[attr-defined]
    return ids[generator.choice(len(ids), min(rows, len(ids)), replace=False, shuffle=False)]


def _masks(source: Engine, ids: Ids) -> list[NDArray[np.bool_]]:
    """For each partition: the places of the live rows among these ids."""
    places, masks = np.sort(to_places(source.table, ids, False)), []
    for partition in source.table.partitions:
        first, span = partition.index << ROW_BITS | partition.first, partition.end - partition.first
        masks.append(np.zeros(span, bool))
        masks[-1][places[slice(*places.searchsorted([first, first + span]))] - first] = True
    return masks


def copy_subset(source: Engine, target: Engine, kept: Ids) -> None:
    """Fills an empty buffer with the live rows among these ids, and makes it a copy in every other way."""
    adopt_fields(source, target)
    for partition, mask in zip(source.table.partitions, _masks(source, kept), strict=True):
        copy_rows(source, target, partition, mask)
    adopt_settings(source, target)
    target.contents.store_id = source.contents.store_id


def merge(target: Engine, source: Engine, into: Name | None = None, among: Ids | None = None) -> None:
    """Every row, or those with the ids `among`. Hold both locks."""
    partitions, masks = source.table.partitions, None if among is None else _masks(source, among)
    counts = map(len, partitions) if masks is None else (int(mask.sum()) for mask in masks)
    coming = {partition.name: count for partition, count in zip(partitions, counts, strict=True) if count}
    if source.table.layout is None or not coming:
        return
    _check_fits(target, source, coming if into is None else {into: sum(coming.values())})
    _warn_of_other_roles(target, source)
    options = target.contents.options
    adopt_fields(source, target)
    # Streams of their own keep the rows apart from the target's episodes, past and future.
    prefix = f"merged-{target.contents.rows_added()}-"
    try:
        for k, partition in enumerate(partitions):
            own = prefix if into is None else f"{prefix}{partition.index}-"
            copy_rows(source, target, partition, masks[k] if masks else None, stream_prefix=own, into=into)
    finally:
        target.contents.options = options


def _warn_of_other_roles(target: Engine, source: Engine) -> None:
    """Rows keep their boundaries, but their returns follow the roles of the buffer that holds them."""
    if target.table.layout is None:
        return
    ours, theirs = target.layouts.roles, source.layouts.roles
    if lost := {r: theirs[r] for r in ("reward", *ENDING_ROLES) if theirs.get(r) not in (None, ours.get(r))}:
        warn(f"the other buffer has roles={lost}, but its rows will be read by this buffer's, {ours}")


def _check_fits(target: Engine, source: Engine, coming: Mapping[Name, int]) -> None:
    """Everything that could stop the merge halfway, but for a full disk."""
    ours, theirs = fields_to_hold(source, target), source.fields
    ours = {name: field for name, field in ours.items() if name in theirs or not has_default(field)}
    if target.table.layout and source.table.layout and target.table.layout.plan.teams.names:
        # Agents may come and go.
        ours_alone = target.table.layout.plan.teams.keyed_fields() - theirs.keys()
        theirs_alone = source.table.layout.plan.teams.keyed_fields() - ours.keys()
        ours = {name: field for name, field in ours.items() if name not in ours_alone}
        theirs = {name: field for name, field in theirs.items() if name not in theirs_alone}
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
    if len(target.table.by_name.keys() | coming.keys()) > MAX_PARTITIONS:
        raise CapacityError(f"a buffer may have at most {MAX_PARTITIONS:,} partitions")
    for log in source.contents.logs().values():
        log.read(log.start, log.end)  # Checks what `verify=False` left unchecked.
    limits = target.partition_capacity
    if isinstance(limits, dict) and sum(limits.values()) == target.contents.options.capacity:
        held = target.partitions
        fills = all(held.get(name, 0) + coming.get(name, 0) >= limit for name, limit in limits.items())
        if fills and (homeless := [name for name in coming if name not in limits]):
            raise CapacityError(
                f"no room for partition {homeless[0]!r}: the partitions named in partition_capacity would "
                "hold every row. Raise the capacity with resize()"
            )
