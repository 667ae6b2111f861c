from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.table.table import Table

_Ids: TypeAlias = NDArray[np.int64]

def follow(
    table: Table, ids: _Ids, length: int, cross_episodes: bool, mark_first: bool
) -> tuple[_Ids, _Ids, _Ids, NDArray[np.bool_] | None]: ...
def count_steps(table: Table, ids: _Ids, most: int) -> _Ids: ...
def pick_in_episode(table: Table, ids: _Ids, fractions: NDArray[np.float64], from_start: bool) -> _Ids: ...
