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
from replaydb._kernels.index.pools import Pools, all_pools, default_priority, some_pools
from replaydb._kernels.read.draw import Drawer
from replaydb._kernels.read.gather import gather
from replaydb._kernels.write.update import live_ids
from replaydb._store.format.manifest import Options
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.local.directory import Directory, NoSuchCheckpointError, is_store
from replaydb.buffer import Buffer
from replaydb.distributed._names import Name, Pair
from replaydb.distributed._ray.batches import Part
from replaydb.distributed._ray.capacity import Limits, Spans
from replaydb.distributed._ray.commits import COMMITS, FIRST_PART, shard_path
from replaydb.distributed._ray.deliveries import Deliveries
from replaydb.distributed._ray.group import Outdated, ShardLost
from replaydb.distributed._ray.ids import Ids, Numbering, row_count
from replaydb.distributed._ray.ledger import Changes, Mark, Summary, Survey
from replaydb.distributed._ray.routing import Turns
from replaydb.distributed._ray.rows import TIME, impose, with_time, without_time
from replaydb.distributed._ray.sampling import Floats, Measured, Measures, Reading, Runners, arrival_times
from replaydb.errors import CapacityError, CorruptionError, StoreError
from replaydb.sampling.views.view import Built, View
from replaydb.schema import Schema

Wanted = Sequence[tuple[Name | None, int]]  # Rows by partition; None is all partitions together.


class Status(NamedTuple):
    part: int  # The checkpoint that it was opened at or last committed.
    era: int
    options: Options | None  # None until the shard is opened.
    schema: Schema | None
    unsaved: bool
    added: int
    version: int  # Rises with every change.
    tickets: int
    drawn: bool  # Since it was last committed.


