"""Plain `.npz` files, as `numpy.savez` writes them: an array for each field, read and written in blocks."""

import itertools
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from replaydb._roles import Declared
from replaydb.formats._columns import find_roles
from replaydb.formats._excerpt import Excerpt, Exporter
from replaydb.formats._pickles import unpickle
from replaydb.formats._source import FormatError, Importer, Source, warn
from replaydb.formats._table import AGENT_NAMES, PRESENCE_COLUMN, ROLES, FileArray, read_table, strict_roles
from replaydb.formats._table_export import Array, arrays
from replaydb.schema import Field

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError)


def _detect(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix.lower() == ".npz":
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return {name[-4:] for name in archive.namelist()} == {".npy"}
    except (OSError, ValueError, *_DAMAGE):
        return False


@contextmanager
def _open(
    path: Path,
    *,
    standard_names: bool = False,
    max_episode_steps: int | None = None,
    add_next: bool = False,
    roles: Declared | None = None,
) -> Iterator[Source]:
    try:
        with zipfile.ZipFile(path) as archive, ExitStack() as members:
            columns: dict[str, FileArray] = {}
            for entry in archive.infolist():
                # Archives made in the Finder hold a "._" twin of each file.
                if entry.filename.endswith(".npy") and not entry.filename.startswith("__MACOSX/"):
                    if entry.flag_bits & 1:
                        raise FormatError(f"{path} is encrypted. Unpack it, and save the arrays again.")
                    columns |= _columns(path, entry, members.enter_context(archive.open(entry)))
            yield read_table(
                path,
                columns,
                standard_names=standard_names,
                max_episode_steps=max_episode_steps,
                add_next=add_next,
                declared_roles=roles or {},
            )
    except _DAMAGE as error:
        raise FormatError(f"{path} is damaged, or is not a .npz file: {error}.") from error


def _columns(path: Path, entry: zipfile.ZipInfo, member: IO[bytes]) -> dict[str, FileArray]:
    name = entry.filename.removesuffix(".npy")
    try:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        )
        shape, fortran_order, dtype = read_header(member)
    except ValueError as error:
        raise FormatError(f"{name!r} in {path} is not a NumPy array: {error}.") from error
    if dtype.hasobject:
        return _unpickled(path, name, member, entry.file_size)
    if min(shape, default=0) < 0 or member.tell() + math.prod(shape) * dtype.itemsize != entry.file_size:
        raise FormatError(f"{name!r} in {path} is damaged: its size does not match its shape, {shape}.")
    if fortran_order or dtype.names or not shape or not dtype.itemsize:
        member.seek(0)  # its rows do not lie one after another, so it is read whole
        return _split(name, npy.read_array(member))

    def take(n: int) -> Any:
        content = member.read(n * math.prod(shape[1:]) * dtype.itemsize)
        return np.frombuffer(content, dtype).reshape(n, *shape[1:])

    return {name: FileArray(shape, dtype, take)}


def _split(name: str, array: Any) -> dict[str, FileArray]:
    """A column for each member of a structured array."""
    if not array.dtype.names:
        return {name: FileArray.of(array)}
    return {
        key: column
        for part in array.dtype.names
        for key, column in _split(f"{name}/{part}", array[part]).items()
    }


def _unpickled(path: Path, name: str, member: IO[bytes], size: int) -> dict[str, FileArray]:
    """`numpy.savez` pickles dicts, lists of dicts and arrays of unequal length. They are read whole."""
    try:
        array = unpickle.load(member, size, "it")
        if not isinstance(array, np.ndarray):
            raise FormatError("it is not an array")
    except FormatError as error:
        if strict_roles(find_roles([name]), {}):
            raise FormatError(f"{name!r} in {path} cannot be read: {error}") from error
        warn(f"{name!r} in {path} was left out: {error}")
        return {}
    return _from_objects(name, array.tolist())


def _from_objects(name: str, value: Any) -> dict[str, FileArray]:
    if isinstance(value, list) and value and all(_same_keys(row, value[0]) for row in value):
        value = {key: [row[key] for row in value] for key in value[0]}
    if _same_keys(value, value):
        return {
            flat: column
            for key in value
            for flat, column in _from_objects(f"{name}/{key}", value[key]).items()
        }
    if isinstance(value, np.ndarray):
        return {name: FileArray.of(value)}
    if not isinstance(value, list):
        return {name: FileArray((), np.dtype(object), lambda _: value)}
    declared = None
    if all(isinstance(row, int | float | np.generic | np.ndarray) for row in value):
        rows = [np.asarray(row) for row in value]
        shapes, dtypes = {row.shape for row in rows}, {row.dtype for row in rows}
        if all(dtype.kind in "biufc" for dtype in dtypes) and len(set(map(len, shapes))) == 1:
            if len(shapes) == 1:
                return {name: FileArray.of(np.stack(rows))}
            shape = tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))
            declared = Field(shape=shape, dtype=np.result_type(*dtypes))
    return {name: FileArray.of(np.fromiter(value, object, len(value)), declared)}


def _same_keys(row: Any, model: Any) -> bool:
    named = isinstance(row, dict) and bool(row) and all(isinstance(key, str) for key in row)
    return named and row.keys() == model.keys()


def _write(excerpt: Excerpt, target: Path, dest: Path) -> None:
    fields = arrays(excerpt, {name: name for name in excerpt.fields}, has_flags=excerpt.has_every_flag)
    extras = [Array.of(ROLES, json.dumps(excerpt.declared_roles))] if excerpt.declared_roles else []
    if presences := excerpt.presences():
        extras.append(Array.of(PRESENCE_COLUMN, np.stack(list(presences.values()), axis=1)))
        extras.append(Array.of(AGENT_NAMES, json.dumps(list(presences))))
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for array in itertools.chain(fields, extras):
            with archive.open(array.name + ".npy", "w", force_zip64=True) as member:
                header = {
                    "descr": npy.dtype_to_descr(array.dtype),
                    "fortran_order": False,
                    "shape": array.shape,
                }
                npy.write_array_header_1_0(member, header)
                for block in array.blocks:
                    member.write(block.tobytes())


IMPORTER = Importer("npz", "a .npz file with an array for each field", _detect, _open)
EXPORTER = Exporter("npz", lambda dest: dest.suffix.lower() == ".npz", _write)
