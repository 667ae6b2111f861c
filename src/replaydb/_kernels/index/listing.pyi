import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.table.partition import Partition

GOES_ON: int
LOST_ROWS: int

def list_episodes(partition: Partition) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
