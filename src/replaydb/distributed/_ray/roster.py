"""The coordinator's opening of the shards: at a commit, with the same fields, and again when one dies."""

import logging
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from replaydb._engine import opening
from replaydb._engine import options as _options
from replaydb._store.format.fields import LayoutRecord, layout_record, plan_of
from replaydb._store.format.manifest import Options
from replaydb.distributed._processes.rate_limit import RateLimit
from replaydb.distributed._ray import actors
from replaydb.distributed._ray.capacity import Limits, surplus
from replaydb.distributed._ray.commits import FIRST_PART, CommitRecord, Commits
from replaydb.distributed._ray.fields import Fields, latest_of
from replaydb.distributed._ray.group import Group
from replaydb.distributed._ray.ledger import Ledger
from replaydb.distributed._ray.mirroring import MirroredCommits
from replaydb.distributed._ray.parts import Wanted
from replaydb.distributed._ray.routing import Turns
from replaydb.distributed._ray.shard import Status
from replaydb.errors import CapacityError, CorruptionError, RemoteError, StateError
from replaydb.schema import check_agrees

logger = logging.getLogger("replaydb")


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


class Roster:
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
        self._started: Started | None = None
        self._closed = threading.Event()
        self._restarted = actors.was_restarted()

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
        told = [status.eras for status in statuses if status.eras]
        self._eras = [max(each) for each in zip(self._eras, *told, strict=True)]
        for shard, status in enumerate(statuses):
            if status.options is not None:
                self._options, self._eras[shard] = status.options, status.era
        self._layout = latest_of(status.layout for status in statuses)
        self._reopen_lost()
        self._layout = self._stored_layout()
        self._shards.all("configure", self._options, self._layout)

    def recover(self, known: Fields | None = None) -> None:
        """Brings restarted shards back from the latest commit. It waits for a commit in progress.

        `known` are the caller's fields. No actor has any if all have died, and no commit had rows.
        """
        with self._lock:
            self.start()
            self._reopen_lost()
            if known is not None and self.fields().layout is None:
                self._configure(replace(self._options, declared=known.declared), known.layout)

    def _reopen_lost(self) -> None:
        if not (lost := self._lost()):
            return
        for shard in lost:
            self._eras[shard] += 1
            where = f"from checkpoint {self._record.number}" if self._record.number else "empty"
            logger.warning("shard %d died, and comes back %s", shard, where)
        self._shards.all("note_eras", self._eras)
        try:
            self._bring_back(lost)
        except RemoteError:
            for shard in set(lost).intersection(self._lost()):
                self._eras[shard] -= 1  # The next call tries again, and that is no further death.
            self._shards.all("note_eras", self._eras)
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
