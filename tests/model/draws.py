"""One call of `sample`: whether it can succeed, and which ids, probabilities and weights it may give."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tests.model.buffers import Timeline
from tests.model.samplers import Queue, Sampler
from tests.model.views import View

_CLOSE = 1e-9


@dataclass(frozen=True)
class Request:
    size: int
    sampler: Sampler
    view: View
    replace: bool = True
    partition: int | str | None = None
    mix: str | dict | None = None
    beta: float | None = None


def roundings(count):
    """The whole numbers that an exact share may come to."""
    return range(math.floor(count), math.ceil(count) + 1)


class Pool:
    """Partitions that are drawn from as one."""

    def __init__(self, model, request, partitions):
        self.request, self.ids = request, {row.id for rows in partitions for row in rows}
        leaves = request.sampler.leaves()
        self.queue_share = sum(share for leaf, share in leaves if isinstance(leaf, Queue))
        self.waiting = [[row for row in rows if model.is_waiting(row)] for rows in partitions]
        self.drawers = [
            (leaf, share / (1 - self.queue_share), leaf.chances(partitions, model.orders_ties))
            for leaf, share in leaves
            if not isinstance(leaf, Queue)
        ]

    def supplies(self):
        """How many different rows each sampler can give. A queue counts only if it is alone."""
        return [len(chances) for *_, chances in self.drawers] or [sum(map(len, self.waiting))]

    def must_fail(self, count):
        if not all(self.supplies()):
            return True
        if not self.drawers:
            return count > self.supplies()[0]
        drawable = {row_id for *_, chances in self.drawers for row_id in chances}
        return not self.request.replace and count > len(self.ids if self.queue_share else drawable)

    def may_fail(self, count):
        """It can depend on what another sampler of a mixture took."""
        return min(self.supplies()) < (1 if self.request.replace and self.drawers else max(count, 1))

    def queue_choices(self, share, ids, probabilities):
        """Each list of rows that the queue may have given, if the pool gave these."""
        waiting, choices = sum(map(len, self.waiting)), []
        for total in range(min(len(ids), waiting) + 1) if self.queue_share else [0]:
            splits = [roundings(Fraction(total * len(rows), waiting or 1)) for rows in self.waiting]
            for split in itertools.product(*splits):
                oldest = [row for rows, n in zip(self.waiting, split, strict=True) for row in rows[:n]]
                if sum(split) == total and {row.id for row in oldest} <= set(ids):
                    choices.append(oldest)
        choices = [queued for queued in choices if self._explains(share, ids, probabilities, queued)]
        assert choices, f"{ids} cannot have the probabilities {probabilities}"
        return choices

    def chance_range(self, row_id):
        """The lowest and the highest chance that a place which the queue does not fill holds the row."""
        return [
            sum(share * end(chances.get(row_id, [0])) for _, share, chances in self.drawers)
            for end in (min, max)
        ]

    def _explains(self, share, ids, probabilities, queued):
        if not self.drawers:
            return probabilities == [1] * len(ids) and len(queued) == len(ids)
        size, given = self.request.size, {row.id for row in queued}
        share = Fraction(len(ids) - len(queued), size) if self.queue_share else share
        for row_id, reported in zip(ids, probabilities, strict=True):
            low, high = (share * chance + (row_id in given) / size for chance in self.chance_range(row_id))
            if not (math.isnan(reported) or low * (1 - _CLOSE) <= reported <= high * (1 + _CLOSE)):
                return False
        return True

    def raw_weights(self, row_id, queued):
        """One for each sampler that may have drawn the row."""
        weights = [1.0] if any(row.id == row_id for row in queued) else []
        for leaf, _, chances in self.drawers:
            beta = (leaf.beta if self.request.beta is None else self.request.beta) or 0
            weights += [(len(self.ids) * chance) ** -beta for chance in chances.get(row_id, ())]
        return np.array(weights)


class Draw:
    def __init__(self, model, request, among=None):
        """`among` are the ids of a subset."""
        self.request, self.timeline = request, Timeline(model)
        starts = request.view.starts(self.timeline, among)

        def pool(*names):
            return Pool(model, request, [starts.get(name, []) for name in names])

        if request.partition is not None:
            weights = {pool(request.partition): 1}
        elif request.mix is None:
            weights = {pool(*starts): 1}
        elif request.mix == "equal":
            weights = {found: 1 for found in map(pool, starts) if all(found.supplies())}
        else:
            weights = {pool(name): Fraction(str(weight)) for name, weight in request.mix.items()}
        self.shares = {pool: Fraction(weight, sum(weights.values())) for pool, weight in weights.items()}
        self.pool_of = {row_id: pool for pool in self.shares for row_id in pool.ids}

    def _counts(self, end):
        return [(pool, end(share * self.request.size)) for pool, share in self.shares.items()]

    def must_fail(self):
        return not self.shares or any(pool.must_fail(count) for pool, count in self._counts(math.floor))

    def may_fail(self):
        return not self.shares or any(pool.may_fail(count) for pool, count in self._counts(math.ceil))

    def chances(self):
        """id -> the chance that a given place holds the row, where there is no queue and no tie."""
        chances = {i: s * pool.chance_range(i)[0] for pool, s in self.shares.items() for i in pool.ids}
        return {row_id: float(chance) for row_id, chance in chances.items() if chance}

    def check(self, batch):
        """Holds the ids, probabilities and weights to the model.

        Returns each list of rows that the queue may have given. There is seldom more than one.
        """
        request, ids = self.request, batch.ids.tolist()
        assert (batch.ids.dtype, batch.ids.shape) == (np.int64, (request.size,))
        assert (batch.probabilities.dtype, batch.probabilities.shape) == (np.float64, (request.size,))
        assert (batch.weights.dtype, batch.weights.shape) == (np.float32, (request.size,))
        assert request.replace or len(set(ids)) == request.size
        assert set(ids) <= set(self.pool_of), "not a valid start"
        choices = []
        for pool, share in self.shares.items():
            own = [row_id in pool.ids for row_id in ids]
            assert sum(own) in roundings(share * request.size), "a partition's share"
            choices.append(
                pool.queue_choices(share, batch.ids[own].tolist(), batch.probabilities[own].tolist())
            )
        choices = [
            list(itertools.chain(*each))
            for each in itertools.product(*choices)
            if self._is_the_queues_share(each)
        ]
        choices = [queued for queued in choices if self._are_the_others_shares(ids, queued)]
        assert choices, f"{ids} are not the samplers' shares"
        assert np.isnan(batch.probabilities).sum() <= self._most_unknown()
        either = [row for queued in choices for row in queued]
        _check_weights(batch.weights, [self.pool_of[i].raw_weights(i, either) for i in ids])
        if isinstance(request.sampler, Queue):
            for name in {row.partition for row in either}:
                serials = [row.serial for row in map(self.timeline.by_id.get, ids) if row.partition == name]
                assert serials == sorted(serials), "the queue's order"
        return choices

    def _is_the_queues_share(self, by_pool):
        """It gives fewer only if a pool that it was allotted has run out."""
        wanted = roundings(next(iter(self.shares)).queue_share * self.request.size)
        waiting = [sum(map(len, pool.waiting)) for pool in self.shares]
        ran_out = any(len(queued) == most for queued, most in zip(by_pool, waiting, strict=True))
        given = sum(map(len, by_pool))
        return given in wanted or (ran_out and given < wanted[0])

    def _are_the_others_shares(self, ids, queued):
        """No set of samplers has given more than its share, as far as the rows show who drew them."""
        drawn = list((Counter(ids) - Counter(row.id for row in queued)).elements())
        shares = [share for _, share, _ in next(iter(self.shares)).drawers]
        able = [{k for k, (*_, chances) in enumerate(self.pool_of[i].drawers) if i in chances} for i in drawn]
        return all(
            sum(own <= set(some) for own in able) <= sum(math.ceil(shares[k] * len(drawn)) for k in some)
            for size in range(len(shares) + 1)
            for some in itertools.combinations(range(len(shares)), size)
        )

    def _most_unknown(self):
        """A user's sampler without `chances` tells only those of the rows that it drew."""
        leaves, size = self.request.sampler.leaves(), self.request.size
        untold = [share for leaf, share in leaves if not leaf.tells_chances]
        return 0 if not untold else size if len(untold) > 1 else size - math.floor(untold[0] * size)


def _check_weights(weights, raw):
    assert abs(weights.max() - 1) < 1e-6
    assert any(
        all(
            np.isclose(raw[place] / largest, weight, 1e-5, 1e-37).any()
            for place, weight in enumerate(weights)
        )
        for largest in raw[weights.argmax()]
    ), f"the weights are {weights}, and before scaling may be {raw}"
