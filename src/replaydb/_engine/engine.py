"""Changes one table's rows. Its `reader` reads them, and its `checkpoints` keep them."""

import weakref
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from replaydb._engine import columns, curation, options
from replaydb._engine.episodes import Episode, ids_of
from replaydb._engine.layouts import Layouts
from replaydb._engine.limiter import Limiter
from replaydb._engine.reader import Reader
from replaydb._engine.saving.checkpoints import Checkpoints
from replaydb._engine.source import Floats, Ids, Name
from replaydb._engine.updates import converted_updates, priorities_for
from replaydb._kernels.memory.layout import Column
from replaydb._kernels.table.streams import plain_name
from replaydb._kernels.write import update
from replaydb._kernels.write.writer import Limit, Writer
from replaydb._store.attrs import checked_attrs
from replaydb._store.backing import Backing
from replaydb._store.contents import Contents
from replaydb._store.origins import live_ids
from replaydb._values import as_flag, as_ids
from replaydb.schema import Field, Schema


class Watcher(Protocol):
    def note_update(self, ids: Ids, columns: Iterable[Column]) -> None:
        """Called under the lock, before these values are rewritten. Some ids may not be live."""


def _forget_fields(reader: Reader, checkpoints: Checkpoints) -> None:
    reader.forget_readings()
    if checkpoints.publishers is not None:
        checkpoints.publishers.note_new_fields()


