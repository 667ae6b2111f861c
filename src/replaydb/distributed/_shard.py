"""The actor that holds one shard's `Buffer`. Ray runs its calls one at a time."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from replaydb import buffer
from replaydb._kernels import ROW_BITS
from replaydb._kernels.draw import Drawer, measure
from replaydb._kernels.gather import gather
from replaydb._kernels.update import live_ids
from replaydb.buffer import Buffer
from replaydb.distributed._shard_batches import Part
from replaydb.distributed._shard_capacity import Limits, Survey
from replaydb.distributed._shard_commits import COMMITS, FIRST_PART, shard_path
from replaydb.distributed._shard_group import Outdated, ShardLost
from replaydb.distributed._shard_ids import Ids, Numbering
from replaydb.distributed._shard_rows import TIME, impose, with_time, without_time
from replaydb.distributed._shard_sampling import Floats, Measures, Reading, Runners, arrival_times
from replaydb.errors import CapacityError, CorruptionError, StoreError
from replaydb.sampling.view import Built, View
from replaydb.schema import Schema
from replaydb.store.checkpoint import Checkpoint
from replaydb.store.directory import Directory, NoSuchCheckpointError, is_store
from replaydb.store.manifest import Options

Name = int | str
Wanted = Sequence[tuple[Name | None, int]]  # Rows by partition; None is all partitions together.

_REMEMBERED_WRITERS = 4096


class Status(NamedTuple):
    part: int  # The checkpoint that it was opened at or last committed.
    era: int
    options: Options | None  # None until the shard is opened.
    schema: Schema | None
    unsaved: bool
    added: int


class Shard:
    def __init__(self, index: int, shards: int, root: Path | None, verify: bool) -> None:
        """Opens nothing: only the coordinator knows which checkpoint is committed."""
        self._index, self._shards, self._root, self._verify = index, shards, root, verify
        self._opened: Buffer | None = None
        self._options: Options | None = None
        self._schema: Schema | None = None
        self._numbering = Numbering(index, shards, {})
        self._era = self._tickets = self._part_number = 0
        self._committed_version = self._saving_version = 0
        self._saving: Future[Checkpoint] | None = None
        self._last_writes: dict[str, tuple[int, Ids]] = {}

    @property
    def _buffer(self) -> Buffer:
        if self._opened is None:
            raise ShardLost(self._index)
        return self._opened

    # For the coordinator.

    def status(self) -> Status:
        if self._opened is None:
            return Status(0, 0, None, None, False, 0)
        table = self._opened._table
        added = sum(partition.end for partition in table.partitions)
        unsaved = table.version != self._committed_version
        return Status(self._part_number, self._era, self._options, self._schema, unsaved, added)

    def open(self, number: int, era: int, options: Options, schema: Schema | None) -> None:
        """Opens one of its checkpoints. An era other than the saved one means that later rows were lost."""
        self.close()
        opened = Buffer(None) if self._root is None else self._load(self._root, number)
        table, saved = opened._table, opened.meta
        self._opened, self._era, self._tickets = opened, era, saved.get("tickets", 0)
        self._numbering = Numbering(self._index, self._shards, saved.get("eras", {}))
        if era != saved.get("era", 0):
            self._numbering.begin_era(era, [partition.end for partition in table.partitions])
            for partition in table.partitions:
                partition.streams.end_all()
        self._part_number, self._committed_version = number, table.version
        self.configure(options, without_time(table.layout.plan.schema) if table.layout else schema)

    def _load(self, root: Path, number: int) -> Buffer:
        if not is_store(root / COMMITS):
            raise StoreError(
                f"shard {self._index} cannot see {root} from its machine: choose a path on a file system "
                "that all of Ray's nodes share"
            )
        path = shard_path(root, self._index)
        if number == FIRST_PART and not (is_store(path) and Directory(path, writable=False).highest):
            with Buffer(None, path, keep=1) as new:
                new.checkpoint(pin=True)
        try:
            return buffer.open(path, checkpoint=number, verify=self._verify)
        except (NoSuchCheckpointError, FileNotFoundError) as error:
            raise CorruptionError(f"shard {self._index} lacks its part of the checkpoint: {error}") from None

    def configure(self, options: Options, schema: Schema | None) -> None:
        contents = self._buffer._contents
        if options.sampler != contents.options.sampler:
            contents.configure(replace(contents.options, sampler=options.sampler))
        if schema is not None and self._buffer._table.layout is None:
            impose(self._buffer, with_time(schema))
        self._options, self._schema = options, schema

    def begin_checkpoint(self) -> tuple[int, int]:
        """Takes the snapshot, and returns its rows and how many were ever added."""
        meta = {"era": self._era, "eras": self._numbering.eras, "tickets": self._tickets}
        if self._saving is not None:
            self._saving.exception()  # That attempt has been given up already.
        self._saving = self._buffer.checkpoint_async(meta, pin=True)
        self._saving_version = self._buffer._table.version
        return len(self._buffer), self.status().added

    def finished_checkpoint(self) -> int | None:
        """Its number once it is durable. It does not wait, so that other calls go on meanwhile."""
        if self._saving is None:
            raise ShardLost(self._index)
        return self._saving.result().number if self._saving.done() else None

    def retain(self, numbers: Collection[int], committed: bool) -> None:
        """Unpins the checkpoints that no commit names. `committed`: the newest has just joined one."""
        if committed and self._saving is not None:
            self._part_number, self._committed_version = self._saving.result().number, self._saving_version
        for checkpoint in self._buffer.checkpoints:
            if checkpoint.pinned and checkpoint.number not in numbers:
                self._buffer.unpin(checkpoint.number)

    def close(self) -> None:
        if self._saving is not None:
            self._saving.exception()
        opened, self._opened, self._saving = self._opened, None, None
        if opened is not None:
            opened.close(save=False)

    # Capacity.

    def survey(self) -> Survey:
        table = self._buffer._table
        assert self._options is not None
        each = self._options.partition_capacity
        return Survey(
            self._era,
            {p.name: (p.first, p.end) for p in table.partitions if len(p)},
            table.highest_priority(),
            Limits(self._options.capacity, dict(each) if isinstance(each, list) else each),
        )

    def times(self, spans: Mapping[Name, tuple[int, int]]) -> dict[Name, NDArray[np.int64]]:
        """When these rows were written, never falling; 0 for those evicted meanwhile."""
        found = {}
        for name, (first, end) in spans.items():
            times = np.zeros(end - first, np.int64)
            for partition in self._buffer._chosen(name):
                rows = np.arange(max(first, partition.first), min(end, partition.end))
                times[rows - first] = self._buffer.get(partition.index << ROW_BITS | rows, fields=TIME)[TIME]
            found[name] = np.maximum.accumulate(times)
        return found

    def evict(self, era: int, firsts: Mapping[Name, int]) -> Survey:
        """Evicts the rows before these numbers, so that asking twice does no harm."""
        for name, first in firsts.items() if era == self._era else ():
            for partition in self._buffer._chosen(name):
                self._buffer._table.evict(first - partition.first, partition)
        return self.survey()

    def clear(self) -> None:
        self._buffer.clear()

    # Writing.

    def extend(self, writer: str, rows: dict[str, Any], where: dict[str, Any]) -> Ids:
        held, time = self._buffer, int(rows[TIME][0])
        last = self._last_writes.pop(writer, None)
        if last is None or last[0] != time:  # Ray sends a call again if its reply was lost.
            end = max((partition.end for partition in held._table.partitions), default=0)
            if end + len(rows[TIME]) > self._numbering.most_rows:
                raise CapacityError(f"shard {self._index} has used up its ids: start a new buffer")
            last = time, self._numbering.public(held.extend(rows, **where))
        self._last_writes[writer] = last
        if len(self._last_writes) > _REMEMBERED_WRITERS:
            del self._last_writes[next(iter(self._last_writes))]
        return last[1]

    def end_episode(self, stream: Name, partition: Name, gap: bool) -> None:
        self._buffer.end_episode(stream, partition, gap=gap)

    def update(self, era: int | None, ids: Ids, values: dict[str, Any]) -> int:
        """`era` is the one in which the caller last read from this shard."""
        if not len(self._buffer) or era not in (None, self._era):
            return 0
        return self._buffer.update(self._numbering.local(ids), **values)

    def update_priorities(self, era: int | None, ids: Ids, priorities: Floats) -> int:
        if not len(self._buffer) or era not in (None, self._era):
            return 0
        return self._buffer.update_priorities(self._numbering.local(ids), priorities)

    # Reading.

    def stats(self) -> dict[str, Any]:
        return self._buffer.stats() | {"restarts": self._era}

    def ids(self, partition: Name | None) -> tuple[int, dict[Name, tuple[Ids, NDArray[np.int64]]]]:
        """The era, and each partition's ids with their times."""
        spans = {p.name: (p.first, p.end) for p in self._buffer._chosen(partition) if len(p)}
        return self._era, {
            name: (self._numbering.public(self._buffer.ids(name)), times)
            for name, times in self.times(spans).items()
        }

    def _live(self, ids: Ids) -> Ids:
        local = self._numbering.local(ids)
        live = live_ids(self._buffer._table, local)
        if len(live) < len(local):
            raise KeyError(
                f"id {ids[~np.isin(local, live)][0]} is not in the buffer: its row was evicted, was lost "
                "when its shard went back to a checkpoint, or was never added"
            )
        return local

    def priorities(self, ids: Ids) -> Floats:
        return self._buffer.priorities(self._live(ids))

    def get(self, ids: Ids, reading: Reading) -> Part:
        return self._part(self._live(ids), reading, np.random.default_rng(0))

    def measure(self, view: View | None, take_ticket: bool) -> tuple[Survey, Measures, int]:
        """A ticket numbers a batch. It is the buffer's random state, and is saved with the rows."""
        filled = [partition for partition in self._buffer._table.partitions if len(partition)]
        measured = measure(filled, view._starts(filled) if view else None)
        self._tickets += take_ticket
        return self.survey(), {p.name: m for p, m in zip(filled, measured, strict=True)}, self._tickets

    def return_ticket(self, ticket: int) -> None:
        self._tickets -= self._tickets == ticket

    def _draw(
        self, name: Name | None, count: int, view: View | None, replace: bool, drawer: Drawer
    ) -> tuple[Ids, Floats, float, bool]:
        """Local ids, their chances, the mass they were drawn from, and whether no other row had a chance."""
        members = self._buffer._chosen(name)
        starts = view._starts(members) if view else None
        measured = measure(members, starts)
        drawable = sum(rows for _, rows, _ in measured)
        if not drawable:
            raise Outdated
        count = count if replace else min(count, drawable)
        ids, chances, _ = drawer.draw(members, count, starts, None, replace, None)
        return ids, np.broadcast_to(chances, count), sum(mass for _, _, mass in measured), count == drawable

    def draw(self, wanted: Wanted, reading: Reading, seed: int) -> tuple[Part, Floats]:
        drawer = Drawer(np.random.default_rng(seed))
        drawn = [self._draw(name, count, reading.view, True, drawer) for name, count in wanted]
        part = self._part(np.concatenate([entry[0] for entry in drawn]), reading, drawer.generator)
        return part, np.concatenate([entry[1] for entry in drawn])

    def race(self, wanted: Wanted, reading: Reading, seed: int) -> list[Runners]:
        drawer = Drawer(np.random.default_rng(seed))
        drawn = [self._draw(name, count, reading.view, False, drawer) for name, count in wanted]
        return [
            Runners(
                self._numbering.public(ids), chances, arrival_times(chances, mass, all_in, drawer.generator)
            )
            for ids, chances, mass, all_in in drawn
        ]

    def build(self, ids: Ids, reading: Reading, seed: int) -> Part:
        try:
            local = self._live(ids)
        except KeyError:
            raise Outdated from None
        return self._part(local, reading, np.random.default_rng(seed))

    def _part(self, local: Ids, reading: Reading, generator: np.random.Generator) -> Part:
        table, reader, view = self._buffer._table, self._buffer._reader, reading.view
        selection = reader.selection(reading.fields, reading.agent)
        if view is None:
            built = Built(gather(table, selection.columns, local), local.shape)
        else:
            reader._check_view(view, selection)
            built = view._build(table, selection, local, generator)
        fields = selection.assemble(built.values, built.lead)
        fields.pop(TIME, None)
        names = reader.names()
        numbered = all(isinstance(name, int) for name in names)
        attributes = {
            **built.attributes,
            "ids": self._numbering.public(local),
            "partitions": np.array(names, np.int64 if numbered else object)[local >> ROW_BITS],
        }
        if "step_ids" in attributes:
            attributes["step_ids"] = self._numbering.public(attributes["step_ids"])
        return Part(fields, attributes)
