"""Which rows each of the three buffers holds, and where each row stands in its stream."""

import copy
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

FLAGS = ("terminated", "truncated", "done")
PARTITION_SHIFT = 46


class Refused(Exception):
    """The real buffer must refuse this call too."""


class Place(NamedTuple):
    """Where a row stands in a sequence of rows, whether or not the others are live."""

    first: int  # the serial of the sequence's first row
    step: int

    def moved(self, steps):
        return Place(self.first, self.step + steps)


@dataclass(frozen=True)
class Row:
    id: int
    serial: int  # how many rows the buffer had been given before it
    partition: int | str
    stream: int | str
    values: dict
    priority: float
    episode: Place
    stretch: Place  # of its stream, from one gap to the next
    in_stream: Place


def ended(values):
    """Whether the step ends the episode: one bool, or one for each agent."""
    result = np.False_
    for flag in FLAGS:
        result = result | values.get(flag, False)
    return result


def terminated(values):
    if "terminated" in values:
        return values["terminated"]
    return np.logical_and(values.get("done", False), np.logical_not(values.get("truncated", False)))


class Model:
    """A `Buffer`."""

    tells_ids = True  # `add` and `extend` return them
    chooses_ids = False  # by a rule that is not promised
    orders_ties = True  # of equal priorities, the higher id ranks first

    def __init__(self, capacity, partition_capacity=None, has_priorities=False, mutable=()):
        self.capacity = capacity
        self.partition_capacity = partition_capacity
        self.has_priorities = has_priorities
        self.mutable = set(mutable)
        self.rows = {}  # partition -> live rows, oldest first; partitions in order of first use
        self.added = {}  # partition -> the ids of all rows ever added
        self.newest = {}  # (partition, stream) -> its last row, live or not
        self.marks = {}  # (partition, stream) -> "cut" or "gap", for its next row
        self.last_queued = {}  # a stream's first serial -> the serial of the last row that the queue gave
        self.drawn_view = None  # of the last draw by priority, if not every row can start it
        self.start_priority = None  # the highest of a valid start, if the last update followed such a draw

    def copy(self):
        other = copy.copy(self)
        other.rows = {name: list(rows) for name, rows in self.rows.items()}
        other.added = {name: list(ids) for name, ids in self.added.items()}
        other.newest, other.marks = dict(self.newest), dict(self.marks)
        other.last_queued = dict(self.last_queued)
        return other

    def live(self):
        return [row for rows in self.rows.values() for row in rows]

    def sizes(self):
        return {name: len(rows) for name, rows in self.rows.items() if rows}

    def total_added(self):
        return sum(map(len, self.added.values()))

    def find(self, row_id):
        return next((row for row in self.live() if row.id == row_id), None)

    # Writing

    def extend(self, rows):
        """Adds (values, stream, partition, priority) tuples in order, and returns their ids."""
        highest = max((row.priority for row in self.live()), default=1.0)
        highest = highest if self.start_priority is None else self.start_priority
        return [
            self._add(values, stream, partition, highest if priority is None else priority)
            for values, stream, partition, priority in rows
        ]

    def _add(self, values, stream, partition, priority):
        self._make_room(partition)
        rows = self.rows.setdefault(partition, [])
        added = self.added.setdefault(partition, [])
        previous = self.newest.get((partition, stream))
        mark = self.marks.pop((partition, stream), None)
        begins = (
            previous is None
            or mark is not None
            or bool(np.all(ended(previous.values)))
            or any(not np.array_equal(values[x], previous.values["next_" + x]) for x in self._pairs(values))
        )
        row_id = list(self.rows).index(partition) << PARTITION_SHIFT | len(added)
        first = Place(self.total_added(), 0)
        episode = first if begins else previous.episode.moved(1)
        stretch = first if previous is None or mark == "gap" else previous.stretch.moved(1)
        in_stream = first if previous is None else previous.in_stream.moved(1)
        row = Row(row_id, first.first, partition, stream, values, priority, episode, stretch, in_stream)
        rows.append(row)
        added.append(row_id)
        self.newest[partition, stream] = row
        return row_id

    def _pairs(self, values):
        return [name for name in values if "next_" + name in values and name not in self.mutable]

    def _exempt(self):
        return self.partition_capacity if isinstance(self.partition_capacity, dict) else {}

    def _limit(self, partition):
        limit = self.partition_capacity
        return limit.get(partition) if isinstance(limit, dict) else limit

    def _make_room(self, partition):
        if len(self.rows.get(partition, ())) == self._limit(partition):
            del self.rows[partition][0]
        elif len(self.live()) == self.capacity:
            self._evict_from_largest(writing=partition)

    def _evict_from_largest(self, writing=None):
        sizes = {name: size for name, size in self.sizes().items() if name not in self._exempt()}
        if not sizes:
            raise Refused
        largest = [name for name, size in sizes.items() if size == max(sizes.values())]
        del self.rows[self._loser(largest, writing)][0]

    def _loser(self, largest, writing):
        return writing if writing in largest else largest[0]

    def end_episode(self, stream, partition, gap=False):
        if (partition, stream) in self.newest and self.marks.get((partition, stream)) != "gap":
            self.marks[partition, stream] = "gap" if gap else "cut"

    def reopen(self):
        """Returns the calls that do the same to a buffer that stays open."""
        cut = [(row.stream, row.partition) for row in self.newest.values() if not self._pairs(row.values)]
        for place in cut:
            self.end_episode(*place)
        return [lambda buf, place=place: buf.end_episode(*place) for place in cut]

    def is_stream(self, shown, stream):
        return shown == stream

    def update(self, row_id, **values):
        return self._rewrite(row_id, lambda row: replace(row, values=row.values | values))

    def update_priorities(self, ids, priorities):
        changed = sum(
            self._rewrite(row_id, partial(replace, priority=priority))
            for row_id, priority in zip(ids, priorities, strict=True)
        )
        if changed:
            starts = self.drawn_view.starts(Timeline(self)).values() if self.drawn_view else ()
            self.start_priority = max((row.priority for rows in starts for row in rows), default=None)
        return changed

    def _rewrite(self, row_id, change):
        for rows in self.rows.values():
            for position, row in enumerate(rows):
                if row.id == row_id:
                    rows[position] = change(row)
                    return True
        return False

    def clear(self):
        self.rows = {name: [] for name in self.rows}
        self.newest, self.marks, self.start_priority = {}, {}, None

    def resize(self, capacity):
        if capacity is not None and sum(self._exempt().values()) > capacity:
            raise Refused
        self.capacity = capacity
        while capacity is not None and len(self.live()) > capacity:
            self._evict_from_largest()

    # Reading

    def episodes(self):
        episodes = {}
        for row in self.live():
            episodes.setdefault(row.episode.first, []).append(row)
        return list(episodes.values())

    def episode_has_ended(self, row):
        newest = self.newest.get((row.partition, row.stream))
        if newest is None or newest.episode.first != row.episode.first:
            return True
        return (row.partition, row.stream) in self.marks or bool(np.all(ended(newest.values)))

    def is_waiting(self, row):
        """For the queue."""
        return row.serial > self.last_queued.get(row.in_stream.first, -1)

    def drew(self, view, sampler, queued):
        if sampler.uses_priorities:
            self.drawn_view = view if view.limits_starts else None
        self.last_queued |= {row.in_stream.first: row.serial for row in queued}


