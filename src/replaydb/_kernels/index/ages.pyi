import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.rule import StartRule
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.table import Table

def ids_at(partition: Partition, rule: StartRule, positions: NDArray[np.int64]) -> NDArray[np.int64]: ...
def positions_of(table: Table, rule: StartRule, ids: NDArray[np.int64]) -> NDArray[np.int64]: ...
