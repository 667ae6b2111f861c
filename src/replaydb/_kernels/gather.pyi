from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.layout import Column
from replaydb._kernels.table import Table

def gather(
    table: Table, columns: list[Column], ids: NDArray[np.int64], pad: bool = False, check: bool = False
) -> list[Any]: ...
