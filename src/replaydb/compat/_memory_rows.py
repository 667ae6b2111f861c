"""Stores rows of any kind in a `Buffer`, and gives back copies of exactly the same types.

Rows that look like the first one go into a field per element. Any other row goes whole into the field
`whole`: as a one-element list if it is plain data, and otherwise as pickled bytes. Object fields are slow, so
`whole` and the field for an info that is always empty are added only once a row needs them.
"""

import pickle
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import repeat, starmap
from typing import Any

import numpy as np

from replaydb.batch import Batch
from replaydb.buffer import Buffer
from replaydb.formats._replay_memory import FIELDS
from replaydb.schema import Field

_MAX_ELEMENTS = 32
_MAX_DEPTH = 16
_BLOCK_ROWS = 1024
_CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple}
_PYTHON_NUMBERS = {"b": bool, "i": int, "f": float}
_NUMPY_NUMBERS = frozenset(np.dtype(np.dtype(code).name).type for code in "?bBhHiIqQefdFD")
_ATOMS = _NUMPY_NUMBERS | {type(None), bool, int, float, complex, bytes}


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether an object field gives `value` back as it is, so that it needs no pickle."""
    kind = type(value)
    if kind in _ATOMS:
        return True
    if kind is np.ndarray:
        return value.dtype.kind in "biufcSUmM"
    if kind is str or kind is np.str_:
        return bool(value.isascii() or value.encode(errors="ignore").decode() == value)
    if depth < _MAX_DEPTH and kind in (dict, list, tuple):
        for item in (*value, *value.values()) if kind is dict else value:
            if type(item) not in _ATOMS and not is_plain(item, depth + 1):
                return False
        return True
    return False


class _Element:
    """One position in a row. `form` is "array", "numpy" or "python" (scalars), "object" or "empty" (`{}`)."""

    def __init__(self, name: str, form: str, shape: Sequence[Any] = (), dtype: Any = object) -> None:
        self.name, self.form, self.shape, self.dtype = name, form, tuple(shape), np.dtype(dtype)
        self.type: type | None = {"array": np.ndarray, "numpy": self.dtype.type, "empty": dict}.get(form)
        if form == "python":
            self.type = _PYTHON_NUMBERS[self.dtype.kind]
        self.blank = None if self.dtype.hasobject else np.zeros(self.shape, self.dtype)

    @classmethod
    def like(cls, name: str, value: Any) -> "_Element":
        if type(value) is np.ndarray and value.ndim and value.size and value.dtype.type in _NUMPY_NUMBERS:
            return cls(name, "array", value.shape, value.dtype.name)
        if type(value) in _NUMPY_NUMBERS:
            return cls(name, "numpy", (), type(value))
        if type(value) in (bool, int, float):
            return cls(name, "python", (), type(value))
        return cls(name, "empty" if type(value) is dict and not value else "object")

    def fits(self, value: Any) -> bool:
        kind = type(value)
        if kind is not self.type:
            return self.type is None and is_plain(value)
        if kind is np.ndarray:
            return bool(value.shape == self.shape and value.dtype == self.dtype)
        if kind is dict:
            return not value
        return kind is not int or bool(-(1 << 63) <= value < 1 << 63)

    def all_fit(self, values: Collection[Any]) -> bool:
        if type(values) is np.ndarray and self.form in ("array", "numpy"):
            return bool(values.dtype == self.dtype and values.shape[1:] == self.shape)
        if self.form == "empty":
            return set(map(type, values)) == {dict} and not any(values)
        return all(map(self.fits, values))

    def pack(self, values: Collection[Any]) -> Any:
        return list(values) if self.form == "object" else np.asarray(values, self.dtype)

    def unpack(self, batch: Batch) -> Iterable[Any]:
        if self.form == "empty":
            return starmap(dict, repeat((), len(batch.ids)))
        column: Iterable[Any] = batch[self.name].tolist() if self.form == "python" else batch[self.name]
        return column


class Rows:
    """The newest `capacity` rows. The caller holds a lock."""

    def __init__(self, capacity: int | None, container: type, elements: list[_Element], whole: bool) -> None:
        self._container: Any = container
        self._elements = elements
        self._stored = [(e.name, index) for index, e in enumerate(elements) if e.form != "empty"]
        self._whole = {"whole": None} if whole or not self._stored else {}
        fields = dict.fromkeys([*dict(self._stored), *self._whole], Field(dtype=object))
        fields |= {e.name: Field(shape=e.shape, dtype=e.dtype) for e in elements if e.blank is not None}
        self.buffer = Buffer(capacity, fields=fields)
        self._end = 0

    @classmethod
    def like(cls, capacity: int | None, row: Any) -> "Rows":
        """An empty set, laid out for rows that look like `row`."""
        if type(row) not in (list, tuple) or len(row) > _MAX_ELEMENTS:
            return cls(capacity, list, [], whole=True)
        names = FIELDS[-len(row) :] if len(row) in (6, 7) else [f"element{i}" for i in range(len(row))]
        return cls(capacity, type(row), list(map(_Element.like, names, row)), whole=False)

    @classmethod
    def from_saved(cls, capacity: int | None, saved: Buffer) -> "Rows":
        """The newest rows of a buffer that was saved with `layout()` as its meta. Nothing is unpickled."""
        fields = saved.fields
        elements = [
            _Element(name, form, fields[name].shape or (), fields[name].dtype)
            if name in fields
            else _Element(name, "empty")
            for name, form in saved.meta["elements"]
        ]
        rows = cls(capacity, _CONTAINERS[saved.meta["container"]], elements, "whole" in fields)
        rows.buffer.merge(saved)
        rows._end = rows.buffer.stats()["added"]
        return rows

    def layout(self) -> dict[str, Any]:
        return {"container": self._container.__name__, "elements": [(e.name, e.form) for e in self._elements]}

    def needs_pickle(self) -> bool:
        batches = self._batches(["whole"]) if self._whole else ()
        return any(type(whole) is bytes for batch in batches for whole in batch["whole"])

    def extended(self, rows: Sequence[Any]) -> "Rows":
        """Adds all of `rows`, or none if one cannot be pickled. Returns itself, or a wider replacement."""
        encoded = []
        for row in rows:
            if self._fits(row):
                encoded.append({name: row[index] for name, index in self._stored} | self._whole)
            elif (wider := self._wider_for(row)) is not None:
                return wider.extended(rows)
            else:
                blanks = {name: self._elements[index].blank for name, index in self._stored}
                encoded.append(blanks | {"whole": [row] if is_plain(row) else _pickled(row)})
        for fields in encoded:
            self._end = self.buffer.add(fields) + 1
        return self

    def extended_by_columns(self, columns: Sequence[Collection[Any]]) -> "Rows":
        """The same, for a list per row of one value from each column."""
        elements = self._elements
        if not (
            self._container is list
            and len(columns) == len(elements)
            and all(map(_Element.all_fit, elements, columns))
        ):
            return self.extended(list(map(list, zip(*columns, strict=True))))
        packed = {name: elements[index].pack(columns[index]) for name, index in self._stored}
        self._extend(packed | {name: [None] * len(columns[0]) for name in self._whole})
        return self

    def get(self, positions: Collection[Any]) -> list[Any]:
        """Copies of the rows at `positions`, where 0 is the oldest."""
        if not len(positions):
            return []
        batch = self.buffer.get(np.asarray(positions, np.int64) + (self._end - len(self.buffer)))
        columns = [element.unpack(batch) for element in self._elements]
        rows = list(map(self._container, zip(*columns, strict=True))) or [None] * len(positions)
        for index, whole in enumerate(batch["whole"] if self._whole else ()):
            if whole is not None:
                rows[index] = pickle.loads(whole) if type(whole) is bytes else whole[0]
        return rows

    def _fits(self, row: Any) -> bool:
        return (
            type(row) is self._container
            and 0 < len(row) == len(self._elements)
            and all(map(_Element.fits, self._elements, row))
        )

    def _wider_for(self, row: Any) -> "Rows | None":
        """A copy with the object fields that `row` needs, or None if it can go whole into this one."""
        elements = [_Element(e.name, "object") if e.form == "empty" else e for e in self._elements]
        fits = type(row) is self._container and 0 < len(row) == len(elements)
        fits = fits and all(map(_Element.fits, elements, row))
        if self._whole and not fits:
            return None
        wider = Rows(self.buffer.capacity, self._container, elements, bool(self._whole) or not fits)
        for batch in self._batches():
            count = len(batch.ids)
            added: dict[str, Any] = {e.name: [{}] * count for e in self._elements if e.form == "empty"}
            wider._extend({name: [None] * count for name in wider._whole} | added | dict(batch))
        return wider

    def _extend(self, columns: dict[str, Any]) -> None:
        self._end = int(self.buffer.extend(columns)[-1]) + 1

    def _batches(self, fields: list[str] | None = None) -> Iterator[Batch]:
        ids = self.buffer.ids()
        for start in range(0, len(ids), _BLOCK_ROWS):
            yield self.buffer.get(ids[start : start + _BLOCK_ROWS], fields=fields)


def _pickled(row: Any) -> bytes:
    try:
        return pickle.dumps(row, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"A row cannot be pickled ({error}), so none was added. Leave that part out."
        ) from error
