"""Between a buffer's `sampler=` and what its store remembers: whether it keeps priorities, and how."""

from functools import lru_cache
from typing import Any

from replaydb._store.format.manifest import SamplerRecord
from replaydb.sampling.samplers.mixture import components
from replaydb.sampling.samplers.prioritized import Prioritized
from replaydb.sampling.samplers.ranked import Ranked
from replaydb.sampling.samplers.sampler import Sampler, checked_sampler


def record_of(sampler: Any) -> SamplerRecord | None:
    parts = [] if sampler is None else [part for part, _ in components(checked_sampler(sampler))]
    found = next((part for part in parts if isinstance(part, Prioritized)), None)
    if found is None and any(isinstance(part, Ranked) for part in parts):
        found = Prioritized()
    return None if found is None else SamplerRecord(found.alpha, found.beta, found.eps)


@lru_cache(64)
def sampler_of(record: SamplerRecord | None) -> Prioritized | None:
    return None if record is None else Prioritized(record.alpha, record.beta, record.eps)


def beyond_the_record(sampler: Sampler | None) -> Sampler | None:
    """The sampler, unless the store's record says all that there is to say about it."""
    return None if type(sampler) is Prioritized else sampler
