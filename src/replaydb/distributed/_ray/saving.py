"""A `ShardedBuffer`'s calls that keep it, and the agent with it."""

import logging
import secrets
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from replaydb._engine.saving.tracker import Tracker
from replaydb._store.format import parcel
from replaydb._store.local.checkpoint import Checkpoint, with_meta
from replaydb._store.remote.mirror import check_apart
from replaydb._store.remote.urls import PathLike, local_path, remote_url
from replaydb._store.writer_thread import Job, WriterThread
from replaydb._values import as_count, as_flag, as_seconds
from replaydb.distributed._ray import actors
from replaydb.distributed._ray.copying import Order
from replaydb.distributed._ray.link import Link
from replaydb.errors import ReplayError, StateError

logger = logging.getLogger("replaydb")

_Template = TypeVar("_Template")


def _location(path: PathLike) -> Path | str:
    url = remote_url(path)
    return url.rstrip("/") if url else local_path(path)


def checked_mirror(mirror: PathLike | None, root: Path | None) -> Path | str | None:
    if mirror is None:
        return None
    if root is None:
        raise ValueError("a mirror copies a local store: pass a path too, or use buf.save(url)")
    location = _location(mirror)
    check_apart(root, location if isinstance(location, Path) else None)
    return location


class InFlight:
    """One handle's asynchronous checkpoints."""

    def __init__(self) -> None:
        self._thread = WriterThread()
        self._jobs: list[Job[Checkpoint]] = []

    def submit(self, finish: Callable[[], Checkpoint]) -> Future[Checkpoint]:
        def logged() -> Checkpoint:
            try:
                return finish()
            except Exception as error:
                logger.warning("a checkpoint of the sharded buffer failed: %s", error)
                raise

        self._jobs.append(job := self._thread.submit(logged))
        return job

    def wait(self) -> None:
        self._thread.wait()

    def raise_unobserved_failure(self) -> None:
        self.wait()
        for job in [job for job in self._jobs if job.finished]:
            with suppress(ValueError):  # Another thread has just seen to it.
                self._jobs.remove(job)
            if not job.observed:
                job.result()


