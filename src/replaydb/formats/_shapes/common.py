"""The options that can be carried out on any reader's blocks."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from replaydb.formats._columns import FLAGS, find_roles, flatten, leaves, nest, renamed
from replaydb.formats._shapes.options import Options, with_names
from replaydb.formats._shapes.renaming import roles_kept
from replaydb.formats._source import Block, Source
from replaydb.formats._steps import renamed_roles, role_names

AT_END = "_at_end"  # Ends the name of a flag's copy that is raised only on last rows.
IN_FILE = "_in_file"  # Ends the name of the flag itself, where that copy takes the standard name.


def peeked(source: Source) -> tuple[Source, dict[str, Any]]:
    """The same source, and the rows of its first block by flat name."""
    blocks = iter(source.blocks)
    first = next((block for block in blocks if block.count), None)
    again = itertools.chain(iter([first] if first else []), blocks)
    return dataclasses.replace(source, blocks=again), flatten(first.rows) if first else {}


def with_rows_changed(source: Source, change: Callable[[dict[str, Any]], Mapping[str, Any]]) -> Source:
    blocks = (dataclasses.replace(own, rows=nest(change(flatten(own.rows)))) for own in source.blocks)
    return dataclasses.replace(source, blocks=blocks)


def with_fields_chosen(source: Source, options: Options) -> Source:
    """Carries out `exclude` and `rename`, for a reader that does not."""
    if not options.exclude and not options.rename:
        return source
    source, first = peeked(source)
    options.check_names(first) if first else None
    roles = {
        role: given
        for role, given in (source.roles or {}).items()
        if not (isinstance(given, str) and options.excludes(given))
    }
    shapes = {
        name: getattr(own, "shape", ())[1:] for name, own in first.items() if not options.excludes(name)
    }
    kept = roles_kept(shapes, {**roles, **options.roles}, options.rename).declared
    return dataclasses.replace(
        with_rows_changed(source, options.chosen),
        fields=options.chosen(source.fields),
        roles=kept | renamed_roles(roles, options.rename),
        named=None,
    )


def with_standard_names(source: Source) -> Source:
    source, first = peeked(source)
    named = find_roles(first, source.roles if first else None) if source.named is None else source.named
    names = {}
    for role in FLAGS:
        flag = named.get(role, "")
        if flag.endswith(AT_END) and flag.removesuffix(AT_END) in first:
            names[flag.removesuffix(AT_END)] = role + IN_FILE
    if "obs" not in named:
        heads = [head for head in source.observations or () if leaves(first, head)]
        for head in heads:
            is_whole = len(heads) == 1 and head not in first
            names |= {head: "obs" if is_whole else f"obs/{head}"}
            names |= {f"next_{head}": f"next_{names[head]}"}
    names |= role_names(named, [renamed(name, names) for name in first])
    return dataclasses.replace(
        with_rows_changed(source, lambda rows: with_names(rows, names)),
        fields=with_names(source.fields, names),
        roles=renamed_roles(source.roles or {}, names),
        named={role: renamed(name, names) for role, name in named.items()},
        observations=source.observations and [renamed(head, names) for head in source.observations],
    )


def in_partition(source: Source, partition: int | str) -> Source:
    """Streams of different partitions stay apart."""
    streams: dict[tuple[Any, Any], Any] = {}
    taken: set[Any] = set()

    def stream_for(key: tuple[Any, Any]) -> Any:
        if key not in streams:
            streams[key] = f"{key[0]}/{key[1]}" if key[1] in taken else key[1]
            taken.add(streams[key])
        return streams[key]

    def moved(block: Block) -> Block:
        given = block.partition, block.stream
        if not any(map(is_by_row, given)):
            return dataclasses.replace(block, partition=partition, stream=stream_for(given))
        return dataclasses.replace(
            block, partition=partition, stream=list(map(stream_for, streams_of(block)))
        )

    return dataclasses.replace(source, blocks=map(moved, source.blocks), partition_capacity=None)


def streams_of(block: Block) -> Iterator[tuple[Any, Any]]:
    """Each row's partition and stream."""
    given = block.partition, block.stream
    each = (np.asarray(own, object).tolist() if is_by_row(own) else [own] * block.count for own in given)
    return zip(*each, strict=True)


def is_by_row(names: Any) -> bool:
    return isinstance(names, list | np.ndarray)


def first_rows(source: Source, limit: int) -> Source:
    def blocks(given: Iterable[Block], left: int) -> Iterator[Block]:
        for block in given:
            if block.count > left:
                yield sliced(block, 0, left)
                return
            left -= block.count
            yield block

    return dataclasses.replace(
        source, blocks=blocks(source.blocks, limit), rows=min(source.rows or limit, limit)
    )


def sliced(block: Block, start: int, stop: int) -> Block:
    def own(values: Any) -> Any:
        if isinstance(values, Mapping):
            return {key: own(inner) for key, inner in values.items()}
        return values[start:stop] if is_by_row(values) else values

    spans = ((range(block.count)[rows], attrs) for rows, attrs in block.attrs)
    attrs = [
        (slice(max(span.start - start, 0), span.stop - start), attrs)
        for span, attrs in spans
        if span.start < stop and span.stop > start
    ]
    partition, stream, marks = map(own, (block.partition, block.stream, block.marks))
    ends = block.ends_episode and stop == block.count
    return Block(own(block.rows), stop - start, partition, stream, marks, attrs, ends, block.origin)
