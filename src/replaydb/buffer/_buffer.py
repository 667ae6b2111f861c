"""`Buffer` and `open`: making a buffer, describing it, and handing its rows to others."""

import inspect
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from replaydb._store.contents import Contents
from replaydb._store.format.manifest import Identity
from replaydb._store.local.checkpoint import Checkpoint, encode_meta
from replaydb._store.local.loading import Loaded
from replaydb._store.opening import copy_to_read, open_store
from replaydb._store.remote.urls import PathLike, local_path, remote_url
from replaydb._values import as_count, as_flag
from replaydb.buffer import _options, _transfer
from replaydb.buffer._durable import Durable
from replaydb.buffer._loader import Loader, forget_batches_ahead
from replaydb.buffer._options import Stored
from replaydb.sampling.prioritized import Prioritized
from replaydb.sampling.selection import checked_request
from replaydb.schema import Field

if TYPE_CHECKING:
    from replaydb.distributed._processes.sharing import Handle, RateLimit


class Buffer(Durable):
    """A replay buffer. With a `path`, the same line both starts a run and resumes it.

    Every call is safe from several threads, and one that raises changes nothing.

    Args:
        capacity: The most rows held, over all streams and partitions. None keeps everything.
        path: The store's directory, which is opened at its newest checkpoint or created. None is memory only.
        fields: What the first row cannot tell, as `{"obs": rdb.Field(...)}`.
        sampler: `rdb.Prioritized(...)`. Without one, every row is equally likely.
        partition_capacity: A limit for every partition; or limits by name, which also exempt those partitions
            from making room for others.
        seed: For a new buffer. A store's own random state wins over it.
        keep: How many unpinned checkpoints to keep; None keeps all. A new store keeps 3.
        save_on_close: Whether `close` checkpoints unsaved changes. By default it does, unless they
            would not match the meta that the program resumes from.
        verify: Check every byte on opening.
        mirror: An fsspec URL to which checkpoints are uploaded, and from which an empty `path` resumes.
        checkpoint: The number of a checkpoint to go on from, instead of the newest. It must exist.
    """

    def __init__(
        self,
        capacity: float | None,
        path: PathLike | None = None,
        *,
        fields: Mapping[str, Field] | None = None,
        sampler: Prioritized | None = None,
        partition_capacity: int | Mapping[Any, int] | None = None,
        seed: int | None = None,
        keep: int | Stored | None = Stored.STORED,
        save_on_close: bool | None = None,
        verify: bool = True,
        mirror: PathLike | None = None,
        checkpoint: int | None = None,
    ) -> None:
        number, verify = _checked_number(checkpoint), as_flag(verify, "verify")
        save_on_close = None if save_on_close is None else as_flag(save_on_close, "save_on_close")
        options = _options.checked_options(capacity, fields, sampler, partition_capacity, keep)
        fresh = Contents(options)
        fresh.reseed(seed)
        if path is None:
            if mirror is not None:
                raise ValueError("a mirror copies a local store: pass a path too, or use buf.save(url)")
            if number is not None:
                raise ValueError("a buffer without a path has no checkpoints: pass the store's path too")
            fresh.configure(options)
            self._start(fresh, None, False, save_on_close)
            return

        def apply_arguments(loaded: Loaded) -> None:
            contents = loaded.contents
            merged = _options.reconciled(contents, options, keep is not Stored.STORED)
            if merged != contents.options:
                contents.configure(merged, sampler_changed=merged.sampler != contents.options.sampler)
                contents.table.version += 1
            if loaded.manifest is None:
                contents.drawer = fresh.drawer

        new = Identity(fresh.store_id, options) if number is None else None
        opened = open_store(
            local_path(path), number, verify, writable=True, mirror=mirror, create=new, adjust=apply_arguments
        )
        self._start(*opened, False, save_on_close)

    def __repr__(self) -> str:
        parts = [f"{len(self):,} of {self.capacity:,} rows" if self.capacity else f"{len(self):,} rows"]
        if len(self._table.partitions) > 1:
            parts.append(f"{len(self._table.partitions):,} partitions")
        described = [
            f"{name}: {field.dtype}{list(field.shape or ()) or ''}" for name, field in self.fields.items()
        ]
        parts += [*described[:12], *["..."] * (len(described) > 12)]
        parts += ["prioritized"] * bool(self.sampler) + [f"at {self._location}" if self.path else "in memory"]
        parts += ["read-only"] * self.readonly + ["closed"] * self.closed
        return f"<Buffer: {', '.join(parts)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.readonly or self._backing is None:
            raise TypeError(
                "a writable Buffer cannot be pickled or copied. Use buf.share() for other processes, and "
                "buf.checkpoint() or buf.save(path) to keep it"
            )
        latest = self._backing.saved.checkpoint
        return _reopen, (self.path, latest and latest.number, self._url)

    def stats(self) -> dict[str, Any]:
        """Counts and sizes. `added`, `evicted`, `episodes` and `cuts` run from the buffer's first row."""
        with self._lock:
            table = self._table
            added = sum(partition.end for partition in table.partitions)
            self._take_placements()
            counts = {
                "rows": table.size,
                "capacity": self.capacity,
                "added": added,
                "evicted": added - table.size,
                "partitions": len(self.partitions),
                "streams": sum(len(partition.streams) for partition in table.partitions),
                "episodes": table.episodes,
                "cuts": table.cuts,
                "data_bytes": self._contents.data_bytes(),
                "memory_bytes": table.arena.log_bytes + table.arena.side_bytes,
            }
        disk_bytes = self._backing.directory.disk_bytes() if self._backing else 0
        if self._backing and self._backing.mirror:
            counts |= self._backing.mirror.stats()
        return counts | {"disk_bytes": disk_bytes, "checkpoints": len(self.checkpoints)}

    def loader(
        self, batch_size: int, *, prefetch: int = 2, device: Any = None, **sample_options: Any
    ) -> Loader:
        """An endless iterator that samples `prefetch` batches ahead; of torch tensors, given a `device`."""
        inspect.signature(self.sample).bind(batch_size, **sample_options)
        sample_options["fields"], _ = checked_request(
            sample_options.get("fields"), sample_options.get("agent")
        )
        sample_options["replace"] = as_flag(sample_options.get("replace", True), "replace")
        loader = Loader(
            self,
            as_count(batch_size, "batch_size"),
            as_count(prefetch, "prefetch", 0),
            device,
            sample_options,
        )
        with self._lock:
            self._loaders.add(loader)
        return loader

    def clear(self) -> None:
        """Evicts every row, and what loaders drew ahead. The fields stay, and ids are not reused."""
        with self._lock:
            super().clear()
            forget_batches_ahead(list(self._loaders))

    def share(self, *, rate_limit: "RateLimit | None" = None) -> "Handle":
        """A picklable handle, whose `connect()` gives this user's other processes the buffer until `close`.

        A `replaydb.distributed.RateLimit` applies to every connection, and to this buffer's own calls.
        """
        from replaydb.distributed._processes.sharing import share

        with self._lock:
            return share(self, rate_limit)

    def reseed(self, seed: int | None) -> None:
        """Replaces the random state, as each of several readers of one checkpoint should."""
        with self._lock:
            super().reseed(seed)
            forget_batches_ahead(list(self._loaders))

    def save(
        self,
        path: PathLike,
        *,
        rows: int | None = None,
        meta: Any = None,
        overwrite: bool = False,
        pin: bool = False,
    ) -> Checkpoint:
        """Adds a self-contained copy to the store at `path` as a checkpoint, writing only what it lacks.

        Args:
            rows: Save a random subset of this many rows, or all if there are fewer.
            meta: By default, this buffer's `meta` if no row has changed since that was saved.
            overwrite: Allow `path` to hold another buffer's store, whose checkpoints then age out.
        """
        target, encoded = remote_url(path) or local_path(path), encode_meta(meta)
        overwrite, pin = as_flag(overwrite, "overwrite"), as_flag(pin, "pin")
        mirror = self._backing and self._backing.mirror
        to_mirror = bool(mirror and mirror.store.remote.is_at(target))
        with self._copying:
            self._take_in_published()
            if rows is not None and to_mirror:
                raise ValueError("a subset cannot be saved to the buffer's own mirror: choose another URL")
            if rows is not None:
                return self._save_subset(target, as_count(rows, "rows", 0), meta, overwrite, pin)
            with self._lock:
                saved = self._backing and self._backing.saved
                if meta is None and saved and saved.version == self._table.version:
                    encoded = saved.meta
                elif meta is None and not saved:
                    encoded = encode_meta(self._unsaved_meta)
                snapshot = (
                    None if to_mirror or (target == self.path and not self.readonly) else self._snapshot()
                )
            if snapshot is None:
                written = self._checkpoint(encoded, pin)
                if to_mirror:
                    self.wait_for_mirror()
                return written
            try:
                if isinstance(target, str):
                    return self._remote_copier.save(target, snapshot, encoded, pin, overwrite)
                return self._copier.save(target, snapshot, encoded, pin, overwrite)
            finally:
                snapshot.logs.clear()
                self._release_journals(snapshot)

    def _save_subset(
        self, target: Path | str, rows: int, meta: Any, overwrite: bool, pin: bool
    ) -> Checkpoint:
        with ExitStack() as stack:
            stack.enter_context(self._lock)
            staging = None
            if self.path is not None:  # The subset too may be larger than memory.
                beside = next(filter(Path.is_dir, target.parents)) if isinstance(target, Path) else None
                staging = stack.enter_context(tempfile.TemporaryDirectory(prefix=".replaydb-", dir=beside))
            subset = stack.enter_context(Buffer(None, staging, sampler=self.sampler, save_on_close=False))
            _transfer.copy_subset(self, subset, rows)
            return subset.save(target, meta=meta, overwrite=overwrite, pin=pin)

    def merge(self, other: "Buffer | PathLike") -> None:
        """Appends a buffer's or a store's rows, under the same partition names, in episodes of their own."""
        if other is self:
            raise ValueError("a buffer cannot be merged into itself")
        with ExitStack() as stack:
            if not isinstance(other, Buffer):
                other = stack.enter_context(open(other, readonly=True))
            for buffer in sorted((self, other), key=id):  # One order, so that two merges cannot deadlock.
                stack.enter_context(buffer._lock)
            self._table.check_writable()
            _transfer.merge(self, other)


