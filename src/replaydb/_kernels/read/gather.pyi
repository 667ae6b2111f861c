from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.memory.layout import Column
from replaydb._kernels.table.table import Table

_Key = TypeVar("_Key")

def gather_named(
    table: Table, columns: dict[_Key, Column], ids: NDArray[np.int64], pad: bool = False
) -> dict[_Key, Any]: ...
def gather(
    table: Table, columns: list[Column], ids: NDArray[np.int64], pad: bool = False, check: bool = False
) -> list[Any]: ...
