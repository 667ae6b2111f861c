"""Reads Python's integers as int64 everywhere. NumPy 1.26 on Windows would make int32 of those that fit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_DEFAULT_IS_NARROW = np.dtype(int).itemsize < 8


def wide_array(value: Any) -> NDArray[Any]:
    """What `np.asarray` gives on Linux."""
    array = np.asarray(value)
    if _DEFAULT_IS_NARROW and array.dtype == np.int32 and _has_python_int(value):
        return array.astype(np.int64)
    return array


def _has_python_int(value: Any) -> bool:
    if isinstance(value, list | tuple | range):
        return any(map(_has_python_int, value))
    return isinstance(value, int) and not isinstance(value, bool)
