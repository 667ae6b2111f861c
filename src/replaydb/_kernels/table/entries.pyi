import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.memory.log import Log
from replaydb._kernels.table.partition import Partition

def replay(log: Log, partitions: list[Partition], priorities: bool) -> None: ...
def last_stretches(
    log: Log, partitions: list[Partition], priorities: bool, stretches: int
) -> tuple[list[int], NDArray[np.uint8], NDArray[np.int64]]: ...
