"""The values on the device, and keeping them equal to the host's."""

import math
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._devices import room_for
from replaydb._engine.engine import Engine
from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.plans.stand_ins import Wanted
from replaydb._engine.source import Ids, Outdated
from replaydb._kernels import ROW_BITS
from replaydb._kernels.index.origins import first_place_from, to_ids, to_places
from replaydb._kernels.memory.layout import Column, Layout
from replaydb._kernels.read.gather import gather
from replaydb.buffer._copy.library import Array, Index, Library
from replaydb.buffer._copy.slots import Slots
from replaydb.errors import CapacityError
from replaydb.schema import value_bytes

_BYTES_AT_ONCE = 32 << 20
_SPARE = 16  # One slot in this many. Rows that have gone are looked for only when those run out.
_ADVICE = (
    "Lower the capacity, copy a subset, keep fewer fields there with to_device(fields=[...]), or scale "
    "pictures with to_device(resize={...})"
)


@dataclass(eq=False)
class _Copied:
    """One column.

    Attributes:
        stale: Ids whose values on the device are out of date, with repeats.
    """

    index: int
    column: Column
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    array: Array = None
    stale: list[Ids] = field(default_factory=list)
    stale_count: int = 0

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Held:
    """Hold the buffer's lock. A row counts as held once it is written, so a failure is harmless."""

    def __init__(self, engine: Engine, library: Library, plan: ReadPlan, only: Ids | None) -> None:
        """`plan` chooses the columns. With `only`, other rows are uploaded when a read first needs them."""
        self._engine, self._table, self._library, self._plan = engine, engine.table, library, plan
        self._is_subset, self._first_rows = only is not None, only
        self._slots, self._room = Slots(), 0  # In rows, without the spare slots.
        self._added: list[int] = []  # By partition: the rows before this number have been uploaded.
        self._stamp: int | None = None
        self._fitted_to: tuple[Layout, np.dtype[Any]] | None = None
        self._refused: set[int] = set()
        self.columns: dict[int, _Copied] = {}
        self.uploaded_bytes = 0

    @property
    def device_bytes(self) -> int:
        return sum(int(each.array.nbytes) for each in self.columns.values() if each.array is not None)

    def names(self) -> list[str]:
        return [each.column.name for each in self.columns.values()]

    def live_rows(self) -> int:
        return len(self._live(self._slots.ids))

    def send(self, values: NDArray[Any]) -> Array:
        sent = self._library.send(values)
        self.uploaded_bytes += sent.nbytes
        return sent

    # Following the host.

    def note_update(self, ids: Ids, columns: Iterable[Column]) -> None:
        names = {column.name for column in columns}
        for copied in [each for each in self.columns.values() if each.column.name in names]:
            copied.stale.append(ids.flatten())
            copied.stale_count += ids.size + 64  # Each array takes memory too.
            if copied.stale_count > 2 * self._room + 4096:
                copied.stale = [self._among_held(copied.stale)]
                copied.stale_count = len(copied.stale[0])

    def catch_up(self) -> None:
        if self._table.layout is None:
            return
        # JAX's widths can be switched while a program runs.
        fitted_to = self._table.layout, self._library.fitted(np.empty(0)).dtype
        if fitted_to != self._fitted_to:
            self._fit_columns()
            self._fitted_to = fitted_to
        for copied in [each for each in self.columns.values() if each.stale]:
            ids = self._among_held(copied.stale)
            self._write([copied], ids, self._slots.find(ids))
            copied.stale, copied.stale_count = [], 0
        if self._first_rows is not None:
            self._admit(self._live(self._first_rows))
            self._first_rows = None
        if not self._is_subset and (stamp := self._engine.reader.stamp()[0]) != self._stamp:
            added = [partition.added for partition in self._table.partitions]
            self._admit(self._new_rows(added))
            self._added, self._stamp = added, stamp

    def _fit_columns(self) -> None:
        selection, columns = self._engine.reader.prepare(self._plan).selection, {}
        for index, column in selection.columns.items():
            if index in self._refused or not value_bytes(selection.schema.fields[index]):
                continue
            try:
                empty = self._library.fitted(gather(self._table, [column], np.empty(0, np.int64))[0])
            except TypeError:
                continue  # Only a read that asks for this field has to fail.
            known = self.columns.get(index)
            if known is None or known.dtype != empty.dtype:
                known = _Copied(index, column, empty.shape[1:], empty.dtype, stale=[self._slots.ids.copy()])
            known.column, columns[index] = column, known
        self._allocate(columns.values(), self._room)
        self.columns = columns

    def _new_rows(self, added: list[int]) -> Ids:
        known, places = self._added + [0] * (len(added) - len(self._added)), []
        for partition, start, stop in zip(self._table.partitions, known, added, strict=True):
            if start != stop:
                base = partition.index << ROW_BITS
                places.append(
                    np.arange(base + first_place_from(partition, start), base + partition.end, dtype=np.int64)
                )
        ids = np.concatenate(places) if places else np.empty(0, np.int64)
        return self._live(to_ids(self._table, ids)) if self._table.is_curated else ids

    def _live(self, ids: Ids) -> Ids:
        live: Ids = ids[to_places(self._table, ids, False) >= 0]
        return live

    def _among_held(self, lists: list[Ids]) -> Ids:
        ids = np.sort(np.concatenate(lists))
        ids = ids[np.diff(ids, prepend=-1) != 0]
        return self._live(ids[self._slots.find(ids) != 0])

    # Uploading.

    def _admit(self, ids: Ids) -> None:
        """For live rows, each once."""
        ids = ids[self._slots.find(ids) == 0]
        if not len(ids):
            return
        if len(ids) > self._slots.free:
            self._make_room(len(ids))
        slots = self._slots.reserve(len(ids))
        self._write(list(self.columns.values()), ids, slots)
        self._slots.assign(slots, ids)

    def _make_room(self, more: int) -> None:
        ids = np.where(to_places(self._table, self._slots.ids, False) >= 0, self._slots.ids, -1)
        if (rows := int(np.count_nonzero(ids >= 0)) + more) > self._room:
            self._grow(rows)
        self._slots = Slots(ids, _slots_for(self._room))

    def _grow(self, rows: int) -> None:
        capacity = self._engine.contents.options.capacity
        if capacity and not self._is_subset and self._table.write_refusal is None:
            rows = max(rows, capacity)  # At once, so that it does not fail hours into a run.
        elif (ample := min(self._room * 3 // 2, capacity or 2 * rows)) > rows:
            with suppress(CapacityError):
                self._allocate(self.columns.values(), ample)
                rows = ample
        self._allocate(self.columns.values(), rows)
        self._room = rows

    def _allocate(self, columns: Collection[_Copied], rows: int) -> None:
        slots = _slots_for(rows)
        if short := [each for each in columns if each.array is None or len(each.array) < slots]:
            needed = slots * sum(each.row_bytes for each in columns)
            with room_for(self._library.device, rows, needed, _ADVICE, self.device_bytes):
                for each in short:
                    each.array = self._library.grown(each.array, (slots, *each.shape), each.dtype)

    def _write(self, columns: list[_Copied], ids: Ids, slots: NDArray[Any]) -> None:
        fitting = _BYTES_AT_ONCE // max(sum(each.row_bytes for each in columns), 1)
        step = 1 << max(fitting.bit_length() - 1, 0)
        for start in range(0, len(ids), step):
            own, own_slots = ids[start : start + step], slots[start : start + step].astype(self._slots.dtype)
            values = gather(self._table, [each.column for each in columns], to_places(self._table, own, True))
            fitted = {each: self._fitted(each, read) for each, read in zip(columns, values, strict=True)}
            columns = [each for each in columns if each.index not in self._refused]
            if not columns:
                return
            size = self._library.rows_to_send(len(own_slots))
            sent = [self.send(_extended(part, size)) for part in (own_slots, *map(fitted.get, columns))]
            arrays = self._library.put([each.array for each in columns], sent[0], sent[1:])
            for each, array in zip(columns, arrays, strict=True):
                each.array = array

    def _fitted(self, copied: _Copied, values: NDArray[Any]) -> NDArray[Any] | None:
        """A column with a number too large for the device goes back to the host, and fails only there."""
        try:
            return self._library.fitted(values)
        except ValueError:
            self._refused.add(copied.index)
            self.columns.pop(copied.index, None)
            return None

    # Gathering.

    def take(self, wanted: Sequence[Wanted]) -> Sequence[Array]:
        """Columns that are read at the same rows share one upload of their slots."""
        keys = [(ids.shape, ids.tobytes()) for _, ids, _ in wanted]
        distinct = dict(zip(keys, (each.ids for each in wanted), strict=True))
        slots = self._slots_of(np.concatenate([ids.reshape(-1) for ids in distinct.values()]))
        if any(each.column not in self.columns for each in wanted):
            raise Outdated  # It has just gone back to the host.
        sent = {}
        for key, ids in distinct.items():
            sent[key], slots = self.send(slots[: ids.size].reshape(ids.shape)), slots[ids.size :]
        indexes: list[Index] = [
            (sent[key], None if agents is None else self.send(agents.astype(slots.dtype)))
            for key, (_, _, agents) in zip(keys, wanted, strict=True)
        ]
        return self._library.take([self.columns[each.column].array for each in wanted], indexes)

    def _slots_of(self, ids: Ids) -> NDArray[Any]:
        slots = self._slots.find(ids)
        if slots.all() or not len(missing := ids[(slots == 0) & (ids >= 0)]):
            return slots
        to_places(self._table, ids, True)  # Raises if one has gone, since its slot may now be reused.
        self._admit(np.unique(missing))
        return self._slots.find(ids)


def _slots_for(rows: int) -> int:
    return 1 + rows + rows // _SPARE


def _extended(rows: Any, size: int) -> Any:
    return rows if len(rows) == size else rows.take(np.arange(size, dtype=np.int64), axis=0, mode="clip")
