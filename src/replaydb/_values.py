"""Turns what users pass into a field's arrays, ids or an option's value, or says why it cannot."""

import array as typed
import heapq
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels import ROW_BITS
from replaydb._kernels.write.nesting import holds_only
from replaydb._wide_ints import wide_array
from replaydb.errors import SchemaError

Shape = tuple[int | None, ...]
Key = TypeVar("Key")

# What NumPy, torch and JAX raise for a value that is no plain array, such as a sparse tensor.
CONVERSION_ERRORS = (ValueError, TypeError, RuntimeError, AttributeError)

_MAX_AXES = 64  # NumPy's.
_PLAIN_TYPES = frozenset({bool, int, float, np.ndarray, *np.sctypeDict.values()})
_FLOAT_TYPES = frozenset({float, np.float32, np.float64})
_FLAT_SEQUENCES = (str, bytes, bytearray, memoryview, range, typed.array)
_ROW_MASK = _MOST_STEPS = (1 << ROW_BITS) - 1


class _NotPlainError(ValueError):
    """A value that NumPy would change in silence, or never finish reading."""


def number_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The one native spelling of a number or bool dtype."""
    if dtype.kind not in "biufc" or is_foreign(dtype):
        raise TypeError(f"dtype {dtype} is not a number, bool or object dtype of NumPy's own")
    return np.dtype(dtype.name)


def is_foreign(dtype: np.dtype[Any]) -> bool:
    """Such as bfloat16. A program that has not imported its package could not read it."""
    return dtype.num >= 256 and dtype.kind != "T"  # NPY_USERDEF; NumPy's strings are numbered there too.


def is_python_number(value: object) -> bool:
    """True for a plain number, or a list of them: values that have no dtype of their own."""
    if isinstance(value, list | tuple):
        return all(map(is_python_number, value))
    return isinstance(value, int | float) and not isinstance(value, np.generic)


def is_dict(value: object) -> bool:
    """A mapping; or something with its methods, as Tianshou's `Batch` has. A pandas column is an array."""
    if isinstance(value, Mapping):
        return True
    return hasattr(value, "keys") and hasattr(value, "items") and not hasattr(type(value), "__array__")


def as_dict(value: Any) -> dict[Any, Any]:
    """A shallow copy. Tianshou's `Batch` holds None for what it does not have."""
    if isinstance(value, Mapping):
        return dict(value)
    return {key: item for key, item in value.items() if item is not None}


