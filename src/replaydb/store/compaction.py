"""Chooses the segments whose live pieces a checkpoint writes again, so that their files can go."""

import math
from collections import defaultdict
from typing import NamedTuple

from replaydb.store import tuning

_MERGE_AT_LEAST, _MERGE_AT_MOST = 8, 64
_SMALL_PIECE_BYTES = 16 << 10
_FLAT_CREDIT, _MOST_CREDIT = 96 << 10, 64 << 20
_BYTES_PER_PIECE = 48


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
    return max(credit - min(pieces_written * _BYTES_PER_PIECE, _FLAT_CREDIT), 0)


def choose(usages: list[Usage], credit: int) -> tuple[set[str], int]:
    """Returns the segments to rewrite, and the credit left."""
    chosen: set[str] = set()
    by_size = sorted(usages, key=lambda usage: usage.live_bytes)

    # Eviction usually empties a file. This is for the few rows of a rare partition that hold one open.
    if sum(usage.size - 2 * usage.live_bytes for usage in usages) > tuning.SMALL_SEGMENT_BYTES:
        chosen.update(usage.name for usage in usages if usage.live_bytes < usage.size // 6)

    # Merging only files of similar size rewrites each byte a few times at most.
    tiers: dict[int, list[Usage]] = defaultdict(list)
    for usage in by_size:
        fragmented = usage.live_pieces > 64 and usage.live_bytes < usage.live_pieces * _SMALL_PIECE_BYTES
        if usage.name not in chosen and (usage.live_bytes < tuning.SMALL_SEGMENT_BYTES or fragmented):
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
