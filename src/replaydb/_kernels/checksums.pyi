from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

def block_sums(views: Sequence[memoryview], block: int, threads: int = 1) -> NDArray[np.uint64]: ...