class ShardSaving:
    _has_mirror: bool
    _in_flight: InFlight
    _link: Link
    _path: Path | None
    _save_on_close: bool | None
    _tracker: Tracker

    def track(self, /, **objects: Any) -> bool:
        """As `Buffer.track`. The objects belong to this handle: only its checkpoints save them afresh."""
        return self._tracker.track(objects, self._link.coordinate("meta", None))

    def untrack(self, *names: str) -> None:
        """As `Buffer.untrack`, for this handle's checkpoints."""
        self._tracker.untrack(names, self._link.coordinate("saved_state", ())[0])

    def restore(self, template: _Template) -> _Template:
        """As `Buffer.restore`."""
        restored: _Template = self._tracker.restore(template, self._link.coordinate("meta", None))
        return restored

    @property
    def meta(self) -> Any:
        """The meta of the checkpoint loaded or written last, by any handle; `{}` if there is none."""
        return parcel.plain_meta(self._link.coordinate("meta", None))

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The kept checkpoints, oldest first. Their meta is fetched on first use."""
        return [
            with_meta(found, partial(self._link.coordinate, "meta", found.number))
            for found in self._link.coordinate("checkpoints")[0]
        ]

    def checkpoint(self, meta: Any = None, *, pin: bool = False) -> Checkpoint:
        """As `Buffer.checkpoint`: all shards, this handle's tracked objects and `meta`, in one commit.

        Other handles go on meanwhile. It holds every call that returned before this one began. Flush
        writers and loaders first, since their calls return before the shards have them.

        Raises:
            ReplayError: A shard died before its part was written. The previous checkpoint stands.
        """
        pin, encoded = as_flag(pin, "pin"), self._prepare_checkpoint(meta)
        return with_meta(self._link.coordinate("checkpoint", encoded, pin), encoded)

    def checkpoint_async(self, meta: Any = None, *, pin: bool = False) -> Future[Checkpoint]:
        """As `Buffer.checkpoint_async`. It returns once every shard has taken its snapshot.

        It first waits for a checkpoint that is still being written. A failure is raised by the future and, if
        nobody asked it, by this handle's next checkpoint or `close`.
        """
        pin, encoded = as_flag(pin, "pin"), self._prepare_checkpoint(meta)
        ticket, coordinator = secrets.token_hex(8), self._link.address.coordinator
        self._link.coordinate("begin_checkpoint", ticket, encoded, pin)
        return self._in_flight.submit(
            lambda: with_meta(actors.call(coordinator, "finish_checkpoint", ticket), encoded)
        )

    def _prepare_checkpoint(self, meta: Any) -> bytes | None:
        """Returns `meta` encoded, with the tracked objects."""
        self._in_flight.raise_unobserved_failure()
        saved, rows_changed = self._link.coordinate("saved_state", self._tracker.names)
        encoded = self._tracker.encode(meta, saved, rows_changed=rows_changed)
        self._link.trim_own_writes()  # So that a resumed run trims when this one does.
        return encoded

    def wait_for_mirror(self, timeout: float | None = None) -> None:
        """Blocks until the mirror has every checkpoint asked for so far, by any handle, with all its parts.

        Raises `RemoteError` if an upload fails, `TimeoutError` after `timeout` seconds, and `CorruptionError`
        if the latest checkpoint has lost a part with its node: checkpoint again then.
        """
        self._link.coordinate("wait_for_mirror", as_seconds(timeout, "timeout"))

    def save(
        self,
        path: PathLike,
        *,
        rows: int | None = None,
        meta: Any = None,
        overwrite: bool = False,
        pin: bool = False,
    ) -> Checkpoint:
        """As `Buffer.save`, to a URL or a directory that every node sees. The copy is a sharded store.

        Open it with the same `shards`, as a `ShardedBuffer`'s `path` or `mirror`.
        """
        target = _location(path)
        overwrite, pin = as_flag(overwrite, "overwrite"), as_flag(pin, "pin")
        rows = None if rows is None else as_count(rows, "rows", 0)
        mirror = self._link.coordinate("mirror_location")
        is_own = target in (self._path, mirror)
        if is_own and rows is not None:
            raise ValueError("a subset cannot be saved to the buffer's own path or mirror: choose another")
        encoded = self._meta_to_save(meta) if rows is None else Tracker().encode(meta, None)
        self._link.trim_own_writes()
        if not is_own:
            return with_meta(
                self._link.coordinate("save", Order(target, rows, encoded, overwrite, pin)), encoded
            )
        self._in_flight.raise_unobserved_failure()
        written = with_meta(self._link.coordinate("checkpoint", encoded, pin), encoded)
        if target == mirror:
            self.wait_for_mirror()
        return written

    def _meta_to_save(self, meta: Any) -> bytes | None:
        saved, rows_changed = self._link.coordinate("saved_state", None)
        if meta is None and not rows_changed:
            return self._tracker.encode_again(saved, rows_changed=False)
        return self._tracker.encode(meta, saved, rows_changed=rows_changed)

    def unpin(self, number: int) -> None:
        """As `Buffer.unpin`."""
        self._link.coordinate("unpin", as_count(number, "a checkpoint's number"))

    def _save_unsaved(self, save: bool | None, *, stopped: bool) -> None:
        save, new_meta = self._save_on_close if save is None else save, None
        if save is False or self._path is None:
            return
        if save:
            saved, rows_changed = self._link.coordinate("saved_state", None)
            if (meta := self._tracker.encode_again(saved, rows_changed=rows_changed)) != saved:
                new_meta = meta or b""
        if warning := self._link.coordinate(
            "save_unsaved", save, stopped, self._tracker.is_tracking, new_meta
        ):
            logger.warning("%s", warning)

    def _finish_mirror(self) -> None:
        """The last upload. Its failure is only a warning, as for one buffer."""
        try:
            if self._has_mirror:
                self.wait_for_mirror()
        except StateError:
            pass  # The actors have gone already.
        except ReplayError as error:
            message = f"{error}. What the mirror lacks is only in {self._path}, on each shard's own node"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
