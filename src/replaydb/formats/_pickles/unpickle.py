"""Reads pickles of plain containers, NumPy data and tensors, and runs nothing else.

Limiting the globals is not enough, so each maps to a stand-in that checks its arguments.
"""

import gc
import pickle
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np

from replaydb.formats._pickles import objects, tensors
from replaydb.formats._pickles.machine import Machine, StandIn
from replaydb.formats._pickles.values import Builder, Dtype, Refusal
from replaydb.formats._source import FormatError

# Shared references let a small file stand for a huge value. Real files stay far below these bounds.
_MAX_EXPANSION = 1000
_FREE_BYTES = 256 << 20

ALLOW_PICKLE = "If you trust it, pass allow_pickle=True, which can run any code."
_WAY_OUT = "If you trust the file, load it with pickle yourself and add its rows to a Buffer."


class RefusedPickleError(FormatError, pickle.UnpicklingError):
    """A pickle holds something other than plain containers and NumPy data."""


class DamagedFileError(FormatError):
    """A file is cut short, or does not hold what its name promises."""


class _Queue(deque[Any]):
    """Freeing deeply nested deques overflows the C stack. Python guards a subclass against that."""

    def __reduce__(self) -> Any:
        return deque, (list(self), self.maxlen)


LISTS = (list, _Queue)


def load(
    file: IO[bytes], size: int, name: object, way_out: str = _WAY_OUT, *, instances: bool = False
) -> Any:
    """The next pickle in `file`, which is seekable and has at most `size` bytes left.

    Tensors become arrays. With `instances` they stay tensors if their library is installed, and the instances
    that `objects.py` can build are admitted.
    """
    with explained(name, way_out), no_collection():
        builder = PlainBuilder(size, instances)
        value = Machine(file, size, builder, LISTS).load()
        builder.weigh(value)
    return value


@contextmanager
def explained(name: object, way_out: str = _WAY_OUT) -> Iterator[None]:
    """Turns whatever goes wrong in reading a pickle into one of this module's errors."""
    try:
        yield
    except Refusal as refusal:
        raise RefusedPickleError(
            f"{name} was refused: its pickle {refusal}. Only plain data is read. {way_out}"
        ) from None
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Damaged opcodes fail in every way that the stack machine can.
        reason = "it ends too early" if isinstance(error, EOFError) else f"{type(error).__name__}: {error}"
        raise DamagedFileError(f"it is not a whole pickle ({reason})") from error


def load_or_trust(
    file: IO[bytes], size: int, name: object, allow_pickle: bool, *, instances: bool = True
) -> Any:
    """`load`, for a whole file. With `allow_pickle`, one that it cannot read goes to pickle itself."""
    try:
        return load(file, size, name, ALLOW_PICKLE, instances=instances)
    except (RefusedPickleError, DamagedFileError) as error:
        if not allow_pickle:
            raise
        looks_damaged = isinstance(error, DamagedFileError)
    file.seek(0)
    try:
        return pickle.load(file)
    except Exception as error:
        if looks_damaged or isinstance(error, pickle.UnpicklingError | EOFError):
            raise DamagedFileError(f"it is not a whole pickle ({error})") from error
        raise


@contextmanager
def no_collection() -> Iterator[None]:
    """The cycle collector would go over the growing value again and again, which can double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class PlainBuilder(Builder):
    def __init__(self, size: int, instances: bool) -> None:
        limit = min(max(_FREE_BYTES, _MAX_EXPANSION * size), 1 << 60)
        super().__init__(min(8 * size + 1024, limit), limit, (list, tuple, _Queue, set, frozenset))
        self._instances, self.most = instances, limit

    def find(self, module: str, name: str) -> StandIn:
        module = module.replace("numpy.core.", "numpy._core.").replace("__builtin__", "builtins")
        if self._instances and (found := objects.find_numpy(self, module, name)):
            return found
        if function := self._function(module, name):
            return StandIn(function, meaning=name)
        if (module, name) == ("numpy", "ndarray"):  # Named as an argument of _reconstruct, never called.
            return StandIn(meaning=np.ndarray)
        found = tensors.find(self, module, name, self._instances)
        if found is None and self._instances:
            found = objects.find(self, module, name)
        return found or self.find_other(module, name)

    def find_other(self, module: str, name: str) -> StandIn:
        raise Refusal(f"names the global {f'{module}.{name}'[:200]!r}")

    def _function(self, module: str, name: str) -> Callable[..., Any] | None:
        match module, name:
            case "numpy._core.multiarray", "_reconstruct":
                return self.blank_array
            case "numpy._core.multiarray", "scalar":
                return self.scalar
            case "numpy._core.numeric", "_frombuffer":
                return self.from_buffer
            case "numpy", "dtype":
                return Dtype
            case "collections", "deque":
                return lambda items=(), maxlen=None: _Queue(self.spend(items, tuple, list), maxlen)
            case "collections", "OrderedDict":
                return lambda: OrderedDict()
            case "_codecs", "encode":
                return self._encode
            # Protocols before 4 or 5 spell these built-in values as calls.
            case "builtins", "bytes":
                return lambda: b""
            case "builtins", "bytearray":
                return lambda data=b"": bytearray(self.spend(data, bytes))
            case "builtins", "complex":
                return lambda real, imag: complex(float(real), float(imag))
            case "builtins", "set":
                return lambda items: set(self.checked_keys(self.spend(items, list)))
            case "builtins", "frozenset":
                return lambda items: frozenset(self.checked_keys(self.spend(items, list)))
        return None

    def build_other(self, target: Any, state: Any) -> None:
        objects.set_state(self, target, state)

    def persistent(self, identifier: Any) -> Any:
        raise ValueError("it refers to data outside the file")

    def _encode(self, text: Any, encoding: Any) -> bytes:
        if type(encoding) is not str or encoding != "latin1":
            raise Refusal("calls _codecs.encode with a codec other than latin1")
        return str.encode(self.spend(text, str), "latin1")
