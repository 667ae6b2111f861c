"""Which rows each of the three buffers holds, and where each row stands in its stream."""

import copy
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.model.eviction import PARTITION_SHIFT, Policy

FLAGS = ("terminated", "truncated", "done")


class Refused(Exception):
    """The real buffer must refuse this call too."""


class Place(NamedTuple):
    """Where a row stands in a sequence of rows, whether or not the others are live."""

    first: int  # the serial of the sequence's first row
    step: int

    def moved(self, steps):
        return Place(self.first, self.step + steps)


class Merged(NamedTuple):
    """The name of a stream that `merge` has made."""

    first: int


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

    def __init__(self, capacity, partition_capacity=None, has_priorities=False, mutable=(), policy=None):
        self.policy = policy or Policy()
        self.capacity = capacity
        self.partition_capacity = partition_capacity
        self.has_priorities = has_priorities
        self.mutable, self.never_compared = set(mutable), frozenset(mutable)
        self.rows = {}  # partition -> live rows, oldest first; partitions in order of first use
        self.added = {}  # partition -> the ids of all rows ever added
        self.newest = {}  # (partition, stream) -> its last row, live or not
        self.marks = {}  # (partition, stream) -> "cut" or "gap", for its next row
        self.has_had_rows = set()  # of (partition, stream)
        self.defaults = {}  # by field
        self.first_ids, self.lengths, self.attrs = {}, {}, {}  # by an episode's first serial
        self.last_queued = {}  # a stream's first serial -> the serial of the last row that the queue gave
        self.drawn_view = None  # of the last draw by priority, if not every row can start it
        self.start_priority = None  # the highest of a valid start, if the last update followed such a draw

    def copy(self):
        other = copy.copy(self)
        other.rows = {name: list(rows) for name, rows in self.rows.items()}
        other.added = {name: list(ids) for name, ids in self.added.items()}
        for name, value in vars(self).items():
            if isinstance(value, dict | set) and name not in ("rows", "added"):
                setattr(other, name, value.copy())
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
            self._add(self.defaults | values, stream, partition, highest if priority is None else priority)
            for values, stream, partition, priority in rows
        ]

    def _add(self, values, stream, partition, priority):
        previous = self.newest.get((partition, stream))
        mark = self.marks.pop((partition, stream), None)
        begins = (
            previous is None
            or mark is not None
            or bool(np.all(ended(previous.values)))
            or any(not np.array_equal(values[x], previous.values["next_" + x]) for x in self._pairs(values))
        )
        first = Place(self.total_added(), 0)
        episode = first if begins else previous.episode.moved(1)
        stretch = first if previous is None or mark == "gap" else previous.stretch.moved(1)
        in_stream = first if previous is None else previous.in_stream.moved(1)
        self.lengths[episode.first] = episode.step + 1
        return self._offer(
            Row(-1, first.first, partition, stream, values, priority, episode, stretch, in_stream)
        )

    def _offer(self, row):
        """Gives a row its id. It stays unless it is itself the one to go."""
        rows, added = self.rows.setdefault(row.partition, []), self.added.setdefault(row.partition, [])
        row = replace(row, id=list(self.rows).index(row.partition) << PARTITION_SHIFT | len(added))
        added.append(row.id)
        self.first_ids.setdefault(row.episode.first, row.id)
        self.has_had_rows.add((row.partition, row.stream))
        # Its arrival shows that an earlier episode has ended, but its own flags do not count until it is in.
        self.newest[row.partition, row.stream] = replace(row, values={})
        if self._make_room(row):
            rows.append(row)
        self.newest[row.partition, row.stream] = row
        return row.id

    def merge(self, other, into=None, kept=None, renames=True):
        """Appends the other's live rows, or those with the ids `kept`, each at the step where it stood."""
        for rows in other.rows.values():
            episodes, stretches, streams = {}, {}, {}
            for row in (row for row in rows if kept is None or row.id in kept):
                serial = self.total_added()
                episode, stretch, in_stream = (
                    place._replace(first=firsts.setdefault(place.first, serial))
                    for place, firsts in zip(
                        (row.episode, row.stretch, row.in_stream), (episodes, stretches, streams), strict=True
                    )
                )
                self.lengths[episode.first] = other.lengths[row.episode.first]
                self.attrs[episode.first] = other.attrs_of(row)
                partition = row.partition if into is None else into
                stream = Merged(in_stream.first) if renames else row.stream
                values = self.defaults | row.values
                self._offer(
                    Row(-1, serial, partition, stream, values, row.priority, episode, stretch, in_stream)
                )
            for key, row in list(self.newest.items()):
                if row.in_stream.first in streams.values():
                    del self.newest[key]

    def _pairs(self, values):
        return [x for x in values if "next_" + x in values and x not in self.never_compared]

    def _exempt(self):
        return self.partition_capacity if isinstance(self.partition_capacity, dict) else {}

    def _limit(self, partition):
        limit = self.partition_capacity
        return limit.get(partition) if isinstance(limit, dict) else limit

    def _make_room(self, row):
        """Returns whether the row may come in."""
        if len(self.rows[row.partition]) == self._limit(row.partition):
            return self._evict([row.partition], row)
        return len(self.live()) != self.capacity or self._evict(self._sharing(), row)

    def _sharing(self):
        return [name for name in self.rows if name not in self._exempt()]

    def _evict(self, partitions, coming=None):
        """Returns False, having evicted nothing, if the row that is coming is worth the least."""
        sizes = {name: size for name, size in self.sizes().items() if name in partitions}
        if not sizes:
            raise Refused
        largest = [name for name, size in sizes.items() if size == max(sizes.values())]
        loser = self._loser(largest, coming and coming.partition)
        victims = self.policy.victims(self, [loser] if self.policy.evict == "oldest" else partitions)
        if coming and coming.partition in partitions and self.policy.may_refuse:
            worth = self.policy.worth(self)
            if worth([coming]) < worth(victims):
                return False
        victims = victims or self.rows[loser][:1]
        rows, going = self.rows[victims[0].partition], {row.serial for row in victims}
        rows[:] = [row for row in rows if row.serial not in going]
        return True

    def _loser(self, largest, writing):
        return writing if writing in largest else largest[0]

    def end_episode(self, stream, partition, gap=False, attrs=None):
        if attrs and (partition, stream) not in self.has_had_rows:
            raise Refused
        if (newest := self.newest.get((partition, stream))) is None:
            return
        if self.marks.get((partition, stream)) != "gap":
            self.marks[partition, stream] = "gap" if gap else "cut"
        self.attrs[newest.episode.first] = self.attrs_of(newest) | (attrs or {})

    def annotate(self, ids, attrs):
        rows = [row for row in self.live() if row.id in ids]
        if not rows:
            raise Refused
        self.attrs |= {row.episode.first: self.attrs_of(row) | attrs for row in rows}

    def add_field(self, name, default):
        self.mutable.add(name)
        self.defaults[name] = default
        for rows in self.rows.values():
            rows[:] = [replace(row, values={name: default} | row.values) for row in rows]

    def make_mutable(self, name):
        self.mutable.add(name)

    def close(self):
        pass

    def reopen(self):
        """Returns the calls that do the same to a buffer that stays open."""
        cut = [(row.stream, row.partition) for row in self.newest.values() if not self._pairs(row.values)]
        for place in cut:
            self.end_episode(*place)
        return [lambda buf, place=place: buf.end_episode(*place) for place in cut]

    def is_stream(self, shown, stream):
        return shown.startswith("merged-") if isinstance(stream, Merged) else shown == stream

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

    def remove(self, ids):
        before, ids = len(self.live()), set(ids)
        for rows in self.rows.values():
            rows[:] = [row for row in rows if row.id not in ids]
        return before - len(self.live())

    def clear(self, partition=None):
        for key in [key for key in self.newest if partition in (None, key[0])]:
            del self.newest[key]
            self.marks.pop(key, None)
        self.start_priority = None
        return self.remove(row.id for row in self.live() if partition in (None, row.partition))

    def resize(self, capacity, partition_capacity=None):
        self.capacity, self.partition_capacity = capacity, partition_capacity or self.partition_capacity
        if capacity is not None and sum(self._exempt().values()) > capacity:
            raise Refused
        for name, rows in self.rows.items():
            while len(rows) > (self._limit(name) or len(rows)):
                self._evict([name])
        while capacity is not None and len(self.live()) > capacity:
            self._evict(self._sharing())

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

    def episode_is_complete(self, row):
        first = row.episode.first
        held = sum(other.episode.first == first for other in self.rows[row.partition])
        return self.episode_has_ended(row) and held == self.lengths[first]

    def attrs_of(self, row):
        return self.attrs.get(row.episode.first, {})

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
        """The live row that many steps along, or None. No row on the way may have gone."""
        rows, place = (
            (self._in_stretches, row.stretch) if cross_episodes else (self._in_episodes, row.episode)
        )
        if all(place.moved(k) in rows for k in range(min(offset, 0), max(offset, 0) + 1)):
            return rows[place.moved(offset)]
        return None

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

    def close(self):
        """A connection's streams end with it."""
        self.newest, self.marks, self.has_had_rows = {}, {}, set()

    def reopen(self):
        self.close()
        return [lambda buf: buf.reconnect()]

    def is_stream(self, shown, stream):
        if isinstance(stream, Merged):
            return super().is_stream(shown, stream)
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

    def _make_room(self, row):
        return len(self.rows[row.partition]) != self._limit(row.partition) or self._evict(
            [row.partition], row
        )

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
