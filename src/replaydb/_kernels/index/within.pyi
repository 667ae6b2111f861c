import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.rule import StartRule
from replaydb._kernels.table.table import Table

def starts_in_episode(
    table: Table, ids: NDArray[np.int64], rule: StartRule, fractions: NDArray[np.float64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
def places_of(table: Table, ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
