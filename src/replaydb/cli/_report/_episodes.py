"""Finds the returns and lengths of a store's whole episodes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.episodes import Episode
from replaydb.buffer import Buffer
from replaydb.cli._report._values import Floats
from replaydb.formats._columns import numeric_fields, read_flat, row_number

_BLOCK = 65_536


@dataclass
class Outcomes:
    """One entry for each episode that was read, out of `whole`."""

    whole: int
    running: int
    partial: int  # Those that have ended, and lost rows.
    reward_fields: list[str]
    rewards_per_step: int
    partitions: list[int | str]
    ends: NDArray[np.int64]  # rows that the partition had taken when the episode ended
    lengths: NDArray[np.int64]
    returns: Floats | None


def outcomes(buf: Buffer, episodes: list[Episode], row_budget: int | None) -> Outcomes:
    whole = [episode for episode in episodes if episode.complete]
    running = sum(not episode.ended for episode in episodes)
    chosen = whole
    total_rows = sum(map(len, whole))
    if row_budget is not None and total_rows > row_budget:
        # At random: an even stride could keep step with the order of the streams.
        n = min(len(whole), max(20, len(whole) * row_budget // total_rows))
        chosen = [whole[i] for i in np.sort(np.random.default_rng(0).choice(len(whole), n, replace=False))]
    lengths = np.array([len(episode) for episode in chosen], np.int64)
    reward_fields = numeric_fields(buf, "reward")
    returns, per_step = None, 0
    if reward_fields and chosen:
        rewards, per_step = _row_means(
            buf, np.concatenate([episode.ids for episode in chosen]), reward_fields
        )
        with np.errstate(over="ignore", invalid="ignore"):
            returns = np.add.reduceat(rewards, np.cumsum(lengths) - lengths)
    return Outcomes(
        whole=len(whole),
        running=running,
        partial=len(episodes) - len(whole) - running,
        reward_fields=reward_fields,
        rewards_per_step=per_step,
        partitions=[episode.partition for episode in chosen],
        ends=np.array([row_number(episode.ids[-1]) + 1 for episode in chosen], np.int64),
        lengths=lengths,
        returns=returns,
    )


def _row_means(buf: Buffer, ids: NDArray[np.int64], names: list[str]) -> tuple[Floats, int]:
    """Each row's mean over all values of these fields, and how many values that is."""
    means = []
    for start in range(0, len(ids), _BLOCK):
        block = ids[start : start + _BLOCK]
        values = np.hstack(
            [column.reshape(len(block), -1) for column in read_flat(buf, block, names).values()]
        )
        with np.errstate(over="ignore", invalid="ignore"):
            means.append(values.mean(axis=1, dtype=np.float64))
    return np.concatenate(means), values.shape[1]
