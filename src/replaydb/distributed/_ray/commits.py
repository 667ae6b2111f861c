"""A sharded store's commit records, which say which checkpoint of each shard belongs to the whole.

They are the rows of a small store of their own, so that its checkpoints are the sharded buffer's: the
numbers, meta, pins and `keep` are that store's, and so is the writer's lock.
"""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from replaydb._engine import opening
from replaydb._engine.engine import Engine
from replaydb._engine.options import Stored, checked_options
from replaydb._engine.plans.plan import EVERY_FIELD
from replaydb._store.disk import files
from replaydb._store.format.manifest import Options
from replaydb._store.local import kept
from replaydb._store.local.checkpoint import Checkpoint, encoded_meta, with_meta
from replaydb._store.local.directory import IDENTITY, NoSuchCheckpointError, is_store
from replaydb.errors import CorruptionError, StoreError
from replaydb.schema import Field

COMMITS = "commits"
FIRST_PART = 1  # Every shard begins with an empty checkpoint, to come back to before the first commit.


SHARD_NAME = re.compile(r"shard-[0-9]{3,}")


def shard_name(index: int) -> str:
    return f"shard-{index:03d}"


def shard_path(root: Path, index: int) -> Path:
    return root / shard_name(index)


class Part(NamedTuple):
    """One shard's checkpoint. The time tells it from another with that number, left behind on some node."""

    number: int
    time: float | None  # None for the first part, and in the first release's records.

    def was_written_at(self, time: float) -> bool:
        return self.time in (None, time)


class CommitRecord(msgspec.Struct, frozen=True):
    number: int  # 0 before the first commit.
    parts: list[int]  # The number of each shard's own checkpoint.
    eras: list[int]
    rows: int
    added: int
    entropy: str
    options: Options
    by_turns: bool = False  # How the first handle's streams are placed: see `routing.py`.
    times: list[float] = []  # When each part was written.
    run: str = ""  # Names the buffer, in its copies too.
    abandoned: kept.Runs = []  # The earlier commits that the run has gone back from.

    def part(self, shard: int) -> Part:
        return Part(self.parts[shard], self.times[shard] if self.times else None)

    def follows(self, other: "CommitRecord") -> bool:
        return other.number < self.number and not kept.is_in(self.abandoned, other.number)

    def successor(self, number: int) -> "CommitRecord":
        skipped = [(self.number + 1, number - 1)] * (number > self.number + 1)
        return replace(self, number=number, abandoned=kept.joined(self.abandoned, skipped))

    def with_parts(self, parts: Sequence[Part]) -> "CommitRecord":
        times = [part.time for part in parts if part.time is not None]
        return replace(self, parts=[part.number for part in parts], times=times)


def commit_options(shards: int, keep: Any) -> Options:
    """The declared shape is written when the store is created, so it holds the shard count at once."""
    fields = {"parts": Field(shape=(shards,), dtype=np.int64), "record": Field(dtype=object)}
    return checked_options(None, fields, keep=keep)


def check_shard_count(stored: Options, shards: int, root: object) -> None:
    if (declared := stored.declared.get("parts")) is None:
        raise StoreError(f"{root}/{COMMITS} is not the commit store of a sharded buffer: choose another path")
    (count,) = declared.field().shape or ()
    if count != shards:
        raise StoreError(
            f"{root} was made with shards={count}, and cannot be opened with shards={shards}: "
            f"streams stay on their shard. Pass shards={count}, or choose another path"
        )


def _records_in(store: Engine) -> dict[int, CommitRecord]:
    written = store.reader.read(store.ids(), EVERY_FIELD, None).get("record", [])
    # A commit that failed left its record behind, before that of the commit which got its number.
    return {record.number: record for record in (msgspec.json.decode(d, type=CommitRecord) for d in written)}


