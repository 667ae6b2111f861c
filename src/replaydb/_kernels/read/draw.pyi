import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.index.pools import Pools
from replaydb._kernels.table.table import Table

class Drawer:
    generator: np.random.Generator
    def __init__(self, generator: np.random.Generator) -> None: ...
    def draw(
        self, table: Table, pools: Pools, size: int, replace: bool, beta: float | None, equally: bool = False
    ) -> tuple[NDArray[np.int64], NDArray[np.float64] | float, NDArray[np.float32] | None]: ...
