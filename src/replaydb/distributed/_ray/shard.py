"""The actor that holds one shard's engine. Ray runs its calls one at a time."""

import pickle
import secrets
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from replaydb._engine.engine import Engine
from replaydb._engine.episodes import end_flagged_episodes
from replaydb._engine.source import Floats, Ids, Name, Outdated
from replaydb._kernels import ROW_BITS
from replaydb._kernels.index.pools import default_priority
from replaydb._kernels.rule import ANY_ROW_EVENLY, StartRule
from replaydb._store.format.fields import LayoutRecord, layout_record, plan_of
from replaydb._store.format.manifest import Options
from replaydb._store.local.checkpoint import Checkpoint, encode_meta
from replaydb.batch import Parts
from replaydb.distributed._names import Pair
from replaydb.distributed._ray.capacity import Limits, span_of
from replaydb.distributed._ray.commits import Part
from replaydb.distributed._ray.deliveries import Deliveries
from replaydb.distributed._ray.fields import TIME, FieldsChanged, digest_of, with_time, without_time
from replaydb.distributed._ray.giving import QueueMoves
from replaydb.distributed._ray.group import ShardLost
from replaydb.distributed._ray.ids import Numbering, row_count
from replaydb.distributed._ray.ledger import ChangedPartitions, Mark, Overview, Report
from replaydb.distributed._ray.measuring import Measured, Partitions
from replaydb.distributed._ray.orders import Ask, Order, Reply, as_results, packed
from replaydb.distributed._ray.parcels import Overshoot, Parcel, Receipt, Receiver
from replaydb.distributed._ray.parts import Elsewhere, Wanted, empty_shard, open_part
from replaydb.distributed._ray.routing import Turns
from replaydb.distributed._ray.sending import Copies, Uploads
from replaydb.distributed._ray.shard_reader import ShardReader
from replaydb.distributed._ray.times import WriteTimes
from replaydb.distributed._ray.victims import Going, Victims, victims_of
from replaydb.errors import CapacityError

_REMEMBERED_LIVES = 64


class Status(NamedTuple):
    part: int  # The checkpoint that it was opened at or last committed.
    era: int
    options: Options | None  # None until the shard is opened.
    layout: LayoutRecord | None
    unsaved: bool
    added: int
    version: int  # Rises with every change.
    tickets: int  # How many reads have taken random numbers: see `Measures`.
    drawn: bool  # Since it was last committed.
    eras: Sequence[int]  # Every shard's, as it was last told. Empty at first.


