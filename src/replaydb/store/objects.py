"""Plain Python data as MessagePack, for object fields and checkpoint meta. Decoding runs no code.

None, bool, float, str, bytes and 64-bit ints stand for themselves. Everything else is an array whose
first element is one of the tags below.
"""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from replaydb._values import from_tensor
from replaydb.errors import CorruptionError, ReplayError, SchemaError

MAX_DEPTH = 64

_LIST, _TUPLE, _DICT, _ARRAY, _SCALAR, _BIG_INT, _OBJECT_ARRAY, _COMPLEX = range(8)
_PLAIN_KINDS = "biufcSUmM"


def encode(value: Any, name: str) -> bytes:
    try:
        return msgspec.msgpack.encode(_tagged(value, name, 0))
    except (UnicodeEncodeError, msgspec.EncodeError) as error:
        raise SchemaError(f"{name} cannot be stored: {error}") from None


def decode(data: bytes | memoryview) -> Any:
    try:
        return _untagged(msgspec.msgpack.decode(data))
    except ReplayError:  # From a signal handler, and not about these bytes.
        raise
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, SyntaxError) as error:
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
        return [_DICT, *(_tagged(part, name, depth + 1) for item in value.items() for part in item)]
    if type(value) is complex:
        return [_COMPLEX, value.real, value.imag]
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__"):
        array = from_tensor(value)
        if array.dtype.kind == "O":
            return [_OBJECT_ARRAY, array.shape, *(_tagged(v, name, depth + 1) for v in array.flat)]
        if array.dtype.kind in _PLAIN_KINDS:
            tag = _SCALAR if isinstance(value, np.generic) else _ARRAY
            return [tag, array.dtype.str, array.shape, array.ravel().view(np.uint8).data]
    raise SchemaError(
        f"{name} contains a {type(value).__name__}, which cannot be stored without pickle. Use None, bool, "
        "int, float, str, bytes, arrays, and lists, tuples and dicts of them"
    )


def _untagged(node: Any) -> Any:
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
    items = [_untagged(part) for part in parts]
    if tag == _DICT:
        return dict(zip(items[::2], items[1::2], strict=True))
    return {_LIST: list, _TUPLE: tuple}[tag](items)
