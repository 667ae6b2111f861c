from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.rule import StartRule
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.table import Table

class Pools:
    def totals(self) -> tuple[int, int, float]: ...
    def each(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]: ...

def all_pools(table: Table, rule: StartRule) -> Pools: ...
def some_pools(
    partitions: list[Partition], rule: StartRule, shares: Sequence[float] | None = None
) -> Pools: ...
def default_priority(table: Table) -> float: ...
