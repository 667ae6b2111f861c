import numpy as np
from numpy.typing import NDArray

def recent_masses(recency: tuple[int, float], counts: NDArray[np.int64]) -> NDArray[np.float64]: ...
def recent_chances(
    recency: tuple[int, float], count: int, ages: NDArray[np.int64]
) -> NDArray[np.float64]: ...
