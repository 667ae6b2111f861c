"""Runs a sampler's public `draw` on each partition, and checks what it returns."""

from typing import Any, cast

import numpy as np

from replaydb._engine.plans.plan import NO_FIELD
from replaydb._engine.source import Floats, Ids, Name, Outdated
from replaydb._kernels.refusals import too_few
from replaydb._values import as_option_array
from replaydb.sampling.samplers.sampler import Chooser, ChoosingSampler, Sampler, draws_for_itself
from replaydb.sampling.samplers.scope import Chosen, Rows, Scope, checked_positions


def chooser_of(sampler: Sampler) -> Chooser:
    return ByPosition(sampler) if draws_for_itself(sampler) else cast(ChoosingSampler, sampler)


class ByPosition:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def _choose(self, scope: Scope, size: int, rng: np.random.Generator) -> Chosen:
        names, counts = scope.partitions(scope.even_rule)
        if len(names) == 1 and (count := counts.item()):
            return self._draw(scope, names[0], count, size, rng)
        odds = self._odds(scope, counts)
        chosen = rng.choice(len(odds), size, p=odds)
        ids, chances = np.empty(size, np.int64), odds[chosen]
        for k in np.unique(chosen).tolist():
            at = np.flatnonzero(chosen == k)
            ids[at], within = self._draw(scope, names[k], int(counts[k]), len(at), rng)
            chances[at] *= within
        return ids, chances

    def _chances_of(self, scope: Scope, ids: Ids) -> Floats:
        names, counts = scope.partitions(scope.even_rule)
        odds, chances = self._odds(scope, counts), np.empty(len(ids))
        of_ids = (
            names * len(ids)
            if len(names) == 1
            else scope.source.read(ids, NO_FIELD, None).partitions.tolist()
        )
        index = dict(zip(names, range(len(names)), strict=True))
        if not index.keys() >= set(of_ids):  # Another process has begun a partition since they were counted.
            raise Outdated
        homes = np.array([index[name] for name in of_ids], np.int64)
        for k in np.unique(homes).tolist():
            at = np.flatnonzero(homes == k)
            count = int(counts[k])
            positions = scope.source.ages(scope.even_rule, ids[at]).clip(0, count - 1)
            within = self._numbers(
                self._sampler.chances(Rows(scope, names[k], count), positions), len(at), "chances"
            )
            if ((within < 0) | (within > 1 + 1e-9)).any():
                raise ValueError(f"{self._name}.chances gave one that is not between 0 and 1")
            chances[at] = odds[k] * within
        return chances

    @property
    def _name(self) -> str:
        return type(self._sampler).__name__

    def _odds(self, scope: Scope, counts: Ids) -> Floats:
        if not counts.any():
            raise too_few(scope.partition, scope.rule, 0, 0, 1)
        masses = np.where(
            counts, self._numbers(self._sampler.masses(counts.copy()), len(counts), "masses"), 0
        )
        if not (masses.min() >= 0 and 0 < masses.sum() < np.inf):
            raise ValueError(
                f"{self._name}.masses must give finite odds that are not negative or all zero, not {masses}"
            )
        odds: Floats = masses / masses.sum()
        return odds

    def _draw(self, scope: Scope, partition: Name, count: int, size: int, rng: np.random.Generator) -> Chosen:
        drawn: Any = self._sampler.draw(Rows(scope, partition, count), size, rng)
        positions, chances = self._checked(drawn, count, size)
        return scope.source.oldest(scope.even_rule, partition, positions), chances

    def _checked(self, drawn: Any, count: int, size: int) -> tuple[Ids, Floats]:
        if not isinstance(drawn, tuple | list) or len(drawn) != 2:
            raise TypeError(f"{self._name}.draw must return (positions, chances), not {type(drawn).__name__}")
        positions = checked_positions(drawn[0], count, f"{self._name}.draw gave")
        if positions.shape != (size,):
            raise ValueError(
                f"{self._name}.draw was asked for {size} positions, and gave shape {positions.shape}"
            )
        chances = self._numbers(drawn[1], size, "draw")
        if not 0 < chances.min() <= chances.max() <= 1 + 1e-9:
            wrong = chances.max() if chances.min() > 0 else chances.min()
            raise ValueError(
                f"{self._name}.draw gave the chance {wrong}; a drawn row's is above 0 and at most 1"
            )
        return positions, chances

    def _numbers(self, given: Any, size: int, method: str) -> Floats:
        what = "masses" if method == "masses" else "chances"
        array = as_option_array(given, what)
        if array.dtype.kind not in "biuf" or array.shape not in ((), (size,)):
            raise ValueError(
                f"{self._name}.{method} must give {size} {what} or one for all, "
                f"not {array.dtype} values of shape {array.shape}"
            )
        return np.full(size, array, np.float64)