def from_tensor(value: Any) -> NDArray[Any]:
    """An array for a NumPy, torch or JAX value. Floats that NumPy lacks, such as bfloat16, become float32."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().resolve_conj().resolve_neg()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    elif type(value) not in _PLAIN_TYPES:
        _check_plain(value, 0)
    array = wide_array(value)
    return array.astype(np.float32) if is_foreign(array.dtype) and "float" in array.dtype.name else array


def _check_plain(value: Any, depth: int) -> None:
    if isinstance(value, np.ndarray):
        if np.ma.is_masked(value):
            raise _NotPlainError(
                "it has masked entries, and a mask is not stored. Pass array.filled(value), and "
                "np.ma.getmaskarray(array) beside it if you need the mask"
            )
    elif type(value) is list or (isinstance(value, Sequence) and not isinstance(value, _FLAT_SEQUENCES)):
        if depth == _MAX_AXES:
            raise _NotPlainError(f"it nests more than {_MAX_AXES} deep, or contains itself")
        if not holds_only(value, _PLAIN_TYPES, _MAX_AXES - depth):
            for item in value:
                _check_plain(item, depth + 1)


def _with_exact_integers(value: Sequence[Any], array: NDArray[Any]) -> NDArray[Any]:
    """NumPy reads a list as float64 if it has a float, or mixes int64 with uint64, as `[2**63, 1]` does."""
    size = np.abs(array)
    if not ((size >= 2.0**53) & (size <= 2.0**64)).any():
        return array
    given = np.array(value, object)
    whole = [int(item) for item in given.flat if isinstance(item, Integral)]
    if len(whole) == array.size and min(whole) >= 0:
        return np.array(whole, np.uint64).reshape(array.shape)
    if changed := [item for item in whole if item != float(item)]:
        raise _NotPlainError(f"as a float, {changed[0]} would be rounded. Pass an array of one dtype")
    return array


def as_array(value: Any, name: str) -> NDArray[Any]:
    try:
        is_list = isinstance(value, list | tuple) and len(value)
        if is_list and hasattr(value[0], "detach"):
            value = [from_tensor(item) for item in value]
        array = from_tensor(value)
        if is_list and array.dtype.char in "dD" and not holds_only(value, _FLOAT_TYPES, _MAX_AXES):
            array = _with_exact_integers(value, array)
    except _NotPlainError as error:
        raise SchemaError(f"field {name!r} cannot be stored: {error}") from None
    except CONVERSION_ERRORS as error:
        try:
            shapes = [from_tensor(item).shape for item in value]
            other = next(shape for shape in shapes if shape != shapes[0])
        except (*CONVERSION_ERRORS, StopIteration):
            raise SchemaError(f"field {name!r} cannot be made into an array: {error}") from None
        raise SchemaError(
            f"field {name!r} mixes shapes {shapes[0]} and {other}.{_ragged_advice(name, shapes[0], other)}"
        ) from None
    if array.dtype.kind not in "biufc":
        what = "a dict" if isinstance(value, Mapping) else f"{type(value).__name__} (dtype {array.dtype})"
        raise SchemaError(
            f"field {name!r} must be numbers or bools that fit in 64 bits, not {what}. "
            f"For other data, declare fields={{{name!r}: rdb.Field(dtype=object)}}"
        )
    return array


def as_rows(value: Any, name: str) -> Any:
    """Checks that a value given to `extend` has a first axis."""
    if (
        isinstance(value, str | bytes | Mapping)
        or not hasattr(value, "__len__")
        or not getattr(value, "ndim", 1)
    ):
        raise SchemaError(
            f"field {name!r} needs one value per row, on its first axis or in a list, not a single "
            f"{type(value).__name__}. For one row, use add()"
        )
    try:
        len(value)
    except CONVERSION_ERRORS as error:
        raise SchemaError(f"field {name!r} cannot be split into rows: {error}") from None
    return value


def _ragged_advice(name: str, expected: Shape, found: Shape) -> str:
    if len(expected) != len(found):
        return ""
    varying = tuple(a if a == b else None for a, b in zip(expected, found, strict=True))
    return f" If its length varies by row, declare fields={{{name!r}: rdb.Field(shape={varying})}}"


def conform(value: Any, name: str, shape: Shape, dtype: np.dtype[Any], many: bool = False) -> NDArray[Any]:
    """A C-contiguous array of exactly this dtype and shape, with a leading axis if `many`."""
    array = as_array(as_rows(value, name) if many else value, name)
    if array.shape == (0,) and (many or None in shape):  # An empty list says nothing about the other axes.
        array = array.reshape([0] * many + [n or 0 for n in shape])
    found = array.shape[many:]
    if len(found) != len(shape) or any(n not in (None, m) for n, m in zip(shape, found, strict=True)):
        raise SchemaError(
            f"field {name!r} has shape {shape}, but was given {'rows of ' * many}shape {found}."
            + _ragged_advice(name, shape, found)
        )
    if array.dtype != dtype:
        array = _cast(array, name, dtype)
    return np.require(array, requirements=["C", "A"]).view(dtype)


def equal_numbers(these: NDArray[Any], those: NDArray[Any]) -> NDArray[np.bool_]:
    """`==`, without the rounding with which NumPy compares a 64-bit integer and a float."""
    whole, other = (these, those) if these.dtype.kind in "iu" else (those, these)
    with np.errstate(all="ignore"):
        equal = whole == other
        if whole.dtype.kind in "iu" and other.dtype.kind in "iufc":
            equal = equal & (other.real.astype(whole.dtype) == whole)
            if other.dtype.kind in "fc":  # Arm casts what is just too large to the largest integer.
                equal = equal & (other.real != float(np.iinfo(whole.dtype).max + 1))
    return np.asarray(equal)


def _cast(array: NDArray[Any], name: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    if array.dtype.kind in "fc" and dtype.kind in (array.dtype.kind, "c"):
        return array.astype(dtype)
    real = array if dtype.kind == "c" else array.real
    with np.errstate(all="ignore"):
        cast = real.astype(dtype)
        if array.dtype.kind == "c" and dtype.kind == "f":
            kept = array.imag == 0
        else:
            kept = equal_numbers(cast, array)
    if not np.all(kept):
        raise SchemaError(
            f"field {name!r} has dtype {dtype}, which cannot hold the value {array[~kept].flat[0]}. "
            "Convert it, or declare a dtype that can, as in "
            f"fields={{{name!r}: rdb.Field(dtype={str(array.dtype)!r})}}"
        )
    return cast


def as_option_array(value: Any, name: str) -> NDArray[Any]:
    """For an argument that is no field, such as ids."""
    try:
        return from_tensor(value)
    except CONVERSION_ERRORS as error:
        raise ValueError(f"{name} cannot be made into an array: {error}") from None


def copied_ids(ids: Any) -> NDArray[Any]:
    """A private copy: int64, unless the ids came in fewer bits, which `as_ids` has to see."""
    array = ids if type(ids) is np.ndarray else as_option_array(ids, "ids")
    if array.dtype.kind not in "iu" and array.size:
        raise ValueError(f"ids must be integers, such as batch.ids, not {array.dtype} values")
    if array.itemsize < 8 and array.size:
        return array.copy()
    return array.astype(np.int64, "C").view(np.int64)


def as_ids(ids: Any, ends: Callable[[], Iterable[int]] | None = None) -> NDArray[np.int64]:
    """A private int64 copy.

    `jax.jit` cuts ids to their low 32 bits. Given `ends`, which lists the id after each partition's last, a
    narrow id stands for the one row, live or evicted, that has those bits. If several do, it is refused.
    """
    array = copied_ids(ids)
    if array.itemsize == 8 or ends is None:
        return array.astype(np.int64, copy=False)
    # How many rows each partition has ever had, and its first id.
    spans = [(end & _ROW_MASK, end & ~_ROW_MASK) for end in ends()]
    (longest, first_id), (second_longest, _) = heapq.nlargest(2, [*spans, (0, 0), (0, 0)])
    low = array.astype(np.uint32).astype(np.int64)
    like_padding = (low == (1 << 32) - 1) & (low < longest)
    ambiguous = (low < max(second_longest, longest - (1 << 32))) | like_padding
    if ambiguous.any():
        raise ValueError(
            f"these ids have fewer than 64 bits, so {array[ambiguous].flat[0]} could stand for several rows. "
            "jax.jit cuts ids to int32: keep batch.ids outside the jitted function and pass it as it is, or "
            'call jax.config.update("jax_enable_x64", True). Ids that were never cut can be given as int64'
        )
    return np.where(low < longest, first_id + low, array)


def as_offsets(value: Any, name: str) -> NDArray[np.int64]:
    """A private copy of a list of steps, or of several."""
    array = as_option_array(value, name)
    if array.ndim == 0 or array.dtype.kind not in "iuf":
        raise TypeError(
            f"{name} must be a list of whole numbers, such as [-1, 0] or range(16), not {value!r}"
        )
    if array.shape[-1] == 0:
        raise ValueError(f"{name} are empty: give at least one step")
    if array.dtype.kind == "f" and (array != np.floor(array)).any():
        raise ValueError(f"{name} must be whole numbers of steps, not {array[array != np.floor(array)][0]}")
    if array.size and not -_MOST_STEPS <= float(array.min()) <= float(array.max()) <= _MOST_STEPS:
        raise ValueError(f"{name} may be at most {_MOST_STEPS:,} steps either way")
    return array.astype(np.int64, "C")


def as_flag(value: Any, name: str) -> bool:
    """True or False, which may be written as 0 or 1, or be an array's only item. None is False."""
    if value is True or value is False or value is None:
        return bool(value)
    item = value.item() if math.prod(getattr(value, "shape", [0])) == 1 else value
    if not isinstance(item, int | float):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    if item not in (0, 1):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(item)


