"""`Buffer` and `open`: the public face of an engine."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

from replaydb._engine import opening, transfer
from replaydb._engine.engine import Engine
from replaydb._engine.options import Stored, checked_options, checked_partition
from replaydb._engine.reader import Reader
from replaydb._engine.saving.pickling import Pickled, unpickled
from replaydb._engine.source import Name
from replaydb._kernels.write.writer import Writer
from replaydb._older_python import state_of
from replaydb._store.remote.urls import PathLike
from replaydb._values import as_real
from replaydb.batch import Batch, register_with_jax
from replaydb.buffer._copy.device_copy import DeviceCopy
from replaydb.buffer._loader import Loader
from replaydb.buffer._saving import Saving
from replaydb.buffer._selecting import LocalReadable
from replaydb.sampling import pipeline, shortcuts
from replaydb.sampling.readable import Chosen, Mix, Readable, Subset, reads_of, without_subset
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.samplers.stored import default_of, sampler_of, with_sampler
from replaydb.sampling.views.view import Agents, Names, Resize, Views
from replaydb.schema import Field

if TYPE_CHECKING:
    from replaydb.distributed import Handle, RateLimit

_ENGINE_PARTS = frozenset({"_draws", "_engine", "_limit", "_lock", "_reader"})  # What `_hold` makes anew.


class Buffer(Writer, LocalReadable, Saving):
    """A replay buffer. With a `path`, the same line both starts a run and resumes it.

    Every call is safe from several threads, and one that raises changes nothing.

    Args:
        capacity: The most rows held, over all streams and partitions. None keeps everything.
        path: The store's directory, which is opened at its newest checkpoint or created. None is memory only.
        fields: What the first row cannot tell, as `{"obs": rdb.Field(...)}`.
        sampler: The default for `sample`, which a store remembers. With `Prioritized` or `Ranked` the buffer
            keeps priorities. Without one, every row is equally likely.
        partition_capacity: A limit for every partition; or limits by name, which also exempt those partitions
            from making room for others.
        seed: For a new buffer. A store's own random state wins over it.
        keep: How many unpinned checkpoints to keep; None keeps all. A new store keeps 3.
        save_on_close: Whether `close` checkpoints unsaved changes. By default it does, unless they
            would not match the meta that the program resumes from.
        verify: Check every byte on opening.
        mirror: An fsspec URL to which checkpoints are uploaded, and from which an empty `path` resumes.
        checkpoint: The number of a checkpoint to go on from, instead of the newest. It must exist.
        roles: Which field means what, as `{"terminated": "dead"}`, where its name does not tell.
        evict: Which row a full buffer loses: the `"oldest"`, as a new buffer does; one at random, so that it
            is a `"reservoir"` of all that were ever added; or that with the `"lowest_priority"`.
        evict_by: `"row"`, as a new buffer does, or `"episode"` to evict whole episodes.
    """

    def __init__(
        self,
        capacity: float | None,
        path: PathLike | None = None,
        *,
        fields: Mapping[str, Field] | None = None,
        sampler: Sampler | None = None,
        partition_capacity: int | Mapping[Any, int] | None = None,
        seed: int | None = None,
        keep: int | Stored | None = Stored.STORED,
        save_on_close: bool | None = None,
        verify: bool = True,
        mirror: PathLike | None = None,
        checkpoint: int | None = None,
        roles: Mapping[str, Any] | None = None,
        evict: Literal["oldest", "reservoir", "lowest_priority"] | Stored = Stored.STORED,
        evict_by: Literal["row", "episode"] | Stored = Stored.STORED,
    ) -> None:
        options = checked_options(
            capacity, fields, None, partition_capacity, keep, roles=roles, evict=evict, evict_by=evict_by
        )
        engine = opening.create(
            with_sampler(options, sampler),
            path,
            seed=seed,
            keep_given=keep is not Stored.STORED,
            save_on_close=save_on_close,
            verify=verify,
            mirror=mirror,
            checkpoint=checkpoint,
        )
        self._hold(engine, sampler)

    def _hold(self, engine: Engine, sampler: Sampler | None) -> None:
        """The native `add` and `extend` write to the engine's table themselves."""
        Writer.__init__(self, engine.table, engine.layouts.infer, engine.checkpoints.make_room, engine.limit)
        register_with_jax()
        self._draws = engine.reader.draws
        self._engine, self._reader, self._lock = engine, engine.reader, engine.lock
        self._default_sampler, self._limit = default_of(engine.contents.options, sampler), engine.limit

    def __repr__(self) -> str:
        engine = self._engine
        parts = [f"{len(self):,} of {self.capacity:,} rows" if self.capacity else f"{len(self):,} rows"]
        if len(engine.table.partitions) > 1:
            parts.append(f"{len(engine.table.partitions):,} partitions")
        described = [
            f"{name}: {field.dtype}{list(field.shape or ()) or ''}" for name, field in self.fields.items()
        ]
        parts += [
            *described[:12],
            *["..."] * (len(described) > 12),
            *engine.layouts.described_roles(),
            *["prioritized"] * engine.table.prioritized,
            *[f"evict={self.evict}"] * (self.evict != "oldest"),
            *[f"evict_by={self.evict_by}"] * (self.evict_by != "row"),
        ]
        parts.append(f"at {engine.checkpoints.location}" if self.path else "in memory")
        parts += ["read-only"] * self.readonly + ["closed"] * self.closed
        return f"<Buffer: {', '.join(parts)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        checkpoints = self._engine.checkpoints
        if self.path is None:
            rows = type(self), checkpoints.pickled(), checkpoints.imported_meta
            return _unpickle, rows, _without_engine(state_of(self))
        if not self.readonly:
            raise TypeError(
                "a writable Buffer with a path cannot be pickled or copied. Use buf.share() for other "
                "processes, and buf.checkpoint() or buf.save(path) to keep it"
            )
        return _reopen, (self.path, checkpoints.latest and checkpoints.latest.number, checkpoints.url)

    # What it is.

    @property
    def capacity(self) -> int | None:
        """The most rows held, over all partitions and streams. None keeps everything."""
        return self._engine.contents.options.capacity

    @property
    def partition_capacity(self) -> int | dict[Name, int] | None:
        return self._engine.partition_capacity

    @property
    def sampler(self) -> Any:
        """The default `Sampler`, or None for uniform."""
        return (
            sampler_of(self._reader.stored_sampler)
            if self._default_sampler is None
            else self._default_sampler
        )

    @property
    def fields(self) -> dict[str, Field]:
        """Every field by flat name (`"obs/camera"`), with its shape and dtype. Empty before the first row."""
        return self._engine.fields

    @property
    def roles(self) -> dict[str, Any]:
        """Which field has each role, whether it was declared or recognised by its name."""
        return self._engine.layouts.roles

    @property
    def evict(self) -> str:
        return self._engine.contents.options.evict or "oldest"

    @property
    def evict_by(self) -> str:
        return self._engine.contents.options.evict_by or "row"

    @property
    def partitions(self) -> dict[Name, int]:
        """How many rows each partition holds, in order of first use. Empty ones are left out."""
        return self._engine.partitions

    @property
    def path(self) -> Path | None:
        return self._engine.checkpoints.path

    @property
    def readonly(self) -> bool:
        return self._engine.table.write_refusal is not None

    @property
    def closed(self) -> bool:
        return self._lock.refusal is not None

    def stats(self) -> dict[str, Any]:
        """Counts and sizes. `added`, `evicted`, `episodes` and `cuts` run from the buffer's first row."""
        return self._engine.stats()

    # Changing rows.

    def end_episode(
        self,
        stream: Name = 0,
        partition: Name = 0,
        *,
        gap: bool = False,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Cuts the stream's episode without marking it terminated.

        `gap=True` also says that steps are missing, so that not even `Window(cross_episodes=True)` joins the
        stream's next row to its last. `attrs` go to the episode of that last row, even if its flags ended it.
        """
        self._engine.end_episode(stream, partition, gap=gap, attrs=attrs)

    def annotate(self, episode: Chosen, /, **attrs: Any) -> None:
        """Stores values once for an episode, given as an `Episode` or by any of its ids. Other attrs stay."""
        self._engine.annotate(without_subset(episode, self), attrs)

    def update(self, ids: ArrayLike, **fields: Any) -> int:
        """Rewrites mutable fields. Skips evicted ids and padding, and returns how many it changed.

        `ids` may have any shape, such as that of `batch.step_ids`; each value has that shape before its own,
        or is one value for all.
        """
        return self._engine.update(ids, fields)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Skips evicted ids, and returns how many it changed. For a repeated id the last value wins."""
        return self._engine.update_priorities(ids, priorities)

    def add_field(self, name: str, default: ArrayLike) -> None:
        """Adds a mutable field with the default's shape and dtype. Rows hold the default until it is updated.

        Later rows may leave it out. Asking again for the same field does nothing.
        """
        self._engine.add_field(name, default)

    def make_mutable(self, name: str) -> None:
        """Lets `update` change a field, or every field in a dict."""
        self._engine.make_mutable(name)

    def remove(self, rows: Chosen, /) -> int:
        """Removes episodes, a subset or ids, and returns how many rows went. Skips those gone."""
        return self._engine.remove(without_subset(rows, self))

    def clear(self, partition: Name | None = None) -> int:
        """Removes every row, or a partition's, and returns how many. Fields stay, and ids are not reused."""
        return self._engine.clear(partition)

    def resize(
        self, capacity: float | None, *, partition_capacity: int | Mapping[Name, int] | None = None
    ) -> None:
        """Changes the capacity, and the partitions' if given, evicting as a full buffer would."""
        self._engine.resize(capacity, partition_capacity)

    def merge(self, other: "Buffer | Subset | PathLike", *, partition: Name | None = None) -> None:
        """Appends a buffer's, subset's or store's rows as episodes apart, to one partition or to theirs."""
        partition = checked_partition(partition)
        subset = other if isinstance(other, Subset) else None
        other = other.buffer if isinstance(other, Subset) else other
        if subset is not None and not isinstance(other, Buffer):
            raise TypeError("that subset's rows are in another process: use rdb.export_to(subset, ...)")
        if other is self:
            raise ValueError("a buffer cannot be merged into itself")
        with ExitStack() as stack:
            if not isinstance(other, Buffer):
                other = stack.enter_context(open(other, readonly=True))
            for buffer in sorted((self, other), key=id):  # One order, so that two merges cannot deadlock.
                stack.enter_context(buffer._lock)
            self._engine.table.check_writable()
            transfer.merge(self._engine, other._engine, partition, None if subset is None else subset.ids())

    # Reading. `Readable` has the rest.

    def _source(self) -> Reader:
        return self._reader

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        partition: Name | None = None,
        mix: Mix = None,
        view: Views = None,
        agent: Agents = None,
        fields: Names = None,
        beta: float | None = None,
        sampler: Sampler | None = None,
        resize: Resize = None,
    ) -> Batch:
        with self._lock:
            key: object = None
            limiter = self._limit.limiter
            if (
                limiter is None
                and resize is None
                and type(batch_size) is int
                and 0 < batch_size < 1 << 30
                and type(replace) is bool
            ):
                if partition is mix is view is agent is fields is sampler is None:  # type: ignore[comparison-overlap]
                    key = replace
                else:
                    key = shortcuts.key_of(replace, partition, mix, view, agent, fields, sampler)
                if (draw := self._draws.get(key)) is not None:
                    return draw.batch(batch_size, replace, None if beta is None else as_real(beta, "beta"))
            request = Request(batch_size, replace, partition, mix, view, agent, fields, beta, sampler, resize)
            if key is not None and (draw := shortcuts.draw_for(self._reader, request, self._default_sampler)):
                shortcuts.keep(self._draws, key, draw)
            if limiter is None:
                return pipeline.sample(self._reader, request, self._default_sampler)
        with limiter.sampling(request.size), self._lock:
            return pipeline.sample(self._reader, request, self._default_sampler)

    sample.__doc__ = Readable.sample.__doc__

    def ids(self, partition: Name | None = None) -> NDArray[np.int64]:
        """The live ids, oldest first within each partition."""
        return self._engine.ids(partition)

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """The rows' priorities, as they were given."""
        return self._engine.priorities(ids)

    def loader(
        self, batch_size: int, *, prefetch: int = 2, device: Any = None, start: int = 0, **sample_options: Any
    ) -> Loader:
        """An endless iterator that samples `prefetch` batches ahead; of torch tensors, given a `device`.

        An option may be a function of the batch's number, as in `beta=lambda n: min(1, 0.4 + n / 1e5)`. The
        numbers count from `start`.
        """
        return Loader(self._engine, self.sample, batch_size, prefetch, device, start, sample_options)

    def to_device(self, device: Any, *, fields: Names = None, resize: Resize = None) -> DeviceCopy:
        """A copy of the rows on a torch or JAX device, which gives this buffer's batches from there.

        It follows the buffer: each read first uploads the rows that are new or changed.

        Args:
            device: A torch device or its name, or one of `jax.devices()`.
            fields: Keep only these there. A batch's other fields are read on the host, and sent.
            resize: Keep these pictures scaled. It is the default `resize` of the copy's reads.
        """
        draw = partial(pipeline.sample, self._reader, default=self._default_sampler)
        return DeviceCopy(self._engine, self, reads_of(self, draw), device, fields, resize)

    def reseed(self, seed: int | None) -> None:
        """Replaces the random state, as each of several readers of one checkpoint should."""
        self._engine.reseed(seed)

    def share(self, *, rate_limit: "RateLimit | None" = None) -> "Handle":
        """A picklable handle, whose `connect()` gives this user's other processes the buffer until `close`.

        A `replaydb.distributed.RateLimit` applies to every connection, and to this buffer's own calls.
        """
        from replaydb.distributed._processes.sharing import share
        from replaydb.distributed._processes.subclass import CALLS, Subclass

        replaced = {
            name: getattr(self, name)
            for name in CALLS
            if name in vars(self) or getattr(type(self), name) is not getattr(Buffer, name)
        }
        with self._lock:
            subclass = Subclass(type(self).__name__, replaced)
            return share(self._engine, self._default_sampler, subclass, rate_limit)

    def __enter__(self) -> Self:
        with self._lock:
            return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        finally:
            self.close(save=False)


def engine_of(buffer: Buffer) -> Engine:
    """For replaydb's other packages."""
    return buffer._engine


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
    engine = opening.reopen(path, checkpoint=checkpoint, readonly=readonly, verify=verify, mirror=mirror)
    buffer = Buffer.__new__(Buffer)
    buffer._hold(engine, None)
    return buffer


def _without_engine(state: Any) -> Any:
    """What `__getstate__` gave. With slots, that is a pair of dicts."""
    if type(state) is tuple:
        return tuple(map(_without_engine, state))
    if type(state) is dict:
        return {name: value for name, value in state.items() if name not in _ENGINE_PARTS}
    return state


def _unpickle(kind: type[Buffer], data: Pickled, imported_meta: Any) -> Buffer:
    """Pickles name this function."""
    buffer = Buffer.__new__(kind)
    buffer._hold(Engine(unpickled(data)), None)
    buffer._engine.checkpoints.imported_meta = imported_meta
    return buffer


def _reopen(path: Path, number: int | None, url: str | None) -> Buffer:
    if url is not None and not path.is_dir():
        return open(url, checkpoint=number, readonly=True)
    return open(path, checkpoint=number, readonly=True, verify=False)
