from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.memory.layout import Column
from replaydb._kernels.table.table import Table

def update_priorities(table: Table, ids: NDArray[np.int64], priorities: NDArray[np.float64]) -> int: ...
def read_priorities(table: Table, ids: NDArray[np.int64]) -> NDArray[np.float64]: ...
def update_fields(table: Table, ids: NDArray[np.int64], values: dict[Column, Any]) -> int: ...
