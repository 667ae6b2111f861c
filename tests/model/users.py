"""What a user might write, from public names alone: goal functions, a view and samplers."""

from collections.abc import Mapping

import numpy as np

import replaydb as rdb


def _digest(info):
    """A small whole number for each row of an array, a list or a dict."""
    if isinstance(info, Mapping):
        return info["achieved_goal"][:, 0]
    if isinstance(info, list):
        return np.array([len(repr(item)) % 5 for item in info], np.float32)
    return np.floor(5 * info[:, 0].astype(np.float32))


def goal_reward(achieved, desired, *info):
    return sum(map(_digest, info)) - np.abs(achieved - desired).sum(axis=-1)


def goal_reached(achieved, desired, *info):
    return (achieved[:, 0] + sum(map(_digest, info)) - desired[:, 0]) % 3 == 0


class Later(rdb.View):
    """Adds the id of another step, and some noise. It may add that step's 2-step reward too."""

    def __init__(self, offset, reads_there):
        self.offset, self.reads_there = offset, reads_there
        self.unpicklable = (item for item in ())

    def build(self, source, ids, rng):
        later = source.steps(ids, [self.offset])[:, 0]
        fields = {**source.get(ids), "later": later, "noise": rng.random(len(ids))}
        if self.reads_there:
            there = source.get(np.where(later < 0, ids, later), fields=["reward"], view=rdb.NStep(2, 0.5))
            fields["later_reward"] = there["reward"]
        return fields


def liking(ids, priorities):
    """How much `Oldest` wants each row."""
    return 1.0 + np.asarray(ids) % 3 + np.minimum(priorities, 2)


class Oldest(rdb.Sampler):
    """Draws unevenly from a partition's oldest valid starts."""

    def __init__(self, most, reads_priorities):
        self.most, self.reads_priorities = most, reads_priorities
        self.unpicklable = (item for item in ())

    def _table(self, rows):
        positions = np.arange(min(self.most, len(rows)))
        masses = liking(rows.ids(positions), rows.priorities(positions) if self.reads_priorities else 0)
        return masses / masses.sum()

    def draw(self, rows, size, rng):
        chances = self._table(rows)
        positions = rng.choice(len(chances), size, p=chances)
        return positions, chances[positions]


class OldestWithChances(Oldest):
    """Also gives every partition the same chance, and tells the chance of any row."""

    beta = 0.3

    def masses(self, counts):
        return np.minimum(counts, 1)

    def chances(self, rows, positions):
        table = self._table(rows)
        return np.append(table, 0)[np.minimum(positions, len(table))]


class Failure(Exception):
    pass


class FailingView(rdb.View):
    def build(self, source, ids, rng):
        source.get(ids)
        raise Failure(rng.random())


class FailingSampler(rdb.Sampler):
    def draw(self, rows, size, rng):
        raise Failure(rng.random())


def failing_reward(achieved, desired):
    raise Failure
