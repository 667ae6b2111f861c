"""Lays rows of any kind out as the fields of a store, and gives them back with exactly the same types.

Each element of a list or tuple goes into a field of its own, and any other row into the field `whole`.
Numbers take the dtype that holds them all. A row's *form* is its container and the kind of each element,
from which their types are put back. Where there are several forms, the field `form` has each row's.
"""

import io
import pickle
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from replaydb._values import is_foreign
from replaydb.batch import Batch
from replaydb.formats._pickles.unpickle import (
    ALLOW_PICKLE,
    DamagedFileError,
    RefusedPickleError,
    load_or_trust,
)
from replaydb.schema import Field, value_bytes

_MAX_ELEMENTS = 32
_MAX_DEPTH = 16
_EXACT_IN_FLOATS = 1 << 53
_NUMBER_DTYPES = {np.dtype(code): np.dtype(code).name for code in "?bBhHiIqQefdFD"}
_NUMPY_NUMBERS = {np.dtype(name).type: name for name in _NUMBER_DTYPES.values()}
_NUMPY_FLOATS: dict[type, str] = {np.float32: "float32", np.float64: "float64"}
_PYTHON_NUMBERS = {bool: "bool", int: "int64", float: "float64"}
_ATOMS = {*_NUMPY_NUMBERS, *_PYTHON_NUMBERS, type(None), complex, bytes}
_CONTAINERS: dict[Any, type] = {"list": list, "tuple": tuple}

Names = Callable[[int], Sequence[str]]
"""The fields for the elements of a row of a given length."""
Unpickle = Callable[[bytes], Any]
_Shape = tuple[int | None, ...]


class _Kind(NamedTuple):
    """`holder` is "array", "numpy" or "python" (scalars), or "list" or "tuple" (of Python's floats).

    An object field has the others: "plain" values as they are, "pickled" ones as bytes, and a "dict" with
    Python's floats, which are much quicker to store, for the values that `floats` gives a NumPy type.
    """

    holder: str
    dtype: str = "object"
    floats: tuple[str | None, ...] = ()


class _Form(NamedTuple):
    """`container` is "list", "tuple", "whole", or the pickle of a blank named tuple."""

    container: str | bytes
    elements: tuple[tuple[str, _Kind], ...]


_PLAIN, _PICKLED = (_Kind("plain"), None), (_Kind("pickled"), None)
_ARRAYS = {dtype: _Kind("array", name) for dtype, name in _NUMBER_DTYPES.items()}
_SCALARS = {kind: (_Kind("numpy", name), ()) for kind, name in _NUMPY_NUMBERS.items()}
_SCALARS |= {kind: (_Kind("python", name), ()) for kind, name in _PYTHON_NUMBERS.items()}


