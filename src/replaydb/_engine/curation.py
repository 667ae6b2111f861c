"""Annotates episodes and removes rows. Callers hold the lock."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaydb._engine.source import Ids, Name
from replaydb._kernels import ROW_BITS
from replaydb._kernels.index.origins import curate, to_episodes, to_places
from replaydb._kernels.refusals import no_row
from replaydb._kernels.table.table import Table
from replaydb._kernels.write import removal
from replaydb._store.contents import Contents


def live_places(table: Table, ids: Ids) -> Ids:
    """Leaves out padding, and rows that have gone. An id that no row has had is a `KeyError`."""
    places = to_places(table, ids, False)
    if len(absent := ids[(places < 0) & (ids != -1)]):
        added = np.array([*(partition.added for partition in table.partitions), 0], np.int64)
        unknown = (absent < 0) | (absent & (1 << ROW_BITS) - 1 >= added.take(absent >> ROW_BITS, mode="clip"))
        if unknown.any():
            raise KeyError(f"no row has ever had id {absent[unknown][0]}")
    return places[places >= 0]


def annotate(contents: Contents, ids: Ids, attrs: Mapping[str, Any]) -> None:
    """Every episode that has one of these rows. The attrs have been checked."""
    table = contents.table
    places = live_places(table, ids)
    if len(ids) and not len(places):
        raise no_row(int(ids[0]))
    if attrs:
        for index in set((places >> ROW_BITS).tolist()):
            curate(table, table.partitions[index])
        set_attrs(contents, dict.fromkeys(to_episodes(table, places).tolist(), attrs))


def end_with_attrs(
    contents: Contents, stream: Name, partition: Name, gap: bool, attrs: Mapping[str, Any]
) -> None:
    """They go to the episode of the stream's last row, unless all of it has gone."""
    found = contents.table.by_name.get(partition)
    if found is None or not found.streams.has_rows(stream):
        raise ValueError(f"stream {stream!r} of partition {partition!r} has no episode to give attrs to")
    curate(contents.table, found)
    key = found.streams.latest_episode(stream)
    by_episode = {found.index << ROW_BITS | key: attrs} if key >= 0 else {}

    def label_and_end() -> None:
        set_attrs(contents, by_episode)
        found.streams.end(stream, gap)

    try:
        label_and_end()
    except BaseException:  # Ctrl-C must not leave one without the other, and both can be repeated.
        label_and_end()
        raise


def set_attrs(contents: Contents, by_episode: Mapping[int, Mapping[str, Any]]) -> None:
    contents.table.version += 1
    contents.journals.attrs.set(by_episode)
    contents.journals.attrs.prune_if_due(contents.table.size)


def remove(contents: Contents, ids: Ids) -> int:
    table, attrs = contents.table, contents.journals.attrs
    count = removal.remove(table, live_places(table, ids))
    if count > table.size // 8:
        attrs.prune()
    return count
