"""A folder of memory-mapped tensors, as TensorDict and TorchRL save them."""

import functools
import json
import math
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from replaydb.formats._pickles.inert import load_bytes, plain_data
from replaydb.formats._source import FormatError
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.opening import check_downloaded
from replaydb.formats._trees.tree import DictTree, Node, Tree, UnusableError

META = "meta.json"
_MOST_DEPTH = 16
_DTYPES = {f"torch.{name}": np.dtype(name) for name in {np.dtype(code).name for code in "?bBhHiIqQefdFD"}} | {
    "torch.bfloat16": np.dtype("uint16")
}


def read_json(file: Path) -> dict[str, Any]:
    check_downloaded(file)
    if not file.is_file():
        raise FormatError(f"{file} is missing: the download is partial.")
    try:
        found = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file} is damaged or only partly downloaded: {error}.") from None
    if not isinstance(found, dict):
        raise FormatError(f"{file} is damaged: it holds no JSON object.")
    return found


def own_folder(folder: Path) -> Path:
    """A tensorclass keeps its tensors one level down."""
    return folder / "_tensordict" if (folder / "_tensordict").is_dir() else folder


def open_tensordict(folder: Path, prefix: str = "") -> Tree:
    folder = own_folder(folder)
    meta = read_json(folder / META)
    if "shape" not in meta or prefix.count("/") > _MOST_DEPTH:
        raise UnusableError("it holds no tensors of one batch size.")
    files = {unquote(own.name): own for own in folder.iterdir()} | {own.name: own for own in folder.iterdir()}

    def member(key: str, about: dict[str, Any]) -> Node:
        if (name := key if "type" in about else f"{key}.memmap") not in files:
            raise FormatError(f"{folder} lacks {name!r}: the download is partial.")
        if str(about.get("type")).startswith("NonTensor"):
            return _objects(files[name], meta["shape"])
        return (
            open_tensordict(files[name], f"{prefix}{key}/") if "type" in about else memmap(files[name], about)
        )

    members = {key: functools.partial(member, key, own) for key, own in meta.items() if isinstance(own, dict)}
    return DictTree(members, folder, prefix)


def _objects(folder: Path, batch: Any) -> FileArray:
    """One value for the whole batch, or a stack with one for each place in it."""
    meta = read_json(folder / META)
    data = meta.get("data")
    if "stack_dim" not in meta:
        if "data" not in meta:
            raise UnusableError("it is neither a tensor nor plain data.")
        return FileArray((), np.dtype(object), lambda *_: data)
    if data == "pickle.pkl" and (file := folder / data).is_file():
        data = plain_data(load_bytes(file.read_bytes(), file))
    items: list[Any] = [data]
    shape: Any = batch if isinstance(batch, list) else [None]
    for length in shape:
        if not all(isinstance(own, list) and len(own) == length for own in items):
            raise UnusableError("its values do not fit the batch size.")
        items = [item for own in items for item in own]
    return FileArray.of(np.fromiter(items, object, len(items)).reshape(np.array(shape, np.int64)))


def memmap(file: Path, about: Any) -> FileArray:
    """`about` has its dtype and shape. It is read and not mapped, so that memory stays flat."""
    check_downloaded(file)
    shape, name = (about.get("shape"), str(about.get("dtype"))) if isinstance(about, dict) else (None, "")
    if name not in _DTYPES or about.get("is_nested"):
        raise UnusableError(f"it is a nested tensor, or NumPy lacks its dtype, {name}.")
    if not isinstance(shape, list) or not all(type(n) is int and 0 <= n < 1 << 40 for n in shape):
        raise FormatError(f"The shape that is listed for {file} is damaged.")
    dtype, width = _DTYPES[name], math.prod(shape[1:])
    if not file.is_file() or file.stat().st_size < math.prod(shape) * dtype.itemsize:
        raise FormatError(f"{file} is too short for its shape, {shape}: the download is partial.")

    def read(start: int, stop: int) -> Any:
        rows = stop - start if shape else 1
        values = np.fromfile(file, dtype, rows * width, offset=start * width * dtype.itemsize)
        if name == "torch.bfloat16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.reshape([rows, *shape[1:]] if shape else ())

    return FileArray(tuple(shape), np.dtype("float32") if name == "torch.bfloat16" else dtype, read)
