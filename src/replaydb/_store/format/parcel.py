"""What a checkpoint holds beside its rows: meta, and the state of tracked objects.

Meta that is only plain data is one object. Anything more is a parcel: a byte that begins no object, a byte of
flags, the parts, and an index of them. A part is its arrays' bytes and then an object, so it can be copied to
another parcel unread. The index and each part's object are followed by their size.
"""

import io
import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from replaydb._store.format import objects
from replaydb._store.format.fields import Count
from replaydb.errors import CorruptionError

_MAGIC = b"\xc1"
_FLAGS = {"tensors": 1, "tracked": 2}
_SIZE = struct.Struct("<Q")
_NUMPY_DTYPES = {np.dtype(code).name for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]}


class Traits(msgspec.Struct, array_like=True, frozen=True):
    """All of an array but its values."""

    library: Literal["numpy", "torch", "jax"]
    dtype: Annotated[str, msgspec.Meta(pattern=r"\A[a-z][a-z0-9_]*\Z")]
    shape: tuple[Count, ...]
    order: tuple[Count, ...]  # The axes as they lie in memory, slowest first. Kernels may round by it.
    device: str = ""
    role: Literal["", "grad", "parameter", "weak"] = ""
    generator: str = ""  # For a JAX key, its algorithm. The rest is then about the key's data.
    floats: bytes = b""  # For an 8-bit float, what each byte means, so that NumPy alone can read it.

    def __str__(self) -> str:
        return f"{self.generator}{' key ' * bool(self.generator)}{self.dtype}{list(self.shape)}"

    @property
    def carrier(self) -> np.dtype[Any]:
        """The dtype; or, if NumPy lacks it, integers of its size."""
        if self.dtype in _NUMPY_DTYPES:
            return np.dtype(self.dtype)
        return np.dtype(np.int16 if self.dtype == "bfloat16" else np.uint8)


@dataclass(frozen=True, eq=False)
class Array:
    traits: Traits
    read: Callable[[], NDArray[Any]]  # Gives the values as `traits.carrier`, with no copy if it can.

    def copy(self) -> NDArray[Any]:
        return np.array(self.read(), order="K")

    def numpy(self) -> NDArray[Any]:
        """A copy, in which floats that NumPy lacks are float32."""
        values = np.array(self.read(), order="C")
        if self.traits.dtype in _NUMPY_DTYPES:
            return values
        if self.traits.dtype == "bfloat16":
            return (values.ravel().astype(np.int32) << 16).view(np.float32).reshape(values.shape)
        return np.frombuffer(self.traits.floats, "<f4").take(values.ravel()).reshape(values.shape)


Kind = Literal["object", "shared", "namedtuple", "pytree", "deque", "set", "torch", "unsaved"]


class _Mark(msgspec.Struct, array_like=True):
    kind: Kind
    label: str | list[str] | Count | None


@dataclass(frozen=True, eq=False)
class Marked(objects.Extra):
    """A value with a word on what it was. docs/format.md lists the kinds."""

    kind: Kind
    label: Any
    inner: Any = None

    def parts(self) -> list[Any]:
        return [self.kind, self.label, self.inner]


_LABEL_AND_INNER: dict[Kind, tuple[Any, Any]] = {
    "object": (str, object),
    "shared": (list, object),
    "namedtuple": (str, dict),
    "pytree": (str, dict),
    "deque": (int | None, list),
    "set": (type(None), list),
    "torch": (str, str),
    "unsaved": (type(None), type(None)),
}


@dataclass(frozen=True)
class _Placed(objects.Extra):
    offset: int
    traits: Traits

    def parts(self) -> list[Any]:
        return ["array", self.offset, msgspec.structs.astuple(self.traits)]


class _Index(msgspec.Struct, array_like=True):
    meta: tuple[Count, Count] | None
    tracked: dict[str, tuple[Count, Count]]


class Parts(NamedTuple):
    meta: memoryview | None
    tracked: dict[str, memoryview]
    tensors: bool = False  # Whether the meta has more than plain data.


def is_no_meta(meta: Any) -> bool:
    return meta is None or (isinstance(meta, dict) and not meta)


def features_of(data: bytes | None) -> list[str]:
    """The names that a checkpoint with these bytes requires."""
    if data is None or data[:1] != _MAGIC or len(data) < 2:
        return []
    return [name for name, flag in _FLAGS.items() if data[1] & flag]


