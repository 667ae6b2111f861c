"""Finds the time limits in a step's `infos`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

TIMEOUT = "TimeLimit.truncated"


def timeouts_listed(infos: Any) -> list[Any]:
    return [info is not None and info.get(TIMEOUT, False) for info in infos]


def timeouts_in(infos: Any, count: int) -> list[Any] | None:
    """A flag for each environment, or None if `infos` cannot tell.

    Stable-Baselines3 passes a dict for each environment. Gymnasium's vector environments give one dict of
    arrays, and on autoreset put an ending step's own under "final_info".
    """
    if infos is None:
        return None
    if not isinstance(infos, Mapping):
        return timeouts_listed(infos)
    found = []
    if TIMEOUT in infos:
        found.append(np.logical_and(infos[TIMEOUT], infos.get(f"_{TIMEOUT}", True)))
    if (final := timeouts_in(infos.get("final_info"), count)) is not None:
        found.append(np.array(final, bool))
    if not found:
        return None
    if any(flags.size != count for flags in found):
        raise ValueError(f"infos[{TIMEOUT!r}] needs one flag for each of {count} environments.")
    flags: list[Any] = np.any([flags.ravel() for flags in found], axis=0).tolist()
    return flags
