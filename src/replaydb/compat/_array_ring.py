"""The in-memory ring behind `mtrl` and `multi_agent`."""

import operator
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import replaydb
from replaydb._extras import require
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._values import as_count
from replaydb.buffer import Buffer
from replaydb.compat._one_at_a_time import one_at_a_time
from replaydb.compat._ring import Ring, live_ids
from replaydb.compat._stores import KEEP
from replaydb.errors import CorruptionError, NotEnoughRows
from replaydb.formats._importing import fill
from replaydb.formats._source import Source, rows_per_block
from replaydb.schema import Field


class ArrayRing(Ring):
    """An in-memory ring of fixed-shape fields that is sampled as torch tensors.

    A caller passes the same kinds of value on every step. So once the `_LARGE` fields have come as arrays
    that need no broadcasting, `add` hands them straight to the buffer, and checks only if that refuses.
    """

    _LARGE: tuple[str, ...]

    def __init__(self, capacity: int, device: Any, layout: Mapping[str, tuple[Any, DTypeLike]]) -> None:
        self._torch = require("torch", "torch")
        self.device, self._files_lock = device, threading.Lock()
        # One row of scratch space, in which values are broadcast and cast before anything is stored.
        self._cells = {name: np.empty(tuple(shape), dtype) for name, (shape, dtype) in layout.items()}
        self._adopt(self._empty_buffer(as_count(capacity, "capacity", 0)))

    @property
    def capacity(self) -> int:
        """The most rows held."""
        return self._capacity

    @property
    def idx(self) -> int:
        """The slot that the next row goes to."""
        return self._next_slot()

    @property
    def full(self) -> bool:
        """Whether every slot has a row."""
        return 0 < len(self._buffer) == self._capacity

    def _adopt(self, buffer: Buffer, first_slot: int = 0) -> None:
        # The saves that hold this ring's rows, each with the first id that it lacks.
        self._saves: dict[Checkpoint, int] = {}
        self._direct = False
        super()._adopt(buffer, first_slot)

    def _fields(self) -> dict[str, Field]:
        return {name: Field(shape=cell.shape, dtype=cell.dtype) for name, cell in self._cells.items()}

    def _empty_buffer(self, capacity: int) -> Buffer:
        return Buffer(capacity or None, fields=self._fields(), keep=KEEP)

    def _add_checked(self, *values: Any) -> None:
        """Adds a value per field, broadcast and cast as `np.copyto` does."""
        if not self._capacity:
            raise IndexError("The buffer has a capacity of 0, so no row can be added. Give it a larger one.")
        row, direct = self._cells.copy(), True
        for (name, cell), value in zip(self._cells.items(), values, strict=True):
            if (
                type(value) is np.ndarray
                and value.shape == cell.shape
                and (value.dtype == cell.dtype or value.dtype.kind == cell.dtype.kind == "f")
            ):
                row[name] = value
                continue
            direct = direct and name not in self._LARGE
            try:
                np.copyto(cell, value)
            except (TypeError, ValueError, OverflowError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(self._misfit(name, error)) from None
            if cell.itemsize < 8 and cell.dtype.kind in "iu" and (cell != np.asarray(value)).any():
                raise ValueError(self._misfit(name, "its values are out of range"))
        self._newest = self._buffer.add(row)
        self._direct = direct

    def _misfit(self, name: str, reason: object) -> str:
        cell = self._cells[name]
        return f"{name} does not fit the buffer's {cell.dtype} of shape {cell.shape}: {reason}."

    def _draw_slots(self, count: int) -> NDArray[np.int64]:
        if not (rows := len(self._buffer)):
            raise NotEnoughRows("The buffer is empty. Add rows before sampling.")
        return np.asarray(np.random.randint(0, rows, count))

    def _at_slots(self, slots: NDArray[np.int64]) -> list[NDArray[Any]]:
        """Each field's values in these slots, all of which hold a row."""
        if not slots.size:
            return [np.empty(slots.shape + cell.shape, cell.dtype) for cell in self._cells.values()]
        batch = self._buffer.get(self._ids(slots))
        return [batch[name] for name in self._cells]

    def _at_index(self, index: Any) -> list[NDArray[Any]]:
        """A copy of what `index` picks from each field's array of all slots, by NumPy's rules."""
        if type(index) is np.ndarray and index.dtype == np.int64:
            with suppress(IndexError):  # A negative index may still name a row.
                self._check_written(index)
                return self._at_slots(index)
        every_slot = np.arange(self._capacity, dtype=np.int64)
        if isinstance(index, tuple) or np.asarray(index).dtype == bool:
            return [self._elements(name, every_slot, index) for name in self._cells]
        slots = np.asarray(every_slot[index])
        self._check_written(slots)
        return self._at_slots(slots)

    def _elements(self, name: str, every_slot: NDArray[np.int64], index: Any) -> NDArray[Any]:
        """For an index that may reach into the rows. Finds each element by its slot and its place there."""
        cell = self._cells[name]
        grids = (
            every_slot.reshape(-1, *[1] * cell.ndim),
            np.arange(cell.size, dtype=np.int64).reshape(cell.shape),
        )
        slots, places = (np.asarray(grid[index]) for grid in np.broadcast_arrays(*grids))
        if not slots.size:
            return np.empty(slots.shape, cell.dtype)
        self._check_written(slots)
        needed, which = np.unique(slots, return_inverse=True)
        rows = self._buffer.get(self._ids(needed), fields=[name])[name]
        return np.array(rows.reshape(len(needed), -1)[which.reshape(slots.shape), places], order="C")

    def _tensors(self, arrays: Iterable[NDArray[Any]]) -> list[Any]:
        tensors = list(map(self._torch.from_numpy, arrays))
        return tensors if str(self.device) == "cpu" else [tensor.to(self.device) for tensor in tensors]

    def _by_slot(self, name: str) -> NDArray[Any]:
        """A read-only copy of one field, in slot order, with zeros in the unwritten slots."""
        cell = self._cells[name]
        array = np.zeros((self._capacity, *cell.shape), cell.dtype)
        if rows := len(self._buffer):
            array[:rows] = self._buffer.get(self._ids(np.arange(rows, dtype=np.int64)), fields=[name])[name]
        array.flags.writeable = False
        return array

    def _copy_newest(self, source: Buffer, target: Buffer, count: int) -> None:
        """Appends the newest `count` rows of `source`, or as many of them as fit."""
        ids = source.ids()
        ids = ids[max(len(ids) - min(count, target.capacity or count), 0) :]
        step = rows_per_block(4 * sum(cell.nbytes for cell in self._cells.values()))  # To stay in the cache.
        for start in range(0, len(ids), step):
            target.extend(dict(source.get(ids[start : start + step])))

    def _read(self, source: Buffer | Source, capacity: int) -> Buffer:
        """A new buffer with the newest rows of `source` that fit."""
        buffer = self._empty_buffer(capacity)
        if isinstance(source, Buffer):
            self._copy_newest(source, buffer, len(source))
        else:
            fill(buffer, source)
        return buffer

    def _replace(self, source: Buffer | Source, capacity: int) -> None:
        """Swaps the contents for those of `source`, once all of it has been read."""
        if isinstance(source, Buffer):
            first_slot = operator.index(source.meta.get("first_slot", 0))
        else:
            first_slot = source.first_slot
        buffer = self._read(source, capacity)
        with one_at_a_time(self._files_lock):
            self._adopt(buffer, first_slot if row_count(source) == capacity else 0)
            if isinstance(source, Buffer):
                self._saves[source.checkpoints[-1]] = self._newest + 1

    def _position(self) -> dict[str, int]:
        """The meta of a save."""
        self._newest = live_ids(self._buffer).stop - 1  # A signal may have come in the middle of `add`.
        return {"first_slot": self._first_slot()}

    def _save(self, store: Path) -> None:
        """Makes these rows the newest checkpoint of `store`, writing only those that it lacks."""
        with one_at_a_time(self._files_lock):
            meta, live = self._position(), live_ids(self._buffer)
            self._saves = {saved: end for saved, end in self._saves.items() if end > live.start}
            saved = self._extend_save(store, meta) or self._save_whole(store, meta)
            self._saves[saved] = live.stop

    def _extend_save(self, store: Path, meta: dict[str, int]) -> Checkpoint | None:
        """None unless the store's newest checkpoint is one that this ring loaded or wrote."""
        if not self._saves:
            return None
        try:
            target = replaydb.open(store, verify=False)
        except (FileNotFoundError, CorruptionError):
            return None
        try:
            newest = next(reversed(target.checkpoints), None)
            if newest not in self._saves or not self._is_stored_as(target.fields):
                return None
            new_rows = self._newest + 1 - self._saves[newest]
            if not new_rows and target.capacity == self._capacity:
                return newest
            target.resize(self._capacity)
            self._copy_newest(self._buffer, target, new_rows)
            saved = target.checkpoint(meta)
            del self._saves[newest]
            return saved
        finally:
            target.close(save=False)

    def _is_stored_as(self, fields: Mapping[str, Field]) -> bool:
        return all(fields[name].dtype == cell.dtype for name, cell in self._cells.items())

    def _save_whole(self, store: Path, meta: dict[str, int]) -> Checkpoint:
        return self._buffer.save(store, meta=meta, overwrite=True)

    def __getstate__(self) -> dict[str, Any]:
        rows = dict(self._buffer.get(self._buffer.ids())) if len(self._buffer) else None
        remade = dict.fromkeys(["_torch", "_files_lock", "_saves"])
        return vars(self) | remade | {"_buffer": (rows, self._position()["first_slot"])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        rows, first_slot = state["_buffer"]
        vars(self).update(state, _torch=require("torch", "torch"), _files_lock=threading.Lock())
        self._cells = {name: np.empty(cell.shape, cell.dtype.name) for name, cell in self._cells.items()}
        buffer = self._empty_buffer(self._capacity)
        if rows:
            buffer.extend(rows)
        self._adopt(buffer, first_slot)


def row_count(source: Buffer | Source) -> int:
    return len(source) if isinstance(source, Buffer) else source.rows or 0