class Shard:
    def __init__(self, index: int, shards: int, root: Path | None, verify: bool) -> None:
        """Opens nothing: only the coordinator knows which checkpoint is committed."""
        self._index, self._shards, self._root, self._verify = index, shards, root, verify
        self._opened: Buffer | None = None
        self._options: Options | None = None
        self._schema: Schema | None = None
        self._numbering = Numbering(index, shards, {})
        self._era = self._tickets = self._part_number = 0
        self._committed = self._being_saved = (0, 0)  # The table's version, and the tickets.
        self._saving: Future[Checkpoint] | None = None
        self._deliveries, self._changes = Deliveries(), Changes()
        self._turns_taken = 0
        self._placed: dict[Pair, None] = {}
        # Kept up to date, so that a call need not visit every partition.
        self._added = self._added_at_opening = self._longest = 0
        self._numbered = True

    @property
    def _buffer(self) -> Buffer:
        if self._opened is None:
            raise ShardLost(self._index)
        return self._opened

    # For the coordinator.

    def status(self) -> Status:
        if self._opened is None:
            return Status(0, 0, None, None, False, 0, 0, 0, False)
        version, (saved_version, saved_tickets) = self._opened._table.version, self._committed
        return Status(
            self._part_number, self._era, self._options, self._schema, version != saved_version,
            self._added, version, self._tickets, self._tickets != saved_tickets,
        )  # fmt: skip

    def turns(self) -> Turns:
        return Turns(self._turns_taken, list(self._placed))

    def open(self, number: int, era: int, options: Options, schema: Schema | None) -> None:
        """Opens one of its checkpoints. An era other than the saved one means that later rows were lost."""
        self.close()
        opened = Buffer(None) if self._root is None else self._load(self._root, number)
        table, saved = opened._table, opened.meta
        self._opened, self._era, self._tickets = opened, era, saved.get("tickets", 0)
        self._numbering = Numbering(self._index, self._shards, saved.get("eras", {}))
        self._turns_taken, self._placed = saved.get("turns", 0), dict.fromkeys(saved.get("placed", ()))
        ends = [partition.end for partition in table.partitions]
        self._added = self._added_at_opening = sum(ends)
        self._longest = max(ends, default=0)
        self._numbered = all(isinstance(name, int) for name in table.by_name)
        if era != saved.get("era", 0):
            self._numbering.begin_era(era, ends)
            for partition in table.partitions:
                partition.streams.end_all()
        self._part_number, self._committed = number, (table.version, self._tickets)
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
        self._options, self._schema, self._changes = options, schema, Changes()

    def begin_checkpoint(self) -> tuple[int, int]:
        """Takes the snapshot, and returns its rows and how many were ever added."""
        meta: dict[str, Any] = {"era": self._era, "eras": self._numbering.eras, "tickets": self._tickets}
        meta["turns"], meta["placed"] = self.turns()
        if self._saving is not None:
            self._saving.exception()  # That attempt has been given up already.
        self._saving = self._buffer.checkpoint_async(meta, pin=True)
        self._being_saved = self._buffer._table.version, self._tickets
        return len(self._buffer), self._added

    def finished_checkpoint(self) -> int | None:
        """Its number once it is durable. It does not wait, so that other calls go on meanwhile."""
        if self._saving is None:
            raise ShardLost(self._index)
        return self._saving.result().number if self._saving.done() else None

    def retain(self, numbers: Collection[int], committed: bool) -> None:
        """Unpins the checkpoints that no commit names. `committed`: the newest has just joined one."""
        if committed and self._saving is not None:
            self._part_number, self._committed = self._saving.result().number, self._being_saved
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

    def limits(self) -> Limits:
        if self._opened is None or self._options is None:
            raise ShardLost(self._index)
        return Limits.of(self._options)

    def summary(self) -> Summary:
        table = self._buffer._table
        return Summary(self._era, self._added, table.size, default_priority(table), self._numbered)

    def survey(self, since: Mark | None) -> Survey:
        table, names = self._buffer._table, self._changes.since(since)
        partitions = table.partitions if names is None else [table.by_name[name] for name in names]
        spans = {partition.name: (partition.first, partition.end) for partition in partitions}
        return Survey(self.summary(), self._changes.mark, spans, self.limits() if names is None else None)

    def times(self, spans: Spans) -> dict[Name, NDArray[np.int64]]:
        """When these rows were written, never falling; 0 for those evicted meanwhile."""
        found = {}
        for name, (first, end) in spans.items():
            times = np.zeros(end - first, np.int64)
            for partition in self._buffer._chosen(name):
                rows = np.arange(max(first, partition.first), min(end, partition.end))
                times[rows - first] = self._buffer.get(partition.index << ROW_BITS | rows, fields=TIME)[TIME]
            found[name] = np.maximum.accumulate(times)
        return found

    def evict(self, era: int, firsts: Mapping[Name, int], since: Mark | None) -> Survey:
        """Evicts the rows before these numbers, so that asking twice does no harm."""
        for name, first in firsts.items() if era == self._era else ():
            for partition in self._buffer._chosen(name):
                self._buffer._table.evict(first - partition.first, partition)
                self._changes.note([name])
        return self.survey(since)

    def clear(self) -> None:
        self._buffer.clear()
        self._changes = Changes()

    # Writing.

    def extend(self, writer: str, rows: dict[str, Any], where: dict[str, Any], turns: Turns | None) -> Ids:
        held, partition, time, count = self._buffer, where["partition"], int(rows[TIME][0]), len(rows[TIME])
        local = self._deliveries.repeated(writer, time, partition, count)
        if local is None:
            if self._longest + count > self._numbering.most_rows:
                raise CapacityError(f"shard {self._index} has used up its ids: start a new buffer")
            if turns is not None:
                self._turns_taken = turns.taken
                self._placed |= dict.fromkeys(turns.streams)
            local = held.extend(rows, **where)
            names = set(partition) if isinstance(partition, list) else {partition}
            self._changes.note(names)
            self._deliveries.note(writer, time, local)
            self._added, self._longest = self._added + count, max(self._longest, row_count(local))
            self._numbered &= all(isinstance(name, int) for name in names)
        return self._numbering.public(local)

    def end_episode(self, stream: Name, partition: Name, gap: bool) -> None:
        self._buffer.end_episode(stream, partition, gap=gap)

    def _ignores(self, seen: Summary | None) -> bool:
        """`seen` is the shard as the caller last read from it. Rows that it held then may have been lost."""
        lost = seen is not None and seen.era != self._era and seen.added > self._added_at_opening
        return not len(self._buffer) or lost

    def update(self, seen: Summary | None, ids: Ids, values: dict[str, Any]) -> int:
        return 0 if self._ignores(seen) else self._buffer.update(self._numbering.local(ids), **values)

    def update_priorities(self, seen: Summary | None, ids: Ids, priorities: Floats) -> int:
        if self._ignores(seen):
            return 0
        return self._buffer.update_priorities(self._numbering.local(ids), priorities)

    # Reading.

    def stats(self) -> dict[str, Any]:
        return self._buffer.stats() | {"restarts": self._era}

    def ids(self, partition: Name | None) -> tuple[Summary, dict[Name, tuple[Ids, NDArray[np.int64]]]]:
        """Each partition's ids, with their times."""
        spans = {p.name: (p.first, p.end) for p in self._buffer._chosen(partition) if len(p)}
        return self.summary(), {
            name: (self._numbering.public(self._buffer.ids(name)), times)
            for name, times in self.times(spans).items()
        }

    def id_ends(self) -> tuple[int, list[int]]:
        return self._era, self._buffer._id_ends()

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

    def measure(self, view: View | None, names: list[Name | None] | None, take_ticket: bool) -> Measured:
        """Of these partitions, or else of each. A ticket numbers a batch: it is the buffer's random state."""
        if names is None:
            names = [partition.name for partition in self._buffer._table.partitions]
        held = [name for name in names if name is None or any(map(len, self._buffer._chosen(name)))]
        found: Measures = {name: self._pools(name, view).totals() for name in held}
        self._tickets += take_ticket
        return Measured(self.summary(), found, self._tickets)

    def survey_and_measure(self, since: Mark | None, *arguments: Any) -> tuple[Survey, Measured]:
        return self.survey(since), self.measure(*arguments)

    def _pools(self, name: Name | None, view: View | None) -> Pools:
        window = view._window() if view else None
        if name is None:
            return all_pools(self._buffer._table, window)
        return some_pools(self._buffer._chosen(name), window)

    def return_ticket(self, ticket: int) -> None:
        self._tickets -= self._tickets == ticket

    def _draw(
        self, name: Name | None, count: int, view: View | None, replace: bool, drawer: Drawer
    ) -> tuple[Ids, Floats, float, bool]:
        """Local ids, their chances, the mass they were drawn from, and whether no other row had a chance."""
        pools = self._pools(name, view)
        _, drawable, mass = pools.totals()
        if not drawable:
            raise Outdated
        count = count if replace else min(count, drawable)
        ids, chances, _ = drawer.draw(self._buffer._table, pools, count, replace, None)
        return ids, np.broadcast_to(chances, count), mass, count == drawable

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
        indexes, index_of = np.unique(local >> ROW_BITS, return_inverse=True)
        names = [table.partitions[index].name for index in indexes.tolist()]
        attributes = {
            **built.attributes,
            "ids": self._numbering.public(local),
            "partitions": np.array(names, np.int64 if self._numbered else object)[index_of],
        }
        if "step_ids" in attributes:
            attributes["step_ids"] = self._numbering.public(attributes["step_ids"])
        return Part(fields, attributes)
