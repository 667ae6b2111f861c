"""Groups a partition's live rows by stream and episode."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels import BEGINS, ENDS, ROW_BITS, STEP_BITS, TERMINATED
from replaydb._kernels.table.partition import Partition
from replaydb.errors import CorruptionError

__all__ = ["Episode"]


@dataclass(frozen=True, eq=False)
class Episode:
    """The live rows of one episode. `buf.get(episode.ids)` reads them.

    Attributes:
        ids: In step order.
        finished: Its last row's flags end it. An episode that was cut, or is still going, is not finished.
        terminated: It finished by termination, and not by truncation.
    """

    ids: NDArray[np.int64]
    partition: int | str
    stream: int | str
    finished: bool
    terminated: bool

    def __len__(self) -> int:
        return len(self.ids)


def live_ids(partition: Partition) -> NDArray[np.int64]:
    base = partition.index << ROW_BITS
    return np.arange(base + partition.first, base + partition.end, dtype=np.int64)


def step_words(partition: Partition) -> NDArray[np.uint32]:
    """For each live row, `stream index << STEP_BITS | flags`."""
    views = partition.steps.read(partition.steps.start, partition.steps.end)
    words = np.frombuffer(b"".join(views), "<u4")
    if len(words) and words.max() >> STEP_BITS >= len(partition.streams.names):
        raise CorruptionError("the store is damaged: a row names an unknown stream")
    return words


def episodes_of(partition: Partition) -> Iterator[Episode]:
    """In order of their first rows."""
    if not len(partition):
        return
    words = step_words(partition)
    order = np.argsort(words >> STEP_BITS, kind="stable")
    words, ids = words[order], live_ids(partition)[order]
    streams = words >> STEP_BITS
    begins = np.r_[True, streams[1:] != streams[:-1]] | (words & BEGINS != 0)
    starts = np.flatnonzero(begins)
    ends = np.r_[starts[1:], len(words)]
    for k in np.argsort(ids[starts]):
        last = int(words[ends[k] - 1])
        stream = partition.streams.names[last >> STEP_BITS]
        yield Episode(
            ids[starts[k] : ends[k]], partition.name, stream, bool(last & ENDS), bool(last & TERMINATED)
        )
