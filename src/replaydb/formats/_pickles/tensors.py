"""Stand-ins for the functions that rebuild a pickled torch tensor or JAX array. Neither library is needed."""

import functools
import importlib
import io
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb.formats._pickles.machine import Machine, StandIn
from replaydb.formats._pickles.values import Builder, Refusal

_STORAGE_DTYPES = {
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "UntypedStorage": "uint8",
}
_UNTYPED_DTYPES = ("uint16", "uint32", "uint64")


class _Storage(NamedTuple):
    data: bytearray
    dtype: str
    device: str


def find(builder: Builder, module: str, name: str, keep_type: bool) -> StandIn | None:
    """The stand-ins give arrays, or with `keep_type` the library's own type if it is installed."""
    tensor = functools.partial(_tensor, builder, keep_type)
    match module, name:
        case "torch.storage", "_load_from_bytes":
            return StandIn(lambda data: _storage(builder.spend(data, bytes)))
        case "torch._utils", "_rebuild_tensor_v2":
            return StandIn(lambda storage, *rest: tensor(storage.dtype, storage, *rest))
        case "torch._utils", "_rebuild_tensor_v3":
            return StandIn(lambda *parts: tensor(parts[6].meaning, *parts[:6], *parts[7:]))
        case "torch._utils", "_rebuild_parameter":
            return StandIn(functools.partial(_parameter, builder))
        case "torch", _ if name in _UNTYPED_DTYPES:
            return StandIn(meaning=name)
        case "jax._src.array", "_reconstruct_array":
            return StandIn(functools.partial(_jax_array, builder, keep_type))
    return None


@functools.cache
def _installed(library: str) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError:
        return None


class _StorageHeader(Builder):
    def __init__(self) -> None:
        super().__init__(0, 0, ())

    def find(self, module: str, name: str) -> StandIn:
        if module not in ("torch", "torch.storage", "torch.cuda") or name not in _STORAGE_DTYPES:
            raise Refusal(f"holds a tensor of the kind {f'{module}.{name}'[:200]!r}")
        return StandIn(meaning=_STORAGE_DTYPES[name])

    def persistent(self, identifier: Any) -> Any:
        return identifier


def _storage(saved: bytes) -> _Storage:
    """`saved` is five pickles (a magic number, a version, the system, the storage, its key) and the data."""
    file = io.BytesIO(saved)
    machine = Machine(file, len(saved), _StorageHeader(), (list,))
    _, _, _, (_, kind, _, device, count, *_), _ = (machine.load() for _ in range(5))
    data = bytearray(memoryview(saved)[file.tell() + 8 :])
    if (
        type(count) is not int
        or type(device) is not str
        or len(data) != count * _held_as(kind.meaning).itemsize
    ):
        raise ValueError("a tensor's storage does not match its data")
    return _Storage(data, kind.meaning, device)


def _held_as(dtype: str) -> np.dtype[Any]:
    return np.dtype("uint16" if dtype == "bfloat16" else dtype).newbyteorder("<")


def _tensor(
    builder: Builder,
    keep_type: bool,
    dtype: Any,
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any,
    hooks: Any,
    flags: Any = None,
) -> Any:
    if type(storage) is not _Storage or dtype not in (*_STORAGE_DTYPES.values(), *_UNTYPED_DTYPES):
        raise ValueError("a tensor has no storage or no dtype")
    counts = offset, *builder.spend(shape, tuple), *builder.spend(strides, tuple)
    if not all(type(n) is int and 0 <= n < 1 << 48 for n in counts):
        raise ValueError("a tensor's shape is not a tuple of counts")
    flat: NDArray[Any] = np.frombuffer(storage.data, _held_as(dtype))
    if 0 not in shape and offset + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) >= len(flat):
        raise ValueError("a tensor reaches past its storage")
    if dtype == "bfloat16" or flags:
        builder.spend(storage.data, bytearray)
    if dtype == "bfloat16":
        flat = (flat.astype(np.uint32) << 16).view(np.float32)
    if flags:  # A tensor may be a lazy view of its storage.
        flat = flat.conj() if flags.get("conj") else flat
        flat = -flat if flags.get("neg") else flat
    array = np.lib.stride_tricks.as_strided(flat[offset:], shape, [n * flat.itemsize for n in strides])
    if not keep_type or (torch := _installed("torch")) is None:
        return array
    tensor = torch.from_numpy(array)
    on_cuda = storage.device.startswith("cuda") and torch.cuda.is_available()
    if dtype == "bfloat16" or on_cuda:
        builder.weigh(array)
        tensor = tensor.to(storage.device if on_cuda else "cpu", getattr(torch, dtype))
    return _made(builder, tensor.requires_grad_(requires_grad is True))


def _parameter(builder: Builder, data: Any, requires_grad: Any, hooks: Any) -> Any:
    if type(data) is np.ndarray:
        return data
    if id(data) not in builder.made or type(data) is not _installed("torch").Tensor:
        raise ValueError("a parameter holds no tensor")
    return _made(builder, _installed("torch").nn.Parameter(data, requires_grad is True))


def _jax_array(builder: Builder, keep_type: bool, function: Any, arguments: Any, state: Any, _: Any) -> Any:
    array = builder.blank_array(*builder.spend(arguments, tuple))
    if (stored := builder.build(array, state)) is not None:
        return stored
    if keep_type and (jax := _installed("jax")) and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
        return _made(builder, jax.device_put(array))
    return array


def _made(builder: Builder, tensor: Any) -> Any:
    builder.made[id(tensor)] = tensor, tensor.nbytes, None
    return tensor
