"""The actor that decides what concerns all shards: the fields, commits, the queue, and dead shards' return.

No rows pass through it. If it dies, it learns the state again from the shards and the commit records.
"""

import logging
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from replaydb._engine import opening
from replaydb._engine import options as _options
from replaydb._engine.saving.unsaved import MetaUse
from replaydb._engine.source import Ids
from replaydb._kernels.rule import StartRule
from replaydb._store.format import parcel
from replaydb._store.format.fields import LayoutRecord, layout_record, plan_of
from replaydb._store.format.manifest import Options
from replaydb._store.local.checkpoint import Checkpoint
from replaydb.distributed._processes.rate_limit import RateLimit
from replaydb.distributed._ray import actors, copying, giving
from replaydb.distributed._ray.background import Background
from replaydb.distributed._ray.capacity import Limits, surplus
from replaydb.distributed._ray.commits import FIRST_PART, CommitRecord, Commits
from replaydb.distributed._ray.fields import Fields, latest_of
from replaydb.distributed._ray.gate import Gate
from replaydb.distributed._ray.group import Group, ShardLost
from replaydb.distributed._ray.ledger import Ledger, Ledgers
from replaydb.distributed._ray.mirroring import MirroredCommits
from replaydb.distributed._ray.parts import Wanted
from replaydb.distributed._ray.routing import Turns
from replaydb.distributed._ray.shard import Status
from replaydb.errors import CapacityError, CorruptionError, RemoteError, ReplayError, StateError
from replaydb.schema import check_agrees

logger = logging.getLogger("replaydb")

_TRIM_SECONDS = 0.1


class Arguments(NamedTuple):
    """What the constructor was given."""

    root: Path | None
    mirror: Path | str | None
    options: Options
    keep: Any
    entropy: str
    checkpoint: int | None
    rate_limit: RateLimit | None


class Started(NamedTuple):
    options: Options
    entropy: str
    warnings: list[str]
    turns: list[Turns] | None  # None for a store whose streams do not take turns.


