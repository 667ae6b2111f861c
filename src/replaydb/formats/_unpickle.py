"""Reads pickles of plain containers and NumPy data, and runs nothing else.

Limiting the globals is not enough. NumPy trusts the state of a pickled array or dtype (object pointers can
be made from raw bytes), and the C unpickler allocates whatever a length or a memo index claims. So each
global maps to a stand-in that checks its arguments, under the Python unpickler, whose opcodes can be
replaced.
"""

import math
import pickle
import re
import struct
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

import numpy as np

from replaydb.formats._source import FormatError

MAX_DEPTH = 64
# Shared references let a small file stand for a huge value. Real files stay far below these bounds.
_MAX_EXPANSION = 1000
_FREE_BYTES = 256 << 20
_BYTES_PER_VALUE = 64

_WAY_OUT = "If you trust the file, load it with pickle yourself and add its rows to a Buffer."
_DTYPE_CODE = re.compile(r"[biufcSUOMm][0-9]{1,9}")
_ATOMS = frozenset({type(None), bool, int, float, complex})


class RefusedPickleError(FormatError, pickle.UnpicklingError):
    """A pickle holds something other than plain containers and NumPy data."""


class DamagedFileError(FormatError):
    """A file is cut short, or does not hold what its name promises."""


class _Queue(deque[Any]):
    """Freeing deeply nested deques overflows the C stack. Python guards a subclass against that."""

    def __reduce__(self) -> Any:
        return deque, (list(self), self.maxlen)


def load(file: IO[bytes], size: int, name: object, way_out: str = _WAY_OUT) -> Any:
    """The next pickle in `file`, which has at most `size` bytes left."""
    try:
        value = _Unpickler(file, size).load()
        _weigh(value, max(_FREE_BYTES, _MAX_EXPANSION * size), {}, 0)
    except _Refusal as refusal:
        raise RefusedPickleError(
            f"{name} was refused: its pickle {refusal}. "
            f"Only plain containers and NumPy data are read. {way_out}"
        ) from None
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Damaged opcodes fail in every way that the stack machine can.
        reason = "it ends too early" if isinstance(error, EOFError) else f"{type(error).__name__}: {error}"
        raise DamagedFileError(f"it is not a whole pickle ({reason})") from error
    return value


class _Refusal(Exception):
    """Its text completes "its pickle ..."."""


