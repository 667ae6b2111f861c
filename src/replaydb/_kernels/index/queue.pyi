import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.rule import StartRule
from replaydb._kernels.table.table import Table

def give(table: Table, rule: StartRule, ids: NDArray[np.int64]) -> NDArray[np.int64] | None: ...
def take_back(table: Table, ids: NDArray[np.int64], before: NDArray[np.int64]) -> None: ...
