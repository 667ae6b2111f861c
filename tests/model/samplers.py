"""What chance each valid start has. `real()` makes replaydb's own sampler.

`masses` takes the valid starts of the partitions that are drawn from as one, each oldest first, and gives
id -> unnormalised chance.
"""

from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

import replaydb as rdb
from tests.model import users


class Sampler:
    beta = None
    uses_priorities = False
    tells_chances = True  # of rows that it did not draw

    def leaves(self):
        """The (sampler, share) pairs that it comes to."""
        return [(self, Fraction(1))]

    def chances(self, partitions, orders_ties=True):
        """id -> the chances that the row may have, for each that can be drawn. Only ties have several."""
        masses = self.masses(partitions)
        total = sum(masses.values())
        return {row_id: [mass / total] for row_id, mass in masses.items() if mass}


def _joined(partitions):
    return [row for rows in partitions for row in rows]


@dataclass(frozen=True)
class Uniform(Sampler):
    def real(self):
        return rdb.Uniform()

    def masses(self, partitions):
        return {row.id: 1.0 for row in _joined(partitions)}


@dataclass(frozen=True)
class Prioritized(Sampler):
    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6
    uses_priorities = True

    def real(self):
        return rdb.Prioritized(self.alpha, self.beta, self.eps)

    def masses(self, partitions):
        return {row.id: (row.priority + self.eps) ** self.alpha for row in _joined(partitions)}


@dataclass(frozen=True)
class Newest(Sampler):
    rows: int

    def real(self):
        return rdb.Recent(self.rows)

    def masses(self, partitions):
        return {row.id: 1.0 for rows in partitions for row in rows[-self.rows :]}


@dataclass(frozen=True)
class Fading(Sampler):
    half_life: float

    def real(self):
        return rdb.Recent(half_life=self.half_life)

    def masses(self, partitions):
        ages = {row.id: age for rows in partitions for age, row in enumerate(reversed(rows))}
        return {row_id: 2 ** (-age / self.half_life) for row_id, age in ages.items()}


@dataclass(frozen=True)
class ByEpisode(Sampler):
    def real(self):
        return rdb.ByEpisode()

    def masses(self, partitions):
        starts = Counter(row.episode.first for row in _joined(partitions))
        return {row.id: 1 / starts[row.episode.first] for row in _joined(partitions)}


@dataclass(frozen=True)
class Ranked(Sampler):
    alpha: float = 0.7
    beta: float = 0.5
    uses_priorities = True

    def real(self):
        return rdb.Ranked(alpha=self.alpha, beta=self.beta)

    def masses(self, partitions):
        ranked = sorted(_joined(partitions), key=lambda row: (row.priority, row.id), reverse=True)
        return {row.id: rank**-self.alpha for rank, row in enumerate(ranked, 1)}

    def chances(self, partitions, orders_ties=True):
        chances, tied = super().chances(partitions), {}
        if orders_ties:
            return chances
        for row in _joined(partitions):
            tied.setdefault(row.priority, []).extend(chances[row.id])
        return {row.id: tied[row.priority] for row in _joined(partitions)}


@dataclass(frozen=True)
class Oldest(Sampler):
    """A user's own."""

    most: int
    reads_priorities: bool = False
    tells_chances: bool = False

    @property
    def beta(self):
        return users.OldestWithChances.beta if self.tells_chances else None

    def real(self):
        kind = users.OldestWithChances if self.tells_chances else users.Oldest
        return kind(self.most, self.reads_priorities)

    def masses(self, partitions):
        masses = {}
        for rows in filter(None, partitions):
            liked = {
                row.id: users.liking(row.id, row.priority if self.reads_priorities else 0)
                for row in rows[: self.most]
            }
            scale = (1 if self.tells_chances else len(rows)) / sum(liked.values())
            masses |= {row_id: mass * scale for row_id, mass in liked.items()}
        return masses


@dataclass(frozen=True)
class Queue(Sampler):
    """It has no chances: the model says which rows wait."""

    def real(self):
        return rdb.Queue()


@dataclass(frozen=True)
class Mixture(Sampler):
    parts: tuple  # of (sampler, weight)

    @property
    def uses_priorities(self):
        return any(sampler.uses_priorities for sampler, _ in self.parts)

    def real(self):
        return rdb.Mixture({sampler.real(): weight for sampler, weight in self.parts})

    def leaves(self):
        total = sum(weight for _, weight in self.parts)
        return [
            (leaf, share * Fraction(weight, total))
            for sampler, weight in self.parts
            for leaf, share in sampler.leaves()
        ]
