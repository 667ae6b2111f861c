"""Episodes as columns. Nothing here loops over them, since there may be millions."""

import math
from collections.abc import Collection
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.episodes import EpisodeColumns
from replaydb._engine.plans.plan import EVERY_FIELD
from replaydb._engine.source import Floats, Ids, Name, Source
from replaydb._store.format.plan import Plan
from replaydb.errors import NotEnoughRows
from replaydb.sampling.real_values import RealValues
from replaydb.sampling.scanning import block_rows
from replaydb.schema import is_ragged

Flags = NDArray[np.bool_]

_MOST_AGENT_COLUMNS = 256


def with_rows(columns: EpisodeColumns, kept: Flags) -> EpisodeColumns:
    """What is left of the episodes, as if the other rows had been removed."""
    if kept.all():
        return columns
    ends = columns.lengths.cumsum()
    lengths = np.add.reduceat(kept, ends - columns.lengths, dtype=np.int64)
    left, has_end = lengths > 0, kept[ends - 1]
    return columns._replace(
        ids=columns.ids[kept],
        lengths=lengths[left],
        partitions=columns.partitions[left],
        streams=columns.streams[left],
        finished=(columns.finished & has_end)[left],
        terminated=(columns.terminated & has_end)[left],
        ended=columns.ended[left],
        complete=(columns.complete & (lengths == columns.lengths))[left],
        attrs=columns.attrs and list(compress(columns.attrs, left.tolist())),
    )


def rows_of_episodes(columns: EpisodeColumns, ids: Ids) -> Ids:
    """All rows of the episodes that have one of these."""
    episodes = columns.lengths.cumsum().searchsorted(np.flatnonzero(np.isin(columns.ids, ids)), "right")
    is_touched = np.bincount(episodes, minlength=len(columns.lengths)) > 0
    return columns.ids[is_touched.repeat(columns.lengths)]


def table_of(source: Source, partition: Name | None) -> dict[str, NDArray[Any]]:
    columns = source.episodes(partition)
    firsts = columns.lengths.cumsum() - columns.lengths
    table = {
        "first_id": columns.ids[firsts],
        "partition": columns.partitions,
        "stream": columns.streams,
        "length": columns.lengths,
        **returns_of(source, columns.ids, firsts),
        "terminated": columns.terminated,
        "complete": columns.complete,
    }
    attrs = columns.attr_columns()
    return table | {column: _flat(attrs[name]) for name, column in attr_column_names(table, attrs).items()}


def _flat(column: NDArray[Any]) -> NDArray[Any]:
    """pandas takes arrays as values only in a column of objects."""
    return column if column.ndim == 1 else np.fromiter(column, object, len(column))


def attr_column_names(taken: Collection[str], attrs: Collection[str]) -> dict[str, str]:
    """An attr never hides another column."""
    names = {}
    for name in attrs:
        names[name] = name
        while names[name] in taken or (names[name] != name and names[name] in attrs):
            names[name] = f"attrs/{names[name]}"
    return names


def returns_of(source: Source, ids: Ids, firsts: Ids) -> dict[str, Floats]:
    """`return` is the sum of every reward. Several agents also get a column each."""
    if not source.has_fields():
        return {"return": np.empty(0)}
    plan = source.prepare(EVERY_FIELD).selection.plan
    each: dict[str, Floats] = {}
    totals = []
    for name, agent in _rewards(plan).items():
        sums = _sums(source, plan, name, ids, firsts)
        totals.append(sums[:, 0] if sums.shape[1] == 1 else sums.sum(axis=1))
        if 1 < sums.shape[1] <= _MOST_AGENT_COLUMNS:
            each |= {f"return{agent}/{k}": sums[:, k].copy() for k in range(sums.shape[1])}
        elif agent:
            each[f"return{agent}"] = totals[-1]
    return {"return": np.sum(totals, axis=0) if totals else np.full(len(firsts), np.nan), **each}


def _rewards(plan: Plan) -> dict[str, str]:
    """The flat names of the rewards that are real numbers, each with what tells it from the others."""
    return {
        plan.schema.names[index]: "".join(f"/{key}" for key in plan.roles.agent_of[index])
        for index in plan.roles.reward
        if plan.schema.fields[index].dtype.kind != "c"
    }


def _sums(source: Source, plan: Plan, name: str, ids: Ids, firsts: Ids) -> Floats:
    """By episode, and by agent where the field has a fixed shape. The first axis is the agents'."""
    field, real = plan.schema.by_name()[name], RealValues(plan, name)
    shape = [] if is_ragged(field) else [n or 0 for n in field.shape or ()]
    agents = shape[0] if math.prod(shape) > 1 else 1
    sums, step = np.zeros((len(firsts), agents)), block_rows([field])
    for start in range(0, len(ids), step):
        block = ids[start : start + step]
        batch = source.read(block, real.read_plan, None)
        values = real.zeroed(batch[name], real.among(batch))
        if is_ragged(field):
            values = np.array([row.sum(dtype=np.float64) for row in values])
        if values.size != len(block) * agents:
            values = values.reshape(len(block), agents, -1 if values.size else 0).sum(
                axis=2, dtype=np.float64
            )
        low, high = firsts.searchsorted(start, "right") - 1, firsts.searchsorted(start + len(block))
        cuts = np.maximum(firsts[low:high] - start, 0)
        sums[low:high] += np.add.reduceat(values.reshape(len(block), agents).astype(np.float64), cuts)
    return sums


def split_rows(columns: EpisodeColumns, fraction: float, seed: int | None) -> tuple[Ids, Ids]:
    """The second part has that fraction of the episodes. Unless it is 0 or 1, neither part is empty."""
    count = len(columns.lengths)
    size = round(fraction * count)
    if 0 < fraction < 1:
        if count < 2:
            raise NotEnoughRows(
                f"a split needs at least 2 episodes, and there {'is only 1' if count else 'are none'}. Rows "
                "make one episode until a flag such as terminated, or end_episode(), ends it"
            )
        size = min(max(size, 1), count - 1)
    is_second = np.repeat(np.random.default_rng(seed).permutation(count) < size, columns.lengths)
    return columns.ids[~is_second], columns.ids[is_second]
