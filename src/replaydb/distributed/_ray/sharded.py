"""`ShardedBuffer`: one replay buffer over several Ray actors."""

import atexit
import logging
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

from replaydb._engine import opening
from replaydb._engine.options import Stored, checked_options, checked_partition
from replaydb._engine.saving.tracker import Tracker
from replaydb._engine.source import Name
from replaydb._store.remote.urls import PathLike, local_path
from replaydb._values import as_count, as_flag, as_ids
from replaydb.batch import Batch
from replaydb.distributed._processes.rate_limit import RateLimit, check_fits, check_kind
from replaydb.distributed._ray import lifetime, pacing
from replaydb.distributed._ray.fields import check_not_reserved
from replaydb.distributed._ray.ledger import Ledger
from replaydb.distributed._ray.link import Address, Link
from replaydb.distributed._ray.loader import ShardedLoader
from replaydb.distributed._ray.roster import Arguments
from replaydb.distributed._ray.routing import Router, SumRouter
from replaydb.distributed._ray.saving import InFlight, ShardSaving, checked_mirror
from replaydb.distributed._ray.source import ShardSource, sample
from replaydb.distributed._ray.writer import ShardedWriter
from replaydb.distributed._ray.writing import ShardWriter
from replaydb.sampling.readable import Chosen, Readable, without_subset
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.samplers.stored import default_of, sampler_of, with_sampler
from replaydb.schema import Field

logger = logging.getLogger("replaydb")

_MAX_SHARDS = 1024
_SUMMED = (
    "rows",
    "added",
    "evicted",
    "streams",
    "episodes",
    "cuts",
    "data_bytes",
    "memory_bytes",
    "restarts",
)


