"""NumPy, torch and JAX arrays as a checkpoint holds them, and back again.

torch and JAX are imported only to make an array that was theirs. A program that has one has imported them.
"""

import sys
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._extras import require
from replaydb._store.format.parcel import Array, Traits
from replaydb._values import equal_numbers, is_foreign


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance`, for a class whose module may not have been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def library_of(value: Any) -> str | None:
    """None for anything but an array of numbers."""
    if isinstance(value, np.ndarray):
        dtype = value.dtype
        is_numbers = "float" in dtype.name if is_foreign(dtype) else dtype.kind in "biufc" and dtype.isnative
        return "numpy" if is_numbers and not isinstance(value, np.ma.MaskedArray) else None
    if is_a(value, "torch", "Tensor"):
        return "torch"
    return "jax" if is_a(value, "jax", "Array") or is_a(value, "jax", "ShapeDtypeStruct") else None


def is_unborn(value: Any) -> bool:
    """A lazy module's tensor, which has no shape until its first use."""
    return is_a(value, "torch.nn.parameter", "UninitializedTensorMixin")


def memory_of(value: Any) -> Hashable | None:
    """Equal for arrays that are the same writable memory."""
    if isinstance(value, np.ndarray) and value.size:
        return "cpu", value.__array_interface__["data"][0], value.nbytes
    if is_a(value, "torch", "Tensor") and value.numel():
        return str(value.device), value.data_ptr(), value.nbytes
    return None


def describe(value: Any) -> Array:
    """Copies nothing. Raises one of `CONVERSION_ERRORS` for an array that cannot be stored."""
    library = library_of(value)
    if library == "torch":
        return _of_torch(value)
    if library == "jax":
        return _of_jax(value)
    order = _order(value.strides)
    traits = Traits("numpy", value.dtype.name, value.shape, order, floats=_floats(value.dtype))
    return Array(traits, lambda: np.asarray(value).view(traits.carrier))


def _order(strides: Sequence[int]) -> tuple[int, ...]:
    axes = range(len(strides))
    return tuple(axes if 0 in strides else sorted(axes, key=lambda axis: -abs(strides[axis])))


@cache
def _floats(dtype: Any) -> bytes:
    """For a dtype of NumPy's or torch's, `Traits.floats`."""
    name, codes = str(dtype).removeprefix("torch."), np.arange(256, dtype=np.uint8)
    if name == "bfloat16" or (name in np.sctypeDict and not is_foreign(np.dtype(name))):
        return b""
    if "float" not in name or dtype.itemsize != 1:
        raise TypeError(f"its dtype is {name}")
    if isinstance(dtype, np.dtype):
        return codes.view(dtype).astype("<f4").tobytes()
    return bytes(sys.modules["torch"].from_numpy(codes).view(dtype).float().numpy())


def _of_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise TypeError("it is sparse or nested, or has no data")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError("its values are not in one plain tensor")
    role: Any = "" if not tensor.requires_grad or not tensor.is_leaf else "grad"
    traits = Traits(
        "torch",
        str(tensor.dtype).removeprefix("torch."),
        tuple(tensor.shape),
        _order(tensor.stride()),
        str(tensor.device),
        "parameter" if role and isinstance(tensor, torch.nn.Parameter) else role,
        floats=_floats(tensor.dtype),
    )
    carrier = getattr(torch, traits.carrier.name)
    return Array(traits, lambda: tensor.detach().cpu().resolve_conj().resolve_neg().view(carrier).numpy())


def _of_jax(array: Any) -> Array:
    jax, generator, device = sys.modules["jax"], "", ""
    if isinstance(array, jax.core.Tracer):
        raise TypeError("it has no values inside jax.jit")
    if isinstance(array, jax.Array) and array.committed and len(array.devices()) == 1:
        device = "{0.platform}:{0.id}".format(*array.devices())
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        if not isinstance(array, jax.Array):
            array = jax.numpy.zeros(array.shape, array.dtype)
        impl: Any = jax.random.key_impl(array)
        # Older versions of JAX give an object, whose text is no name that they take back.
        generator, array = impl if isinstance(impl, str) else impl._impl.name, jax.random.key_data(array)
    traits = Traits(
        "jax",
        array.dtype.name,
        array.shape,
        tuple(range(array.ndim)),
        device,
        "weak" if array.weak_type else "",
        generator,
        _floats(array.dtype),
    )
    return Array(traits, partial(_read_jax, array, traits))


def _read_jax(array: Any, traits: Traits) -> NDArray[Any]:
    return np.asarray(array).view(traits.carrier)


def remake(saved: Array, like: Any = None) -> Any:
    """A new array with the saved dtype and values: of the library and device of `like`, or else as it was."""
    library = library_of(like)
    if (library or saved.traits.library) == "torch":
        return _to_torch(saved, like if library else None)
    if (library or saved.traits.library) == "jax":
        return _to_jax(saved, like if library else None)
    return _with_dtype(saved.copy(), saved.traits)


def _with_dtype(values: NDArray[Any], traits: Traits) -> NDArray[Any]:
    if values.dtype.name == traits.dtype:
        return values
    dtype: np.dtype[Any] = np.dtype(getattr(require("ml_dtypes", "jax"), traits.dtype))
    return values.view(dtype)


def _to_torch(saved: Array, like: Any) -> Any:
    torch, traits = require("torch", "torch"), saved.traits
    tensor = torch.from_numpy(saved.copy()).view(getattr(torch, traits.dtype))
    if like is None or like.is_meta:
        device = torch.device(traits.device if traits.library == "torch" else "cpu")
        backend = getattr(torch, device.type, None)
        is_here = backend and backend.is_available() and (device.index or 0) < backend.device_count()
        tensor = tensor.to(device) if is_here else tensor
    else:
        tensor = tensor.to(like.device)
    learns = traits.role in ("grad", "parameter") if like is None else like.requires_grad and like.is_leaf
    if traits.role == "parameter" if like is None else isinstance(like, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, learns)
    return tensor.requires_grad_(learns)


def _to_jax(saved: Array, like: Any) -> Any:
    jax, traits = require("jax", "jax"), saved.traits
    values = _with_dtype(saved.copy(), traits)  # JAX may share this memory, and a donation writes to it.
    if jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
        raise TypeError(f'JAX would narrow {values.dtype}: call jax.config.update("jax_enable_x64", True)')
    if traits.role == "weak":  # There is no public call that just marks an array as weak.
        weak = jax.numpy.asarray(values.dtype.type(0).item())
        array = jax.vmap(partial(jax.lax.full_like, weak))(values.ravel()).reshape(values.shape)
        values = array if array.dtype == values.dtype else values
    if traits.generator:
        values = jax.random.wrap_key_data(values, impl=traits.generator)
    if like is not None and getattr(like, "committed", like.sharding is not None):
        return jax.device_put(values, like.sharding)
    try:
        devices = jax.local_devices(backend=traits.device.partition(":")[0]) if traits.device else []
    except RuntimeError:  # This machine lacks that kind.
        devices = []
    return jax.device_put(values, next((d for d in devices if f"{d.platform}:{d.id}" == traits.device), None))


def converted(saved: Array, traits: Traits) -> Array | None:
    """With the dtype of `traits`, if that changes no value. Older stores hold bfloat16 as float32."""
    values = saved.numpy()
    if traits.floats:
        meanings = np.frombuffer(traits.floats, "<u4")
        ranked = np.argsort(meanings)
        places = np.searchsorted(meanings[ranked], values.astype("<f4").view("<u4"))
        cast = np.asarray(ranked[np.minimum(places, 255)], np.uint8)
    elif traits.dtype == "bfloat16":
        cast = np.asarray(values.astype(np.float32).view(np.int32) >> 16, np.int16)
    elif values.dtype.kind == "c" != traits.carrier.kind:
        return None
    else:
        with np.errstate(all="ignore"):
            cast = values.astype(traits.carrier)
    result = Array(traits, lambda: cast)
    held = result.numpy()
    return result if (equal_numbers(held, values) | (np.isnan(held) & np.isnan(values))).all() else None


def may_become(start: Traits, end: Traits) -> bool:
    """Whether JAX's promotion explains a change of dtype, as optax makes a bfloat16 moment float32."""
    if (
        {start.library, end.library} != {"jax"}
        or start.shape != end.shape
        or start.generator
        or end.generator
    ):
        return False
    jnp = sys.modules["jax"].numpy
    with suppress(TypeError, ValueError):  # 8-bit floats are never promoted.
        return start.role == "weak" or jnp.promote_types(start.dtype, end.dtype).name == end.dtype
    return False


def can_overwrite(target: Any) -> bool:
    if library_of(target) == "torch":
        repeats = any(
            step == 0 and size > 1 for step, size in zip(target.stride(), target.shape, strict=True)
        )
        return target.is_leaf and not repeats
    return library_of(target) == "numpy" and bool(target.flags.writeable)


def overwrite(target: Any, saved: Array) -> None:
    """The two have one shape and dtype."""
    if isinstance(target, np.ndarray):
        np.copyto(target.view(saved.traits.carrier), saved.read())
        return
    torch = sys.modules["torch"]
    with torch.inference_mode() if target.is_inference() else torch.no_grad():
        target.copy_(torch.from_numpy(saved.copy()).view(target.dtype))
