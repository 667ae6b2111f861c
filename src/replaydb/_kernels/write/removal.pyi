import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.table.table import Table

def remove(table: Table, places: NDArray[np.int64]) -> int: ...
