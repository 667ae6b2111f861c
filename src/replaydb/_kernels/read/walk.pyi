import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.table.table import Table

def walk(
    table: Table, ids: NDArray[np.int64], offsets: NDArray[np.int64], cross_episodes: bool, edge: bool
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]: ...
def begins(table: Table, ids: NDArray[np.int64]) -> NDArray[np.bool_]: ...
