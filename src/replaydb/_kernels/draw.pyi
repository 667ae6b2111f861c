import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.partition import Partition, Starts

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
    ) -> tuple[NDArray[np.int64], NDArray[np.float64] | float, NDArray[np.float32] | None]: ...

def measure(partitions: list[Partition], starts: list[Starts] | None) -> list[tuple[int, int, float]]: ...
def all_have_rows(partitions: list[Partition]) -> bool: ...
