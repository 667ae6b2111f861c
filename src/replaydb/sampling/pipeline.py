"""The reading calls, on any source: choose ids, read their plan where the rows are, and finish here."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from replaydb._engine.plans.reading import Reading
from replaydb._engine.plans.steps import MissingSteps
from replaydb._engine.reader import Reader
from replaydb._engine.source import Ids, Name, Outdated, Source
from replaydb._kernels.rule import StartRule
from replaydb.batch import Batch, set_chances
from replaydb.errors import NotEnoughRows
from replaydb.sampling import shortcuts
from replaydb.sampling.choosing import choose
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.by_mass import ByMass
from replaydb.sampling.samplers.mixture import Mixture, components
from replaydb.sampling.samplers.recent import Recent
from replaydb.sampling.samplers.sampler import Sampler, draws_for_itself
from replaydb.sampling.samplers.stored import sampler_of
from replaydb.sampling.samplers.uniform import Uniform
from replaydb.sampling.views import building
from replaydb.sampling.views.combining import Shape

T = TypeVar("T")
Rng = np.random.Generator

_ATTEMPTS = 50
_UNIFORM = Uniform()


def sample(source: Source, request: Request, default: Sampler | None = None) -> Batch:
    """`default` is the buffer's own sampler, unless that is just what its store remembers."""
    if type(source) is Reader and (draw := shortcuts.draw_for(source, request, default)):
        return draw.batch(request.size, request.replace, request.beta)
    sampler = sampler_for(source, request, default)
    reading = source.prepare(building.checked_plan(request.shape))
    return attempt(source, lambda rng: _sample(source, request, sampler, reading, rng))


def sampler_for(source: Source, request: Request, default: Sampler | None) -> Sampler:
    sampler = default if request.sampler is None else request.sampler
    if sampler is None:
        return sampler_of(source.stored_sampler) or _UNIFORM
    if isinstance(sampler, Mixture) and len(parts := components(sampler)) == 1:
        return parts[0][0]
    return sampler


def attempt(source: Source, read: Callable[[Rng], T]) -> T:
    """Runs a read with random numbers. One that fails uses none, and one that others overtook is repeated."""
    for _ in range(_ATTEMPTS):
        rng, mark = source.begin()
        try:
            return read(rng)
        except BaseException as error:
            source.undo(mark)
            may_be_stale = isinstance(error, KeyError | IndexError | MissingSteps)
            if not (isinstance(error, Outdated) or (may_be_stale and source.has_changed(mark))):
                raise
    raise NotEnoughRows("rows are evicted faster than a batch can be read: raise the capacity")


def is_by_mass(sampler: Sampler) -> bool:
    return isinstance(sampler, ByMass) and not draws_for_itself(sampler)


def rule_and_beta(
    source: Source, request: Request, sampler: Any, reading: Reading
) -> tuple[StartRule, float | None]:
    """For a sampler that draws by mass."""
    rule = sampler._rule(source, reading.rule, reading.even_rule)
    return rule, None if rule.even else sampler.beta if request.beta is None else request.beta


def _draw_by_mass(source: Source, request: Request, sampler: Any, reading: Reading, rng: Rng) -> Batch:
    (rule, beta), plan = rule_and_beta(source, request, sampler, reading), building.first_plan(request.shape)
    return source.draw(rule, request.shares, request.size, request.replace, beta, plan, rng)


def start(
    source: Source, request: Request, sampler: Sampler, reading: Reading, rng: Rng
) -> tuple[Batch, Ids | None]:
    """The half of `sample` that runs none of a view's functions, and the rows that it took from the queue."""
    if is_by_mass(sampler):
        return _draw_by_mass(source, request, sampler, reading, rng), None
    if type(source) is Reader and type(sampler) is Recent and request.replace:
        draw = source.recent_draw(
            reading.even_rule, building.first_plan(request.shape), request.shares, sampler._law()
        )
        return draw.batch(request.size, True, request.beta), None
    choice = choose(source, sampler, request, reading, rng)
    batch = source.read(choice.ids, building.first_plan(request.shape), rng)
    set_chances(batch, choice.probabilities, choice.weights)
    return batch, choice.queued if len(choice.queued) else None


def _sample(source: Source, request: Request, sampler: Sampler, reading: Reading, rng: Rng) -> Batch:
    return finish(source, request.shape, *start(source, request, sampler, reading, rng), rng)


def finish(source: Source, shape: Shape, batch: Batch, queued: Ids | None, rng: Rng) -> Batch:
    """The other half, for what `start` returned. The queue moves last, when nothing else can fail."""
    batch = building.finish(source, shape, batch, rng)
    if queued is not None:
        source.give(queued, source.prepare(building.checked_plan(shape)).rule.evenly(waiting=True))
    return batch


def get(source: Source, shape: Shape, ids: Ids) -> Batch:
    if not (shape.own or shape.hindsight):
        return building.read(source, shape, ids, None)
    return attempt(source, lambda rng: building.read(source, shape, ids, rng))


def count(source: Source, shape: Shape, partition: Name | None, queued: bool) -> int:
    if not source.has_fields():
        return 0
    rule = source.prepare(building.checked_plan(shape)).rule.evenly(waiting=queued)
    return source.totals(rule, [partition])[0].candidates


def shuffled_starts(source: Source, shape: Shape, partition: Name | None) -> Ids:
    if not source.has_fields():
        return np.empty(0, np.int64)
    ids = source.starts(source.prepare(building.checked_plan(shape)).even_rule, partition)
    attempt(source, lambda rng: rng.shuffle(ids))
    return ids


def get_valid(source: Source, shape: Shape, ids: Ids) -> Batch | None:
    """Those of the ids that are still valid starts, if any are."""
    rule = source.prepare(building.checked_plan(shape)).even_rule
    ids = ids[source.are_starts(rule, ids)]
    while len(ids):
        try:
            return get(source, shape, ids)
        except (KeyError, MissingSteps):
            if (valid := source.are_starts(rule, ids)).all():
                raise
            ids = ids[valid]
    return None
