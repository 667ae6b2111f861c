"""What an item's tensors and scalars may be, and how they are kept in object fields."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._store.format import objects
from replaydb._values import from_tensor
from replaydb.errors import SchemaError


def packed_tensor(key: str, value: Any) -> NDArray[Any] | bytes:
    """An array, or the bytes of an .npy file for one with named columns, which an object field lacks."""
    array = from_tensor(value)
    if array.ndim == 0 or (array.dtype.hasobject and not all(type(x) in (str, bytes) for x in array.flat)):
        raise SchemaError(f"{key} must be an array with at least one dimension. Nothing was added.")
    if array.dtype.kind != "V":
        return array
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def unpacked_tensor(packed: NDArray[Any] | bytes) -> Any:
    return np.load(io.BytesIO(packed), allow_pickle=False) if isinstance(packed, bytes) else packed


def own_scalar(key: str, value: Any) -> Any:
    """A copy of `value`, as it will be after a dump and a load."""
    if type(value) in (bool, int, float) or isinstance(value, np.number | np.bool_):
        return value
    try:
        return objects.decode(objects.encode(value, key))
    except SchemaError:
        if isinstance(value, str):
            return objects.decode(objects.encode(str.__str__(value), key))
        array = np.array(value)  # A range or an IntEnum, say.
        if array.dtype.kind not in "biufc":
            raise
        return array[()]


def state_of(key: str, value: Any) -> object:
    """Equal for two scalars only if they are the same in type and content, however they change later."""
    if value is None or type(value) in (bool, int, float, str):
        return id(value), value  # Holding the value keeps its id from being reused.
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return type(value).__name__, value.dtype.str, value.shape, value.tobytes()
    return objects.encode(value if type(value) in (list, dict) else own_scalar(key, value), key)
