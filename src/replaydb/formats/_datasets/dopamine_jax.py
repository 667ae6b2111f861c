"""The checkpoints of Dopamine's JAX agents since version 4.1: a MessagePack list of whole transitions."""

import ast
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from replaydb._store.format.objects import UNDECODABLE
from replaydb._values import as_count
from replaydb._wide_ints import wide_array
from replaydb.formats._media.parquet import arrow
from replaydb.formats._shapes.dataset import Dataset, Part, Run
from replaydb.formats._shapes.options import listed
from replaydb.formats._source import FormatError, Importer
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.objects import column_of
from replaydb.formats._trees.opening import check_downloaded
from replaydb.schema import Field

_FILE = "checkpoint.msgpack"
_NAMES = ("state", "action", "reward", "next_state", "is_terminal", "episode_end")
_MOST_EXPANSION = 32  # Snappy reaches about 21.


def _files(path: Path) -> dict[int, Path]:
    """By iteration."""
    if path.is_file():
        with path.open("rb") as file:
            return {0: path} if path.name == _FILE and b"add_count" in file.read(16) else {}
    folders = {file: file.parents[1].name for file in path.glob(f"*/replay/{_FILE}")}
    return {int(name): file for file, name in folders.items() if name.isdecimal()}


def _describe(path: Path, *, checkpoint: int | None = None) -> Dataset:
    """By default the newest."""
    files = _files(path)
    if checkpoint is not None and as_count(checkpoint, "checkpoint", 0) not in files:
        raise FormatError(f"{path} has no checkpoint {checkpoint}, only {listed(map(str, sorted(files)))}.")
    check_downloaded(file := files[max(files) if checkpoint is None else checkpoint])
    with _reading(file):
        rows = msgspec.msgpack.decode(file.read_bytes())["memory"]["values"]
        if not rows:
            raise FormatError(f"The buffer in {file} is empty.")
        columns = dict(zip(_NAMES, zip(*rows, strict=True), strict=True))
        arrays = {
            name: _stacks(own, file) if name.endswith("state") else column_of(list(map(_decoded, own)))
            for name, own in columns.items()
        }
    return Dataset([Part(str(file), lambda: Run(arrays))])


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (*UNDECODABLE, OSError) as error:
        raise FormatError(f"{file} is damaged or only partly downloaded: {error!r}.") from None


def _decoded(value: Any) -> NDArray[Any]:
    if isinstance(value, int | float):
        return wide_array(value)
    array = np.frombuffer(value["data"], np.dtype(ast.literal_eval(value["dtype"]))).reshape(value["shape"])
    if array.dtype.names:
        packed, shape, dtype = (
            array["data"].tobytes(),
            array["shape"].tolist(),
            np.dtype(array["dtype"].item()),
        )
        if not 0 <= (size := math.prod(shape) * dtype.itemsize) <= _MOST_EXPANSION * len(packed):
            raise ValueError("a state's shape does not fit its bytes")
        array = np.frombuffer(arrow().decompress(packed, size, "snappy", asbytes=True), dtype).reshape(shape)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"an array holds {array.dtype}")
    return array


def _stacks(states: tuple[Any, ...], file: Path) -> FileArray:
    """Frames are stacked on the last axis."""
    model = _decoded(states[0])

    def read(start: int, stop: int) -> NDArray[Any]:
        with _reading(file):
            rows = [_decoded(own) for own in states[start:stop]]
            if any((own.shape, own.dtype) != (model.shape, model.dtype) for own in rows):
                raise ValueError("its states differ in shape")
            return np.array(rows, model.dtype).reshape(stop - start, *model.shape)

    declared = Field(stack_axis=model.ndim - 1) if model.ndim > 2 and model.size else None
    return FileArray((len(states), *model.shape), model.dtype, read, declared)


IMPORTER = Importer("dopamine-jax", f"<iteration>/replay/{_FILE}", lambda path: bool(_files(path)), _describe)