class Shard:
    def __init__(self, index: int, shards: int, root: Path | None, verify: bool) -> None:
        """Opens nothing: only the coordinator knows which checkpoint is committed."""
        self._index, self._shards, self._root, self._verify = index, shards, root, verify
        self._opened: Engine | None = None
        self._options: Options | None = None
        self._layout: LayoutRecord | None = None  # As handles see it.
        self._numbering = Numbering(index, shards, {})
        self._era = self._tickets = self._part_number = 0
        self._committed = self._being_saved = (0, 0, 0)  # As `_progress` gives them.
        self._saving: Future[Checkpoint] | None = None
        self._deliveries, self._changes = Deliveries(), ChangedPartitions()
        self._receiver, self._overshoot = Receiver(self, {}), Overshoot(shards)
        self._eras: Sequence[int] = ()
        # A life is one process. Its name is random, since an era comes again if all the actors die at once.
        self._life = secrets.token_hex(8)
        self._earlier_lives: dict[str, int] = {}  # How many rows each had added by its last checkpoint.
        self._turns_taken = 0
        self._placed: dict[Pair, None] = {}
        # Kept up to date, so that a call need not visit every partition.
        self._added = self._added_at_opening = self._longest = 0
        self._numbered = True

    @property
    def _engine(self) -> Engine:
        if self._opened is None:
            raise ShardLost(self._index)
        return self._opened

    def _progress(self) -> tuple[int, int, int]:
        """The changes to the rows, and the draws: of random numbers, and from the queue."""
        return self._engine.table.version, self._tickets, self._queue.count

    # For the coordinator.

    def status(self) -> Status:
        if self._opened is None:
            return Status(0, 0, None, None, False, 0, 0, 0, False, self._eras)
        now, saved = self._progress(), self._committed
        return Status(
            self._part_number, self._era, self._options, self._layout, now[0] != saved[0],
            self._added, now[0], self._tickets, now[1:] != saved[1:], self._eras,
        )  # fmt: skip

    def note_eras(self, eras: Sequence[int]) -> None:
        """For a coordinator that dies together with another shard."""
        self._eras = eras

    def turns(self) -> Turns:
        return Turns(self._turns_taken, list(self._placed))

    def open(
        self, wanted: Wanted, era: int, options: Options, layout: LayoutRecord | None, entropy: str
    ) -> None:
        """Opens one of its checkpoints. An era other than the saved one means that later rows were lost."""
        self.close()
        opened = (
            empty_shard() if self._root is None else open_part(self._root, self._index, wanted, self._verify)
        )
        self._uploads, self._copies = Uploads(self._index, opened), Copies(self._index, opened)
        self._run, number = wanted.run, (opened.checkpoints.latest or wanted.part).number
        table, saved = opened.table, opened.checkpoints.meta
        self._opened, self._era, self._tickets = opened, era, saved.get("tickets", 0)
        self._numbering = Numbering(self._index, self._shards, saved.get("eras", {}))
        self._turns_taken, self._placed = saved.get("turns", 0), dict.fromkeys(saved.get("placed", ()))
        ends = [partition.added for partition in table.partitions]
        self._added = self._added_at_opening = sum(ends)
        self._longest = max(ends, default=0)
        self._numbered = all(isinstance(name, int) for name in table.by_name)
        if era != saved.get("era", 0):
            self._numbering.begin_era(era, ends)
            for partition in table.partitions:
                partition.streams.end_all()
            self._receiver = Receiver(self, saved.get("parcels", {}))  # Their writers are still there.
            self._earlier_lives = dict(saved.get("lives", [])[-_REMEMBERED_LIVES:])
        self._times, self._queue = WriteTimes(opened, saved), QueueMoves(opened.reader, era)
        self._reader = ShardReader(opened, self._numbering, self._times, self._queue)
        self._part_number, self._committed = number, self._progress()
        if opened.contents.lottery is None:
            seed = np.random.SeedSequence(int(entropy, 16), spawn_key=(self._index,))
            opened.contents.lottery = int(seed.generate_state(1, np.uint64)[0])
        self._layout = layout_record(without_time(table.layout.plan)) if table.layout else None
        self.configure(options, layout or self._layout)

    def configure(self, options: Options, layout: LayoutRecord | None) -> None:
        """The limits are for all shards together, so its engine has none."""
        engine, own = self._engine, self._engine.contents.options
        wanted = replace(own, sampler=options.sampler, evict=options.evict, evict_by=options.evict_by)
        if wanted != own:
            engine.contents.configure(wanted, sampler_changed=wanted.sampler != own.sampler)
        if layout is not None:
            plan = engine.layouts.imposed = with_time(plan_of(layout))
            if engine.table.layout is not None and layout != self._layout:
                has_new_roles = plan.roles.declared != engine.table.layout.plan.roles.declared
                engine.layouts.change(plan)
                if has_new_roles:
                    end_flagged_episodes(engine.table)
        self._options, self._layout, self._changes = options, layout, ChangedPartitions()
        self._reader.fields = digest_of(layout)

    def _meta(self, *, whole: bool) -> bytes | None:
        """The rows of a subset get new ids, so what is known by id is left out."""
        meta: dict[str, Any] = {"run": self._run, "tickets": self._tickets}
        meta["turns"], meta["placed"] = self.turns()
        if whole:
            meta |= {"era": self._era, "eras": self._numbering.eras} | self._times.to_save()
            meta["parcels"] = self._receiver.to_save()
            meta["lives"] = [*self._earlier_lives.items(), (self._life, self._added)]
        return encode_meta(meta)

    def begin_checkpoint(self) -> tuple[int, int]:
        """Takes the snapshot, and returns its rows and how many were ever added."""
        engine = self._engine
        if self._saving is not None:
            self._saving.exception()  # That attempt has been given up already.
        self._saving = engine.checkpoints.begin(self._meta(whole=True), True)
        self._being_saved = self._progress()
        return len(engine), self._added

    def finished_checkpoint(self) -> Part | None:
        """None until it is durable. It does not wait, so that other calls go on meanwhile."""
        if self._saving is None:
            raise ShardLost(self._index)
        written = self._saving.result() if self._saving.done() else None
        return None if written is None else Part(written.number, written.time)

    def has_uploaded(self, ticket: str, mirror: Elsewhere, part: Part) -> bool | None:
        """Begins that upload, unless it has begun. None until it has ended."""
        self._check_open()
        return self._uploads.has_sent(ticket, mirror, part)

    def begin_copy(self, ticket: str, target: Elsewhere, rows: int | None) -> tuple[int, int]:
        """As `begin_checkpoint`, for `save`."""
        self._check_open()
        taken = self._copies.begin(ticket, target, self._meta(whole=rows is None), rows)
        return taken, self._added if rows is None else taken

    def finished_copy(self, ticket: str) -> Part | None:
        self._check_open()
        return self._copies.finished(ticket)

    def has_stopped_copying(self) -> bool | None:
        """After another shard's copy has failed."""
        return self._opened is None or self._copies.has_ended() or None

    def _check_open(self) -> None:
        if self._opened is None:
            raise ShardLost(self._index)

    def retain(self, numbers: Collection[int], committed: bool) -> None:
        """Unpins the checkpoints that no commit names. `committed`: the newest has just joined one."""
        if committed and self._saving is not None:
            self._part_number, self._committed = self._saving.result().number, self._being_saved
        for checkpoint in self._engine.checkpoints.kept():
            if (
                checkpoint.pinned
                and checkpoint.number not in numbers
                and checkpoint.number != self._part_number
            ):
                self._engine.checkpoints.unpin(checkpoint.number)

    def close(self) -> None:
        if self._saving is not None:
            self._saving.exception()
        opened, self._opened, self._saving = self._opened, None, None
        if opened is not None:
            self._uploads.close()
            self._copies.close()
            opened.checkpoints.close(False)

    # Capacity.

    def limits(self) -> Limits:
        if self._opened is None or self._options is None:
            raise ShardLost(self._index)
        return Limits.of(self._options)

    def overview(self) -> Overview:
        engine, table = self._engine, self._engine.table
        return Overview(
            self._era, self._added, table.size, default_priority(table), self._numbered,
            engine.reader.stamp(), engine.contents.journals.attrs.names, self._reader.fields,
        )  # fmt: skip

    def report(self, since: Mark | None) -> Report:
        table, names = self._engine.table, self._changes.since(since)
        self._overshoot.note_report(self._added, table.arena.log_bytes)
        partitions = table.partitions if names is None else [table.by_name[name] for name in names]
        spans = {partition.name: span_of(partition) for partition in partitions}
        return Report(self.overview(), self._changes.mark, spans, self.limits() if names is None else None)

    def evict(self, era: int, firsts: Mapping[Name, int], since: Mark | None) -> Report:
        """Evicts the oldest rows until each span starts there, so that asking twice does no harm."""
        for name, first in firsts.items() if era == self._era else ():
            for partition in self._engine.reader.chosen(name):
                self._engine.table.evict(first - span_of(partition)[0], partition)
                self._changes.note([name])
        return self.report(since)

    def victims(self, rows: Mapping[Name, int], since: Mark | None) -> tuple[Report, dict[Name, Victims]]:
        engine = self._engine
        found = {
            name: victims_of(engine, self._times, partition, count)
            for name, count in rows.items()
            for partition in engine.reader.chosen(name)
            if len(partition)
        }
        return self.report(since), found

    def evict_victims(self, era: int, going: Going, since: Mark | None) -> Report:
        """Skips those that have gone, so that asking twice does no harm."""
        engine = self._engine
        for name, (ids, are_episodes) in going.items() if era == self._era else ():
            self._changes.note([name])
            engine.table.eviction.evict(engine.table, engine.reader.places_or_padding(ids), are_episodes)
        return self.report(since)

    def clear(self, partition: Name | None) -> int:
        self._changes.note(found.name for found in self._engine.reader.chosen(partition))
        return self._engine.clear(partition)

    # Writing.

    def extend(self, writer: str, rows: dict[str, Any], where: dict[str, Any], turns: Turns | None) -> Ids:
        if self._layout is None:  # All the actors have died. The handle gives them the fields again.
            raise ShardLost(self._index)
        held, partition, time, count = self._engine, where["partition"], int(rows[TIME][0]), len(rows[TIME])
        local = self._deliveries.repeated(writer, time, partition, count)
        if local is None:
            if self._longest + count > self._numbering.most_rows:
                raise CapacityError(f"shard {self._index} has used up its ids: start a new buffer")
            if turns is not None:
                self._turns_taken = turns.taken
                self._placed |= dict.fromkeys(turns.streams)
            local = held.extend(rows | {TIME: self._times.stamp(rows[TIME])}, **where)
            names = set(partition) if isinstance(partition, list) else {partition}
            self._changes.note(names)
            self._deliveries.note(writer, time, local)
            self._added, self._longest = self._added + count, max(self._longest, row_count(local))
            self._numbered &= all(isinstance(name, int) for name in names)
        return self._numbering.public(local)

    def deliver(self, writer: str, parcel: Parcel, reached: tuple[str, int] | None) -> Receipt:
        """`reached` is the life and the count of added rows in the receipt for the writer's last rows."""
        check_room = partial(
            self._overshoot.check, self.limits(), self._added, self._engine.table.arena.log_bytes
        )
        refusal = self._receiver.take(writer, parcel, check_room)
        life, added = reached or (self._life, 0)
        has_lost_rows = life != self._life and added > self._earlier_lives.get(life, 0)
        return Receipt(self._life, self._added, self.highest_priority(), has_lost_rows, refusal)

    def highest_priority(self) -> float:
        return default_priority(self._engine.table) if len(self._engine) else 0.0

    def end_episode(self, stream: Name, partition: Name, gap: bool, attrs: dict[str, Any] | None) -> None:
        self._engine.end_episode(stream, partition, gap=gap, attrs=attrs)

    def count_live(self, ids: Ids) -> int:
        """An id that no row has had is a `KeyError`."""
        reader = self._engine.reader
        if len(unknown := ids[self._numbering.unknown(ids, self._era, reader.id_ends())]):
            raise KeyError(f"no row has ever had id {unknown[0]}")
        return int(self._reader.are_starts(ids, ANY_ROW_EVENLY).sum())

    def annotate(self, ids: Ids, attrs: dict[str, Any]) -> int:
        if live := self.count_live(ids):
            self._engine.annotate(self._numbering.local(ids), attrs)
        return live

    def remove(self, ids: Ids) -> int:
        if not self.count_live(ids):
            return 0
        local, partitions = self._numbering.local(ids), self._engine.table.partitions
        self._changes.note(
            partitions[index].name for index in np.unique(local[local >= 0] >> ROW_BITS).tolist()
        )
        return self._engine.remove(local)

    def _ignores(self, seen: Overview | None) -> bool:
        """`seen` is the shard as the caller last read from it. Rows that it held then may have been lost."""
        lost = seen is not None and seen.era != self._era and seen.added > self._added_at_opening
        return not len(self._engine) or lost

    def update(self, seen: Overview | None, ids: Ids, values: dict[str, Any]) -> int:
        return 0 if self._ignores(seen) else self._engine.update_converted(self._numbering.local(ids), values)

    def update_priorities(self, seen: Overview | None, ids: Ids, priorities: Floats) -> int:
        if self._ignores(seen):
            return 0
        return self._engine.update_priorities(self._numbering.local(ids), priorities)

    # Reading.

    def stats(self) -> dict[str, Any]:
        return self._engine.stats() | {"restarts": self._era, "uploaded_bytes": self._uploads.bytes_sent}

    def id_ends(self) -> tuple[int, list[int]]:
        return self._era, self._engine.reader.id_ends()

    def measure(self, rule: StartRule, names: Partitions | None, take_ticket: bool) -> Measured:
        overview, extents = self.overview(), self._reader.extents(rule, names)
        self._tickets += take_ticket
        return Measured(overview, extents, self._tickets, self._engine.table.drawn_rule, self._queue.setbacks)

    def report_and_measure(self, since: Mark | None, *arguments: Any) -> tuple[Report, Measured]:
        return self.report(since), self.measure(*arguments)

    def serve(self, pickled: bytes) -> Any:
        """A loader's call."""
        order: Order = pickle.loads(pickled)
        with self._engine.lock:
            if order.update:
                self.update_priorities(None, *order.update)
            parts = [self._answer(ask) for ask in order.asks]
            extents = {} if order.scope is None else self._reader.extents(*order.scope)
        totals = {name: extent.totals for name, extent in extents.items()}
        return as_results(Reply(parts, self.overview(), totals))

    def _answer(self, ask: Ask) -> Parts | bytes | None:
        try:
            return packed(self._reader.draw(*ask))
        except (Outdated, FieldsChanged):
            return None

    def undo(self, ticket: int | None, drawn_rule: StartRule | None) -> None:
        """For a read that failed. Its ticket is given out again, unless a later one has been."""
        self._engine.table.drawn_rule = drawn_rule
        self._tickets -= self._tickets == ticket

    def read(self, method: str, *args: Any) -> Any:
        """Calls one of `ShardReader`'s methods."""
        with self._engine.lock:
            return getattr(self._reader, method)(*args)
