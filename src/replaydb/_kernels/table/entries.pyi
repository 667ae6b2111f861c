import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.memory.log import Log
from replaydb._kernels.memory.side import SideColumn
from replaydb._kernels.table.partition import Partition

def replay(log: Log, partitions: list[Partition], columns: list[SideColumn | None]) -> None: ...
def last_stretches(
    log: Log, partitions: list[Partition], columns: list[SideColumn | None], stretches: int
) -> tuple[list[int], NDArray[np.uint8], NDArray[np.int64]]: ...
