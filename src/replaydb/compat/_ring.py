"""Shows a `Buffer` as the ring of numbered slots that the original classes expose."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from replaydb._extras import require
from replaydb.buffer import Buffer
from replaydb.compat._stores import KEEP
from replaydb.errors import NotEnoughRows
from replaydb.formats._importing import fill
from replaydb.formats._source import Source
from replaydb.schema import Field


class Ring:
    """Maps slots to ids. The rows are in one partition, so their ids are consecutive."""

    def _adopt(self, buffer: Buffer, first_slot: int = 0) -> None:
        """Takes over `buffer`. If it is full, its oldest row goes in `first_slot`."""
        assert buffer.capacity is not None
        self._buffer = buffer
        self._capacity = buffer.capacity
        ids = buffer.ids()
        self._newest = int(ids[-1]) if len(ids) else buffer.stats()["added"] - 1
        oldest = self._newest + 1 - len(ids)
        self._id_at_slot_zero = oldest - (first_slot if len(ids) == self._capacity else 0)

    def _next_slot(self) -> int:
        return (self._newest + 1 - self._id_at_slot_zero) % self._capacity

    def _first_slot(self) -> int:
        return self._next_slot() if len(self._buffer) == self._capacity else 0

    def _ids(self, slots: NDArray[np.int64]) -> NDArray[np.int64]:
        end = self._newest + 1
        next_slot = (end - self._id_at_slot_zero) % self._capacity
        if next_slot == len(self._buffer):
            return slots + (end - next_slot)
        ages: NDArray[np.int64] = (slots - next_slot) % self._capacity
        return ages + (end - self._capacity)

    def _checked_ids(self, index: Any) -> NDArray[np.int64]:
        """The ids at the caller's slots, every one of which must hold a row."""
        slots = np.asarray(index if hasattr(index, "__len__") or np.isscalar(index) else list(index))
        if slots.size and slots.dtype.kind not in "iu":
            raise IndexError(f"Indexes must be integers, not {slots.dtype}.")
        rows = len(self._buffer)
        if (unused := slots[(slots < 0) | (slots >= rows)]).size:
            valid = f"Use 0 to {rows - 1}." if rows else "The buffer is empty."
            raise IndexError(f"Slot {unused[0]} holds no row. {valid}")
        return self._ids(slots.astype(np.int64))


class ArrayRing(Ring):
    """An in-memory ring of fixed-shape fields that is sampled as torch tensors.

    A caller passes the same kinds of value on every step. So once the `_LARGE` fields have come as arrays
    that need no broadcasting, `add` hands them straight to the buffer, and checks only if that refuses.
    """

    _LARGE: tuple[str, ...]

    def __init__(self, capacity: int, device: Any, layout: Mapping[str, tuple[Any, DTypeLike]]) -> None:
        self._torch = require("torch", "torch")
        self.device = device
        # One row of scratch space, in which values are broadcast and cast before anything is stored.
        self._cells = {name: np.empty(shape, dtype) for name, (shape, dtype) in layout.items()}
        self._direct = False
        if capacity is None:
            raise TypeError("capacity must be a number of rows, not None.")
        self._capacity = capacity
        self._adopt(self._empty_buffer())

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def idx(self) -> int:
        """The slot that the next row goes to."""
        return self._next_slot()

    @property
    def full(self) -> bool:
        return len(self._buffer) == self._capacity

    def _empty_buffer(self) -> Buffer:
        fields = {name: Field(shape=cell.shape, dtype=cell.dtype) for name, cell in self._cells.items()}
        return Buffer(self._capacity, fields=fields, keep=KEEP)

    def _add_checked(self, *values: Any) -> None:
        """Adds a value per field, broadcast and cast as `np.copyto` does."""
        row, as_given = {}, set()
        for (name, cell), value in zip(self._cells.items(), values, strict=True):
            if (
                type(value) is np.ndarray
                and value.shape == cell.shape
                and (value.dtype == cell.dtype or value.dtype.kind == cell.dtype.kind == "f")
            ):
                row[name] = value
                as_given.add(name)
                continue
            try:
                np.copyto(cell, value)
            except (TypeError, ValueError, OverflowError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(self._misfit(name, error)) from None
            if cell.dtype.kind in "iu" and cell.itemsize < 8 and (cell != np.asarray(value)).any():
                raise ValueError(self._misfit(name, "its values are out of range"))
            row[name] = cell
        self._newest = self._buffer.add(row)
        self._direct = as_given.issuperset(self._LARGE)

    def _misfit(self, name: str, reason: object) -> str:
        cell = self._cells[name]
        return f"{name} does not fit the buffer's {cell.dtype} of shape {cell.shape}: {reason}."

    def _draw_slots(self, count: int) -> NDArray[np.int64]:
        if not (rows := len(self._buffer)):
            raise NotEnoughRows("The buffer is empty. Add rows before sampling.")
        return np.random.randint(0, rows, count)

    def _tensors(self, arrays: Iterable[NDArray[Any]]) -> list[Any]:
        tensors = list(map(self._torch.from_numpy, arrays))
        return tensors if str(self.device) == "cpu" else [tensor.to(self.device) for tensor in tensors]

    def _by_slot(self, name: str) -> NDArray[Any]:
        """A read-only copy of one field, in slot order, with zeros in the unwritten slots."""
        cell = self._cells[name]
        array = np.zeros((self._capacity, *cell.shape), cell.dtype)
        if rows := len(self._buffer):
            array[:rows] = self._buffer.get(self._ids(np.arange(rows)), fields=[name])[name]
        array.flags.writeable = False
        return array

    def _replace(self, source: Buffer | Source) -> None:
        """Swaps the contents for the newest rows of `source` that fit, once all of it has been read."""
        buffer = self._empty_buffer()
        if isinstance(source, Buffer):
            buffer.merge(source)
            rows, first_slot = len(source), operator.index(source.meta.get("first_slot", 0))
        else:
            fill(buffer, source)
            rows, first_slot = source.rows or 0, source.first_slot
        self._adopt(buffer, first_slot if rows == self._capacity else 0)

    def __getstate__(self) -> dict[str, Any]:
        rows = dict(self._buffer.get(self._buffer.ids())) if len(self._buffer) else None
        return vars(self) | {"_torch": None, "_buffer": (rows, self._first_slot())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rows, first_slot = state["_buffer"]
        vars(self).update(state, _torch=require("torch", "torch"))
        self._cells = {name: np.empty(cell.shape, cell.dtype.name) for name, cell in self._cells.items()}
        buffer = self._empty_buffer()
        if rows:
            buffer.extend(rows)
        self._adopt(buffer, first_slot)
