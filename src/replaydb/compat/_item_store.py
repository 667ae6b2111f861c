"""The items of an `hdf5_items` buffer: tensors in a scratch store, and scalars in lists that users may edit.

Nothing that was dumped changes until `publish`, which hard-links a checkpoint of the scratch store.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

import replaydb
from replaydb._store.disk.scratch import Scratch
from replaydb._store.local.inventory import Inventory
from replaydb._store.local.linking import keep_only
from replaydb.buffer import Buffer, engine_of
from replaydb.compat import _original_items
from replaydb.compat._item_values import own_scalar, packed_tensor, state_of, unpacked_tensor
from replaydb.compat._links import ORIGINALS, link_checkpoint
from replaydb.compat._ring import Ring, live_ids
from replaydb.compat._stores import KEEP
from replaydb.errors import StoreError
from replaydb.formats._legacy.hdf5_items import COUNTS, SCALAR_KEYS, TENSOR_KEYS
from replaydb.schema import Field

# Object fields, because dtypes and even the number of dimensions may differ from item to item.
_FIELDS = {
    **dict.fromkeys(TENSOR_KEYS, Field(dtype=object, compress=True)),
    **dict.fromkeys(SCALAR_KEYS, Field(dtype=object, mutable=True)),
}
# A store's fields are fixed. So for an item with added tensors, this one holds a dict of them and its own.
_OVERFLOW = TENSOR_KEYS[-1]
_PICKLES = "replaydb-pickles"
# What a reader of the store itself finds for a tensor that is still in one of the original's files.
_NOT_CONVERTED = "still in HDF5: call hdf5_items.ReplayBuffer.load(folder, convert=True), then dump()"

# The number and time of a checkpoint in `_PICKLES`.
PickledItems = tuple[int, float]


class ItemStore(Ring):
    """For one thread at a time."""

    def __init__(self, root: Path, max_length: int, saved: Buffer | None = None) -> None:
        """Starts empty, or at the checkpoint that `saved` loaded or wrote last."""
        self._root, self._scratch = root, Scratch(root)
        try:
            if saved is not None:
                link_checkpoint(saved, self._scratch.path)
            self._open(max_length)
        except BaseException:
            self._scratch.close()
            raise

    def _open(self, max_length: int) -> None:
        buffer = Buffer(
            max_length, self._scratch.path, fields=_FIELDS, keep=KEEP, save_on_close=False, verify=False
        )
        # The backing outlives a dropped buffer until that has closed, which needs the folder.
        self._scratch.outlive(engine_of(buffer).checkpoints.backing)
        self._adopt(buffer, buffer.meta.get("first_slot", 0))
        # By id, the places of the oldest items' tensors, where those are still in the original's format.
        self._originals = dict(zip(buffer.ids().tolist(), buffer.meta.get("places", []), strict=False))
        ids = self._ids(np.arange(self.length, dtype=np.int64))
        stored = buffer.get(ids, fields=SCALAR_KEYS) if len(ids) else {key: [] for key in SCALAR_KEYS}
        self.scalar_data: dict[str, Any] = {**stored, **self._counts(), **buffer.meta.get("added", {})}
        # By key and slot, the state of the scalar that the store holds. None matches no scalar.
        self._stored = {key: [state_of(key, value) for value in stored[key]] for key in SCALAR_KEYS}
        self._pickled: tuple[object, PickledItems] | None = None

    @classmethod
    def unpickled(cls, root: Path, max_length: int, pickled: PickledItems) -> Self:
        if not _is_kept(root, pickled):
            raise StoreError(
                f"This pickle's items are no longer in {root / _PICKLES}, where a full buffer keeps those "
                f"of its last {KEEP} pickles. To keep a buffer for good, use dump() and load()."
            )
        with replaydb.open(root / _PICKLES, checkpoint=pickled[0], readonly=True, verify=False) as saved:
            return cls(root, max_length, saved)

    def take_originals(self, files: Mapping[int, Path], scalars: Mapping[str, Any], *, copy: bool) -> None:
        """Fills an empty store from the original's item files, by slot and oldest first, and its pickle."""
        take = _original_items.copied if copy else _original_items.linked
        places = take(files.values(), self._scratch.path / ORIGINALS)
        row = _row(dict.fromkeys(TENSOR_KEYS, _NOT_CONVERTED))
        ids = self._buffer.extend({key: [value] * len(places) for key, value in row.items()})
        self._adopt(self._buffer, next(iter(files), 0))
        self._originals = dict(zip(ids.tolist(), places, strict=True))
        slots = range(self.length) if self.length == self._capacity else files
        for key, values in scalars.items():
            by_slot = isinstance(values, list) and len(values) >= scalars["length"]
            self.scalar_data[key] = [values[slot] for slot in slots] if by_slot else values
        self.scalar_data |= self._counts()

    def converted(self, keys: Sequence[str]) -> Self:
        """A store to replace this one, in which these tensors of the original's items are in the rows."""
        other = type(self)(self._root, self._capacity)
        for id in live_ids(self._buffer):
            if id in self._originals:
                item = self._read_original(id, keys)
                tensors = {key: packed_tensor(key, value) for key, value in item.items()}
            else:
                batch = self._buffer.get([id], fields=TENSOR_KEYS)
                tensors = {key: batch[key][0] for key in TENSOR_KEYS}
            other._buffer.add(_row(tensors))
        other._adopt(other._buffer, self._first_slot())
        other.scalar_data = self.scalar_data
        return other

    def _read_original(self, id: int, keys: Sequence[str]) -> dict[str, Any]:
        return _original_items.read(self._scratch.path / ORIGINALS, self._originals[id], keys)

    @property
    def length(self) -> int:
        return len(self._buffer)

    @property
    def max_length(self) -> int:
        return self._capacity

    @property
    def point(self) -> int:
        return self._next_slot()

    def _counts(self) -> dict[str, int]:
        return {key: getattr(self, key) for key in COUNTS}

    def written_slots(self, indexes: Sequence[int]) -> NDArray[np.int64]:
        slots = np.array(indexes, np.int64)
        self._check_written(slots)
        return slots

    def column(self, key: str) -> Any:
        """The list of one scalar by slot, with None for the items that came without it."""
        column = self.scalar_data.setdefault(key, [])
        if missing := max(self.length - len(column), 0):
            column = self.scalar_data[key] = [*column, *[None] * missing]
        return column

    def add(self, tensors: Mapping[str, Any], scalars: Mapping[str, Any]) -> None:
        slot, columns = self.point, {key: self.column(key) for key in (*SCALAR_KEYS, *scalars)}
        self._newest = self._buffer.add(_row(tensors))
        self._originals.pop(self._newest - self._capacity, None)
        for key, column in columns.items():
            column[slot : slot + 1] = [scalars.get(key)]
        for states in self._stored.values():
            states[slot : slot + 1] = [None]
        self.scalar_data |= self._counts()

    def tensors(self, slots: NDArray[np.int64], keys: Sequence[str]) -> list[dict[str, Any]]:
        ids = self._ids(slots)
        batch = self._buffer.get(ids, fields=TENSOR_KEYS) if len(ids) else {}
        items = []
        for row, id in enumerate(ids.tolist()):
            if id in self._originals:
                items.append(self._read_original(id, keys))
                continue
            item = {key: batch[key][row] for key in TENSOR_KEYS}
            if isinstance(item[_OVERFLOW], dict):
                item |= item[_OVERFLOW]
            if missing := [key for key in keys if item.get(key) is None]:
                raise KeyError(f"The item in slot {slots[row]} was saved without {missing[0]!r}.")
            items.append({key: unpacked_tensor(item[key]) for key in keys})
        return items

    def publish(self, store: Path) -> None:
        """Makes these items the newest checkpoint of `store`."""
        self._checkpoint()
        link_checkpoint(self._buffer, store)
        keep_only(self._scratch.path / ORIGINALS, set(self._buffer.meta[ORIGINALS]))

    def twin(self) -> Self:
        """An independent copy, which shares the files."""
        self._checkpoint()
        return type(self)(self._root, self._capacity, self._buffer)

    def pickled(self) -> PickledItems:
        """Links the items where they outlive this buffer, once for all the workers of a `DataLoader`."""
        self._store_scalars()
        state = self._newest, state_of("scalar_data", self._meta())
        if self._pickled is None or self._pickled[0] != state or not _is_kept(self._root, self._pickled[1]):
            self._checkpoint()
            # Until the ring is full no item is overwritten, so older pickles hold no file back.
            keep = KEEP if self.length == self._capacity else None
            linked = link_checkpoint(self._buffer, self._root / _PICKLES, keep)
            self._pickled = state, (linked.number, linked.time)
        return self._pickled[1]

    def _checkpoint(self) -> None:
        self._store_scalars()
        self._buffer.checkpoint(self._meta())

    def _meta(self) -> dict[str, Any]:
        added = {key: value for key, value in self.scalar_data.items() if key not in (*SCALAR_KEYS, *COUNTS)}
        places = list(self._originals.values())
        originals = {"places": places, ORIGINALS: _original_items.file_names(places)}
        return {"first_slot": self._first_slot(), "added": added, **originals}

    def _store_scalars(self) -> None:
        """Brings the store's mutable fields up to date with the lists, however those were edited."""
        for key, stored in self._stored.items():
            values = list(self.column(key))[: self.length]
            states = [state_of(key, value) for value in values]
            if slots := [slot for slot, state in enumerate(states) if [state] != stored[slot : slot + 1]]:
                self._pickled = None
                changed = [own_scalar(key, values[slot]) for slot in slots]
                self._buffer.update(self._ids(np.array(slots, np.int64)), **{key: changed})
                stored[:] = states

    def close(self) -> None:
        self._buffer.close()
        self._scratch.close()

    def __del__(self) -> None:
        """A dropped buffer closes itself. Its folder then goes at once, and not whenever that thread ends."""
        if vars(self).pop("_buffer", None) is not None:
            self._scratch.close()


def _row(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Its scalars are filled in at the next checkpoint."""
    row = dict.fromkeys(_FIELDS) | {key: tensors.get(key) for key in TENSOR_KEYS}
    if added := {key: value for key, value in tensors.items() if key not in TENSOR_KEYS}:
        row[_OVERFLOW] = {_OVERFLOW: row[_OVERFLOW], **added}
    return row


def _is_kept(root: Path, pickled: PickledItems) -> bool:
    try:
        return pickled in [(kept.number, kept.time) for kept in Inventory.of(root / _PICKLES).intact()]
    except FileNotFoundError:
        return False
