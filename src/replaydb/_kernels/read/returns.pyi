from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.memory.layout import Column
from replaydb._kernels.table.table import Table

def packed_returns(
    table: Table,
    reward: Column,
    ids: NDArray[np.int64],
    n: int,
    gamma: float,
    stop_at_flags: bool,
    from_first: dict[int, Column],
    from_last: dict[int, Column],
) -> tuple[dict[int, Any], NDArray[np.int64], NDArray[Any], NDArray[Any], NDArray[np.int64]]: ...
def terminations() -> list[bool]: ...
def discounted_sums(rewards: NDArray[Any], gamma: float) -> NDArray[Any]: ...
