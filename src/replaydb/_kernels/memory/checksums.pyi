from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.memory.arena import Region

def first_damaged(file: Region, blocks: NDArray[np.int64], threads: int) -> int: ...
def block_sums(views: Sequence[memoryview], block: int, threads: int = 1) -> NDArray[np.uint64]: ...
