"""What a loader asks of a shard in one call, and the answer."""

import pickle
from typing import NamedTuple

from replaydb._engine.source import Floats, Ids, Name, Totals
from replaydb._kernels.rule import StartRule
from replaydb.batch import Parts
from replaydb.distributed._ray.drawing import FittedPlan
from replaydb.distributed._ray.ledger import Overview

_SMALL_BYTES = 256 << 10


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
    is_private: bool = False  # Its arrays are not in Ray's memory, which is read-only.


def packed(reply: Reply) -> Reply | bytes:
    """Ray passes bytes on much faster than a few small arrays. Large ones it sends with fewer copies."""
    size = 0

    def is_small_so_far(buffer: pickle.PickleBuffer) -> bool:
        nonlocal size
        size += buffer.raw().nbytes
        return size <= _SMALL_BYTES

    data = pickle.dumps(reply, 5, buffer_callback=is_small_so_far)
    return data if size <= _SMALL_BYTES else reply


def unpacked(reply: Reply | bytes) -> Reply:
    found: Reply = pickle.loads(reply)._replace(is_private=True) if isinstance(reply, bytes) else reply
    return found
