"""What a loader asks of a shard in one call, and the answer."""

from typing import NamedTuple

from replaydb._engine.source import Floats, Ids, Name, Totals
from replaydb._kernels.rule import StartRule
from replaydb.batch import Parts
from replaydb.distributed._ray.drawing import FittedPlan
from replaydb.distributed._ray.ledger import Overview


class Scope(NamedTuple):
    """The masses that a loader draws by."""

    rule: StartRule
    names: (
        tuple[Name | None, ...] | None
    )  # Of the pools, where None is all rows; or None, for each partition.


class Order(NamedTuple):
    """The shard updates, draws and measures, in that order."""

    updates: list[tuple[Ids, Floats]]
    scope: Scope | None = None
    wanted: tuple[tuple[Name | None, int], ...] = ()  # Rows by pool.
    plan: FittedPlan | None = None
    seed: int = 0


class Reply(NamedTuple):
    parts: Parts | None  # None also if the rows have gone, or the fields have changed.
    overview: Overview
    totals: dict[Name | None, Totals]
