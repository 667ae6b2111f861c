"""What a writer sends to a shard in one call, and how the shard takes it in, once and in order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from replaydb._engine.source import Floats, Ids, Name
from replaydb.distributed._names import called_as
from replaydb.distributed._ray.capacity import TRIMS_PER_CAPACITY, Limits
from replaydb.distributed._ray.fields import TIME
from replaydb.distributed._ray.frames import Family, put_families
from replaydb.distributed._ray.rows import taken
from replaydb.errors import CapacityError, SchemaError

_REMEMBERED_WRITERS = 4096
_MOST_UNTRIMMED_BYTES = 64 << 20


class Lane(NamedTuple):
    """One stream of one partition."""

    stream: Name  # As its writer calls it,
    stored: Name  # and as the shard does.
    partition: Name


class Rows(NamedTuple):
    fields: dict[str, Any]  # Without those in `families`.
    families: list[Family]
    lanes: list[Lane]
    lane_of: Ids
    priorities: Floats | None  # NaN stands for the highest.
    times: Ids


class End(NamedTuple):
    """A call of `end_episode`."""

    after: int  # So many of the parcel's rows.
    lane: Lane
    gap: bool
    attrs: dict[str, Any] | None


class Parcel(NamedTuple):
    number: int  # It rises with each of a writer's parcels.
    rows: Rows | None
    ends: list[End]
    highest: float  # The highest priority that the writer has heard of from other shards.


class Receipt(NamedTuple):
    life: str  # Of the shard's process.
    added: int
    highest: float
    has_lost_rows: bool  # The shard has died, and come back without rows of this writer's earlier parcels.
    refusal: Exception | None  # Why some of the parcel was left out.


class ShardFull(Exception):
    """The shard takes no more rows until it has been trimmed."""


class Destination(Protocol):
    def extend(self, writer: str, rows: dict[str, Any], where: dict[str, Any], turns: None) -> Ids: ...
    def end_episode(self, stream: Name, partition: Name, gap: bool, attrs: dict[str, Any] | None) -> None: ...
    def highest_priority(self) -> float: ...


class _Progress:
    def __init__(self, number: int, steps_done: int = 0) -> None:
        self.number, self.steps_done = number, steps_done
        self.refusal: Exception | None = None


class Receiver:
    """A parcel may come again: Ray repeats a call whose reply was lost, and a writer one that failed."""

    def __init__(self, shard: Destination, saved: Mapping[str, Sequence[int]]) -> None:
        self._shard = shard
        self._latest = {writer: _Progress(*progress) for writer, progress in saved.items()}

    def to_save(self) -> dict[str, list[int]]:
        """With the rows: a parcel may be in a checkpoint, and the shard die before its receipt arrives."""
        return {writer: [progress.number, progress.steps_done] for writer, progress in self._latest.items()}

    def take(self, writer: str, parcel: Parcel, check_room: Callable[[], None]) -> Exception | None:
        """Returns why anything was left out. After an error, the same parcel goes on where it stopped."""
        progress = self._latest.pop(writer, None)
        if progress is None or progress.number < parcel.number:
            progress = _Progress(parcel.number)
        self._latest[writer] = progress
        if len(self._latest) > _REMEMBERED_WRITERS:
            del self._latest[next(iter(self._latest))]
        if progress.number > parcel.number:
            return None
        if parcel.rows is not None and not progress.steps_done:
            check_room()
        for step in list(self._steps(writer, parcel))[progress.steps_done :]:
            refusal = step()
            progress.steps_done, progress.refusal = progress.steps_done + 1, progress.refusal or refusal
        return progress.refusal

    def _steps(self, writer: str, parcel: Parcel) -> Iterator[Callable[[], Exception | None]]:
        rows, start = parcel.rows, 0
        if rows is not None:
            put_families(rows.families, rows.fields)
        for end in parcel.ends:
            if rows is not None and start < end.after:
                yield partial(self._extend, writer, rows, slice(start, end.after), parcel.highest)
            yield partial(self._end, end)
            start = end.after
        if rows is not None and start < len(rows.times):
            yield partial(self._extend, writer, rows, slice(start, None), parcel.highest)

    def _extend(self, writer: str, rows: Rows, part: slice, highest: float) -> Exception | None:
        lane_of, priorities = rows.lane_of[part], None
        if rows.priorities is not None:
            priorities = rows.priorities[part]
            if (missing := np.isnan(priorities)).any():
                highest = max(highest, self._shard.highest_priority(), priorities[~missing].max(initial=0))
                priorities = np.where(missing, highest or 1.0, priorities)
        where = {
            "stream": _by_row([lane.stored for lane in rows.lanes], lane_of),
            "partition": _by_row([lane.partition for lane in rows.lanes], lane_of),
            "priority": priorities,
        }
        try:
            self._shard.extend(writer, taken(rows.fields | {TIME: rows.times}, part), where, None)
        except (CapacityError, SchemaError) as error:
            for lane in np.unique(lane_of).tolist():  # So that no view spans the missing rows.
                self._end(End(0, rows.lanes[lane], True, None))
            return error
        return None

    def _end(self, end: End) -> Exception | None:
        try:
            with called_as(end.lane.stream, end.lane.stored):
                self._shard.end_episode(end.lane.stored, end.lane.partition, end.gap, end.attrs)
        except ValueError as error:
            return error
        return None


def _by_row(names: list[Name], lane_of: Ids) -> Any:
    return names[0] if len(set(names)) == 1 else np.array(names, object)[lane_of].tolist()


class Overshoot:
    """Bounds what writers can put on one shard between two trims, each of which begins with a report."""

    def __init__(self, shards: int) -> None:
        self._shards, self._rows, self._bytes = shards, 0, 0

    def note_report(self, added: int, memory_bytes: int) -> None:
        self._rows, self._bytes = added, memory_bytes

    def check(self, limits: Limits, added: int, memory_bytes: int) -> None:
        if not (limits.capacity or limits.partitions):
            return
        allowed = (limits.capacity or 0) // TRIMS_PER_CAPACITY // self._shards
        if added - self._rows > allowed and memory_bytes - self._bytes > _MOST_UNTRIMMED_BYTES:
            raise ShardFull
