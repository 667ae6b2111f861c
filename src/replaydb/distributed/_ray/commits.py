"""A sharded store's commit records, which say which checkpoint of each shard belongs to the whole.

They are the rows of a small store of their own, so that its checkpoints are the sharded buffer's: the
numbers, meta, pins and `keep` are that store's, and so is the writer's lock.
"""

import dataclasses
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from replaydb._engine import opening
from replaydb._engine.options import Stored, checked_options
from replaydb._engine.plans.plan import EVERY_FIELD
from replaydb._store.disk import files
from replaydb._store.format.manifest import Options
from replaydb._store.local.checkpoint import Checkpoint, encoded_meta, with_meta
from replaydb._store.local.directory import IDENTITY, NoSuchCheckpointError, is_store
from replaydb.errors import CorruptionError, StoreError
from replaydb.schema import Field

COMMITS = "commits"
FIRST_PART = 1  # Every shard begins with an empty checkpoint, to come back to before the first commit.


def shard_path(root: Path, index: int) -> Path:
    return root / f"shard-{index:03d}"


class CommitRecord(msgspec.Struct, frozen=True):
    number: int  # 0 before the first commit.
    parts: list[int]  # The number of each shard's own checkpoint.
    eras: list[int]
    rows: int
    added: int
    entropy: str
    options: Options
    by_turns: bool = False  # How the first handle's streams are placed: see `routing.py`.


def _check_root(root: Path) -> None:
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
        _check_root(root)
        path = root / COMMITS
        if is_store(path):
            found = opening.reopen(path, readonly=True)
            declared = found.contents.options.declared.get("parts")
            found.checkpoints.close(False)
            if declared is None:
                raise StoreError(f"{path} is not the commit store of a sharded buffer: choose another path")
            (stored,) = declared.field().shape or ()
            if stored != shards:
                raise StoreError(
                    f"{root} was made with shards={stored}, and cannot be opened with shards={shards}: "
                    f"streams stay on their shard. Pass shards={stored}, or choose another path"
                )
        # The declared shape is written when the store is created, so it holds the shard count at once.
        fields = {"parts": Field(shape=(shards,), dtype=np.int64), "record": Field(dtype=object)}
        options = checked_options(None, fields, keep=keep)
        self._store = opening.create(options, path, keep_given=keep is not Stored.STORED, save_on_close=False)
        self._checkpoints, self._root = self._store.checkpoints, root
        written = self._store.reader.read(self._store.ids(), EVERY_FIELD, None).get("record", [])
        # A commit that failed left its record behind, before that of the commit which got its number.
        self._records = {
            record.number: record
            for record in (msgspec.json.decode(data, type=CommitRecord) for data in written)
        }

    @property
    def next_number(self) -> int:
        assert self._checkpoints.backing is not None
        return self._checkpoints.backing.directory.highest + 1

    def kept(self) -> list[CommitRecord]:
        return [self._records[checkpoint.number] for checkpoint in self._checkpoints.kept()]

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
        self._records = {needed.number: needed for needed in [*self.kept(), record]}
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
