"""`ShardedBuffer`: one replay buffer over several Ray actors."""

import atexit
import dataclasses
import logging
import os
import secrets
import sys
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from replaydb._engine import options as _options
from replaydb._engine.engine import Name
from replaydb._engine.options import Stored
from replaydb._store.format import objects
from replaydb._store.local.checkpoint import Checkpoint, encode_meta
from replaydb._store.remote.urls import PathLike, local_path, remote_url
from replaydb._values import as_count, as_flag
from replaydb.buffer import Buffer
from replaydb.distributed._ray import actors as _ray
from replaydb.distributed._ray.client import Address
from replaydb.distributed._ray.coordinator import Arguments, Coordinator, Started
from replaydb.distributed._ray.reading import ReadingClient
from replaydb.distributed._ray.routing import Router, SumRouter
from replaydb.distributed._ray.shard import Shard
from replaydb.errors import StateError
from replaydb.sampling.samplers.prioritized import Prioritized
from replaydb.schema import Field

logger = logging.getLogger("replaydb")

_MAX_SHARDS = 1024
_COORDINATOR_THREADS = 16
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


class ShardedBuffer(ReadingClient):
    """A replay buffer spread over Ray actors. With a `path`, the same line both starts a run and resumes it.

    Pass it to Ray tasks and actors as any other argument. Each copy is a handle on the same rows, with
    streams of its own. The actors last until the first handle is closed or its process ends.

    Args:
        capacity: The most rows held by all shards together. Writers may overshoot it briefly.
        path: A directory that every node sees. None is memory only, and a shard that dies comes back empty.
        shards: How many actors hold rows. A store keeps the number that it was made with.
        checkpoint: Resume from the checkpoint with this number, rather than the newest.
        ray_options: For each shard's actor, such as `{"resources": {"replay": 1}}`.

    The other arguments are those of `Buffer`.
    """

    def __init__(
        self,
        capacity: float | None,
        path: PathLike | None = None,
        *,
        shards: int,
        fields: Mapping[str, Field] | None = None,
        sampler: Prioritized | None = None,
        partition_capacity: int | Mapping[Any, int] | None = None,
        seed: int | None = None,
        keep: int | Stored | None = Stored.STORED,
        save_on_close: bool | None = None,
        verify: bool = True,
        mirror: None = None,
        checkpoint: int | None = None,
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        options = _options.checked_options(capacity, fields, sampler, partition_capacity, keep)
        count = as_count(shards, "shards")
        if count > _MAX_SHARDS:
            raise ValueError(f"shards may be at most {_MAX_SHARDS:,}, not {count:,}")
        verify = as_flag(verify, "verify")
        save_on_close = None if save_on_close is None else as_flag(save_on_close, "save_on_close")
        if not isinstance(ray_options, Mapping | None):
            raise TypeError(f"ray_options is a dict of Ray's actor options, not {ray_options!r}")
        if mirror is not None or remote_url(path):
            raise ValueError(
                "a ShardedBuffer has no mirror, and its path is no URL: give it a directory on a file system "
                "that all of Ray's nodes share"
            )
        root = None if path is None else local_path(path)
        number = None if checkpoint is None else as_count(checkpoint, "a checkpoint's number")
        entropy = Buffer(1, seed=seed)._contents.drawer.generator.bytes(16).hex()
        arguments = Arguments(root, options, keep, entropy, number)

        token = secrets.token_hex(6)
        names = [f"replaydb-{token}-{index}" for index in range(count)]
        actors = [
            _ray.start(Shard, {**(ray_options or {}), "name": name}, index, count, root, verify)
            for index, name in enumerate(names)
        ]
        coordinator = _ray.start(Coordinator, {"max_concurrency": _COORDINATOR_THREADS}, names, arguments)
        try:
            started: Started = _ray.call(coordinator, "start")
            if started.warning:
                warnings.warn(started.warning, RuntimeWarning, stacklevel=2)
        except BaseException as error:
            _shut_down(coordinator, actors, orderly=isinstance(error, Exception))
            raise
        saved = started.options.sampler
        sampler = None if saved is None else Prioritized(saved.alpha, saved.beta, saved.eps)
        declared = _options.declarations(started.options)
        router = SumRouter(count) if started.turns is None else Router(count, started.turns)
        self._connect(Address(coordinator, actors, sampler, declared, int(started.entropy, 16)), router)
        self._path, self._save_on_close = root, save_on_close
        self._process = os.getpid()
        self._warn_of_loss = weakref.finalize(self, _warn_of_loss, root, self._process)
        if root is None or save_on_close is False:
            self._warn_of_loss.detach()
        self._warn_of_loss.atexit = False
        _first_handles.add(self)
        atexit.unregister(_save_unclosed)
        atexit.register(_save_unclosed)  # Handlers run last to first, and this must come before Ray's.

    def __getstate__(self) -> tuple[Address, Path | None]:
        self._check_open()
        return self._address, self._path

    def __setstate__(self, state: tuple[Address, Path | None]) -> None:
        address, self._path = state
        self._connect(address, None)

    @property
    def path(self) -> Path | None:
        return self._path

    @property
    def closed(self) -> bool:
        """Whether this handle has been closed."""
        return self._closed

    def __repr__(self) -> str:
        parts = [f"{self.shards} shard{'s' * (self.shards > 1)}", *["prioritized"] * bool(self.sampler)]
        parts += [f"at {self.path}" if self.path else "in memory", *["closed"] * self.closed]
        return f"<ShardedBuffer: {', '.join(parts)}>"

    def stats(self) -> dict[str, Any]:
        """`Buffer.stats` over all shards, with each one's rows in `shards` and their deaths in `restarts`."""
        partitions = self.partitions
        each = self._group.all("stats")
        checkpoints, commit_bytes = self._coordinate("checkpoints")
        return {key: sum(stats[key] for stats in each) for key in _SUMMED} | {
            "capacity": self._limits().capacity,
            "partitions": len(partitions),
            "disk_bytes": sum(stats["disk_bytes"] for stats in each) + commit_bytes,
            "checkpoints": len(checkpoints),
            "shards": [stats["rows"] for stats in each],
        }

    def resize(
        self, capacity: float | None, *, partition_capacity: int | Mapping[Name, int] | None = None
    ) -> None:
        """Changes the capacity, and the partitions' if given, evicting as a full buffer would."""
        given = _options.checked_options(capacity, None, None, partition_capacity, None)
        self._trimmed()
        self._coordinate("resize", given.capacity, given.partition_capacity)
        self._trimmed()

    @property
    def meta(self) -> Any:
        """The meta of the checkpoint loaded or written last, by any handle; `{}` if there is none."""
        encoded = self._coordinate("meta", None)
        return {} if encoded is None else objects.decode(encoded)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The kept checkpoints, oldest first. Their meta is fetched on first use."""
        return [
            dataclasses.replace(found, _encoded_meta=partial(self._coordinate, "meta", found.number))
            for found in self._coordinate("checkpoints")[0]
        ]

    def checkpoint(self, meta: Any = None, *, pin: bool = False) -> Checkpoint:
        """Saves all shards and `meta` in one commit, durable on return. Other handles go on meanwhile.

        It holds every call that returned before this one began. If a shard dies before its part is written,
        this raises `ReplayError`, and the previous checkpoint stands.
        """
        encoded = encode_meta(meta)
        written: Checkpoint = self._coordinate("checkpoint", encoded, as_flag(pin, "pin"))
        return dataclasses.replace(written, _encoded_meta=encoded)

    def unpin(self, number: int) -> None:
        """Lets `keep` apply to a pinned checkpoint again."""
        self._coordinate("unpin", as_count(number, "a checkpoint's number"))

    def close(self, *, save: bool | None = None) -> None:
        """The first handle saves as `Buffer.close` does, and stops the actors. A copy closes only itself.

        If that last checkpoint fails, the buffer stays open: close it again, or pass `save=False`.
        """
        save = None if save is None else as_flag(save, "save")
        if self._first and not self._closed:
            self._save_unsaved(save, stopped=sys.exception() is not None)
            self._warn_of_loss.detach()
            self._closed = True
            _shut_down(self._address.coordinator, list(self._address.shards), orderly=True)
        self._closed = True

    def _save_unsaved(self, save: bool | None, *, stopped: bool) -> None:
        save = self._save_on_close if save is None else save
        if save is False or self.path is None:
            return
        if warning := self._coordinate("save_unsaved", save, stopped):
            logger.warning("%s", warning)

    def __enter__(self) -> Self:
        self._check_open()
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
                buffer._save_unsaved(None, stopped=True)
                buffer._warn_of_loss.detach()
            buffer._warn_of_loss()


def _warn_of_loss(path: Path | None, process: int) -> None:
    if process == os.getpid():
        logger.warning(
            "the sharded buffer at %s was never closed, so any changes since its last checkpoint are not "
            "saved. Call close() before dropping it or shutting Ray down",
            path,
        )


def _shut_down(coordinator: _ray.Actor, shards: list[_ray.Actor], *, orderly: bool) -> None:
    try:
        with suppress(StateError):
            if orderly:
                _ray.call(coordinator, "close")
    finally:
        _ray.stop([coordinator, *shards])
