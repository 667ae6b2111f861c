"""What a loader asks of a shard in one call, and the answer."""

import pickle
from typing import Any, NamedTuple, TypeVar

from replaydb._engine.source import Name, Totals
from replaydb._kernels.rule import StartRule
from replaydb.batch import Parts
from replaydb.distributed._ray.drawing import FittedPlan
from replaydb.distributed._ray.ledger import Overview

T = TypeVar("T")

_SMALL_BYTES = 256 << 10


class Scope(NamedTuple):
    """The masses that a loader draws by."""

    rule: StartRule
    # Of the pools, where None is all rows; or None, for each partition.
    names: tuple[Name | None, ...] | None


class Ask(NamedTuple):
    """One shard's part of one batch: the arguments of `ShardReader.draw`."""

    wanted: tuple[tuple[Name | None, int], ...]  # Rows by pool.
    rule: StartRule
    plan: FittedPlan
    seed: int


class Order(NamedTuple):
    """The shard updates, draws and measures, in that order."""

    update: list[Any]  # Ids and their priorities, or nothing.
    asks: list[Ask]
    scope: Scope | None


class Reply(NamedTuple):
    parts: list[Parts | bytes | None]  # As `packed`. None if the rows have gone, or the fields have changed.
    overview: Overview
    totals: dict[Name | None, Totals]


def packed(parts: Parts) -> Parts | bytes:
    """Ray passes bytes on much faster than a few small arrays. Large ones it sends with fewer copies."""
    size = 0

    def is_small_so_far(buffer: pickle.PickleBuffer) -> bool:
        nonlocal size
        size += buffer.raw().nbytes
        return size <= _SMALL_BYTES

    data = pickle.dumps(parts, 5, buffer_callback=is_small_so_far)
    return data if size <= _SMALL_BYTES else parts


def as_results(reply: Reply) -> Any:
    """A result for each part. Ray sends those of up to 100 kB along, and others through its object store."""
    first, others = reply._replace(parts=reply.parts[:1]), reply.parts[1:]
    head = first if any(isinstance(part, Parts) for part in first.parts) else pickle.dumps(first, 5)
    return [head, *others] if others else head


def reply_of(results: Any) -> Reply:
    head, *others = results if isinstance(results, list) else [results]
    first: Reply = unpacked(head)
    return first._replace(parts=first.parts + others)


def unpacked(value: T | bytes) -> T:
    found: T = pickle.loads(value) if isinstance(value, bytes) else value
    return found
