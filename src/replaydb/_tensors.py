"""Turns one NumPy array into a PyTorch tensor or a JAX array, without changing its values unnoticed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._extras import require

_WIDEST_ITEMSIZE = {"b": 1, "i": 8, "u": 8, "f": 8, "c": 16}
_ON_MPS = {"d": np.float32, "D": np.complex64}  # Apple's GPUs have no 64-bit floats.


def to_torch(array: NDArray[Any], device: Any = None, *, non_blocking: bool = False) -> Any:
    """Returns a tensor of the array's dtype and shape. On the CPU it shares the array's memory.

    On an MPS device, 64-bit floats are rounded to 32 bits, and one that does not fit is a `ValueError`.
    With `non_blocking`, a copy to a CUDA device goes through pinned memory and returns before it has ended.
    """
    torch = require("torch", "torch")
    device = None if device is None else torch.device(device)
    array = for_torch(array, device)
    if not (array.flags.writeable and array.flags.aligned) or min(array.strides, default=0) < 0:
        array = array.copy()  # Tensors cannot be read-only, misaligned or reversed.
    tensor = torch.from_numpy(array)
    if device is None:
        return tensor
    if non_blocking and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def for_torch(array: NDArray[Any], device: Any) -> NDArray[Any]:
    """In the dtype that `to_torch` gives it on this `torch.device`."""
    array = _plain_numbers(array, "PyTorch")
    if device is not None and device.type == "mps" and array.dtype.char in _ON_MPS:
        return _narrow(array, np.dtype(_ON_MPS[array.dtype.char]), "MPS", "Use another device")
    return array


def to_jax(array: NDArray[Any]) -> Any:
    """Returns a JAX array on the default device. On the CPU, JAX may share the array's memory.

    Unless `jax_enable_x64` is set, JAX holds 64-bit numbers in 32 bits. Floats are then rounded;
    a number that does not fit is a `ValueError`, where JAX would wrap it around or make it infinite.
    """
    return require("jax", "jax").device_put(for_jax(array))


def for_jax(array: NDArray[Any]) -> NDArray[Any]:
    """In the dtype that `to_jax` gives it."""
    jax = require("jax", "jax")
    array = _plain_numbers(array, "JAX")
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype != array.dtype:
        array = _narrow(array, dtype, "JAX", 'Call jax.config.update("jax_enable_x64", True)')
    return array


def _plain_numbers(array: NDArray[Any], framework: str) -> NDArray[Any]:
    """Returns `array` with a dtype that both frameworks know: a number in the machine's byte order."""
    array = np.asarray(array)
    dtype = array.dtype
    if not 0 < dtype.itemsize <= _WIDEST_ITEMSIZE.get(dtype.kind, 0):
        raise TypeError(f"{framework} has no dtype like {dtype}. Leave this field out with fields=[...].")
    if not dtype.isnative:
        array = array.astype(dtype.newbyteorder("="))
    # NumPy has two 64-bit unsigned types that compare equal, and PyTorch takes only one.
    return array.view(np.uint64) if dtype.char == "Q" else array


def _narrow(array: NDArray[Any], dtype: np.dtype[Any], who: str, way_out: str) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    changed = narrow != array if dtype.kind in "iu" else np.isfinite(narrow) != np.isfinite(array)
    if changed.any():
        raise ValueError(
            f"{who} would narrow {array.dtype} to {dtype}, which cannot hold {array[changed][0]}. "
            f"{way_out}, or leave this field out with fields=[...]."
        )
    return narrow