def open(
    path: PathLike,
    *,
    checkpoint: int | None = None,
    readonly: bool = False,
    verify: bool = True,
    mirror: PathLike | None = None,
) -> Buffer:
    """Opens an existing store, at its newest intact checkpoint or the one with the given number.

    Args:
        path: A directory, or an fsspec URL. That is downloaded to a temporary directory, and `checkpoint`
            returns once it has been uploaded.
        readonly: Takes no lock and writes nothing, so it works beside a live writer.
        verify: Check every byte now. Without it, only the manifest, the file sizes and the journals are
            checked now, and compressed and variable values as they are read.
        mirror: As for `Buffer`; the store must exist in one of the two places. A reader takes the checkpoint
            from whichever has it, and changes neither.
    """
    number, readonly = _checked_number(checkpoint), as_flag(readonly, "readonly")
    verify = as_flag(verify, "verify")
    if readonly and mirror is not None:
        path, mirror = copy_to_read(local_path(path), mirror, number), None
    buffer = Buffer.__new__(Buffer)
    buffer._start(*open_store(path, number, verify, writable=not readonly, mirror=mirror), readonly, None)
    buffer._url = remote_url(path)
    return buffer


def _checked_number(checkpoint: Any) -> int | None:
    return None if checkpoint is None else as_count(checkpoint, "a checkpoint's number", 0)


def _reopen(path: Path, number: int | None, url: str | None) -> Buffer:
    if url is not None and not path.is_dir():
        return open(url, checkpoint=number, readonly=True)
    return open(path, checkpoint=number, readonly=True, verify=False)
