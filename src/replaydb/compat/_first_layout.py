"""Reads the saves of `ReplayMemory` and `MultiEnvReplayBuffer` from replaydb 1.0.0, which have no forms."""

from itertools import repeat, starmap
from typing import Any

from replaydb.batch import Batch
from replaydb.compat._row_layout import Unpickle
from replaydb.formats._legacy.multi_env import FIELDS


def unpack(meta: Any, batch: Batch, unpickle: Unpickle) -> list[Any]:
    if "elements" not in meta:
        return list(zip(*(batch[name] for name in FIELDS), strict=True))
    count = len(batch.ids)
    columns: list[Any] = [
        starmap(dict, repeat((), count))
        if form == "empty"
        else (batch[name].tolist() if form == "python" else batch[name])
        for name, form in meta["elements"]
    ]
    container: Any = list if meta["container"] == "list" else tuple
    rows = list(map(container, zip(*columns, strict=True))) or [None] * count
    # A row unlike the first is in `whole`: pickled, or alone in a list.
    for index, whole in enumerate(batch.get("whole", ())):
        if whole is not None:
            rows[index] = unpickle(whole) if type(whole) is bytes else whole[0]
    return rows
