import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.table import Table

class Eviction:
    def __init__(self, table: Table, order: str, by_episode: bool, lottery: int) -> None: ...
    def trim(self, table: Table) -> None: ...
    def next_victims(
        self, table: Table, partition: Partition, most: int
    ) -> tuple[NDArray[np.uint64], NDArray[np.int64]]: ...

def forget_victims(table: Table) -> None: ...
