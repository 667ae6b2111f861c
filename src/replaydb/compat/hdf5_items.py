"""A drop-in for the disk-backed ring of large items with small fields that can be edited later."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb.buffer import Buffer
from replaydb.compat._links import link_checkpoint
from replaydb.compat._ring import Ring
from replaydb.compat._scratch import Scratch
from replaydb.compat._stores import KEEP, STORE, open_saved
from replaydb.errors import SchemaError
from replaydb.formats import _hdf5_items
from replaydb.formats._hdf5_items import ITEMS, SCALAR_KEYS, SCALARS, TENSOR_KEYS
from replaydb.formats._importing import fill
from replaydb.schema import Field

__all__ = ["ReplayBuffer"]

# Object fields, because dtypes and even the number of dimensions may differ from item to item.
_FIELDS = {
    **dict.fromkeys(TENSOR_KEYS, Field(dtype=object, compress=True)),
    **dict.fromkeys(SCALAR_KEYS, Field(dtype=object, mutable=True)),
}


class ReplayBuffer(Ring):
    """A ring of `max_length` items on disk, addressed by slot. It starts empty.

    Items go to a scratch store inside `root_dir`, so nothing that was dumped there changes until the next
    `dump`, which hard-links them. `scalar_data` is a copy, made on each access.
    """

    _shapes: dict[str, tuple[int, ...]]

    def __init__(self, root_dir: str | os.PathLike[str], max_length: int) -> None:
        self.root_dir = root_dir
        self.tensor_dir = os.path.join(root_dir, ITEMS)
        self.tensor_keys = list(TENSOR_KEYS)
        self.scalar_keys = list(SCALAR_KEYS)
        self._root = Path(root_dir).expanduser().resolve()
        (self._root / ITEMS).mkdir(parents=True, exist_ok=True)
        self._scratch = Scratch(self._root)
        self._adopt(self._open_scratch(self._scratch, max_length))

    @property
    def length(self) -> int:
        return len(self._buffer)

    @property
    def max_length(self) -> int:
        return self._capacity

    @property
    def point(self) -> int:
        """The slot that the next item goes to."""
        return self._next_slot()

    @property
    def scalar_data(self) -> dict[str, Any]:
        ids = self._ids(np.arange(self.length))
        scalars = self._buffer.get(ids, fields=SCALAR_KEYS) if len(ids) else {key: [] for key in SCALAR_KEYS}
        return {**scalars, "length": self.length, "max_length": self.max_length, "point": self.point}

    def save_data(self, data_dict: Mapping[str, Any]) -> None:
        """Copies in one item, which needs every tensor key and scalar key."""
        item = {key: data_dict[key] for key in (*TENSOR_KEYS, *SCALAR_KEYS)}
        for key in TENSOR_KEYS:
            item[key] = np.asarray(item[key])
            if item[key].ndim == 0 or item[key].dtype.hasobject:
                raise SchemaError(f"{key} must be an array with at least one dimension. Nothing was added.")
        for key in SCALAR_KEYS:
            item[key] = self._scalar(key, item[key])
        self._newest = self._buffer.add(item)
        self._shapes = self._shapes or {key: np.shape(item[key]) for key in SCALAR_KEYS}

    def fetch_data(self, indexes: Iterable[int]) -> tuple[list[dict[str, Any]], dict[str, NDArray[Any]]]:
        """A dict of tensors per slot, and an array per scalar key."""
        ids = self._checked_ids(indexes)
        if not len(ids):
            return [], {key: np.array([]) for key in SCALAR_KEYS}
        batch = self._buffer.get(ids)
        tensors = [{key: batch[key][row] for key in TENSOR_KEYS} for row in range(len(ids))]
        return tensors, {key: np.array(batch[key]) for key in SCALAR_KEYS}

    def update_data(self, key: str, indexes: Iterable[int], data: Iterable[Any]) -> None:
        """Overwrites one scalar field at those slots. The next `dump` makes it durable."""
        if key not in SCALAR_KEYS:
            raise KeyError(f"{key!r} is not a scalar key. They are: {', '.join(SCALAR_KEYS)}.")
        ids = self._checked_ids(indexes)
        values = [self._scalar(key, value) for value in data]
        if len(values) != len(ids):
            raise ValueError(f"There are {len(ids)} indexes but {len(values)} values. Nothing was changed.")
        if values:
            self._buffer.update(ids, **{key: values})

    def dump(self) -> None:
        """Checkpoints tensors and scalars, together, into `root_dir/replaydb`."""
        self._save(self._buffer, self._first_slot())

    def load(self, other_root_dir: str | os.PathLike[str]) -> None:
        """Replaces the contents with a folder's last dump, or else the original's files there.

        What comes from another folder is dumped to this one at once.
        """
        source = Path(other_root_dir).expanduser()
        scratch, buffer = Scratch(self._root), None
        try:
            if (saved := open_saved(source / STORE)) is not None:
                with saved:
                    self._check_length(source, saved.capacity)
                    first_slot = saved.meta.get("first_slot", 0)
                    link_checkpoint(saved, scratch.path)
                buffer = self._open_scratch(scratch, self.max_length)
            elif (source / SCALARS).exists():
                scalars = _hdf5_items.read_scalars(source)
                self._check_length(source, scalars["max_length"])
                items = _hdf5_items.read(source, scalars, opaque=True)
                first_slot = items.first_slot
                buffer = self._open_scratch(scratch, self.max_length)
                fill(buffer, items)
            else:
                raise FileNotFoundError(f"{source} has neither a {STORE} folder nor a {SCALARS} to load.")
            if not source.samefile(self._root):
                self._save(buffer, first_slot)
        except BaseException:
            if buffer is not None:
                buffer.close()
            scratch.remove()
            raise
        self._buffer.close()
        self._scratch.remove()
        self._scratch = scratch
        self._adopt(buffer, first_slot)

    def _adopt(self, buffer: Buffer, first_slot: int = 0) -> None:
        super()._adopt(buffer, first_slot)
        newest = buffer.get([self._newest], fields=SCALAR_KEYS) if len(buffer) else {}
        self._shapes = {key: np.shape(values[0]) for key, values in newest.items()}

    @staticmethod
    def _open_scratch(scratch: Scratch, max_length: int) -> Buffer:
        return Buffer(max_length, scratch.path, fields=_FIELDS, keep=KEEP, save_on_close=False, verify=False)

    def _save(self, buffer: Buffer, first_slot: int) -> None:
        buffer.checkpoint({"first_slot": first_slot})
        link_checkpoint(buffer, self._root / STORE)

    def _check_length(self, source: Path, max_length: int | None) -> None:
        if max_length != self.max_length:
            raise ValueError(
                f"{source} has max_length {max_length}, not {self.max_length}. Construct the buffer to match."
            )

    def _scalar(self, key: str, value: Any) -> Any:
        array = np.asarray(value)
        if array.dtype.kind not in "biufc" and not isinstance(value, str):
            raise SchemaError(f"{key} must be a number or a small array of numbers; got {value!r}.")
        if array.shape != self._shapes.get(key, array.shape):
            raise SchemaError(f"{key} has shape {array.shape}, but the stored ones have {self._shapes[key]}.")
        if isinstance(value, str):
            return str(value)
        return value if type(value) in (bool, int, float) else array[()]
