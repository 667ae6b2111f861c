"""Plain Python data as MessagePack, for object fields and checkpoint meta. Decoding runs no code.

None, bool, float, str, bytes and 64-bit ints stand for themselves. Everything else is an array whose
first element is one of the tags below.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from replaydb._values import CONVERSION_ERRORS, from_tensor, is_foreign
from replaydb.errors import CorruptionError, ReplayError, SchemaError

MAX_DEPTH = 64

_LIST, _TUPLE, _DICT, _ARRAY, _SCALAR, _BIG_INT, _OBJECT_ARRAY, _COMPLEX, _EXTRA = range(9)
_PLAIN_KINDS = "biufcSUmM"


class Extra:
    """A kind of value that only a checkpoint's meta may hold."""

    def parts(self) -> list[Any]:
        """Storable values, from which the `extra` of `decode` makes it again."""
        raise NotImplementedError


_MakeExtra = Callable[[list[Any]], Any] | None


def encode(value: Any, name: str) -> bytes:
    try:
        return msgspec.msgpack.encode(_tagged(value, name, 0))
    except (UnicodeEncodeError, msgspec.EncodeError) as error:
        raise SchemaError(f"{name} cannot be stored: {error}") from None


# Before msgspec 0.21, its error is no ValueError.
UNDECODABLE = (
    msgspec.DecodeError, ValueError, TypeError, LookupError, OverflowError, RecursionError, SyntaxError
)  # fmt: skip


def decode(data: bytes | memoryview, extra: _MakeExtra = None) -> Any:
    try:
        return _untagged(msgspec.msgpack.decode(data), extra)
    except ReplayError:  # From a signal handler, and not about these bytes.
        raise
    except UNDECODABLE as error:
        raise CorruptionError(f"the store is damaged: an object cannot be decoded ({error})") from error


def _tagged(value: Any, name: str, depth: int) -> Any:
    if value is None or type(value) in (bool, float, str, bytes):
        return value
    if type(value) is int:
        fits = -(1 << 63) <= value < 1 << 64
        return (
            value if fits else [_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]
        )
    if depth == MAX_DEPTH:
        raise SchemaError(f"{name} nests more than {MAX_DEPTH} deep, or contains itself")
    if isinstance(value, list | tuple):
        return [_LIST if isinstance(value, list) else _TUPLE, *(_tagged(v, name, depth + 1) for v in value)]
    if isinstance(value, Mapping):
        parts = [_tagged(part, name, depth + 1) for item in value.items() for part in item]
        if type(value) is not dict or list in map(type, parts[::2]):
            _check_keys(parts[::2], name)
        return [_DICT, *parts]
    if type(value) is complex:
        return [_COMPLEX, value.real, value.imag]
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__"):
        array = _array_of(value, name)
        if array.dtype.kind == "O":
            return [_OBJECT_ARRAY, array.shape, *(_tagged(v, name, depth + 1) for v in array.ravel())]
        if array.dtype.kind in _PLAIN_KINDS and array.itemsize and not is_foreign(array.dtype):
            tag = _SCALAR if isinstance(value, np.generic) else _ARRAY
            return [tag, array.dtype.str, array.shape, array.ravel().view(np.uint8).data]
        raise SchemaError(f"{name} contains an array of dtype {array.dtype}: convert it, as with tolist()")
    if isinstance(value, Extra):
        return [_EXTRA, *(_tagged(part, name, depth + 1) for part in value.parts())]
    raise SchemaError(
        f"{name} contains a {type(value).__name__}, which cannot be stored without pickle. Use None, bool, "
        "int, float, str, bytes, arrays, and lists, tuples and dicts of them"
    )


def _array_of(value: Any, name: str) -> NDArray[Any]:
    if isinstance(value, np.str_ | np.bytes_) and len(np.asarray(value).item()) != len(value):
        raise SchemaError(f"{name} contains a NumPy string whose last NUL would be lost: pass a str or bytes")
    try:
        return from_tensor(value)
    except ReplayError:  # From a signal handler.
        raise
    except CONVERSION_ERRORS as error:
        raise SchemaError(
            f"{name} contains a {type(value).__name__} that cannot be stored: {error}"
        ) from None


def _check_keys(tagged: list[Any], name: str) -> None:
    """Reads them back. A tensor is hashed by identity, but the array that it becomes cannot be a key."""
    try:
        distinct = len(set(map(_untagged, tagged)))
    except TypeError:
        raise SchemaError(
            f"{name} contains a dict with a key, such as a tensor, that could not be a key when read back. "
            "Use strings, numbers or tuples of them; for an optimizer, save its state_dict()"
        ) from None
    if distinct < len(tagged):
        raise SchemaError(f"{name} contains a dict with keys that would be equal when read back: rename one")


def _untagged(node: Any, extra: _MakeExtra = None) -> Any:
    if node is None or type(node) in (bool, int, float, str, bytes):
        return node
    if type(node) is not list:
        raise TypeError(f"unexpected {type(node).__name__}")
    tag, *parts = node
    if tag in (_ARRAY, _SCALAR):
        spelling, shape, data = parts
        if type(spelling) is not str or spelling[1] not in _PLAIN_KINDS or not spelling[2].isdigit():
            raise TypeError(f"unexpected dtype {spelling!r}")
        dtype = np.dtype(spelling)
        if dtype.kind not in _PLAIN_KINDS:
            raise TypeError(f"unexpected dtype {spelling!r}")
        array = np.frombuffer(data, dtype).reshape(shape).copy()
        return array[()] if tag == _SCALAR else array
    if tag == _BIG_INT:
        return int.from_bytes(parts[0], "little", signed=True)
    if tag == _COMPLEX:
        return complex(*parts)
    if tag == _OBJECT_ARRAY:
        shape, *items = parts
        if not all(type(n) is int for n in shape) or math.prod(shape) != len(items):
            raise ValueError("an array's shape does not match its items")
        return np.fromiter(map(_untagged, items), object, len(items)).reshape(shape)
    items = [_untagged(part, extra) for part in parts]
    if tag == _EXTRA and extra is not None:
        return extra(items)
    if tag == _DICT:
        return dict(zip(items[::2], items[1::2], strict=True))
    return {_LIST: list, _TUPLE: tuple}[tag](items)