class Timeline:
    """Finds a model's live rows by id and by place, until the model changes."""

    def __init__(self, model):
        self.model, rows = model, model.live()
        self.by_id = {row.id: row for row in rows}
        self._in_episodes = {row.episode: row for row in rows}
        self._in_stretches = {row.stretch: row for row in rows}

    def step(self, row, offset, cross_episodes=False):
        """The live row that many steps along, or None."""
        if cross_episodes:
            return self._in_stretches.get(row.stretch.moved(offset))
        return self._in_episodes.get(row.episode.moved(offset))

    def rest(self, row, most=None, direction=1):
        """The row and the live steps after it in its episode, or before it."""
        steps = []
        while row is not None and len(steps) != most:
            steps.append(row)
            row = self.step(row, direction)
        return steps


class ConnectionModel(Model):
    """A buffer that is written through one connection at a time."""

    tells_ids = False

    def reopen(self):
        """A connection's streams end with it."""
        self.newest, self.marks = {}, {}
        return [lambda buf: buf.reconnect()]

    def is_stream(self, shown, stream):
        return re.fullmatch(f"connection-[0-9a-f]+.{stream}", shown)


class ShardedModel(Model):
    """A `ShardedBuffer`'s first handle. It stores a call's rows, and then trims."""

    chooses_ids = True
    orders_ties = False

    def __init__(self, *args):
        super().__init__(*args)
        self.has_drawn_few_starts, self.possible_defaults = False, frozenset()

    def extend(self, rows):
        reserved = self._exempt()
        full = sum(reserved.values()) == self.capacity and self.sizes() == reserved
        if full and any(partition not in reserved for _, _, partition, _ in rows):
            raise Refused
        ids = super().extend(rows)
        self.resize(self.capacity)
        return ids

    def _make_room(self, partition):
        if len(self.rows.get(partition, ())) == self._limit(partition):
            del self.rows[partition][0]

    def _loser(self, largest, writing):
        """By name, so that it does not matter when the trim comes."""
        return max(largest, key=lambda name: (isinstance(name, str), name))

    def update_priorities(self, ids, priorities):
        """Each shard knows only its own last draw, so after windows the default is one of a few."""
        changed = super().update_priorities(ids, priorities)
        if self.has_drawn_few_starts:
            self.possible_defaults |= {row.priority for row in self.live()}
        return changed

    def drew(self, view, sampler, queued):
        super().drew(view, sampler, queued)
        self.has_drawn_few_starts |= self.drawn_view is not None

    def adopt(self, expected, ids, default_priority=None):
        """Takes the ids that the buffer gave the newest rows, and the priority that it chose for them."""
        first, renamed = self.total_added() - len(ids), dict(zip(expected, ids, strict=True))
        chosen = {} if default_priority is None else {"priority": default_priority}
        for index, (name, added) in enumerate(self.added.items()):
            if new := sum(i >> PARTITION_SHIFT == index for i in expected):
                added[-new:] = [renamed[i] for i in added[-new:]]
            self.rows[name] = [
                replace(row, id=renamed[row.id], **chosen) if row.serial >= first else row
                for row in self.rows[name]
            ]
        assert len({i for added in self.added.values() for i in added}) == self.total_added()