class Engine(Writer):
    """Calls that `Buffer` has too are described there."""

    def __init__(
        self,
        contents: Contents,
        backing: Backing | None = None,
        *,
        readonly: bool = False,
        save_on_close: bool | None = None,
    ) -> None:
        self.contents, self.table, self.lock = contents, contents.table, contents.table.lock
        self.reader = Reader(contents)
        self.checkpoints = Checkpoints(contents, backing, readonly, save_on_close)
        self.layouts = Layouts(contents, partial(_forget_fields, self.reader, self.checkpoints))
        self.limit: Limit[Limiter] = Limit()
        self.watchers: weakref.WeakSet[Watcher] | None = None
        Writer.__init__(self, self.table, self.layouts.infer, self.checkpoints.make_room, self.limit)

    @property
    def schema(self) -> Schema | None:
        return self.table.layout.plan.schema if self.table.layout else None

    @property
    def fields(self) -> dict[str, Field]:
        return self.schema.by_name() if self.schema else {}

    @property
    def partition_capacity(self) -> int | dict[Name, int] | None:
        limits = self.contents.options.partition_capacity
        return dict(limits) if isinstance(limits, list) else limits

    @property
    def partitions(self) -> dict[Name, int]:
        with self.lock:
            return {partition.name: len(partition) for partition in self.table.partitions if len(partition)}

    def ids(self, partition: Name | None = None) -> Ids:
        with self.lock:
            chosen = self.reader.chosen(options.checked_partition(partition))
            return np.concatenate([np.empty(0, np.int64), *map(live_ids, chosen)])

    def episodes(self, partition: Name | None = None) -> list[Episode]:
        return self.reader.episodes(options.checked_partition(partition)).listed()

    def priorities(self, ids: ArrayLike) -> Floats:
        with self.lock:
            return self.reader.priorities(as_ids(ids, self.reader.id_ends))

    def stats(self) -> dict[str, Any]:
        with self.lock:
            table, added = self.table, self.contents.rows_added()
            self.checkpoints.take_placements()
            counts = {
                "rows": table.size,
                "capacity": self.contents.options.capacity,
                "added": added,
                "evicted": added - table.size,
                "partitions": len(self.partitions),
                "streams": sum(len(partition.streams) for partition in table.partitions),
                "episodes": table.episodes,
                "cuts": table.cuts,
                "data_bytes": self.contents.data_bytes(),
                "memory_bytes": table.arena.log_bytes + table.arena.side_bytes,
            }
        return counts | self.checkpoints.stats()

    def end_episode(
        self,
        stream: Name = 0,
        partition: Name = 0,
        *,
        gap: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        stream, partition = plain_name(stream, "stream"), plain_name(partition, "partition")
        gap, attrs = as_flag(gap, "gap"), None if attrs is None else checked_attrs(attrs)
        with self.lock:
            self.table.check_writable()
            if attrs:
                curation.end_with_attrs(self.contents, stream, partition, gap, attrs)
                return
            for found in self.reader.chosen(partition):
                self.table.version += found.streams.end(stream, gap)

    def update(self, ids: ArrayLike, fields: Mapping[str, Any]) -> int:
        row_ids = as_ids(ids, self.reader.id_ends)
        self._make_room_to_update()
        with self.lock:
            self.table.check_writable()
            converted = converted_updates(self.table.layout, row_ids.shape, fields)
            return self._rewrite(row_ids, converted)

    def update_converted(self, ids: Ids, values: Mapping[str, Any]) -> int:
        """For what `converted_updates` has given in another process, by column name."""
        self._make_room_to_update()
        with self.lock:
            self.table.check_writable()
            by_name = (
                {column.name: column for column in self.table.layout.columns} if self.table.layout else {}
            )
            return self._rewrite(ids, {by_name[name]: value for name, value in values.items()})

    def _rewrite(self, ids: Ids, values: dict[Column, Any]) -> int:
        for watcher in self.watchers or ():
            watcher.note_update(ids, values)
        return update.update_fields(self.table, self.reader.places_or_padding(ids), values)

    def watch(self, watcher: Watcher) -> None:
        """For as long as it lives. Hold the lock."""
        self.watchers = weakref.WeakSet([*(self.watchers or ()), watcher])

    def _make_room_to_update(self) -> None:
        if self.table.arena.log_bytes > self.table.arena.alarm:
            self.checkpoints.make_room()

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        row_ids = as_ids(ids, self.reader.id_ends)
        values = priorities_for(row_ids, priorities)
        with self.lock:
            self.table.check_writable()
            return update.update_priorities(self.table, self.reader.places_or_padding(row_ids), values)

    def add_field(self, name: str, default: Any) -> None:
        field = columns.added_field(name, default)
        with self.lock:
            self.table.check_writable()
            columns.add_field(self.contents, self.layouts, name, field)
            self.checkpoints.ahead.forget()

    def make_mutable(self, name: str) -> None:
        with self.lock:
            self.table.check_writable()
            columns.make_mutable(self.contents, self.layouts, name)

    def annotate(self, episode: Any, attrs: Mapping[str, Any]) -> None:
        ids, attrs = ids_of(episode, self.reader.id_ends), checked_attrs(attrs)
        with self.lock:
            self.table.check_writable()
            curation.annotate(self.contents, ids, attrs)

    def remove(self, rows: Any) -> int:
        ids = ids_of(rows, self.reader.id_ends)
        with self.lock:
            self.table.check_writable()
            count = curation.remove(self.contents, ids)
            if count:
                self.checkpoints.ahead.forget()
            return count

    def clear(self, partition: Name | None = None) -> int:
        partition = options.checked_partition(partition)
        with self.lock:
            self.table.check_writable()
            before = self.table.size
            self.table.clear(self.reader.chosen(partition))
            self.contents.journals.attrs.prune()
            self.checkpoints.ahead.forget()
            return before - self.table.size

    def resize(self, capacity: float | None, partition_capacity: int | Mapping[Name, int] | None) -> None:
        given = options.checked_options(capacity, None, None, partition_capacity, None)
        with self.lock:
            self.table.check_writable()
            resized = replace(self.contents.options, capacity=given.capacity)
            if partition_capacity is not None:
                resized = replace(resized, partition_capacity=given.partition_capacity)
            options.check_reserved(resized)
            self.table.version += 1
            self.contents.configure(resized, sampler_changed=False)

    def reseed(self, seed: int | None) -> None:
        with self.lock:
            self.contents.reseed(seed)
            self.checkpoints.ahead.forget()
