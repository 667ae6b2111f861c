from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.partition import Partition
from replaydb._kernels.pools import Pools
from replaydb._kernels.windows import Starts

_Drawn: TypeAlias = tuple[NDArray[np.int64], NDArray[np.float64] | float, NDArray[np.float32] | None]

class Drawer:
    generator: np.random.Generator
    def __init__(self, generator: np.random.Generator) -> None: ...
    def draw(
        self,
        partitions: list[Partition],
        size: int,
        starts: list[Starts] | None,
        shares: list[float] | None,
        replace: bool,
        beta: float | None,
    ) -> _Drawn: ...
    def draw_from(
        self, pools: Pools, size: int, equally: bool, replace: bool, beta: float | None
    ) -> _Drawn: ...

def measure(partitions: list[Partition], starts: list[Starts] | None) -> list[tuple[int, int, float]]: ...
