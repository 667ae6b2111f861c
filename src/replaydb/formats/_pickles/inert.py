"""Reads a pickle that names classes. An instance becomes a record of its parts, and nothing is run."""

import functools
import io
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from replaydb.formats._pickles import objects
from replaydb.formats._pickles.machine import Machine, StandIn
from replaydb.formats._pickles.stored import Span, StoredArray
from replaydb.formats._pickles.unpickle import LISTS, DamagedFileError, PlainBuilder, explained, no_collection
from replaydb.formats._pickles.values import EXPANDS, Dtype, Refusal, check_size

_LARGE_BYTES = 16 << 10
_MAX_DEPTH = 16
_LEAVES = frozenset({bool, int, float, complex, str, bytes, type(None), StoredArray})


class Inert(dict[Any, Any]):
    """An instance of the class `kind`, or the result of the function. A subclass of dict has its items."""

    def __init__(self, builder: "_InertBuilder", kind: str, *arguments: Any) -> None:
        self.kind, self._builder, self._arguments = kind, builder, arguments
        self._appended: list[Any] = []
        self.state: Any = None
        builder.made[id(self)] = self, 0, None

    def __hash__(self) -> int:  # type: ignore[override]  # A member of an enum may be a key.
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"<{self.kind}>"

    def extend(self, items: list[Any]) -> None:
        self._appended += items

    def attributes(self) -> dict[str, Any]:
        parts = self.state if type(self.state) is tuple and len(self.state) == 2 else (self.state,)
        found = {name: value for part in parts if type(part) is dict for name, value in part.items()}
        return self._builder.weighed(found) if all(type(name) is str for name in found) else {}

    def contents(self) -> Any:
        """As a dict, a list or a tuple, whichever the instance was most like."""
        if own := dict(self) or self._appended:
            return self._builder.weighed(own)
        return self.attributes() or self._builder.weighed(self._arguments)


def load_bytes(data: bytes, name: object) -> Any:
    """As `load_file`, with every array in memory."""
    return _load(io.BytesIO(data), len(data), name, 0)


def load_file(path: Path) -> Any:
    """Instances are `Inert` and tensors are arrays. Large values are a `StoredArray` or a `Span`."""
    return load_owned(path.open("rb"), path)


def load_owned(file: IO[bytes], name: object) -> Any:
    """As `load_file`, from where `file` stands. It is closed when the last value that needs it is dropped."""
    start = file.tell()
    size = file.seek(0, io.SEEK_END) - file.seek(start)
    return _load(_Owned(file), size, name, _LARGE_BYTES)


class _Owned:
    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell, self.name = file.read, file.seek, file.tell, file.name
        weakref.finalize(self, file.close)


def _load(file: Any, size: int, name: object, large: int) -> Any:
    try:
        with explained(name), no_collection():
            builder = _InertBuilder(file, size, name)
            value = Machine(file, size, builder, (*LISTS, Inert), large).load()
            builder.weigh(value)
    except DamagedFileError as error:
        raise DamagedFileError(f"{name} is damaged or only partly downloaded: {error}.") from error
    return value


def plain_data(value: Any, depth: int = 0) -> Any:
    """With records as their contents, and None for a class, a function, or a record that lies too deep."""
    kind = type(value)
    if kind in _LEAVES or isinstance(value, np.generic):
        return value
    if kind is Inert:
        return plain_data(value.contents(), depth + 1) if depth < _MAX_DEPTH else None
    if isinstance(value, dict):
        return {
            repr(key) if type(key) is Inert else key: plain_data(own, depth) for key, own in value.items()
        }
    if isinstance(value, np.ndarray):
        return plain_data(value.tolist(), depth) if value.dtype.kind == "O" else np.asarray(value)
    if isinstance(value, list | tuple | deque | set | frozenset):
        items = [plain_data(own, depth) for own in value]
        return tuple(items) if kind is tuple else items
    if kind is Span:
        return value.read()
    return bytes(value) if kind is bytearray else None


class _InertBuilder(PlainBuilder):
    def __init__(self, file: IO[bytes], size: int, name: object) -> None:
        super().__init__(size, False)
        self._file, self._name, self._opened = file, name, 0
        self._weighed: list[Any] = []

    def weighed(self, value: Any) -> Any:
        """Records refer to each other in circles, so each is weighed when it is opened, and every time."""
        with explained(self._name):
            self._weighed.append(value)  # Weights are remembered by address.
            self._opened += self.weigh(value)
            if self._opened > self.most:
                raise Refusal(EXPANDS)
        return value

    def find(self, module: str, name: str) -> StandIn:
        module = module.replace("numpy.core.", "numpy._core.")
        found = objects.find_numpy(self, module, name) or super().find(module, name)
        if (module, name) == ("numpy._core.numeric", "_frombuffer"):
            found = StandIn(self._array_from_buffer)
        elif (module, name) == ("numpy", "dtype"):
            make: Any = found.call
            found = StandIn(lambda *arguments: self._admitted(make(*arguments)))
        elif found.call and found.new is None and found.meaning in (None, "bytearray", "scalar"):
            found = StandIn(functools.partial(_with_bytes, self, found.call), meaning=found.meaning)
        self._admitted(found)
        return found

    def find_other(self, module: str, name: str) -> StandIn:
        if name == "_reconstructor" and module in ("copyreg", "copy_reg"):
            return StandIn(lambda kind, base, value: kind.new(*(value if type(value) is tuple else ())))
        record = functools.partial(Inert, self, f"{module}.{name}"[:200])
        return StandIn(record, new=record)

    def stand_in_for(self, called: Any) -> StandIn | None:
        """A class that was pickled by value, or a method."""
        return self.find_other(called.kind, "result") if type(called) is Inert else None

    def admit_keywords(self) -> None:
        pass

    def build_other(self, target: Any, state: Any) -> None:
        if type(target) is not Inert:
            raise Refusal(f"sets attributes of a {type(target).__name__}")
        target.state = state

    def span(self, position: int, size: int) -> Span:
        return self._admitted(Span(self._file, position, size), size)  # type: ignore[no-any-return]

    def build(self, target: Any, state: Any) -> Any:
        if type(state) is tuple and len(state) >= 5 and type(state[4]) is Span:
            is_usual = type(target) is np.ndarray and len(state) == 5 and state[3] is False
            if is_usual and (stored := self._stored(state[4], state[2], state[1])) is not None:
                return stored
            state = tuple(map(self.in_memory, state))
        return super().build(target, state)

    def _array_from_buffer(self, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
        is_usual = type(data) is Span and type(order) is str and order == "C" and axes is None
        if is_usual and (stored := self._stored(data, dtype, shape)) is not None:
            return stored
        return self.from_buffer(self.in_memory(data), dtype, shape, order, axes)

    def _stored(self, span: Span, dtype: Any, shape: Any) -> Any:
        if type(dtype) is not Dtype or dtype.dtype.kind not in "biufc" or not dtype.dtype.isnative:
            return None
        check_size(shape, dtype.dtype.itemsize, span.size)
        return self._admitted(StoredArray(span, shape, dtype.dtype), span.size)

    def in_memory(self, value: Any) -> Any:
        if type(value) is not Span:
            return value
        self._opened += value.size
        if self._opened > self.most:
            raise Refusal(EXPANDS)
        return value.read()

    def _admitted(self, value: Any, size: int = 0) -> Any:
        self.made[id(value)] = value, size, None
        return value


def _with_bytes(builder: _InertBuilder, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*map(builder.in_memory, arguments))
