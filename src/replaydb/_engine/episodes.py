"""Episodes as users see them: one by one, or as columns."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb import _attrs
from replaydb._engine.plans.flags import endings_at, may_hide_endings
from replaydb._kernels import ENDS, ROW_BITS, STEP_BITS, TERMINATED
from replaydb._kernels.index.listing import GOES_ON, LOST_ROWS, list_episodes
from replaydb._kernels.index.origins import number_at, to_places
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.table import Table
from replaydb._store.attrs import EpisodeAttrs
from replaydb._values import as_ids
from replaydb.errors import CorruptionError

__all__ = ["Episode"]

_Ints = NDArray[np.int64]
_Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Episode:
    """The live rows of one episode, as `Buffer.episodes` lists it.

    `len(episode)` counts them, and `buf.get(episode.ids)` reads them. An episode ends in one of these ways:

    - **By a flag.** Its last row has a true `terminated`, `truncated` or `done`. `done` counts as a
      termination only if there is no `terminated` field and `truncated` is false. docs/roles.md has other
      spellings, the fields that begin an episode, and the rules for agents.
    - **By a call** of `Buffer.end_episode`.
    - **By a cut.** A row's `obs` is not the `next_obs` of the stream's row before it, so the environment must
      have been reset. That goes for any pair of fields `x` and `next_x` that are not mutable, however
      `next_x` is spelt. Without such a pair a reset cannot be seen, so reopening a store cuts every open
      episode.

    A pair is compared byte for byte, so -0.0 differs from 0.0. If one of the two is float64 and the other
    float32, the float64 value is rounded to float32 first; the same goes for any two float dtypes. A ragged
    pair is compared only if both have the same dtype.

    Boundaries are fixed when a row is added. Updating a mutable flag does not move them.

    Attributes:
        ids: Its rows' ids, in step order.
        partition: The name of its partition.
        stream: The name of its stream.
        finished: Its last row's flags end it. An episode that was cut, or is still going, is not finished.
        terminated: It finished by termination, and not by truncation.
        ended: It has ended in any way: by its flags, by a cut or by `end_episode`.
        complete: It has ended, and has lost no row.
        attrs: What `Buffer.annotate` has stored for it.

    Examples:
        >>> buf = rdb.Buffer(100)
        >>> ids = buf.extend(obs=[0, 1, 7], next_obs=[1, 2, 8])  # 7 does not follow on from 2.
        >>> [(len(episode), episode.ended, episode.finished) for episode in buf.episodes()]
        [(2, True, False), (1, False, False)]
    """

    ids: NDArray[np.int64]
    partition: int | str
    stream: int | str
    finished: bool
    terminated: bool
    ended: bool = False
    complete: bool = False
    attrs: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release's pickles lack the last three."""
        vars(self).update({"ended": state["finished"], "attrs": {}} | state)


class EpisodeColumns(NamedTuple):
    """Episodes by partition, and then by first row. Names are int64 if all are ints, and else objects."""

    ids: _Ints  # Every live row's, episode by episode.
    lengths: _Ints
    partitions: NDArray[Any]
    streams: NDArray[Any]
    finished: _Flags
    terminated: _Flags
    ended: _Flags
    complete: _Flags
    attrs: Sequence[Mapping[str, Any]] | None  # None in a buffer that has none. They must not be changed.
    attr_names: tuple[str, ...] = ()

    def listed(self) -> list[Episode]:
        ends = np.cumsum(self.lengths).tolist()
        ids = map(self.ids.__getitem__, map(slice, [0, *ends], ends))
        columns = [column.tolist() for column in self[2:8]]
        attrs = [] if self.attrs is None else [map(_attrs.own_copy, self.attrs)]
        return list(map(Episode, ids, *columns, *attrs))

    def attr_columns(self) -> dict[str, NDArray[Any]]:
        return _attrs.columns(self.attr_names, self.attrs or ())


def episodes_of(table: Table, partitions: Sequence[Partition], attrs: EpisodeAttrs) -> EpisodeColumns:
    found = [list_episodes(partition) for partition in partitions]
    lengths, _, flags, keys = _joined([own for _, own in found], np.empty((0, 4), np.int64)).T
    names = _names([partition.name for partition in partitions]).repeat([len(own) for _, own in found])
    streams = [
        _stream_names(partition, own[:, 1]) for partition, (_, own) in zip(partitions, found, strict=True)
    ]
    ids = _joined([ids for ids, _ in found], np.empty(0, np.int64))
    finished, terminated = flags & ENDS != 0, flags & TERMINATED != 0
    if table.layout and len(ids) and may_hide_endings(table.layout.plan):
        terminated, truncated = endings_at(table, to_places(table, ids[np.cumsum(lengths) - 1], True))
        finished = terminated | truncated
    return EpisodeColumns(
        ids,
        lengths.copy(),
        names,
        _joined(streams, np.empty(0, np.int64)),
        finished=finished,
        terminated=terminated,
        ended=flags & GOES_ON == 0,
        complete=flags & (GOES_ON | LOST_ROWS) == 0,
        attrs=attrs.of(keys) if attrs.names else None,
        attr_names=attrs.names,
    )


def end_flagged_episodes(table: Table) -> None:
    """Of a store that has just been opened: a last row's flags may only now have their roles."""
    if table.layout is None or not may_hide_endings(table.layout.plan):
        return
    for partition in table.partitions:
        names, places = running_streams(table, partition)
        for name in itertools.compress(names, np.logical_or(*endings_at(table, places)) if names else ()):
            partition.streams.end(name, False)


def running_streams(table: Table, partition: Partition) -> tuple[list[int | str], _Ints]:
    """Those whose episodes go on from a live row, and the places of those rows."""
    names, rows = partition.streams.running(partition.first)
    ids = partition.index << ROW_BITS | np.array([number_at(partition, row) for row in rows], np.int64)
    places = to_places(table, ids, False)
    return list(itertools.compress(names, places >= 0)), places[places >= 0]


def _joined(parts: list[NDArray[Any]], empty: NDArray[Any]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.concatenate([empty, *parts])


def _names(names: Sequence[int | str]) -> NDArray[Any]:
    return np.array(names, np.int64 if set(map(type, names)) <= {int} else object)


def _stream_names(partition: Partition, indexes: _Ints) -> NDArray[Any]:
    return _names(partition.streams.names).take(indexes) if len(indexes) else indexes


def ids_of(rows: Any, id_ends: Callable[[], Iterable[int]], convert: Callable[..., _Ints] = as_ids) -> _Ints:
    """Flat ids, for an `Episode`, for ids of any shape, or for several of either."""
    if isinstance(rows, Episode):
        return convert(rows.ids, id_ends).ravel()
    if (
        isinstance(rows, Iterable)
        and not hasattr(rows, "shape")
        and not isinstance(rows, str | bytes | range)
    ):
        rows = list(rows)
        if any(isinstance(each, Episode | np.ndarray) for each in rows):
            return np.concatenate([ids_of(each, id_ends, convert) for each in rows])
    return convert(rows, id_ends).ravel()


def step_words(partition: Partition) -> NDArray[np.uint32]:
    """For each place, `stream index << STEP_BITS | flags`."""
    views = partition.steps.read(partition.steps.start, partition.steps.end)
    words = np.frombuffer(b"".join(views), "<u4")
    if len(words) and words.max() >> STEP_BITS >= len(partition.streams.names):
        raise CorruptionError("the store is damaged: a row names an unknown stream")
    return words
