"""Joins the shards' episodes into the list that one buffer would give."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from replaydb._engine.episodes import EpisodeColumns
from replaydb._engine.source import Ids, Name
from replaydb._store.attrs import NO_ATTRS


def joined_episodes(answers: Sequence[tuple[EpisodeColumns, Mapping[Name, Ids]]]) -> EpisodeColumns:
    """By partition, and then by the times of their first rows. An episode lies on one shard."""
    parts, nothing = [columns for columns, _ in answers], np.empty(0, np.int64)
    timed = [item for _, by_name in answers for item in by_name.items()]
    rank_of = {name: rank for rank, name in enumerate(dict.fromkeys(name for name, _ in timed))}
    ranks = np.concatenate(
        [nothing, *(np.full(len(times), rank_of[name], np.int64) for name, times in timed)]
    )
    order = np.lexsort((np.concatenate([nothing, *(times for _, times in timed)]), ranks))

    ids, lengths, *others = (np.concatenate(own) for own in zip(*(part[:8] for part in parts), strict=True))
    old_ends, lengths = lengths.cumsum()[order], lengths[order]
    ids = ids[np.arange(len(ids), dtype=np.int64) + np.repeat(old_ends - lengths.cumsum(), lengths)]
    names, attrs = tuple(dict.fromkeys(chain(*(part.attr_names for part in parts)))), None
    if names:
        each = [*chain(*(part.attrs or [NO_ATTRS] * len(part.lengths) for part in parts))]
        attrs = [each[at] for at in order.tolist()]
    return EpisodeColumns._make((ids, lengths, *(column[order] for column in others), attrs, names))
