"""Queues of rows that are saved as a store's partitions, writing only what that store lacks."""

import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import replaydb
from replaydb._store.disk.layout import is_store
from replaydb.buffer import Buffer
from replaydb.compat import _first_layout
from replaydb.compat._queue import Queue
from replaydb.compat._row_layout import Layout, Names, unpickled
from replaydb.errors import CorruptionError
from replaydb.formats._pickles.unpickle import no_collection

_BLOCK_ROWS = 4096
_BLOCK_BYTES = 16 << 20
_SAVES_REMEMBERED = 16


class _Save(NamedTuple):
    """What a checkpoint holds: each queue as it was when it had been given `added` rows."""

    layout: Layout
    added: dict[int, int]


class _News(NamedTuple):
    """A save that is to be made, and per queue the rows that it has to write and their forms."""

    save: _Save
    rows: dict[int, tuple[list[Any], list[int]]]


class SavedQueues:
    """Queues by number, each with room for `capacity` rows. They only ever gain rows and evict them.

    The caller lets one save or read run at a time. `partitioned` says that there may be several queues.
    """

    def __init__(self, capacity: int | None, names: Names, *, partitioned: bool) -> None:
        self.capacity, self._names, self._partitioned = capacity, names, partitioned
        self.queues: dict[int, Queue] = {}
        # By the random token in the checkpoint's meta, which nobody else's checkpoint has.
        self._saves: dict[str, _Save] = {}

    def queue(self, number: int) -> Queue:
        return self.queues.setdefault(number, Queue(self.capacity))

    def filled(self) -> dict[int, Queue]:
        return {number: queue for number, queue in self.queues.copy().items() if queue}

    def can_add_to(self, store: Buffer) -> bool:
        return self._token(store) in self._saves

    def add_to(self, path: Path) -> bool:
        """Checkpoints into the store at `path` if that takes only the new rows, and says whether it did."""
        if not self._saves or not is_store(path):
            return False
        try:
            store = replaydb.open(path)
        except CorruptionError:
            return False
        try:
            if (earlier := self._saves.get(token := self._token(store))) is None:
                return False
            news = self._news(earlier)
            capacity, partition_capacity = self._limits()
            cannot_lift_limit = partition_capacity is None and store.partition_capacity is not None
            if cannot_lift_limit or news.save.layout.fields() != earlier.layout.fields():
                return False
            if (store.capacity, store.partition_capacity) != (capacity, partition_capacity):
                store.resize(capacity, partition_capacity=partition_capacity)
            store.checkpoint(self._append(store, news))
            del self._saves[token]
            return True
        finally:
            store.close(save=False)

    def save_whole(self, location: Path | str, keep: int) -> None:
        news = self._news(_Save(Layout(), {}))
        capacity, partition_capacity = self._limits()
        fields = news.save.layout.fields()
        with Buffer(capacity, fields=fields, partition_capacity=partition_capacity, keep=keep) as store:
            store.save(location, meta=self._append(store, news), overwrite=True)

    def read(self, store: Buffer, name: object, allow_pickle: bool) -> None:
        """Appends the newest rows that fit of each partition: of all, or of none if one is refused."""
        unpickle = partial(unpickled, name=name, allow_pickle=allow_pickle)
        layout = Layout.from_meta(store.meta) if self._token(store) else None
        unpack = layout.unpack if layout else partial(_first_layout.unpack, store.meta)
        stats, read = store.stats(), {}
        for partition in store.partitions:
            queue = read[int(partition)] = Queue(self.capacity)
            ids = store.ids(partition)
            ids = ids if self.capacity is None else ids[max(len(ids) - self.capacity, 0) :]
            for block in _blocks(len(ids), stats["data_bytes"] // stats["rows"]):
                with no_collection():
                    queue.extend(unpack(store.get(ids[block]), unpickle))
        for number, queue in read.items():
            self.queue(number).adopt(queue.since(0)[1])
        added = {number: len(queue) for number, queue in read.items()}
        if layout and all(self.queues[number].added == count for number, count in added.items()):
            self._remember(self._token(store), _Save(layout, added))

    def _limits(self) -> tuple[int | None, int | None]:
        return (None, self.capacity or None) if self._partitioned else (self.capacity or None, None)

    @staticmethod
    def _token(store: Buffer) -> str:
        return str(store.meta.get("save", "")) if isinstance(store.meta, dict) else ""

    def _news(self, earlier: _Save) -> _News:
        news = _News(_Save(earlier.layout.copy(), {}), {})
        for number, queue in self.filled().items():
            news.save.added[number], rows = queue.since(earlier.added.get(number, 0))
            news.rows[number] = rows, news.save.layout.admit(rows, self._names)
        return news

    def _append(self, store: Buffer, news: _News) -> dict[str, Any]:
        """Returns the meta for the checkpoint."""
        for number, (rows, forms) in news.rows.items():
            for block in _blocks(len(rows), news.save.layout.row_bytes()):
                store.extend(news.save.layout.pack(rows[block], forms[block]), partition=number)
        token = secrets.token_hex(16)
        self._remember(token, news.save)
        return {"save": token, **news.save.layout.meta()}

    def _remember(self, token: str, save: _Save) -> None:
        self._saves[token] = save
        for stale in list(self._saves)[:-_SAVES_REMEMBERED]:
            del self._saves[stale]


def _blocks(rows: int, row_bytes: int) -> Iterator[slice]:
    step = min(_BLOCK_BYTES // (row_bytes + 1) + 1, _BLOCK_ROWS)
    return (slice(start, start + step) for start in range(0, rows, step))
