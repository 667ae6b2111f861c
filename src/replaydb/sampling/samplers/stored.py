"""Between a buffer's `sampler=` and what its store remembers of it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

from msgspec.structs import replace

from replaydb._store.format.manifest import ChoiceRecord, Options, SamplerRecord
from replaydb.sampling.samplers.by_episode import ByEpisode
from replaydb.sampling.samplers.mixture import Mixture
from replaydb.sampling.samplers.prioritized import Prioritized
from replaydb.sampling.samplers.queue import Queue
from replaydb.sampling.samplers.ranked import Ranked
from replaydb.sampling.samplers.recent import Recent
from replaydb.sampling.samplers.sampler import Sampler, checked_sampler, draws_for_itself
from replaydb.sampling.samplers.uniform import Uniform

BUILT_IN: dict[str, type] = {
    kind.__name__: kind for kind in (Uniform, Prioritized, Recent, ByEpisode, Ranked, Queue, Mixture)
}


@dataclass(frozen=True)
class NotStored(Sampler):
    """Stands for a default that the store has only the name of. Drawing any other way would be wrong."""

    name: str

    def draw(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"this store was made with the sampler {self.name}, which it cannot hold: pass sampler= to "
            "rdb.Buffer(...) or to sample()"
        )


def with_sampler(options: Options, sampler: Any) -> Options:
    if sampler is None:
        return options
    parts = _all_in(checked_sampler(sampler))
    found = next((part for part in parts if isinstance(part, Prioritized)), None)
    if found is None and any(isinstance(part, Ranked) for part in parts):
        found = Prioritized()
    is_plain = isinstance(sampler, Prioritized) and not draws_for_itself(sampler)
    return replace(
        options,
        sampler=None if found is None else SamplerRecord(found.alpha, found.beta, found.eps),
        choice=None if is_plain else _record_of(sampler),
    )


def _all_in(sampler: Sampler) -> list[Sampler]:
    """Those with a share of 0 too, which a schedule may raise."""
    return (
        [each for part in sampler.shares for each in _all_in(part)]
        if isinstance(sampler, Mixture)
        else [sampler]
    )


def _record_of(sampler: Sampler) -> ChoiceRecord:
    kind = type(sampler).__name__
    if BUILT_IN.get(kind) is not type(sampler):
        return ChoiceRecord(sampler.name if isinstance(sampler, NotStored) else kind, own=True)
    if isinstance(sampler, Mixture):
        return ChoiceRecord(kind, parts=[(_record_of(part), share) for part, share in sampler.shares.items()])
    return ChoiceRecord(kind, dict(vars(sampler)))


def _rebuilt(record: ChoiceRecord) -> Sampler:
    try:
        if record.kind == "Mixture" and not record.own:
            return Mixture({_rebuilt(part): share for part, share in record.parts})
        if not record.own:
            rebuilt: Sampler = BUILT_IN[record.kind](**record.arguments)
            return rebuilt
    except (KeyError, TypeError, ValueError):  # It is a later replaydb's.
        pass
    return NotStored(record.kind)


@lru_cache(64)
def sampler_of(record: SamplerRecord | None) -> Prioritized | None:
    return None if record is None else Prioritized(record.alpha, record.beta, record.eps)


def default_of(options: Options, given: Sampler | None) -> Sampler | None:
    """The buffer's default sampler; None where that is uniform, or plainly by the stored priorities."""
    if options.choice is None:
        return None
    return _rebuilt(options.choice) if given is None else given