class Coordinator:
    def __init__(self, names: Sequence[str], arguments: Arguments) -> None:
        """Takes the shards by name: Ray does not promise to restart an actor whose arguments hold handles."""
        shards = [actors.named(name) for name in names]
        self._given = arguments
        self._shards = Group(shards)
        self._healing = Group(shards, self.recover)
        self._lock = threading.RLock()
        self._commits: Commits | None = None
        parts, eras = [FIRST_PART] * len(shards), [0] * len(shards)
        self._record = CommitRecord(0, parts, eras, 0, 0, arguments.entropy, arguments.options, by_turns=True)
        self._run = names[0]  # Its own and lasting, for a buffer with no store to be named after.
        self._options, self._eras = arguments.options, list(self._record.eras)
        self._layout: LayoutRecord | None = None
        self._is_configured = True  # Every shard has those options and that layout.
        self._background, self._copy_lock = Background(), threading.Lock()
        self._ledgers = Ledgers(len(shards))
        self._turns_taken, self._turns_lock = 0, threading.Lock()
        self._queue_lock = threading.Lock()  # Not `_lock`, which is held while a checkpoint is written.
        self._meta: tuple[int, bytes | None] = (0, None)  # Of the commit with that number.
        self._at_meta_read: list[Status] | None = None
        self._gate = arguments.rate_limit and Gate(arguments.rate_limit, self._count_rows)
        self._started: Started | None = None
        self._closed = threading.Event()
        self._restarted = actors.was_restarted()
        threading.Thread(target=self._keep_trimmed, daemon=True).start()

    def _trim(self) -> None:
        with self._ledgers.borrowed() as ledger:
            ledger.refresh(self._healing)
            ledger.trim(self._healing)

    def _keep_trimmed(self) -> None:
        """For writers that stop before they have written enough to trim for themselves."""
        while not self._closed.wait(_TRIM_SECONDS):
            try:
                if self._restarted and self._started is None:
                    self.start()
                if self._started and self._must_trim():
                    self._trim()
            except Exception as error:
                if not self._closed.wait(1):
                    logger.warning("the shards could not be trimmed to their capacity: %s", error)

    def _must_trim(self) -> bool:
        """Where it matters when, a lone writer trims for itself, so that its runs are repeatable."""
        limits, has_copies = Limits.of(self._options), bool(self._turns_taken or self._restarted)
        return bool(limits.capacity or limits.partitions) and (has_copies or not limits.depends_on_timing)

    def start(self) -> Started:
        """Every call that needs the state begins with this one, since the actor may have been restarted."""
        with self._lock:
            if self._closed.is_set():
                raise StateError("the sharded buffer is closed: open it again")
            if self._started is None:
                said = self._open_commits()
                if self._restarted:
                    self._rejoin(self._shards.all("status"))
                elif problem := self._open_all():
                    said.append(problem)
                turns = self._shards.all("turns") if self._record.by_turns else None
                self._started = Started(self._options, self._record.entropy, said, turns)
                if mirrored := self._mirrored:
                    mirrored.mirror.request()
            return self._started

    def _open_commits(self) -> list[str]:
        """Returns any warnings, for the caller's process to give."""
        given, shards = self._given, len(self._shards)
        if given.root is None or self._commits is not None:
            return []
        if given.mirror is None:
            self._commits = Commits(given.root, shards, given.keep)
            return []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            self._commits = MirroredCommits(given.root, shards, given.keep, given.mirror, self._healing)
        return [str(each.message) for each in caught if each.category is RuntimeWarning]

    @property
    def _mirrored(self) -> MirroredCommits | None:
        return self._commits if isinstance(self._commits, MirroredCommits) else None

    def _candidates(self) -> list[CommitRecord]:
        kept = self._commits.kept()[::-1] if self._commits else []
        if self._given.checkpoint is None:
            return kept or [self._record]
        if chosen := [record for record in kept if record.number == self._given.checkpoint]:
            return chosen
        raise self._store().no_such(self._given.checkpoint)

    def _adopt(self, record: CommitRecord) -> None:
        run = record.run or (self._commits.store_id if self._commits else self._run)
        self._record, self._eras = replace(record, run=run), list(record.eras)
        # The commit store remembers `keep`.
        self._options = replace(
            opening.completed(_options.merged(self._given.options, record.options)), keep=None
        )
        _options.check_reserved(self._options)

    def _open(self, shards: Sequence[int], record: CommitRecord) -> None:
        def wanted(shard: int) -> Wanted:
            highest = self._commits.highest_part(shard) if self._commits else FIRST_PART
            mirror = self._mirrored.place if self._mirrored else None
            return Wanted(record.part(shard), highest, self._record.run, mirror)

        shared = self._options, self._layout, self._record.entropy
        self._shards.some("open", {k: (wanted(k), self._eras[k], *shared) for k in shards})

    def _stored_layout(self) -> LayoutRecord | None:
        """With any roles that the constructor was given, and the store was not."""
        layout = latest_of(status.layout for status in self._shards.all("status"))
        if layout is None or self._options.roles == self._record.options.roles:
            return layout
        plan = plan_of(layout)
        return layout_record(plan.with_roles({**plan.roles.declared, **(self._given.options.roles or {})}))

    def _configure(self, options: Options, layout: LayoutRecord | None) -> None:
        """Some shards may have changed before one fails, so there is no way back: `fields` tries again."""
        self._options, self._layout, self._is_configured = options, layout, False
        self._healing.all("configure", options, layout)
        self._is_configured = True

    def _open_all(self) -> str | None:
        """Opens the newest commit of which every part is intact."""
        problem = None
        for record in self._candidates():
            self._adopt(record)
            try:
                self._open(range(len(self._shards)), record)
                break
            except CorruptionError as error:
                problem = (
                    problem or f"checkpoint {record.number} of {self._given.root} cannot be opened: {error}"
                )
        else:
            raise CorruptionError(f"{problem}{', and no other is intact' * (self._given.checkpoint is None)}")
        if (layout := self._stored_layout()) is not None:
            check_agrees(plan_of(layout).schema, _options.declarations(self._given.options))
            self._layout = layout
            self._shards.all("configure", self._options, layout)
        self._check_room()
        return problem and f"{problem}. Using the older checkpoint {self._record.number} instead"

    def _check_room(self) -> None:
        """A checkpoint taken while others wrote may be a little over its own limits. That is accepted."""
        ledger = Ledger(len(self._shards))
        ledger.refresh(self._shards)
        sizes, before = ledger.sizes, Limits.of(self._record.options)
        dropped = sum(surplus(sizes, ledger.limits).values()) - sum(surplus(sizes, before).values())
        if dropped > 0:
            raise CapacityError(
                f"the store holds {sum(sizes.values()):,} rows, of which these limits would drop "
                f"{dropped:,}. To drop them, open it as before and call buf.resize(capacity)"
            )

    def _rejoin(self, statuses: list[Status]) -> None:
        """Takes over from a coordinator that died. Shards that lived keep their rows."""
        kept = self._commits.kept() if self._commits else []
        # The run may have been resumed from an older commit than the newest, and not have committed since.
        resumed = [
            record
            for record in kept
            if all(
                status.options is None or status.part == record.parts[k] for k, status in enumerate(statuses)
            )
        ]
        self._adopt((resumed or kept or [self._record])[-1])
        for shard, status in enumerate(statuses):
            if status.options is not None:
                self._options, self._eras[shard] = status.options, status.era
        self._layout = latest_of(status.layout for status in statuses)
        self._reopen_lost()
        self._layout = self._stored_layout()
        self._shards.all("configure", self._options, self._layout)

    def recover(self) -> None:
        """Brings restarted shards back from the latest commit. It waits for a commit in progress."""
        with self._lock:
            self.start()
            self._reopen_lost()

    def _reopen_lost(self) -> None:
        lost = self._lost()
        for shard in lost:
            self._eras[shard] += 1
            where = f"from checkpoint {self._record.number}" if self._record.number else "empty"
            logger.warning("shard %d died, and comes back %s", shard, where)
        try:
            self._bring_back(lost)
        except RemoteError:
            for shard in set(lost).intersection(self._lost()):
                self._eras[shard] -= 1  # The next call tries again, and that is no further death.
            raise

    def _bring_back(self, lost: list[int]) -> None:
        try:
            self._open(lost, self._record)
        except CorruptionError as error:
            if self._mirrored is None:
                raise
            self._go_further_back(self._mirrored.before(self._record), error)

    def _lost(self) -> list[int]:
        return [shard for shard, status in enumerate(self._shards.all("status")) if status.options is None]

    def _go_further_back(self, earlier: list[CommitRecord], cause: Exception) -> None:
        """For shards whose newest parts went with their node, before they were uploaded."""
        for record in earlier:
            lost = self._lost()
            where = f"from checkpoint {record.number}" if record.number else "empty"
            logger.warning("%s. Shards %s come back %s instead", cause, lost, where)
            try:
                return self._open(lost, record)
            except CorruptionError as error:
                cause = error
        raise cause

    def take_turns(self, count: int) -> int:
        """Spreads the streams of many handles evenly, though each calls its own stream 0."""
        with self._turns_lock:
            self._turns_taken += count
            return self._turns_taken - count

    def _count_rows(self) -> tuple[int, int]:
        shards = self._healing.all("overview")
        return sum(shard.rows for shard in shards), sum(shard.added for shard in shards)

    def pace(self, method: str, *args: Any) -> Any:
        """Calls one of `Gate`'s methods."""
        return getattr(self._gate, method)(*args)

    def give(self, batch: str, rule: StartRule, rows: Mapping[int, tuple[Ids, giving.Setbacks]]) -> None:
        with self._queue_lock:
            giving.give(self._shards, batch, rule, rows)

    def fields(self) -> Fields:
        with self._lock:
            self.start()
            if not self._is_configured:
                self._configure(self._options, self._layout)
            return Fields(self._options.declared, self._layout)

    def change_fields(self, known: Fields, wanted: Fields) -> Fields:
        """Only if they still are what the handle knew. Returns what they are afterwards."""
        with self._lock:
            if self.fields() == known:
                self._configure(replace(self._options, declared=wanted.declared), wanted.layout)
            return self.fields()

    def resize(self, capacity: int | None, partition_capacity: Any) -> None:
        with self._lock:
            self.start()
            options = replace(self._options, capacity=capacity)
            if partition_capacity is not None:
                options = replace(options, partition_capacity=partition_capacity)
            _options.check_reserved(options)
            self._configure(options, self._layout)

    def _store(self) -> Commits:
        if self._commits is None:
            raise StateError("a sharded buffer without a path has no checkpoints: give it one")
        return self._commits

    def checkpoint(
        self, meta: bytes | None, pin: bool, taken: Callable[[], None] = lambda: None
    ) -> Checkpoint:
        """`taken` is called once every shard has its snapshot."""
        with self._lock:
            self.start()
            commits, everyone = self._store(), dict.fromkeys(range(len(self._shards)), ())
            self._trim()
            try:
                record = self._snapshot("begin_checkpoint", everyone).successor(commits.next_number)
                taken()
                record = record.with_parts(self._shards.poll("finished_checkpoint", everyone))
            except ShardLost as lost:
                stands = f"checkpoint {self._record.number}" if self._record.number else "the empty store"
                raise ReplayError(
                    f"shard {lost} died during the checkpoint, so none was made and {stands} stands. The "
                    "shard comes back from there, and the others keep their rows: call checkpoint() again"
                ) from None
            checkpoint = commits.commit(record, meta, pin)
            self._record, self._meta = record, (record.number, meta)
            if meta is None:
                self._at_meta_read = None  # The program itself saves rows without meta.
            self._release(committed=True)
            return checkpoint

    def _snapshot(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> CommitRecord:
        """Has every shard take one. Returns their record, but for its number and parts."""
        with self._queue_lock:  # So that no batch is given on some shards only.
            rows, added = map(sum, zip(*self._shards.some(method, arguments).values(), strict=True))
        return replace(self._record, options=self._options, eras=list(self._eras), rows=rows, added=added)

    def begin_checkpoint(self, ticket: str, meta: bytes | None, pin: bool) -> None:
        self.start()
        self._store()
        self._background.begin(ticket, partial(self.checkpoint, meta, pin))

    def finish_checkpoint(self, ticket: str) -> Checkpoint:
        return self._background.result(ticket)

    def save(self, order: copying.Order) -> Checkpoint:
        """Checkpoints wait only while the snapshots are taken."""
        self.start()
        shards, ticket = range(len(self._shards)), secrets.token_hex(8)
        keep = self._commits.keep if self._commits else self._given.keep
        with self._copy_lock, copying.target_of(order, len(shards), keep, self._record.run) as target:
            try:
                with self._lock:
                    self._trim()
                    shares = order.shares([each.rows for each in self._healing.all("overview")], self._record)
                    record = self._snapshot(
                        "begin_copy", {k: (ticket, target.place, shares[k]) for k in shards}
                    )
                parts = self._shards.poll("finished_copy", dict.fromkeys(shards, (ticket,)))
            except ShardLost as lost:
                raise ReplayError(
                    f"shard {lost} died during the save, so none was made: save again"
                ) from None
            except Exception:
                with suppress(Exception):
                    self._shards.poll("has_stopped_copying", dict.fromkeys(shards, ()))
                raise
            return target.commit(record.with_parts(parts))

    def wait_for_mirror(self, timeout: float | None) -> None:
        if self._given.mirror is None:
            raise StateError("this buffer has no mirror: pass mirror=URL when opening it")
        began = time.monotonic()
        if not self._lock.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)):
            raise TimeoutError("a checkpoint is still being written, or a shard brought back")
        try:
            self.start()
        finally:
            self._lock.release()
        assert self._mirrored is not None
        self._mirrored.mirror.wait(None if timeout is None else max(timeout - (time.monotonic() - began), 0))

    def mirror_location(self) -> Path | str | None:
        return self._given.mirror

    def mirror_stats(self) -> dict[str, Any]:
        return self._mirrored.mirror.stats() if self._mirrored else {}

    def _release(self, *, committed: bool) -> None:
        """A failure here costs only space, and the next commit tries again."""
        needed = [self._record, *self._store().needed()]
        arguments = {k: ({record.parts[k] for record in needed}, committed) for k in range(len(self._shards))}
        try:
            with suppress(ShardLost):
                self._shards.some("retain", arguments)
        except OSError as error:
            logger.warning("the shards' old checkpoints could not be removed: %s", error)

    def unpin(self, number: int) -> None:
        with self._lock:
            self.start()
            self._latest_meta()  # The run may have resumed from the one that goes.
            self._store().unpin(number)
            self._release(committed=False)

    def checkpoints(self) -> tuple[list[Checkpoint], int]:
        """Those kept, and the bytes that their records and meta take."""
        with self._lock:
            self.start()
            return (self._commits.checkpoints(), self._commits.disk_bytes()) if self._commits else ([], 0)

    def meta(self, number: int | None) -> bytes | None:
        """Of that checkpoint, or else of the one loaded or written last, from which a program resumes."""
        with self._lock:
            self.start()
            if number is not None:
                return self._store().meta(number)
            if self._commits is not None and self._at_meta_read is None:
                self._at_meta_read = self._healing.all("status")
            return self._latest_meta()

    def saved_state(self, unless_only: Collection[str] | None) -> tuple[bytes | None, bool]:
        """The latest meta and tracked objects, as a `Tracker` takes them; and whether rows changed since.

        With `unless_only`, nothing is sent if it has no tracked objects but those.
        """
        with self._lock:
            self.start()
            saved = self._latest_meta()
            if unless_only is not None and parcel.parts_of(saved).tracked.keys() <= set(unless_only):
                saved = None
            return saved, saved is not None and any(status.unsaved for status in self._healing.all("status"))

    def _latest_meta(self) -> bytes | None:
        if self._meta[0] != self._record.number:
            self._meta = self._record.number, self._store().meta(self._record.number)
        return self._meta[1]

    def save_unsaved(
        self, save: bool | None, stopped: bool, tracking: bool, new_meta: bytes | None
    ) -> str | None:
        """What `Buffer.close` does. It returns any warning, for the caller's process to log.

        `new_meta` is the latest, with the tracked objects as they are now, if that differs. It may be empty.
        """
        with self._lock:
            self.recover()
            statuses: list[Status] = self._shards.all("status")
            changed = any(status.unsaved for status in statuses)
            if self._record.number:
                drawn = any(status.drawn for status in statuses)
                changed |= self._options != self._record.options or bool(save and drawn)
                changed |= [
                    status.part for status in statuses
                ] != self._record.parts  # One went further back.
            if self._commits is None or not (changed or new_meta is not None):
                return None
            meta, read = (
                self._latest_meta() if new_meta is None else new_meta or None,
                self._at_meta_read or statuses,
            )
            wrote = [status.version for status in read] != [status.version for status in statuses]
            use = MetaUse(meta is not None, wrote, read[0].tickets != statuses[0].tickets, tracking)
            if not save and (reason := use.reason_not_to_save(stopped)):
                added = sum(status.added for status in statuses) - self._record.added
                return (
                    f"closing {self._given.root} without the {added} rows added, and any updates made, since "
                    f"its last checkpoint: {reason}. To keep them, call checkpoint(meta), or pass "
                    "save_on_close=True"
                )
            self.checkpoint(meta, False)
            return None if save else use.warning_after_saving(self._given.root)

    def close(self) -> None:
        """Frees the locks now, rather than whenever the processes end."""
        with self._lock:
            self._closed.set()
            try:
                self._shards.all("close")
            finally:
                if self._commits is not None:
                    self._commits.close()
