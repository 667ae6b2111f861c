"""Lays an excerpt out as the named arrays of a flat dataset; `_table` reads them back."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._wide_ints import wide_array
from replaydb.formats._columns import flatten
from replaydb.formats._excerpt import Excerpt, check_text, file_names, fixed_shape, unfit
from replaydb.formats._source import warn
from replaydb.formats._table import GAP_COLUMN, METADATA, OWN, PARTITION_COLUMN, PARTITION_NAMES, SHAPES
from replaydb.formats._table_attrs import EPISODE_COLUMN, attr_arrays
from replaydb.schema import is_object, is_ragged


@dataclass(frozen=True)
class Array:
    """An array to write, in blocks along its first axis. One with no axis is a single block."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: Iterable[NDArray[Any]]

    @classmethod
    def of(cls, name: str, value: Any) -> "Array":
        array = wide_array(value)
        return cls(name, array.shape, array.dtype, [array])


def arrays(excerpt: Excerpt, names: Mapping[str, str], *, has_flags: bool = True) -> Iterator[Array]:
    """The fields in `names` under the names given there, and what a reader needs beside them.

    `has_flags`: the file shows which rows end an episode by their flags.
    """
    for field, name in file_names(list(names.items())).items():
        if name.startswith(OWN):
            raise unfit(field, f"names under {OWN!r} are reserved")
        yield from _field_arrays(excerpt, field, name)
    yield from _boundaries(excerpt, has_flags)
    yield from _attrs(excerpt)
    yield from _metadata(excerpt.meta, taken=set(names.values()))


def _field_arrays(excerpt: Excerpt, source: str, name: str) -> Iterator[Array]:
    field, count = excerpt.fields[source], len(excerpt.ids)
    blocks = excerpt.blocks(source)
    if is_object(field):
        texts = (check_text(source, block) for block in excerpt.blocks(source, counted=False))
        dtype = np.dtype(f"U{max(1, *(max(map(len, block)) for block in texts))}")
        yield Array(name, (count,), dtype, (np.array(block, dtype) for block in blocks))
    elif is_ragged(field):
        first_pass = excerpt.blocks(source, counted=False)
        shapes = np.concatenate([np.array([row.shape for row in block], np.int64) for block in first_pass])
        values = (np.concatenate([row.reshape(-1) for row in block]) for block in blocks)
        yield Array(name, (int(shapes.prod(axis=1).sum()),), np.dtype(field.dtype), values)
        yield Array.of(SHAPES + name, shapes)
    else:
        yield Array(name, (count, *fixed_shape(field)), np.dtype(field.dtype), blocks)


def _boundaries(excerpt: Excerpt, has_flags: bool) -> Iterator[Array]:
    episodes = excerpt.episodes
    follows = [
        has_flags and flagged and a.stream == b.stream and (adjoins or a.partition != b.partition)
        for flagged, adjoins, (a, b) in zip(
            excerpt.flagged, excerpt.adjoining(), pairwise(episodes), strict=False
        )
    ]
    if not all(follows):
        gaps = np.zeros(len(excerpt.ids), np.bool_)
        gaps[excerpt.last_rows[:-1] + 1] = np.logical_not(follows)
        yield Array.of(GAP_COLUMN, gaps)
    partitions = list(dict.fromkeys(episode.partition for episode in episodes))
    if partitions != [0]:
        index = {name: code for code, name in enumerate(partitions)}
        codes = np.array([index[episode.partition] for episode in episodes], np.int32)
        yield Array.of(PARTITION_COLUMN, np.repeat(codes, [len(episode) for episode in episodes]))
        yield Array.of(PARTITION_NAMES, json.dumps(partitions))


def _attrs(excerpt: Excerpt) -> Iterator[Array]:
    episodes = excerpt.episodes
    if found := [Array.of(*pair) for pair in attr_arrays([episode.attrs for episode in episodes])]:
        yield Array.of(
            EPISODE_COLUMN, np.repeat(np.arange(len(episodes), dtype=np.int64), list(map(len, episodes)))
        )
        yield from found


def _metadata(meta: Mapping[str, Any], taken: set[str]) -> Iterator[Array]:
    """What an import put under "metadata". The rest of a checkpoint's meta, such as weights, stays behind."""
    metadata = meta.get("metadata")
    for name, value in flatten(metadata if isinstance(metadata, Mapping) else {}, METADATA).items():
        try:
            file_names([(name, name)])
            array = Array.of(name, value)
        except ValueError:
            array = None
        if array is None or array.dtype.kind == "O" or name in taken:
            warn(f"{name!r} of the checkpoint's meta was left out: the file cannot hold it.")
        else:
            yield array