def replacing(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a tree's containers, with each `Array` and `Marked` changed, the innermost first."""
    if type(tree) is dict:
        return {key: replacing(item, change) for key, item in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(replacing(item, change) for item in tree)
    if isinstance(tree, Marked):
        return change(Marked(tree.kind, tree.label, replacing(tree.inner, change)))
    return change(tree) if isinstance(tree, Array) else tree


# Writing.


def pack(meta: Any, tracked: Mapping[str, Any], *, tensors: bool) -> bytes:
    """Each value is a tree of plain data, `Array` and `Marked`; or a part of another parcel."""
    out = io.BytesIO()  # It grows in place and gives up its bytes uncopied, so arrays are copied once.
    out.write(_MAGIC + bytes([tensors * _FLAGS["tensors"] + bool(tracked) * _FLAGS["tracked"]]))
    index = _Index(
        None if meta is None else _write_part(out, meta, "meta"),
        {name: _write_part(out, tree, name) for name, tree in tracked.items()},
    )
    _write_last(out, msgspec.msgpack.encode(index))
    return out.getvalue()


def _write_part(out: io.BytesIO, tree: Any, name: str) -> tuple[int, int]:
    start = out.tell()

    def place(value: Any) -> Any:
        if not isinstance(value, Array):
            return value
        offset, values = out.tell() - start, value.read().transpose(value.traits.order)
        out.write(values.ravel().view(np.uint8).data)
        return _Placed(offset, value.traits)

    if isinstance(tree, memoryview):
        out.write(tree)
    else:
        _write_last(out, objects.encode(replacing(tree, place), name))
    return start, out.tell()


def _write_last(out: io.BytesIO, data: bytes) -> None:
    out.write(data)
    out.write(_SIZE.pack(len(data)))


def check_storable(tree: Any, name: str) -> None:
    """Raises what `pack` would, without reading the arrays."""
    objects.encode(replacing(tree, lambda value: None if isinstance(value, Array) else value), name)


# Reading.


def parts_of(data: bytes | None) -> Parts:
    if data is None:
        return Parts(None, {})
    if data[:1] != _MAGIC:
        return Parts(memoryview(data), {})
    body, encoded = _split_last(memoryview(data))
    try:
        index = msgspec.msgpack.decode(encoded, type=_Index)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _damaged(str(error)) from None
    spans = [*index.tracked.values(), *filter(None, [index.meta])]
    if not all(2 <= start < end <= len(body) for start, end in spans):
        raise _damaged("a part lies outside it")
    return Parts(
        None if index.meta is None else body[slice(*index.meta)],
        {name: body[slice(*span)] for name, span in index.tracked.items()},
        "tensors" in features_of(data),
    )


def tree_of(part: memoryview) -> Any:
    """Its arrays are views of `part`."""
    arrays, encoded = _split_last(part)
    return objects.decode(encoded, partial(_extra, arrays))


def meta_tree(data: bytes | None) -> Any:
    """None if there is no meta."""
    if data is not None and data[:1] != _MAGIC:
        return objects.decode(data)
    part = parts_of(data).meta
    return None if part is None else tree_of(part)


def plain_meta(data: bytes | None) -> Any:
    """The meta, or `{}`, with NumPy arrays for its tensors."""
    tree = meta_tree(data)
    if tree is None:
        return {}
    return replacing(tree, _plain) if "tensors" in features_of(data) else tree


def _plain(value: Array | Marked) -> Any:
    if isinstance(value, Array):
        return value.numpy()
    return tuple(value.inner.values()) if value.kind == "namedtuple" else value.inner


def _split_last(data: memoryview) -> tuple[memoryview, memoryview]:
    end = len(data) - _SIZE.size
    if end < 0 or (size := _SIZE.unpack(data[end:])[0]) > end:
        raise _damaged("it is cut short")
    return data[: end - size], data[end - size : end]


def _extra(arrays: memoryview, parts: list[Any]) -> Array | Marked:
    """`objects.decode` reports what this raises as damage."""
    kind, label, inner = parts
    if kind != "array":
        mark = msgspec.convert([kind, label], _Mark)
        if not all(map(isinstance, (label, inner), _LABEL_AND_INNER[mark.kind])):
            raise TypeError(f"unexpected parts of a {kind}")
        return Marked(mark.kind, mark.label, list(set(inner)) if kind == "set" else inner)
    offset, traits = msgspec.convert([label, inner], tuple[Count, Traits], builtin_types=[bytes])
    known = traits.dtype in _NUMPY_DTYPES or traits.dtype == "bfloat16" or len(traits.floats) == 4 * 256
    if not known or sorted(traits.order) != list(range(len(traits.shape))):
        raise ValueError(f"unexpected array {traits}")
    values = np.frombuffer(arrays, traits.carrier, math.prod(traits.shape), offset)
    values = values.reshape([traits.shape[axis] for axis in traits.order]).transpose(np.argsort(traits.order))
    return Array(traits, lambda: values)


def _damaged(cause: str) -> CorruptionError:
    return CorruptionError(f"the store is damaged: a checkpoint's meta cannot be decoded ({cause})")