class Layout:
    def __init__(self, forms: Iterable[_Form] = (), shapes: dict[str, _Shape | None] | None = None) -> None:
        self._forms = {form: number for number, form in enumerate(forms)}
        self._shapes = dict(shapes or {})  # None where a field's values are not numbers of one rank.

    @classmethod
    def from_meta(cls, meta: Any) -> "Layout":
        forms = [
            _Form(container, tuple((name, _Kind(*kind)) for name, kind in elements))
            for container, elements in meta["forms"]
        ]
        return cls(forms, meta["shapes"])

    def meta(self) -> dict[str, Any]:
        forms = [(c, [(name, tuple(kind)) for name, kind in elements]) for c, elements in self._forms]
        return {"forms": forms, "shapes": self._shapes}

    def copy(self) -> "Layout":
        return Layout(self._forms, self._shapes)

    def admit(self, rows: Iterable[Any], names: Names) -> list[int]:
        """Widens the layout to hold `rows`, and returns the number of each one's form."""
        known: dict[Any, int] = {}
        numbers = []
        for row in rows:
            kind: Any = type(row)
            container = _container(kind)
            if container == "whole" or not 0 < len(row) <= _MAX_ELEMENTS:
                container, row = "whole", (row,)
            outline = container, *map(_describe, row)
            if (number := known.get(outline)) is None:
                fields = ["whole"] if container == "whole" else names(len(row))
                number = known[outline] = self._admit(container, fields, outline[1:])
            numbers.append(number)
        return numbers

    def _admit(self, container: str | bytes, names: Sequence[str], described: Sequence[Any]) -> int:
        for name, (_, shape) in zip(names, described, strict=True):
            self._shapes[name] = _common_shape(self._shapes.get(name, shape), shape)
        elements = tuple((name, kind) for name, (kind, _) in zip(names, described, strict=True))
        return self._forms.setdefault(_Form(container, elements), len(self._forms))

    def fields(self) -> dict[str, Field]:
        fields = {}
        for name, shape in self._shapes.items():
            kinds = [kind for form in self._forms for own, kind in form.elements if own == name]
            if shape is None or (dtype := _common_dtype(kinds)) is None:
                fields[name] = Field(dtype=object)
            else:  # Rows that lack an array get an empty one.
                everywhere = len(kinds) == len(self._forms)
                fields[name] = Field(shape=shape if everywhere else (None,) * len(shape), dtype=dtype)
        return fields | ({"form": Field(shape=(), dtype=np.uint32)} if len(self._forms) > 1 else {})

    def row_bytes(self) -> int:
        """What a row's values of a fixed size take."""
        return sum(map(value_bytes, self.fields().values()))

    def pack(self, rows: Sequence[Any], numbers: Sequence[int]) -> dict[str, Any]:
        """Rows that were admitted, as `Buffer.extend` takes them."""
        fields = self.fields()
        columns = {name: [_blank(field)] * len(rows) for name, field in fields.items()}
        for form, positions in self._by_form(numbers):
            alike = [rows[position] for position in positions]
            by_element = [alike] if form.container == "whole" else zip(*alike, strict=True)
            for (name, kind), values in zip(form.elements, by_element, strict=True):
                _scatter(columns[name], positions, _storable(kind, values))
        if "form" in columns:
            columns["form"] = list(numbers)
        return {name: _packed(fields[name], values) for name, values in columns.items()}

    def unpack(self, batch: Batch, unpickle: Unpickle) -> list[Any]:
        """The rows of a batch of packed ones. Their arrays may be views of it."""
        fields, rows = self.fields(), [None] * len(batch.ids)
        for form, positions in self._by_form(batch["form"] if "form" in fields else [0] * len(rows)):
            columns = [_unpacked(fields[n], kind, batch[n], positions, unpickle) for n, kind in form.elements]
            alike: Iterable[Any] = zip(*columns, strict=True)
            if form.container == "whole":
                alike = columns[0]
            elif isinstance(form.container, bytes):
                alike = map(type(unpickle(form.container))._make, alike)
            else:
                alike = map(_CONTAINERS[form.container], alike)
            _scatter(rows, positions, alike)
        return rows

    def _by_form(self, numbers: Any) -> Iterator[tuple[_Form, list[int]]]:
        forms, numbers = list(self._forms), np.asarray(numbers)
        for number in np.unique(numbers).tolist():
            yield forms[number], np.flatnonzero(numbers == number).tolist()


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether an object field gives `value` back as it is, so that it needs no pickle."""
    kind = type(value)
    if kind in _ATOMS:
        return True
    if kind is np.ndarray:
        return value.dtype.kind in "biufcSUmM" and value.itemsize > 0 and not is_foreign(value.dtype)
    if kind is str or (kind is np.str_ and not value.endswith("\0")):
        return bool(value.isascii() or value.encode(errors="ignore").decode() == value)
    if depth < _MAX_DEPTH and kind in (dict, list, tuple):
        for item in (*value, *value.values()) if kind is dict else value:
            if type(item) not in _ATOMS and not _is_plain(item, depth + 1):
                return False
        return True
    return False


def _describe(value: Any) -> tuple[_Kind, _Shape | None]:
    kind = type(value)
    if kind is np.ndarray:
        if (array := _ARRAYS.get(value.dtype)) and value.size:
            return array, value.shape
    elif scalar := _SCALARS.get(kind):
        if kind is not int or abs(value) <= _EXACT_IN_FLOATS:
            return scalar
    elif (kind is list or kind is tuple) and set(map(type, value)) == {float}:
        return _Kind(kind.__name__, "float64"), (len(value),)
    if not _is_plain(value):
        return _PICKLED
    if kind is dict and 0 < len(value) <= _MAX_ELEMENTS:
        floats = tuple(map(_NUMPY_FLOATS.get, map(type, value.values())))
        if any(floats):
            return _Kind("dict", floats=floats), None
    return _PLAIN


@cache
def _container(kind: Any) -> str | bytes:
    if kind in (list, tuple):
        return str(kind.__name__)
    if issubclass(kind, tuple) and hasattr(kind, "_make") and not kind.__dictoffset__:
        return _pickles([kind._make([None] * len(kind._fields))])[0]
    return "whole"


def _common_shape(first: _Shape | None, second: _Shape | None) -> _Shape | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def _common_dtype(kinds: list[_Kind]) -> np.dtype[Any] | None:
    """None if no dtype holds them all exactly. Python's integers are small, or they would be "plain"."""
    dtype = np.result_type(*{kind.dtype for kind in kinds})
    has_wide_integers = any(kind.dtype in ("int64", "uint64") and kind.holder != "python" for kind in kinds)
    return None if has_wide_integers and dtype.kind in "fc" else np.dtype(dtype.name)


