"""A drop-in for the disk-backed ring of large items with small fields that can be edited later."""

import copy
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from replaydb._platform.files import resolved
from replaydb._store.writer_thread import WriterThread
from replaydb._values import as_flag
from replaydb.compat._item_store import ItemStore
from replaydb.compat._item_values import own_scalar, packed_tensor
from replaydb.compat._stores import STORE, holds_rows, open_saved
from replaydb.errors import SchemaError, StateError
from replaydb.formats._legacy import hdf5_items
from replaydb.formats._legacy.hdf5_items import ITEMS, SCALAR_KEYS, SCALARS, TENSOR_KEYS

__all__ = ["ReplayBuffer"]

T = TypeVar("T")


class ReplayBuffer:
    """A ring of `max_length` items on disk, addressed by slot. It starts empty.

    Items go to a scratch store inside `root_dir`, so nothing that was dumped there changes until the next
    `dump`. It stores whatever `tensor_keys` and `scalar_keys` list. See docs/migration.md#hdf5_items.
    """

    def __init__(self, root_dir: str | os.PathLike[str], max_length: int) -> None:
        self.root_dir = root_dir
        self.tensor_dir = os.path.join(root_dir, ITEMS)
        self.tensor_keys = list(TENSOR_KEYS)
        self.scalar_keys = list(SCALAR_KEYS)
        self._root = resolved(Path(root_dir).expanduser())
        (self._root / ITEMS).mkdir(parents=True, exist_ok=True)
        self._start(ItemStore(self._root, max_length))

    def _start(self, items: ItemStore) -> None:
        self._items, self._thread, self._process = items, WriterThread(), os.getpid()

    def _in_turn(self, work: Callable[[], T]) -> T:
        """Runs `work` on the buffer's own thread, where no signal handler can come between its steps.

        So a handler's `dump` waits for the call that it interrupted, and finds the buffer whole.
        """
        if os.getpid() != self._process:
            raise StateError(
                "A forked child can only read its parent's buffer. To write there, construct another and "
                "load() the parent's dump."
            )
        return self._thread.submit(work).result()

    @property
    def length(self) -> int:
        """How many items it holds."""
        return self._items.length

    @property
    def max_length(self) -> int:
        """The most items that it holds."""
        return self._items.max_length

    @property
    def point(self) -> int:
        """The slot that the next item goes to."""
        return self._items.point

    @property
    def scalar_data(self) -> dict[str, Any]:
        """The buffer's own list by slot for each scalar key, and `length`, `max_length` and `point`."""
        return self._items.scalar_data

    def save_data(self, data_dict: Mapping[str, Any]) -> None:
        """Copies in the item `data_dict`, which needs every tensor key and scalar key."""
        tensors = {key: packed_tensor(key, data_dict[key]) for key in self.tensor_keys}
        scalars = {key: own_scalar(key, data_dict[key]) for key in self.scalar_keys}
        self._in_turn(lambda: self._items.add(tensors, scalars))

    def fetch_data(self, indexes: Iterable[int]) -> tuple[list[dict[str, Any]], dict[str, NDArray[Any]]]:
        """Reads the slots in `indexes`: a dict of tensors for each slot, and an array for each scalar key."""
        slots = _as_slots(indexes)

        def fetch() -> tuple[list[dict[str, Any]], dict[str, NDArray[Any]]]:
            items = self._items
            written = items.written_slots(slots)
            scalars = {key: _stacked(key, items.column(key), slots) for key in self.scalar_keys}
            return items.tensors(written, self.tensor_keys), scalars

        return self._in_turn(fetch) if os.getpid() == self._process else fetch()

    def update_data(self, key: str, indexes: Iterable[int], data: Iterable[Any]) -> None:
        """Sets the scalar `key` to `data` at the slots in `indexes`. The next `dump` makes it durable."""
        if key not in self.scalar_keys:
            raise KeyError(f"{key!r} is not a scalar key. They are: {', '.join(self.scalar_keys)}.")
        slots, values = _as_slots(indexes), [own_scalar(key, value) for value in data]
        self._items.written_slots(slots)
        if len(values) != len(slots):
            raise ValueError(f"There are {len(slots)} indexes but {len(values)} values. Nothing was changed.")
        # One native loop, which a signal handler cannot interrupt.
        list(map(self._items.column(key).__setitem__, slots, values))

    def dump(self) -> None:
        """Checkpoints tensors and scalars, together, into `root_dir/replaydb`. Safe in a signal handler."""
        self._in_turn(lambda: self._dump(self._items))

    def _dump(self, items: ItemStore) -> None:
        if items.length or not ((self._root / SCALARS).exists() or holds_rows(self._root / STORE)):
            items.publish(self._root / STORE)

    def load(self, other_root_dir: str | os.PathLike[str], *, convert: bool = False) -> None:
        """Replaces the contents with the last dump in `other_root_dir`, or else the original's files there.

        What comes from another folder is dumped to this one at once. `convert` rewrites the original's items
        as rows, which is slow, so that `replaydb.open` can read their tensors from the next dump.
        """
        convert = as_flag(convert, "convert")
        source = Path(other_root_dir).expanduser()
        is_own = source.exists() and source.samefile(self._root)
        saved = open_saved(source / STORE)
        if (source / SCALARS).exists() and not saved:  # An empty store hides nothing.
            items = self._read_originals(source, is_own)
        elif saved is not None:
            with saved:
                self._check_length(source, saved.capacity)
                items = ItemStore(self._root, self.max_length, saved)
        else:
            raise FileNotFoundError(f"{source} has neither a {STORE} folder nor a {SCALARS} to load.")
        if convert:
            with closing(items):
                items = items.converted(self.tensor_keys)
        self._in_turn(lambda: self._swap_in(items, dump=not is_own))

    def _read_originals(self, source: Path, is_own: bool) -> ItemStore:
        scalars = hdf5_items.read_scalars(source, self.scalar_keys)
        self._check_length(source, scalars["max_length"])
        files = hdf5_items.whole_files(source, scalars, self.tensor_keys)
        items = ItemStore(self._root, self.max_length)
        try:
            # Another run may still be rewriting its files in place, which a link would show here.
            items.take_originals(files, scalars, copy=not is_own)
        except BaseException:
            items.close()
            raise
        return items

    def _swap_in(self, items: ItemStore, *, dump: bool) -> None:
        try:
            if dump:
                self._dump(items)
            self._items, items = items, self._items
        finally:
            items.close()

    def _check_length(self, source: Path, max_length: int | None) -> None:
        if max_length != self.max_length:
            raise ValueError(
                f"{source} has max_length {max_length}, not {self.max_length}. Construct the buffer to match."
            )

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_items", "_thread")}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        twin._start(self._in_turn(lambda: self._items.twin()))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """As with the original, the items stay in `root_dir`."""
        return self._attributes() | {
            "_items": (self.max_length, self._in_turn(lambda: self._items.pickled()))
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start(ItemStore.unpickled(self._root, *state["_items"]))


def _as_slots(indexes: Iterable[Any]) -> list[int]:
    try:
        return list(map(operator.index, indexes))
    except TypeError as error:
        raise IndexError(f"Indexes must be a sequence of integers: {error}.") from None


def _stacked(key: str, column: Any, slots: list[int]) -> NDArray[Any]:
    values = [column[slot] for slot in slots]
    try:
        return np.array(values)
    except ValueError:
        shapes = list(dict.fromkeys(np.array(value, object).shape for value in values))
        raise SchemaError(
            f"{key} has the shapes {shapes} in these slots, which do not make one array. "
            "Fetch the items of one shape at a time."
        ) from None
