"""Which rows a full buffer loses."""

from dataclasses import dataclass
from functools import cache

import numpy as np

import replaydb as rdb

PARTITION_SHIFT = 46
SEED = 5


@cache
def _turns(partitions, rows):
    """id -> its turn to go, seen by shrinking a reservoir that has never refused, removed or saved a row."""
    buf = rdb.Buffer(None, evict="reservoir", seed=SEED)
    held = buf.extend(x=np.zeros(partitions * rows), partition=np.arange(partitions).repeat(rows))
    total, order = int(held.sum()), []
    for capacity in range(len(held) - 1, 0, -1):
        buf.resize(capacity)
        order.append(total - (total := int(buf.ids().sum())))
    return {row_id: turn for turn, row_id in enumerate([*order, total])}


def _lottery(model):
    """A reservoir's luck depends on the seed and the id alone. Other tests show that it is even."""
    most = max(map(len, model.added.values()))
    return _turns(6, max(1 << most.bit_length(), 256))


@dataclass(frozen=True)
class Policy:
    evict: str = "oldest"
    evict_by: str = "row"

    @property
    def may_refuse(self):
        """The row being added may be the one to go."""
        return self.evict != "oldest" and self.evict_by == "row"

    def candidates(self, model, rows):
        """Lists of rows that may go together."""
        if self.evict_by == "row":
            return [[row] for row in rows]
        episodes = {}
        for row in rows:
            episodes.setdefault(row.episode.first, []).append(row)
        return [steps for steps in episodes.values() if model.episode_has_ended(steps[0])]

    def worth(self, model):
        """A function of a candidate. The lowest goes first."""
        if self.evict == "lowest_priority":
            return lambda rows: max(row.priority for row in rows)
        turns = _lottery(model) if self.evict == "reservoir" else None

        def by_first_id(rows):
            first = model.first_ids[rows[0].episode.first] if self.evict_by == "episode" else rows[0].id
            return first if turns is None else turns[first]

        return by_first_id

    def victims(self, model, partitions):
        """The rows that go next from these partitions; None if the oldest row must do."""
        if self == Policy():
            return None
        worth = self.worth(model)

        def order(rows):
            """Of equals, the largest partition's, and then the one that ended first."""
            name = rows[0].partition
            return worth(rows), -len(model.rows[name]), partitions.index(name), rows[-1].serial

        found = [rows for name in partitions for rows in self.candidates(model, model.rows[name])]
        return min(found, key=order, default=None)


POLICIES = [
    Policy(order, unit) for order in ("oldest", "reservoir", "lowest_priority") for unit in ("row", "episode")
]