def as_count(value: Any, name: str, least: int = 1) -> int:
    """A whole number, which may be written as a float such as 1e6."""
    if type(value) is int and least <= value < 1 << 62:
        return value
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not least <= value < 1 << 62 or value != int(value):
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def as_shares(shares: Mapping[Key, float], name: str) -> dict[Key, float]:
    """Those above zero, scaled to sum to 1."""
    largest = max(shares.values(), default=0)
    if largest == 0:
        raise ValueError(f"the shares in {name} are all zero: {dict(shares)}")
    scaled = {key: share / largest for key, share in shares.items() if share}
    total = math.fsum(scaled.values())
    return {key: share / total for key, share in scaled.items()}


def as_seconds(value: Any, name: str) -> float | None:
    """How long to wait: None for ever, and 0 for a deadline that has passed."""
    if value is None or (isinstance(value, Real) and float(value) > threading.TIMEOUT_MAX):
        return None
    return 0.0 if isinstance(value, Real) and value < 0 else as_real(value, name)


def as_real(value: Any, name: str, most: float = float("inf")) -> float:
    """A finite float from 0 to `most`."""
    if type(value) is float and 0 <= value < most:
        return value
    single = math.prod(getattr(value, "shape", ())) == 1
    if isinstance(value, str | bytes | np.complexfloating) or not (single and hasattr(value, "__float__")):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not (0 <= float(value) <= most and np.isfinite(float(value))):
        bound = "and not negative" if most == float("inf") else f"and between 0 and {most:g}"
        raise ValueError(f"{name} must be finite {bound}, not {value!r}")
    return float(value)
