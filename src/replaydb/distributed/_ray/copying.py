"""The coordinator's side of `save`: each shard writes its part at the target, and then one commit counts."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from replaydb._store.disk.scratch import Scratch
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.local.copying import another_store
from replaydb._store.remote import urls
from replaydb.distributed._ray.commits import CommitRecord, Commits
from replaydb.distributed._ray.mirroring import MirroredCommits, PartsElsewhere
from replaydb.distributed._ray.parts import Elsewhere
from replaydb.errors import RemoteError

logger = logging.getLogger("replaydb")


class Order(NamedTuple):
    """What `save` was given. A str is a URL."""

    target: Path | str
    rows: int | None
    meta: bytes | None
    overwrite: bool
    pin: bool

    def shares(self, sizes: Sequence[int], latest: CommitRecord) -> Sequence[int | None]:
        """How many rows each shard gives to an even sample. The buffer's random state stays as it is."""
        if self.rows is None:
            return [None] * len(sizes)
        total, generator = sum(sizes), np.random.default_rng([int(latest.entropy, 16), latest.number, *sizes])
        chosen = generator.choice(total, min(self.rows, total), replace=False, shuffle=False)
        holders = np.cumsum(sizes).searchsorted(chosen, "right")
        return [int(share) for share in np.bincount(holders, minlength=len(sizes))]


class Target:
    """The store that a copy is added to."""

    def __init__(self, commits: Commits, order: Order) -> None:
        self._commits, self._order = commits, order
        self.place = Elsewhere(order.target, commits.store_id)

    def commit(self, record: CommitRecord) -> Checkpoint:
        commits = self._commits
        number = commits.next_number
        record = replace(record, number=number, abandoned=[(1, number - 1)] * (number > 1))
        if self._order.rows is not None:
            record = replace(record, eras=[0] * len(record.eras))  # A subset's rows have new ids.
        written = commits.commit(record, self._order.meta, self._order.pin)
        try:
            if isinstance(commits, MirroredCommits):
                commits.mirror.wait()
            else:
                PartsElsewhere(self.place, len(record.parts)).keep_only(commits.kept(), lambda: None)
        except RemoteError as error:
            if isinstance(commits, MirroredCommits) and commits.mirror.stats()["mirror_checkpoint"] < number:
                raise
            logger.warning("checkpoint %d is safe, but older files remain: %s", number, error)
        return written


@contextmanager
def target_of(order: Order, shards: int, keep: Any, run: str) -> Iterator[Target]:
    """A new directory goes again if the copy fails."""
    location, commits = order.target, None
    is_new = isinstance(location, Path) and not location.exists()
    try:
        with ExitStack() as stack:
            if isinstance(location, Path):
                commits = stack.enter_context(closing(Commits(location, shards, keep)))
            else:
                root = stack.enter_context(Scratch()).path
                commits = stack.enter_context(closing(MirroredCommits(root, shards, keep, location, None)))
            newest = commits.kept()[-1:]
            is_ours = newest and (newest[0].run or commits.store_id) == run
            if commits.next_number > 1 and not (is_ours or order.overwrite):
                raise another_store(urls.shown(location))
            yield Target(commits, order)
    except Exception:
        if is_new and commits is not None and commits.next_number == 1:
            shutil.rmtree(location, ignore_errors=True)
        raise
