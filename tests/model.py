"""The slow, obvious replay buffer that `Buffer` is held to.

It keeps Python lists of rows and draws nothing: it says which rows are live, what chance each has, and what
a view of each holds. Fields go by flat name, such as "obs/camera".
"""

import copy
import re
from dataclasses import dataclass, replace

import numpy as np

FLAGS = ("terminated", "truncated", "done")
PARTITION_SHIFT = 46


class Refused(Exception):
    """The real buffer must refuse this call too."""


@dataclass(frozen=True)
class Row:
    id: int
    serial: int  # how many rows the buffer had been given before it
    partition: int | str
    stream: int | str
    values: dict
    priority: float
    begins: bool  # the first step of an episode
    after_gap: bool  # does not follow the stream's previous row in time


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

    def __init__(self, capacity, partition_capacity=None, sampler=None, mutable=()):
        self.capacity = capacity
        self.partition_capacity = partition_capacity
        self.sampler = sampler
        self.mutable = set(mutable)
        self.rows = {}  # partition -> live rows, oldest first; partitions in order of first use
        self.added = {}  # partition -> the ids of all rows ever added
        self.newest = {}  # (partition, stream) -> its last row, live or not
        self.marks = {}  # (partition, stream) -> "cut" or "gap", for its next row
        self.drawn_window = None  # of the last draw
        self.window_priority = None  # the highest of a start, if the last update followed a draw of windows

    def copy(self):
        other = copy.copy(self)
        other.rows = {name: list(rows) for name, rows in self.rows.items()}
        other.added = {name: list(ids) for name, ids in self.added.items()}
        other.newest, other.marks = dict(self.newest), dict(self.marks)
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
        highest = highest if self.window_priority is None else self.window_priority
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
        row = Row(
            row_id, self.total_added(), partition, stream, values, priority, begins, after_gap=mark == "gap"
        )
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

    def update_priority(self, row_id, priority):
        if not self._rewrite(row_id, lambda row: replace(row, priority=priority)):
            return False
        window, self.window_priority = self.drawn_window, None
        if window is not None and not window.pad and window.length > 1:
            starts = [row for name in self.rows for row in self.starts(name, window)]
            self.window_priority = max((row.priority for row in starts), default=None)
        return True

    def _rewrite(self, row_id, change):
        for rows in self.rows.values():
            for position, row in enumerate(rows):
                if row.id == row_id:
                    rows[position] = change(row)
                    return True
        return False

    def clear(self):
        self.rows = {name: [] for name in self.rows}
        self.newest, self.marks, self.window_priority = {}, {}, None

    def resize(self, capacity):
        if capacity is not None and sum(self._exempt().values()) > capacity:
            raise Refused
        self.capacity = capacity
        while capacity is not None and len(self.live()) > capacity:
            self._evict_from_largest()

    # Reading

    def episodes(self):
        episodes, running = [], {}
        for row in self.live():
            key = row.partition, row.stream
            if row.begins or key not in running:
                running[key] = []
                episodes.append(running[key])
            running[key].append(row)
        return episodes

    def steps_from(self, start, cross_episodes=False):
        """The row and all that follow it, to the end of its episode or, when crossing, to a gap."""
        steps = [start]
        for row in self.rows[start.partition]:
            if row.stream == start.stream and row.serial > start.serial:
                if row.after_gap or (row.begins and not cross_episodes):
                    break
                steps.append(row)
        return steps

    def starts(self, partition, window):
        rows = self.rows.get(partition, [])
        if window is None or window.pad:
            return rows
        return [row for row in rows if len(self.steps_from(row, window.cross_episodes)) >= window.length]

    def masses(self, partition, window=None):
        """id -> unnormalised chance, for each row of the partition that may start the view."""
        starts = self.starts(partition, window)
        if self.sampler is None:
            return {row.id: 1.0 for row in starts}
        return {row.id: (row.priority + self.sampler.eps) ** self.sampler.alpha for row in starts}

    def pools(self, partition=None, mix=None, window=None):
        """What a batch is drawn from: a list of (share of the batch, id -> mass)."""
        masses = {name: self.masses(name, window) for name in self.rows}
        if partition is not None:
            pools = [(1.0, masses.get(partition, {}))]
        elif mix is None:
            pools = [(1.0, {i: mass for pool in masses.values() for i, mass in pool.items()})]
        elif mix == "equal":
            drawable = [pool for pool in masses.values() if any(pool.values())]
            pools = [(1 / len(drawable), pool) for pool in drawable]
        else:
            pools = [(share / sum(mix.values()), masses.get(name, {})) for name, share in mix.items()]
        if not pools or not all(any(pool.values()) for _, pool in pools):
            raise Refused
        return pools

    def n_step(self, start, n, gamma):
        """The row's n-step fields, and its discount."""
        steps = [row.values for row in self.steps_from(start)[:n]]
        values = copy.deepcopy(start.values)
        from_last = [name for name in values if name.startswith("next_") or name in FLAGS]
        values |= {name: copy.deepcopy(steps[-1][name]) for name in from_last}
        reward, discount = np.zeros_like(values["reward"]), np.zeros(np.shape(ended(values)))
        for agent in np.ndindex(discount.shape):  # once, with an empty index, if the flags are not per agent
            k = next((i + 1 for i, step in enumerate(steps) if ended(step)[agent]), len(steps))
            reward[agent] = sum(gamma**i * steps[i]["reward"][agent] for i in range(k))
            discount[agent] = 0 if np.asarray(terminated(steps[k - 1]))[agent].any() else gamma**k
            for name in from_last if agent else ():
                values[name][agent] = steps[k - 1][name][agent]
        return values | {"reward": reward}, discount

    def hindsight_goals(self, start, strategy):
        episode = next(rows for rows in self.episodes() if start.id in [row.id for row in rows])
        sources = {"future": self.steps_from(start), "final": episode[-1:], "episode": episode}[strategy]
        return [row.values["next_obs/achieved_goal"] for row in sources]


class ConnectionModel(Model):
    """A buffer that is written through one connection at a time."""

    tells_ids = False

    def reopen(self):
        """A connection's streams end with it."""
        for partition, stream in self.newest:
            self.end_episode(stream, partition, gap=True)
        return [lambda buf: buf.reconnect()]

    def is_stream(self, shown, stream):
        return re.fullmatch(f"connection-[0-9a-f]+.{stream}", shown)


class ShardedModel(Model):
    """A `ShardedBuffer`'s first handle. It stores a call's rows, and then trims."""

    chooses_ids = True

    def __init__(self, *args):
        super().__init__(*args)
        self.possible_defaults = frozenset()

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

    def update_priority(self, row_id, priority):
        """Each shard knows only its own last draw, so after windows the default is one of a few."""
        found = super().update_priority(row_id, priority)
        if self.possible_defaults or self.window_priority is not None or self.drawn_window is not None:
            self.possible_defaults |= {row.priority for row in self.live()}
        return found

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
