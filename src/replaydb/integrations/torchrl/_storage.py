"""A `Buffer` as TorchRL's storage and writer see it: a ring of slots.

Ids count up by one, so a row's slot is its id's distance from the first row's, modulo the capacity.
"""

import os
from collections.abc import Mapping
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDict
from torchrl.data.replay_buffers import Storage, Writer

import replaydb as rdb
from replaydb._store.disk.scratch import Scratch
from replaydb.buffer import engine_of
from replaydb.distributed import Connection, Handle
from replaydb.integrations._saved_copies import files_of, unpack
from replaydb.integrations._schedule import Every, Schedule
from replaydb.integrations.torchrl._tensordicts import Rows, to_tensordict
from replaydb.integrations.torchrl._writing import extend
from replaydb.schema import has_default

Ids = NDArray[np.int64]


def refuse_overwriting(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "replaydb does not overwrite rows. Declare fields={name: replaydb.Field(mutable=True)} "
        "and call .buffer.update(ids, ...), or empty the buffer and extend it."
    )


class BufferStorage(Storage):  # type: ignore[misc]
    """Other processes get it by `share`, and can only write and count."""

    def __init__(self, buffer: rdb.Buffer, device: torch.device | str, every: Every) -> None:
        super().__init__(buffer.capacity, compilable=True)  # Which only spares it two process locks.
        self.device = device
        self._buffer: rdb.Buffer | None = buffer
        self._pid, self._every = os.getpid(), every
        self._schedule = Schedule(buffer) if buffer.path else None
        self._handle: Handle | None = None
        self._connection: tuple[int, Connection] | None = None
        # The id of the next row when the count was last set, and that count. Other processes read it.
        self._counted = torch.zeros(2, dtype=torch.int64)
        self._scheduled_end = self.end
        self._count_from(len(buffer) if len(buffer) < self.max_size else self.end)
        self._first_id = self.end - self.write_count

    # Where the rows are.

    @property
    def is_owner(self) -> bool:
        return self._buffer is not None and self._pid == os.getpid()

    @property
    def buffer(self) -> rdb.Buffer:
        if self._buffer is None or not self.is_owner:
            raise rdb.StateError(
                "Only the process that made this replay buffer can sample, read, update or save it. After "
                "share(), which TorchRL's collectors call, other processes can add to it."
            )
        return self._buffer

    def _target(self) -> rdb.Buffer | Connection:
        if self.is_owner or self._handle is None:
            return self.buffer
        if self._connection is None or self._connection[0] != os.getpid():
            self._connection = os.getpid(), self._handle.connect()
        return self._connection[1]

    def share(self) -> None:
        if self._handle is None:
            self._handle = self.buffer.share()
            self._counted.share_memory_()  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__() | {"_connection": None, "_schedule": None}
        if get_spawning_popen() is not None and self._handle is not None:
            return state | {"_buffer": None}
        return state | {"_buffer": self.buffer, "_handle": None, "_counted": self._counted.clone()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_pid": os.getpid()})

    def attach(self, buffer: Any) -> None:
        """Keeps no reference to it, so that dropping a replay buffer frees its store at once."""

    # Counting.

    def __len__(self) -> int:
        return len(self._target())

    @property
    def end(self) -> int:
        """The id that the next row will get."""
        return engine_of(self.buffer).contents.rows_added()

    @property
    def write_count(self) -> int:
        end, count = map(int, self._counted)
        if self.is_owner:
            return count + self.end - end
        try:
            newest = self._target().sample(1, sampler=rdb.Recent(1), fields=[]).ids[0]
        except rdb.NotEnoughRows:
            return count
        return count + int(newest) + 1 - end

    def _count_from(self, count: int) -> None:
        self._counted.copy_(torch.tensor([self.end, count]))

    @property
    def _last_cursor_index(self) -> int | None:
        return (self.end - 1 - self._first_id) % self.max_size if len(self) else None

    def slots(self, ids: Ids) -> torch.Tensor:
        return torch.from_numpy(np.where(ids < 0, -1, (ids - self._first_id) % self.max_size))

    def ids(self, slots: Any) -> Ids:
        """Hold the buffer's lock."""
        buffer, size, newest = self.buffer, len(self.buffer), self.end - 1
        table = engine_of(buffer).table
        if len(table.partitions) > 1 or (table.is_curated and size and buffer.ids()[0] != self.end - size):
            raise rdb.StateError("Rows have no index once .buffer has partitions, or has had rows removed.")
        if isinstance(slots, slice) or slots is Ellipsis:
            slots = np.arange(*(slice(None) if slots is Ellipsis else slots).indices(size), dtype=np.int64)
        slots = np.asarray(slots.cpu() if isinstance(slots, torch.Tensor) else slots)
        if slots.dtype == bool and slots.shape == (size,):
            slots = np.flatnonzero(slots)
        if slots.size and (slots.dtype.kind not in "iu" or not -size <= slots.min() <= slots.max() < size):
            raise IndexError(f"The buffer has {size:,} rows, and this is no index of them: {slots}")
        slots = slots.astype(np.int64) % max(size, 1)
        return np.asarray(newest - (newest - self._first_id - slots) % self.max_size)

    # Reading and writing.

    def tensordict(self, batch: Mapping[str, Any], ids: Ids) -> TensorDict:
        data = to_tensordict(batch, ids.shape, torch.device("cpu" if self.device == "auto" else self.device))
        return data.set("index", self.slots(ids))

    def get(self, index: Any) -> Any:
        if isinstance(index, tuple) and len(index) == 1:
            (index,) = index
        with engine_of(self.buffer).lock:
            ids = self.ids(index)
            wanted = np.atleast_1d(ids)
            data = self.tensordict(self.buffer.get(wanted) if self.buffer.fields else {}, wanted)
        return data if ids.ndim else data[0]

    def write(self, rows: Rows, stream: Any, priority: Any) -> torch.Tensor:
        """Returns the rows' slots. Another process is not told them, and gets -1."""
        target = self._target()
        if isinstance(target, Connection):
            extend(target, rows, stream, priority)
            target.flush()  # A collector tells the learner of a batch as soon as this returns.
            return torch.full((rows.count,), -1)
        with engine_of(target).lock:
            slots = self.slots(extend(target, rows, stream, priority))
        self.checkpoint_if_due()
        return slots

    def checkpoint_if_due(self) -> None:
        if self._schedule and (added := self.end - self._scheduled_end):
            self._scheduled_end += added
            self._schedule.added(added, self._every)

    def _checkpoint(self) -> None:
        """After a change that a kill must not undo."""
        self._scheduled_end = self.end
        if self._schedule and self._every is not None:
            self._schedule.checkpoint()

    set = refuse_overwriting

    def contains(self, item: Any) -> bool:
        return item in range(len(self))

    def restart_count(self) -> None:
        self._count_from(0)

    def _empty(self) -> None:
        with engine_of(self.buffer).lock:
            self.buffer.clear()
            self._count_from(self.write_count)
            self._first_id = self.end
        self._checkpoint()

    # Saving. What a store lacks is saved as its meta.

    def _positions(self) -> dict[str, int]:
        return {"uncounted": self.end - self.write_count, "first_id": self._first_id}

    def dumps(self, path: Path) -> None:
        self.buffer.save(path, meta=self._positions(), overwrite=True)

    def state_dict(self) -> dict[str, Any]:
        """Tensors, which `torch.load` reads with `weights_only`."""
        files = files_of(self.buffer, self._positions())
        return {name: torch.from_numpy(np.frombuffer(data, np.uint8).copy()) for name, data in files.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not all(getattr(data, "dtype", None) == torch.uint8 for data in state_dict.values()):
            raise ValueError(
                "This state is not of replaydb's buffer. Load it into TorchRL's own, and extend "
                "this with its [:]."
            )
        with Scratch() as scratch:
            unpack({name: data.cpu().numpy().data for name, data in state_dict.items()}, scratch.path)
            self.loads(scratch.path)

    def loads(self, path: Path) -> None:
        """Into the same `Buffer`, which stays at its path and shared."""
        with rdb.open(path, readonly=True) as saved, engine_of(self.buffer).lock:
            self._check_takes(saved)
            positions, end = saved.meta, engine_of(saved).contents.rows_added()
            self.buffer.clear()
            self.buffer.merge(saved)
            self._count_from(end - positions["uncounted"])
            self._first_id = positions["first_id"] + self.end - end
        self._checkpoint()

    def _check_takes(self, saved: rdb.Buffer) -> None:
        if saved.capacity != self.max_size:
            raise ValueError(
                f"The saved buffer's capacity is {saved.capacity}, and this one's {self.max_size}."
            )
        ours, theirs = (
            {name: (field.shape, field.dtype) for name, field in each.fields.items()}
            for each in (self.buffer, saved)
        )
        optional = {name for name, field in self.buffer.fields.items() if has_default(field)} - theirs.keys()
        differing = sorted({name for name, _ in ours.items() ^ theirs.items()} - optional)
        if ours and len(saved) and differing:
            raise rdb.SchemaError(f"The saved rows and this buffer's differ in the entries {differing}.")


class BufferWriter(Writer):  # type: ignore[misc]
    """Only counts: the replay buffer writes to the storage itself, and that saves the count."""

    _storage: BufferStorage
    add = extend = refuse_overwriting

    @property
    def _write_count(self) -> int:
        return self._storage.write_count

    def _empty(self, empty_write_count: bool = True) -> None:
        if empty_write_count:
            self._storage.restart_count()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def _has_no_state(self, _: Any) -> None:
        return None

    dumps = loads = load_state_dict = _has_no_state