class _BoundedFile:
    """Fails on a read past the end before anything is allocated for it."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self._left = size

    def read(self, count: int) -> bytes:
        if not 0 <= count <= self._left:
            raise EOFError
        self._left -= count
        return self._file.read(count)

    def readline(self) -> bytes:
        line = self._file.readline(self._left)
        self._left -= len(line)
        if not line.endswith(b"\n"):
            raise EOFError
        return line


class _Dtype:
    """Stands in for a dtype, so that only the byte order and time unit are taken from its pickled state."""

    def __init__(self, code: object, align: object = False, copy: object = True) -> None:
        if not (isinstance(code, str) and _DTYPE_CODE.fullmatch(code)):
            shown = repr(code[:20]) if isinstance(code, str) else type(code).__name__
            raise _Refusal(f"holds NumPy data of type {shown}, which is not a number, time, text or object")
        self.dtype = np.dtype(object if code[0] == "O" else code)


class _Unpickler(pickle._Unpickler):
    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: IO[bytes], size: int) -> None:
        super().__init__(_BoundedFile(file, size))
        self._budget = 8 * size + 1024
        self._blank_arrays: dict[int, np.ndarray[Any, Any]] = {}
        self._globals: dict[tuple[str, str], Any] = {
            ("collections", "deque"): self._deque,
            ("collections", "OrderedDict"): lambda: OrderedDict(),
            ("_codecs", "encode"): self._encode,
            ("numpy", "dtype"): _Dtype,
            ("numpy", "ndarray"): object(),  # Named as an argument of _reconstruct, never called.
        }
        for core in ("numpy.core", "numpy._core"):
            self._globals[f"{core}.multiarray", "_reconstruct"] = self._blank_array
            self._globals[f"{core}.multiarray", "scalar"] = self._scalar
            self._globals[f"{core}.numeric", "_frombuffer"] = self._frombuffer
        # Protocols before 4 or 5 spell these built-in values as calls.
        for builtins in ("builtins", "__builtin__"):
            self._globals[builtins, "bytes"] = lambda: b""
            self._globals[builtins, "bytearray"] = lambda data=b"": bytearray(self._spend(data, bytes))
            self._globals[builtins, "complex"] = lambda real, imag: complex(float(real), float(imag))
            self._globals[builtins, "set"] = lambda items: set(_keys(self._spend(items, list)))
            self._globals[builtins, "frozenset"] = lambda items: frozenset(_keys(self._spend(items, list)))

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._globals:
            raise _Refusal(f"names the global {f'{module}.{name}'[:200]!r}")
        return self._globals[module, name]

    def _spend(self, data: Any, *types: type) -> Any:
        """Charges for copying `data`, so that one memoised value cannot be copied without end."""
        if type(data) not in types:
            raise ValueError(f"found {type(data).__name__} where {types[0].__name__} belongs")
        self._budget -= len(data)
        if self._budget < 0:
            raise _Refusal("expands to far more than the file's size")
        return data

    def _deque(self, items: Any = (), maxlen: Any = None) -> _Queue:
        return _Queue(self._spend(items, tuple, list), maxlen)

    def _encode(self, text: Any, encoding: Any) -> bytes:
        if type(encoding) is not str or encoding != "latin1":
            raise _Refusal("calls _codecs.encode with a codec other than latin1")
        return str.encode(self._spend(text, str), "latin1")

    def _scalar(self, dtype: _Dtype, data: Any) -> Any:
        if dtype.dtype.kind in "SU" and dtype.dtype.itemsize == 0:
            return dtype.dtype.type()
        return self._frombuffer(data, dtype, (), "C")[()]

    def _frombuffer(self, data: Any, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> Any:
        if dtype.dtype.hasobject:
            raise _Refusal("makes Python objects from raw bytes")
        _check_size(shape, dtype.dtype.itemsize, len(self._spend(data, bytes, bytearray)))
        flat = np.frombuffer(data, dtype.dtype).astype(dtype.dtype.newbyteorder("="), copy=False)
        return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)

    def _blank_array(self, kind: Any, shape: Any, code: Any) -> Any:
        array = np.empty(0, np.int8)
        self._blank_arrays[id(array)] = array
        return array

    def _fill_array(self, array: Any, state: Any) -> None:
        _, shape, dtype, fortran, data = state
        if type(dtype) is not _Dtype:
            raise ValueError("an array has no dtype")
        if dtype.dtype.hasobject:
            if type(data) is not list:
                raise _Refusal("makes Python objects from raw bytes")
            _check_size(shape, 1, len(self._spend(data, list)))
            # NumPy frees nested object arrays by unbounded recursion.
            arrays = (item for item in data if type(item) is np.ndarray)
            if any(item.dtype.hasobject or id(item) in self._blank_arrays for item in arrays):
                raise _Refusal("nests object arrays")
        else:
            _check_size(shape, dtype.dtype.itemsize, len(self._spend(data, bytes)))
        array.__setstate__((1, shape, dtype.dtype, fortran is True, data))
        del self._blank_arrays[id(array)]

    def _load_build(self) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        if type(state) is tuple and id(target) in self._blank_arrays:
            self._fill_array(target, state)
        elif type(state) is tuple and type(target) is _Dtype:
            if any(part is not None for part in state[2:5]):
                raise _Refusal("holds a structured NumPy dtype")
            if target.dtype.kind in "Mm":
                unit, count = state[8][1][:2]
                target.dtype = np.dtype(
                    f"{target.dtype.kind}8[{count:d}{bytes.decode(unit)}]".replace("[1generic]", "")
                )
            target.dtype = target.dtype.newbyteorder(state[1])
        else:
            raise ValueError("it sets the state of something that is not a new array or dtype")

    def _set_items(self, items: list[Any]) -> None:
        if not isinstance(self.stack[-1], dict):
            raise ValueError("it sets items of something that is not a dict")
        self.stack[-1].update(zip(_keys(items[::2]), items[1::2], strict=True))

    def _load_setitem(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._set_items([key, value])

    def _load_setitems(self) -> None:
        self._set_items(self.pop_mark())

    def _load_dict(self) -> None:
        items = self.pop_mark()
        self.stack.append({})
        self._set_items(items)

    def _load_additems(self) -> None:
        items = self.pop_mark()
        set.update(self.stack[-1], _keys(items))

    def _load_frozenset(self) -> None:
        items = self.pop_mark()
        self.stack.append(frozenset(_keys(items)))

    def _load_bytearray8(self) -> None:
        (length,) = struct.unpack("<Q", self.read(8))
        self.stack.append(bytearray(self.read(length)))

    def _load_foreign(self) -> None:
        raise ValueError("it builds an instance of a class, or refers to data outside the file")

    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {
        pickle.BUILD[0]: _load_build,
        pickle.SETITEM[0]: _load_setitem,
        pickle.SETITEMS[0]: _load_setitems,
        pickle.DICT[0]: _load_dict,
        pickle.ADDITEMS[0]: _load_additems,
        pickle.FROZENSET[0]: _load_frozenset,
        pickle.BYTEARRAY8[0]: _load_bytearray8,
    }
    dispatch |= dict.fromkeys(
        pickle.NEWOBJ + pickle.NEWOBJ_EX + pickle.OBJ + pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _load_foreign
    )
    dispatch |= dict.fromkeys(
        pickle.PERSID + pickle.BINPERSID + pickle.NEXT_BUFFER + pickle.READONLY_BUFFER, _load_foreign
    )


def _check_size(shape: Any, itemsize: int, length: int) -> None:
    if type(shape) is not tuple or len(shape) > 32 or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError("an array's shape is not a tuple of counts")
    if itemsize == 0 or math.prod(shape) * itemsize != length:
        raise ValueError("an array's shape does not match its data")
    if length == 0 and math.prod(filter(None, shape)) > 1 << 31:
        raise ValueError("an empty array claims a huge shape")


def _keys(keys: list[Any]) -> list[Any]:
    """Returns `keys` if they are cheap to hash: a nested tuple is hashed by unbounded recursion."""
    for key in keys:
        if type(key) in (tuple, frozenset):
            parts = [key]
            for part in parts:
                if type(part) in (tuple, frozenset):
                    parts.extend(part)
                if len(parts) > 256:
                    raise _Refusal("has a dict key or set member of more than 256 parts")
    return keys


def _weigh(value: Any, limit: int, known: dict[int, tuple[int, int]], depth: int) -> tuple[int, int]:
    """The bytes that `value` takes with every shared reference copied, and how many levels it has."""
    kind = type(value)
    children: Iterable[Any]
    if kind in _ATOMS or isinstance(value, np.number | np.bool_ | np.datetime64):
        return _BYTES_PER_VALUE, 0
    if kind is np.ndarray and not value.dtype.hasobject:
        return _BYTES_PER_VALUE + value.nbytes, 0
    if isinstance(value, str | bytes | bytearray):
        return _BYTES_PER_VALUE + len(value), 0
    if id(value) not in known:
        if kind in (dict, OrderedDict):
            children = (*value, *value.values())
        elif kind is np.ndarray:
            children = value.flat
        elif kind in (list, tuple, _Queue, set, frozenset):
            children = value
        else:
            raise _Refusal("holds a class, a function or a dtype as a value")
        if depth >= MAX_DEPTH:
            raise _Refusal(f"nests more than {MAX_DEPTH} levels deep, or contains itself")
        weight, levels = _BYTES_PER_VALUE, 0
        for child in children:
            child_weight, child_levels = _weigh(child, limit, known, depth + 1)
            weight += child_weight
            levels = max(levels, child_levels)
        if weight > limit:
            raise _Refusal("expands to far more than the file's size")
        known[id(value)] = weight, levels + 1
    if depth + known[id(value)][1] > MAX_DEPTH:
        raise _Refusal(f"nests more than {MAX_DEPTH} levels deep, or contains itself")
    return known[id(value)]
