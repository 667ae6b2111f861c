"""The classes whose instances hold only data, and so can be sent by name and made again on the other side."""

import dataclasses
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec

from replaydb._engine.episodes import EpisodeColumns
from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.source import ByPartition, Shares, Totals
from replaydb._images.frame import Frame
from replaydb._kernels.rule import StartRule
from replaydb._store.format import objects
from replaydb._store.format.fields import FieldRecord
from replaydb.sampling.samplers.mixture import Mixture
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.samplers.stored import BUILT_IN
from replaydb.sampling.views.episodes import Episodes
from replaydb.sampling.views.nstep import NStep
from replaydb.sampling.views.offsets import Offsets
from replaydb.sampling.views.window import Window

_TUPLES = (StartRule, Shares, Totals, ByPartition, EpisodeColumns)
_VIEWS = (NStep, Window, Offsets, Episodes)  # A subclass's methods need these, and not their plans.

# Each one's arguments.
RECORDS: dict[type, tuple[str, ...]] = {
    **{kind: kind._fields for kind in _TUPLES},
    **{kind: kind.__struct_fields__ for kind in (Frame, FieldRecord)},
    **{
        kind: tuple(field.name for field in dataclasses.fields(kind) if field.init)
        for kind in (*BUILT_IN.values(), *_VIEWS)
    },
}
_BY_NAME = {kind.__name__: kind for kind in RECORDS}


@lru_cache(64)
def plan_bytes(plan: ReadPlan) -> bytes:
    return objects.encode(msgspec.to_builtins(plan), "an argument")


@lru_cache(64)
def plan_of(encoded: bytes) -> ReadPlan:
    return msgspec.convert(objects.decode(encoded), ReadPlan)


def values_of(record: Any) -> list[Any]:
    return [getattr(record, name) for name in RECORDS[type(record)]]


def record_of(name: str, values: Iterable[Any]) -> Any:
    kind = _BY_NAME[name]
    return kind(**dict(zip(RECORDS[kind], values, strict=True)))


def is_built_in(sampler_or_view: Any) -> bool:
    """Whether it has none of the user's code, even inside it."""
    if type(sampler_or_view) not in RECORDS:
        return False
    inside = sampler_or_view.shares if type(sampler_or_view) is Mixture else values_of(sampler_or_view)
    return all(is_built_in(each) for each in inside if isinstance(each, Sampler))
