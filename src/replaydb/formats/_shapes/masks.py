"""`masks` means many things. Among the names that jaxrl and SERL use, it is 0 only at a termination."""

import numpy as np

from replaydb.formats._columns import find_roles, top
from replaydb.formats._shapes.dataset import Arrays

_NAMES = frozenset({"observations", "actions", "rewards", "masks"})
_DONES = ("dones", "dones_float")


def mask_roles(arrays: Arrays) -> dict[str, str]:
    """Empty if another flag tells terminations, or if `masks` is 0 in mid-episode."""
    done = next((name for name in _DONES if name in arrays), None)
    if not (done and "masks" in arrays and _NAMES.issubset(map(top, arrays))):
        return {}
    pair = arrays["masks"], arrays[done]
    if find_roles(arrays).keys() & {"terminated", "truncated"} or not all(
        own.dtype.kind in "biuf" and own.shape in ((pair[0].length,), (pair[0].length, 1)) for own in pair
    ):
        return {}
    masks, dones = (np.ravel(own.whole()) for own in pair)
    return (
        {"continues": "masks", "done": done} if ((masks == 1) | ((masks == 0) & (dones == 1))).all() else {}
    )