def _blank(field: Field) -> Any:
    return None if field.dtype.hasobject else np.zeros([n or 0 for n in field.shape or ()], field.dtype)


def _scatter(target: list[Any], positions: list[int], values: Iterable[Any]) -> None:
    if len(positions) == len(target):
        target[:] = values
        return
    for position, value in zip(positions, values, strict=True):
        target[position] = value


def _storable(kind: _Kind, values: Iterable[Any]) -> Iterable[Any]:
    if kind.holder == "dict":
        return _converted(values, [name and float for name in kind.floats])
    return _pickles(values) if kind.holder == "pickled" else values


def _converted(dicts: Iterable[dict[Any, Any]], types: list[Any]) -> list[dict[Any, Any]]:
    changes = [(index, kind) for index, kind in enumerate(types) if kind]
    converted = list(map(dict.copy, dicts))
    for entries in converted:
        keys = list(entries)
        for index, kind in changes:
            entries[keys[index]] = kind(entries[keys[index]])
    return converted


def _packed(field: Field, values: list[Any]) -> Any:
    if field.dtype.hasobject:
        return values
    if None in (field.shape or ()):
        return [np.asarray(value, field.dtype) for value in values]
    return np.array(values, field.dtype)


def _unpacked(field: Field, kind: _Kind, column: Any, positions: list[int], unpickle: Unpickle) -> Any:
    if field.dtype.hasobject:
        values = [column[position] for position in positions]
        if kind.holder == "dict":
            return _converted(values, [name and np.dtype(name).type for name in kind.floats])
        return list(map(unpickle, values)) if kind.holder == "pickled" else values
    if None in (field.shape or ()):
        return [_as_kind(column[position][None], kind)[0] for position in positions]
    return _as_kind(column if len(positions) == len(column) else column[positions], kind)


def _as_kind(values: Any, kind: _Kind) -> Any:
    values = (values if "complex" in kind.dtype else values.real).astype(kind.dtype, copy=False)
    if kind.holder == "array" and values.ndim == 1:
        return [values[index, ...] for index in range(len(values))]
    if kind.holder in ("array", "numpy"):
        return values
    return list(map(tuple, values.tolist())) if kind.holder == "tuple" else values.tolist()


def _pickles(values: Iterable[Any]) -> list[bytes]:
    try:
        pickles = [pickle.dumps(value, 4) for value in values]
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"A row cannot be pickled ({error}), so nothing was saved. Leave that part out of the rows."
        ) from error
    try:
        for data in pickles:
            unpickled(data, "a row", allow_pickle=False)
    except RefusedPickleError as error:
        warnings.warn(f"The rows are being saved, but reading them back will say: {error}", stacklevel=2)
    return pickles


def unpickled(data: bytes, name: object, allow_pickle: bool) -> Any:
    try:
        return load_or_trust(io.BytesIO(data), len(data), name, allow_pickle)
    except DamagedFileError as error:  # The store's checksums held, so it is only of an unusual kind.
        raise RefusedPickleError(f"{name} was refused: {error}. {ALLOW_PICKLE}") from error