class ShardedBuffer(Readable, ShardSaving):
    """A replay buffer spread over Ray actors. With a `path`, the same line both starts a run and resumes it.

    Pass it to Ray tasks and actors as any other argument. Each copy is a handle on the same rows, with
    streams of its own. The actors last until the first handle is closed or its process ends.

    Its calls give what one buffer's would, and wait for every shard that they concern. For speed, train
    through `ShardedBuffer.writer` and `ShardedBuffer.loader`. Rows are checked in the caller's process, so a
    bad call changes no shard. It has no `merge`. See docs/scaling.md#many-machines-ray.

    The arguments that are not listed here are as for `Buffer`.

    Args:
        capacity: The most rows held by all shards together. Writers may overshoot it briefly.
        path: A directory on a file system that every node sees, and that has a working `flock`. With a
            mirror, each node may have its own. None is memory only, and a shard that dies comes back empty.
        shards: How many actors hold rows. A store keeps the number that it was made with, and refuses
            another.
        mirror: A URL that every node reaches. Checkpoints are uploaded there, and resume from there alone.
        checkpoint: Resume from the checkpoint with this number, instead of the newest.
        ray_options: Ray's options for each shard's actor, such as `{"resources": {"replay": 1}}`. By default
            the shards are spread over the nodes, reserve no CPU and report no task events.
        rate_limit: A `RateLimit` for all handles, writers and loaders.

    Examples:
        >>> from replaydb.distributed import ShardedBuffer
        >>> with ShardedBuffer(1000, shards=2) as buf:  # After ray.init().
        ...     with buf.writer() as writer:
        ...         writer.extend(obs=np.zeros((8, 4)), stream=np.arange(8))
        ...     buf.sample(32)["obs"].shape
        (32, 4)
    """

    def __init__(
        self,
        capacity: float | None,
        path: PathLike | None = None,
        *,
        shards: int,
        fields: Mapping[str, Field] | None = None,
        sampler: Sampler | None = None,
        partition_capacity: int | Mapping[Any, int] | None = None,
        seed: int | None = None,
        keep: int | Stored | None = Stored.STORED,
        save_on_close: bool | None = None,
        verify: bool = True,
        mirror: PathLike | None = None,
        checkpoint: int | None = None,
        ray_options: Mapping[str, Any] | None = None,
        roles: Mapping[str, Any] | None = None,
        evict: Literal["oldest", "reservoir", "lowest_priority"] | Stored = Stored.STORED,
        evict_by: Literal["row", "episode"] | Stored = Stored.STORED,
        rate_limit: RateLimit | None = None,
    ) -> None:
        options = checked_options(
            capacity, fields, None, partition_capacity, keep, roles=roles, evict=evict, evict_by=evict_by
        )
        options = with_sampler(options, sampler)
        check_not_reserved(options.declared)
        check_kind(rate_limit)
        if rate_limit is not None:
            check_fits(rate_limit, options.capacity)
        count = as_count(shards, "shards")
        if count > _MAX_SHARDS:
            raise ValueError(f"shards may be at most {_MAX_SHARDS:,}, not {count:,}")
        verify = as_flag(verify, "verify")
        save_on_close = None if save_on_close is None else as_flag(save_on_close, "save_on_close")
        if not isinstance(ray_options, Mapping | None):
            raise TypeError(f"ray_options is a dict of Ray's actor options, not {ray_options!r}")
        root = None if path is None else local_path(path)
        mirrored_to = checked_mirror(mirror, root)
        number = None if checkpoint is None else as_count(checkpoint, "a checkpoint's number")
        entropy = opening.create(checked_options(1), seed=seed).contents.drawer.generator.bytes(16).hex()
        arguments = Arguments(root, mirrored_to, options, keep, entropy, number, rate_limit)

        coordinator, actors, started = lifetime.start(arguments, count, ray_options or {}, verify)
        router = SumRouter(count) if started.turns is None else Router(count, started.turns)
        address = Address(coordinator, actors, started.options, int(started.entropy, 16), rate_limit)
        self._connect(address, root, default_of(started.options, sampler), router)
        self._save_on_close, self._has_mirror = save_on_close, mirrored_to is not None
        self._process = os.getpid()
        self._warn_of_loss = weakref.finalize(self, _warn_of_loss, root, self._process)
        if root is None or save_on_close is False:
            self._warn_of_loss.detach()
        self._warn_of_loss.atexit = False
        _first_handles.add(self)
        atexit.unregister(_save_unclosed)
        atexit.register(_save_unclosed)  # Handlers run last to first, and this must come before Ray's.

    def _connect(
        self, address: Address, path: Path | None, sampler: Sampler | None, router: Router | None
    ) -> None:
        """Only the first handle is given a router."""
        self._link, self._path, self._default_sampler = Link(address), path, sampler
        self._writer, self._first = ShardWriter(self._link, router), router is not None
        self._tracker, self._in_flight = Tracker(), InFlight()
        self._made: weakref.WeakSet[ShardedWriter | ShardedLoader] = weakref.WeakSet()

    def __getstate__(self) -> tuple[Address, Path | None, Sampler | None]:
        self._link.check_open()
        return self._link.address, self._path, self._default_sampler

    def __setstate__(self, state: tuple[Address, Path | None, Sampler | None]) -> None:
        self._connect(*state, None)

    def __repr__(self) -> str:
        prioritized = self._link.address.options.sampler is not None
        parts = [f"{self.shards} shard{'s' * (self.shards > 1)}", *["prioritized"] * prioritized]
        parts += [f"evict={self.evict}"] * (self.evict != "oldest")
        parts += [f"evict_by={self.evict_by}"] * (self.evict_by != "row")
        parts += [f"at {self.path}" if self.path else "in memory", *["closed"] * self.closed]
        return f"<ShardedBuffer: {', '.join(parts)}>"

    # What it is.

    @property
    def path(self) -> Path | None:
        """The store's directory, or None for a buffer in memory."""
        return self._path

    @property
    def closed(self) -> bool:
        """Whether this handle has been closed."""
        return self._link.closed

    @property
    def shards(self) -> int:
        """How many actors hold rows."""
        return self._link.shards

    @property
    def sampler(self) -> Any:
        """The default `Sampler`, or None for uniform."""
        own = self._default_sampler
        return sampler_of(self._link.address.options.sampler) if own is None else own

    @property
    def capacity(self) -> int | None:
        """The most rows held by all shards together."""
        return self._link.current_limits().capacity

    @property
    def partition_capacity(self) -> int | dict[Name, int] | None:
        """As `Buffer.partition_capacity`, over all shards."""
        return self._link.current_limits().partitions

    @property
    def fields(self) -> dict[str, Field]:
        """Every field by flat name, with its shape and dtype. Empty before the first row."""
        return self._link.current_checker().blank.fields

    @property
    def roles(self) -> dict[str, Any]:
        """Which field has each role, whether it was declared or recognised by its name."""
        return self._link.current_checker().blank.layouts.roles

    @property
    def evict(self) -> str:
        """As `Buffer.evict`."""
        return self._link.address.options.evict or "oldest"

    @property
    def evict_by(self) -> str:
        """As `Buffer.evict_by`."""
        return self._link.address.options.evict_by or "row"

    @property
    def partitions(self) -> dict[Name, int]:
        """How many rows each partition holds over all shards. Empty ones are left out."""
        return self._link.trim(Ledger(self.shards)).sizes  # A new one lists them in the shards' own order.

    def __len__(self) -> int:
        return sum(overview.rows for overview in self._link.trimmed())

    def stats(self) -> dict[str, Any]:
        """`Buffer.stats` over all shards, with each one's rows in `shards` and their deaths in `restarts`."""
        partitions = self.partitions
        each = self._link.group.all("stats")
        checkpoints, commit_bytes = self._link.coordinate("checkpoints")
        if of_mirror := self._link.coordinate("mirror_stats"):
            of_mirror["mirror_uploaded_bytes"] += sum(stats["uploaded_bytes"] for stats in each)
        return {key: sum(stats[key] for stats in each) for key in _SUMMED} | {
            **of_mirror,
            "capacity": self._link.limits().capacity,
            "partitions": len(partitions),
            "disk_bytes": sum(stats["disk_bytes"] for stats in each) + commit_bytes,
            "checkpoints": len(checkpoints),
            "shards": [stats["rows"] for stats in each],
        }

    # Changing rows.

    def add(
        self,
        row: Mapping[str, Any] | None = None,
        /,
        *,
        stream: Name = 0,
        partition: Name = 0,
        priority: float | None = None,
        **fields: Any,
    ) -> int:
        """As `Buffer.add`. It costs a round trip, which `extend` spreads over many rows."""
        return int(self._writer.write(row, fields, False, stream, partition, priority)[0])

    def extend(
        self,
        rows: Mapping[str, Any] | None = None,
        /,
        *,
        stream: Any = 0,
        partition: Any = 0,
        priority: ArrayLike | None = None,
        **fields: Any,
    ) -> NDArray[np.int64]:
        """As `Buffer.extend`. Each row goes to its stream's shard.

        If the buffer keeps priorities and none is given, it first asks every shard for its highest.
        """
        return self._writer.write(rows, fields, True, stream, partition, priority)

    def end_episode(
        self,
        stream: Name = 0,
        partition: Name = 0,
        *,
        gap: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """As `Buffer.end_episode`, for one of this handle's streams."""
        self._writer.end_episode(stream, partition, gap, attrs)

    def writer(self, *, timeout: float | None = 60.0) -> ShardedWriter:
        """Makes a `ShardedWriter` for an actor. That batches its rows, and does not wait for a shard.

        Args:
            timeout: Seconds that it waits for a full or dead shard before it raises a `TimeoutError`.
        """
        writer = ShardedWriter(self._link, timeout)
        self._made.add(writer)
        return writer

    def annotate(self, episode: Chosen, /, **attrs: Any) -> None:
        """As `Buffer.annotate`."""
        self._writer.annotate(without_subset(episode, self), attrs)

    def update(self, ids: ArrayLike, **fields: Any) -> int:
        """As `Buffer.update`. It also skips ids that were read before their shard lost rows."""
        return self._writer.update(ids, fields)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """As `Buffer.update_priorities`. It also skips ids that were read before their shard lost rows."""
        return self._writer.update_priorities(ids, priorities)

    def add_field(self, name: str, default: ArrayLike) -> None:
        """As `Buffer.add_field`. Other handles' rows get the default until they give the field."""
        self._link.change_fields(lambda engine: engine.add_field(name, default))

    def make_mutable(self, name: str) -> None:
        """As `Buffer.make_mutable`."""
        self._link.change_fields(lambda engine: engine.make_mutable(name))

    def remove(self, rows: Chosen, /) -> int:
        """As `Buffer.remove`."""
        return self._writer.remove(without_subset(rows, self))

    def clear(self, partition: Name | None = None) -> int:
        """As `Buffer.clear`."""
        return self._writer.clear(checked_partition(partition))

    def resize(
        self, capacity: float | None, *, partition_capacity: int | Mapping[Name, int] | None = None
    ) -> None:
        """As `Buffer.resize`."""
        given = checked_options(capacity, None, None, partition_capacity, None)
        self._link.trimmed()
        self._link.coordinate("resize", given.capacity, given.partition_capacity)
        self._link.trimmed()

    # Reading. `Readable` has the rest.

    def _source(self) -> ShardSource:
        return ShardSource(self._link)

    def _sample(self, request: Request) -> Batch:
        with pacing.sampling(self._link, request.size):
            return sample(self._link, request, self._default_sampler)

    def _drawn_for_subset(self, size: int, draw: Callable[[], Batch]) -> Batch:
        with pacing.sampling(self._link, size):
            return draw()

    def loader(
        self, batch_size: int, *, prefetch: int = 2, fanout: int = 1, device: Any = None, start: int = 0,
        **sample_options: Any,
    ) -> ShardedLoader:  # fmt: skip
        """As `Buffer.loader`, for a learner. Its `update_priorities` does not wait.

        Args:
            prefetch: How many batches each shard may draw ahead. One call brings several of them, so a batch
                may be up to `prefetch` times `shards` batches old. Those over 256 kB come one at a time, and
                `prefetch` then counts for all shards together.
            fanout: How many shards a batch comes from, at most. They are chosen by mass, so a row's chance is
                what `sample` gives it, but a batch's rows are more alike.
        """
        loader = ShardedLoader(
            self._link, self._default_sampler, batch_size, prefetch, fanout, device, start, sample_options
        )
        self._made.add(loader)
        return loader

    def ids(self, partition: Name | None = None) -> NDArray[np.int64]:
        """As `Buffer.ids`."""
        with self._source() as source:
            return source.ids(checked_partition(partition))

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """As `Buffer.priorities`."""
        with self._source() as source:
            return source.priorities(as_ids(ids, source.id_ends))

    # Saving. `ShardSaving` has the rest.

    def close(self, *, save: bool | None = None) -> None:
        """As `Buffer.close` for the first handle, which also stops the actors. A copy closes only itself.

        If that last checkpoint fails, the buffer stays open: close it again, or pass `save=False`.
        """
        save = None if save is None else as_flag(save, "save")
        self._in_flight.wait()
        if not (self._first and save is False):
            self._close_writers_and_loaders()
        if self._first and not self._link.closed:
            self._save_unsaved(save, stopped=sys.exc_info()[1] is not None)
            self._warn_of_loss.detach()
            try:
                self._finish_mirror()
            finally:
                self._link.closed = True
                lifetime.shut_down(self._link.address.coordinator, self._link.address.shards, orderly=True)
        self._link.closed = True
        self._in_flight.raise_unobserved_failure()

    def _close_writers_and_loaders(self) -> None:
        """Their errors must not keep the other rows from being saved."""
        for made in list(self._made):
            try:
                made.close()
            except Exception as error:
                logger.warning("%r could not be flushed as its buffer was closed: %s", made, error)

    def __enter__(self) -> Self:
        self._link.check_open()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        finally:
            self.close(save=False)


_first_handles: weakref.WeakSet[ShardedBuffer] = weakref.WeakSet()


def _save_unclosed() -> None:
    for buffer in list(_first_handles):
        if buffer._warn_of_loss.alive and buffer._process == os.getpid():
            with suppress(Exception):  # Ray may have been shut down.
                buffer._close_writers_and_loaders()
                buffer._save_unsaved(None, stopped=True)
                buffer._warn_of_loss.detach()
            buffer._warn_of_loss()
        if not buffer.closed and buffer._process == os.getpid():
            with suppress(Exception):
                buffer._finish_mirror()


def _warn_of_loss(path: Path | None, process: int) -> None:
    if process == os.getpid():
        logger.warning(
            "the sharded buffer at %s was never closed, so any changes since its last checkpoint are not "
            "saved. Call close() before dropping it or shutting Ray down",
            path,
        )