def read_record(store: Path | str, number: int) -> CommitRecord:
    """From the commit itself. The newest has only the records of those that were kept in its day."""
    found = opening.reopen(store, checkpoint=number, readonly=True)
    try:
        return _records_in(found)[number]
    finally:
        found.checkpoints.close(False)


def check_root(root: Path) -> None:
    if root.is_dir() and (root / COMMITS).is_dir() and is_store(root / COMMITS):
        return
    names = files.names_in(root) if root.is_dir() else []
    if shard_path(root, 0).name in names:
        raise CorruptionError(f"{root / COMMITS} is missing, so the shards' checkpoints cannot be matched up")
    if IDENTITY in names:
        raise StoreError(f"{root} holds a plain Buffer's store, not a sharded one: choose another path")
    if names != [COMMITS]:
        is_store(root)  # Refuses a file, or someone else's folder.


class Commits:
    def __init__(self, root: Path, shards: int, keep: Any) -> None:
        check_root(root)
        path = root / COMMITS
        if is_store(path):
            found = opening.reopen(path, readonly=True)
            stored = found.contents.options
            found.checkpoints.close(False)
            check_shard_count(stored, shards, root)
        options = commit_options(shards, keep)
        self._store = opening.create(options, path, keep_given=keep is not Stored.STORED, save_on_close=False)
        self._checkpoints, self._root = self._store.checkpoints, root
        assert self._checkpoints.backing is not None
        self._directory = self._checkpoints.backing.directory
        self.store_id, self.keep = self._store.contents.store_id, self._store.contents.options.keep
        self._records = _records_in(self._store)
        for number in {found.number for found in self._checkpoints.kept()} - self._records.keys():
            try:
                self._records[number] = read_record(path, number)
            except CorruptionError as error:
                self._directory.damaged[number] = str(error)

    @property
    def next_number(self) -> int:
        return self._directory.highest + 1

    def kept(self) -> list[CommitRecord]:
        return [self._records[checkpoint.number] for checkpoint in self._checkpoints.kept()]

    def needed(self) -> list[CommitRecord]:
        """Those kept, and any that is being uploaded."""
        found = {record.number: record for record in self.kept()}  # First, since a hold begins on a kept one.
        found |= {n: self._records[n] for n in self._directory.held_numbers() if n in self._records}
        return [found[number] for number in sorted(found)]

    def highest_part(self, shard: int) -> int:
        return max((record.parts[shard] for record in self._records.values()), default=FIRST_PART)

    def checkpoints(self) -> list[Checkpoint]:
        """Without their meta."""
        return [
            with_meta(dataclasses.replace(checkpoint, rows=self._records[checkpoint.number].rows), None)
            for checkpoint in self._checkpoints.kept()
        ]

    def meta(self, number: int) -> bytes | None:
        for checkpoint in self._checkpoints.kept():
            if checkpoint.number == number:
                return encoded_meta(checkpoint)
        raise self.no_such(number)

    def no_such(self, number: int) -> Exception:
        kept = [record.number for record in self.kept()]
        return NoSuchCheckpointError(f"{self._root} has no checkpoint {number}; it keeps {kept}")

    def commit(self, record: CommitRecord, meta: bytes | None, pin: bool) -> Checkpoint:
        """The one step that makes the shards' checkpoints count."""
        self._records = {needed.number: needed for needed in [*self.needed(), record]}
        renew = len(self._store) > 2 * len(self._records)  # Most rows are of checkpoints that have gone.
        written = list(self._records.values()) if renew else [record]
        self._store.extend(parts=[r.parts for r in written], record=[msgspec.json.encode(r) for r in written])
        if renew:
            self._store.resize(len(written), None)
            self._store.resize(None, None)
        return with_meta(dataclasses.replace(self._checkpoints.write(meta, pin), rows=record.rows), None)

    def unpin(self, number: int) -> None:
        self._checkpoints.unpin(number)

    def disk_bytes(self) -> int:
        return int(self._store.stats()["disk_bytes"])

    def close(self) -> None:
        self._checkpoints.close(False)
