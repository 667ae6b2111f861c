"""Chooses the segments whose live pieces a checkpoint writes again, so that their files can go."""

import math
from collections import defaultdict
from typing import NamedTuple

from replaydb._store import tuning

_MERGE_AT_LEAST, _MERGE_AT_MOST = 8, 64
_SMALL_PIECE_BYTES = 16 << 10
# Credit is the bytes that later checkpoints may spend on merging small files.
_FLAT_CREDIT, _MOST_CREDIT = 96 << 10, 64 << 20
_BYTES_PER_PIECE = 48
_UPKEEP_PER_PIECE, _MOST_UPKEEP = 60, 120 << 10  # That, and its share of its partition's records.
# With many partitions, pieces are tiny and their tables large. Less slack would have them rewritten for ever.
_SLACK_BYTES_PER_LOG = 5 << 10


class Usage(NamedTuple):
    name: str
    size: int
    live_bytes: int
    live_pieces: int


def earn(credit: int, new_bytes: int) -> int:
    """Merging is paid for out of what checkpoints may write beyond their new bytes."""
    return min(credit + min(new_bytes, 4 << 20) // 5 + _FLAT_CREDIT, _MOST_CREDIT)


def charge(credit: int, pieces_written: int) -> int:
    """With many partitions, the bookkeeping for their pieces has a prior claim on the same allowance."""
    return max(credit - min(pieces_written * _UPKEEP_PER_PIECE, _MOST_UPKEEP), 0)


def sparsest(usages: list[Usage], new_bytes: int, data_bytes: int, logs: int) -> set[str]:
    """The segments to rewrite so that all, with the bytes still to be written, fit 1.75 times the data.

    Eviction usually empties a file. This is for the few rows of a rare partition that hold one open.
    Where journals are large, their own dead entries can take the total to twice the data.
    """
    live = sum(usage.live_bytes for usage in usages) + new_bytes
    slack = logs * _SLACK_BYTES_PER_LOG + tuning.SMALL_SEGMENT_BYTES
    allowed = max(data_bytes * 7 // 4, live * 4 // 3) + slack
    excess = sum(usage.size for usage in usages) + new_bytes * 65 // 64 - allowed
    chosen = {
        u.name for u in usages if u.size > max(32 * _rewritten(u), tuning.SMALL_SEGMENT_BYTES)
    }  # Cheap.
    excess -= sum(usage.size - _rewritten(usage) for usage in usages if usage.name in chosen)
    others = [usage for usage in usages if usage.name not in chosen]
    for usage in sorted(others, key=lambda usage: _rewritten(usage) / usage.size) if excess > 0 else ():
        if _rewritten(usage) > usage.size * 4 // 5:
            # The waste is in the tables of tiny pieces, which shrink only by joining their neighbours.
            return {usage.name for usage in usages if usage.size > usage.live_bytes * 9 // 8}
        chosen.add(usage.name)
        excess -= usage.size - _rewritten(usage)
        if excess <= 0:
            break
    return chosen


def _rewritten(usage: Usage) -> int:
    """At most how much its live pieces would take in another file, checksums included."""
    return usage.live_bytes * 65 // 64 + usage.live_pieces * _BYTES_PER_PIECE


def choose_merges(usages: list[Usage], credit: int) -> tuple[set[str], int]:
    """Returns the segments to rewrite because they are many, and the credit left."""
    chosen: set[str] = set()
    by_size = sorted(usages, key=lambda usage: usage.live_bytes)

    # Merging only files of similar size rewrites each byte a few times at most.
    tiers: dict[int, list[Usage]] = defaultdict(list)
    for usage in by_size:
        fragmented = usage.live_pieces > 64 and usage.live_bytes < usage.live_pieces * _SMALL_PIECE_BYTES
        if usage.live_bytes < tuning.SMALL_SEGMENT_BYTES or fragmented:
            tiers[int(math.log(usage.live_bytes + 1, _MERGE_AT_LEAST))].append(usage)
    for tier in tiers.values():
        group = tier[:_MERGE_AT_MOST]
        while group and sum(usage.live_bytes for usage in group) > credit:
            group.pop()
        if len(group) >= _MERGE_AT_LEAST:
            credit -= sum(usage.live_bytes for usage in group)
            chosen.update(usage.name for usage in group)

    if len(usages) - len(chosen) >= tuning.MAX_SEGMENTS:
        room = tuning.MAX_SEGMENT_BYTES
        for usage in by_size[:_MERGE_AT_MOST]:
            room -= usage.live_bytes
            if room >= 0 and usage.live_bytes < tuning.MAX_SEGMENT_BYTES // 2:
                chosen.add(usage.name)
    return chosen, credit
