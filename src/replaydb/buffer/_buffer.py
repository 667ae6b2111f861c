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

    It holds rows. A row is usually one step of an environment, and the first row sets the fields. `len(buf)`
    is the number of rows held, and leaving a `with` block calls `Buffer.close`. Every call is safe from
    several threads, and one that raises changes nothing.

    **Reopening.** If you leave out `fields`, `sampler`, `partition_capacity`, `keep`, `roles`, `evict` or
    `evict_by`, it comes from the store. `save_on_close`, `verify` and `mirror` are not stored. You may add or
    change the sampler, and rows that had no priority then get 1. A sampler of your own is not stored, so give
    it again: until you do, `sample` raises an error that names it.

    **When it is full**, by default the partition that was largest before the write loses its oldest row. On a
    tie that is the partition being written, or else the one first used.
    docs/curation.md#choose-what-a-full-buffer-loses has the other orders.

    **Copies.** A buffer without a `path` can be pickled and deep-copied. The copy has the same rows, ids and
    random state, but tracks nothing. A writable buffer with a `path` cannot be copied: use `Buffer.save` or
    `Buffer.share`.

    Args:
        capacity: The most rows held, exactly, over all streams and partitions. None keeps everything. Memory
            follows the rows that are held, and not this number.
        path: The store's directory. It is opened at its newest checkpoint, or created. It is never wiped.
            None keeps the buffer in memory only.
        fields: A `Field` by name, for what the first row cannot tell. One on a dict covers everything in the
            dict, and `next_x` takes that of `x`.
        sampler: The default `Sampler`; None draws evenly. The buffer keeps priorities if this is
            `Prioritized` or `Ranked`, or a `Mixture` with one of them.
        partition_capacity: One limit for every partition. Or limits by name, which together must fit the
            capacity: those partitions lose rows only at their own limit, and never to make room for others.
        seed: For a new buffer. A store's own random state wins over it.
        keep: How many unpinned checkpoints to keep; None keeps all. A new store keeps 3.
        save_on_close: True or False overrides the rule of `Buffer.close` for unsaved changes.
        verify: Check every byte on opening. See docs/guarantees.md#damage.
        mirror: An fsspec URL to upload checkpoints to, and to resume from if `path` lacks them. See
            docs/remote.md.
        checkpoint: The number of a checkpoint to go on from, instead of the newest. It must exist, in `path`
            or in the mirror. Newer ones stay until `keep` removes them.
        roles: Which field means what, such as `{"terminated": "dead"}`, where its name does not tell. See
            docs/roles.md.
        evict: Which row a full buffer loses. `"oldest"` is a new buffer's default. `"reservoir"` takes one at
            random, so that every row ever added is equally likely to be held. `"lowest_priority"` takes the
            row with the lowest priority.
        evict_by: `"row"`, a new buffer's default; or `"episode"`, to evict whole episodes.

    Raises:
        CapacityError: The capacity would drop some of the store's rows. Use `Buffer.resize` for that.
        StoreError: `path` is a file, a folder that holds something else, or a store in a newer format.
        LockedError: Another writer has the store open.
        CorruptionError: No checkpoint of the store is intact.
        SchemaError: `fields` or `roles` do not fit the store's rows.

    Examples:
        >>> with rdb.Buffer(1000, "runs/replay") as buf:
        ...     row_id = buf.add(obs=np.zeros(4), action=1, reward=0.5)
        >>> with rdb.Buffer(1000, "runs/replay") as buf:  # The same line resumes it.
        ...     buf.sample(32)["obs"].shape
        (32, 4)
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
        """The limit of every partition, or the limits by name. None if there are none."""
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
        """Which row a full buffer loses: `"oldest"`, `"reservoir"` or `"lowest_priority"`."""
        return self._engine.contents.options.evict or "oldest"

    @property
    def evict_by(self) -> str:
        """Whether a full buffer loses a `"row"` or an `"episode"` at a time."""
        return self._engine.contents.options.evict_by or "row"

    @property
    def partitions(self) -> dict[Name, int]:
        """How many rows each partition holds, in order of first use. Empty ones are left out."""
        return self._engine.partitions

    @property
    def path(self) -> Path | None:
        """The store's directory, or None for a buffer in memory."""
        return self._engine.checkpoints.path

    @property
    def readonly(self) -> bool:
        """Whether it refuses changes, as after `open(path, readonly=True)`."""
        return self._engine.table.write_refusal is not None

    @property
    def closed(self) -> bool:
        """Whether it has been closed."""
        return self._lock.refusal is not None

    def stats(self) -> dict[str, Any]:
        """Counts and sizes, as a dict.

        - `rows`, `capacity`, `partitions`, `streams` and `checkpoints` say what it has now.
        - `added`, `evicted`, `episodes` and `cuts` count from the buffer's first row. `evicted` includes
          removed rows.
        - `data_bytes` is the size of the live rows as stored. `memory_bytes` and `disk_bytes` are what the
          buffer takes in each place.
        - With a mirror there are also `mirror_checkpoint`, `mirror_uploaded_bytes` and `mirror_error`. See
          docs/remote.md#when-the-mirror-is-down.

        Examples:
            >>> buf = rdb.Buffer(3)
            >>> ids = buf.extend(reward=np.zeros(5))
            >>> [buf.stats()[name] for name in ("rows", "added", "evicted")]
            [3, 5, 2]
        """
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
        """Ends a stream's episode without marking it terminated. The stream's next row begins a new one.

        Rows with a true `terminated`, `truncated` or `done` need no such call. `Episode` has all the ways in
        which an episode ends.

        Args:
            stream: The stream whose episode ends.
            partition: The partition that the stream is in.
            gap: Also says that steps are missing here. No view then joins the next row to the last one, not
                even `Window(cross_episodes=True)`.
            attrs: Values to store, as `Buffer.annotate` does, for the episode of the stream's last row. That
                works even if the row's flags have already ended it.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(action=[0, 1, 2])
            >>> buf.end_episode(attrs={"task": "stack"})
            >>> [(len(episode), episode.attrs) for episode in buf.episodes()]
            [(3, {'task': 'stack'})]
        """
        self._engine.end_episode(stream, partition, gap=gap, attrs=attrs)

    def annotate(self, episode: Chosen, /, **attrs: Any) -> None:
        """Stores values once for an episode, such as its task or whether it succeeded.

        They come back in `Episode.attrs`, `Batch.attrs` and `Buffer.episode_table`.

        Args:
            episode: An `Episode`; or a `Subset` or some ids, which stand for their episodes.
            **attrs: Anything that an object `Field` can hold. Attrs of other names stay.

        Raises:
            KeyError: None of those rows is in the buffer any more.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(action=[0, 1, 2])
            >>> buf.annotate(ids[0], success=True)
            >>> buf.sample(2).attrs["success"].tolist()
            [True, True]
        """
        self._engine.annotate(without_subset(episode, self), attrs)

    def update(self, ids: ArrayLike, **fields: Any) -> int:
        """Rewrites mutable fields of rows that are already stored. It skips evicted ids and padding.

        Args:
            ids: Of any shape, such as `batch.ids` or `batch.step_ids`.
            **fields: The new values, each as `[*ids.shape, ...]`, or as one value for all the rows.

        Returns:
            How many of the ids were live, repeats included.

        Raises:
            SchemaError: A field is unknown or not mutable, or a value does not fit it.

        Examples:
            >>> buf = rdb.Buffer(100, fields={"value": rdb.Field(mutable=True)})
            >>> ids = buf.extend(value=[0.0, 0.0, 0.0])
            >>> buf.update(ids[:2], value=[0.5, 1.5])
            2
            >>> buf.get(ids)["value"].tolist()
            [0.5, 1.5, 0.0]
        """
        return self._engine.update(ids, fields)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Gives rows new priorities. It skips evicted ids and padding.

        Args:
            ids: Of any shape. For a repeated id, the last priority wins.
            priorities: A finite number of at least 0 for each id, such as the size of its TD error. Give it
                as it is: the sampler applies `alpha` and `eps`.

        Returns:
            How many of the ids were live, repeats included.

        Raises:
            ValueError: The buffer keeps no priorities, or one is negative, NaN or infinite.

        Examples:
            >>> buf = rdb.Buffer(2, sampler=rdb.Prioritized())
            >>> ids = buf.extend(reward=[0.0, 1.0, 2.0])  # The third row evicts the first.
            >>> buf.update_priorities(ids, [5.0, 6.0, 7.0])
            2
            >>> buf.priorities(buf.ids()).tolist()
            [6.0, 7.0]
        """
        return self._engine.update_priorities(ids, priorities)

    def add_field(self, name: str, default: ArrayLike) -> None:
        """Adds a mutable field to every row. Asking again for the same field does nothing.

        Args:
            name: The new field's flat name.
            default: It gives the field its shape and dtype. Every row holds it until it is updated, and later
                rows may leave the field out.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(reward=[1.0, 2.0])
            >>> buf.add_field("value", np.float32(0))
            >>> buf.get(ids)["value"].tolist()
            [0.0, 0.0]
        """
        self._engine.add_field(name, default)

    def make_mutable(self, name: str) -> None:
        """Lets `Buffer.update` change the field `name`, or every field in the dict of that name."""
        self._engine.make_mutable(name)

    def remove(self, rows: Chosen, /) -> int:
        """Removes rows for good. Other rows keep their ids, and no view crosses the hole.

        Args:
            rows: An `Episode`, a `Subset`, a list of those, or ids. Padding and rows that have already gone
                are skipped.

        Returns:
            How many rows went.

        Raises:
            KeyError: No row has ever had one of the ids.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(done=[False, True, False, False, True])
            >>> buf.remove(buf.episodes()[0]), len(buf)
            (2, 3)
        """
        return self._engine.remove(without_subset(rows, self))

    def clear(self, partition: Name | None = None) -> int:
        """Removes every row, or those of one `partition`, and returns how many went.

        The fields stay, and later rows get new ids.
        """
        return self._engine.clear(partition)

    def resize(
        self, capacity: float | None, *, partition_capacity: int | Mapping[Name, int] | None = None
    ) -> None:
        """Changes the capacity. Rows that no longer fit are evicted, as from a full buffer.

        Args:
            capacity: The most rows held from now on. None keeps everything.
            partition_capacity: New limits for partitions, as `Buffer` takes them. None leaves them as they
                are.
        """
        self._engine.resize(capacity, partition_capacity)

    def merge(self, other: "Buffer | Subset | PathLike", *, partition: Name | None = None) -> None:
        """Appends the rows of another buffer, with their episodes and attrs, in streams of their own.

        Args:
            other: A `Buffer`, a `Subset` of one, or a store's path or URL.
            partition: Puts all the rows in this partition. By default they keep their partitions' names.

        Examples:
            >>> demos, buf = rdb.Buffer(100), rdb.Buffer(100)
            >>> ids = demos.extend(reward=[1.0, 2.0])
            >>> buf.merge(demos, partition="demo")
            >>> buf.partitions
            {'demo': 2}
        """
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
        """The ids of all live rows, or of one `partition`. Within each partition, the oldest comes first."""
        return self._engine.ids(partition)

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """The priorities of the rows with these `ids`, as they were given: without `alpha` and `eps`."""
        return self._engine.priorities(ids)

    def loader(
        self, batch_size: int, *, prefetch: int = 2, device: Any = None, start: int = 0, **sample_options: Any
    ) -> Loader:
        """Makes a `Loader`: an endless iterator that draws the next batches in a thread while you train.

        Args:
            batch_size: The rows in each batch.
            prefetch: How many batches to draw ahead. A batch does not see rows that were added in that many
                steps before it.
            device: A torch device. The batches are then tensors there.
            start: The number of the first batch, for options that are functions. On resuming, pass the number
                of batches already used.
            **sample_options: Those of `Buffer.sample`. Each may also be a function of the batch's number.

        Examples:
            >>> buf = rdb.Buffer(100, sampler=rdb.Prioritized())
            >>> ids = buf.extend(obs=np.zeros((10, 4)))
            >>> with buf.loader(32, beta=lambda n: min(1, 0.4 + n / 1e5)) as batches:
            ...     next(batches)["obs"].shape
            (32, 4)
        """
        return Loader(self._engine, self.sample, batch_size, prefetch, device, start, sample_options)

    def to_device(self, device: Any, *, fields: Names = None, resize: Resize = None) -> DeviceCopy:
        """Makes a `DeviceCopy`: the rows on a torch or JAX device, which gives this buffer's batches there.

        The copy follows the buffer. Each read first uploads the rows that are new or changed.

        Args:
            device: A torch device or its name, or one of `jax.devices()`.
            fields: Keep only these there. A batch's other fields are read on the host, and sent.
            resize: Keep these pictures scaled. It is the default `resize` of the copy's reads.

        Raises:
            CapacityError: The copy does not fit the device. The message says what it needs.
        """
        draw = partial(pipeline.sample, self._reader, default=self._default_sampler)
        return DeviceCopy(self._engine, self, reads_of(self, draw), device, fields, resize)

    def reseed(self, seed: int | None) -> None:
        """Replaces the random state by that of `seed`. None takes a fresh one from the operating system.

        Readers of one checkpoint all begin with its random state, so call this in each worker process.
        """
        self._engine.reseed(seed)

    def share(self, *, rate_limit: "RateLimit | None" = None) -> "Handle":
        """Lets this user's other processes use the buffer, until it is closed. See docs/scaling.md.

        Args:
            rate_limit: A `RateLimit`. It applies to every connection, and to this buffer's own calls. The
                first `share` fixes it.

        Returns:
            A `Handle`. Pass it to the other processes, and call its `connect()` in each.

        Raises:
            StateError: On Windows, which lacks it. See docs/platforms.md#several-processes.

        Examples:
            >>> with rdb.Buffer(100) as buf:
            ...     with buf.share().connect() as actor:  # Usually in another process.
            ...         actor.add(reward=1.0)
            ...     len(buf)
            1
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
    """Opens a store that exists, with the capacity and settings that it was saved with.

    Args:
        path: A directory, or an fsspec URL. A URL is downloaded to a temporary directory, and
            `Buffer.checkpoint` then returns once it has been uploaded.
        checkpoint: The number of the checkpoint to open. By default, the newest that is intact.
        readonly: Takes no lock and writes nothing, so it works beside a live writer. The buffer stays at its
            checkpoint whatever that writer does. It can be pickled for worker processes: call `Buffer.reseed`
            in each.
        verify: Check every byte now. Without it, only the manifest, the file sizes and the journals are
            checked now, and compressed and variable values as they are read.
        mirror: As for `Buffer`. The store may exist only there. A read-only buffer reads whichever copy has
            the newest checkpoint, or the one asked for, and changes neither.

    Raises:
        FileNotFoundError: There is no store at `path`, or it lacks that checkpoint.
        LockedError: Another writer has it open, and `readonly` is false.
        CorruptionError: No checkpoint is intact.

    Examples:
        >>> with rdb.Buffer(1000, "runs/replay") as buf:
        ...     row_id = buf.add(reward=1.0)
        >>> with rdb.open("runs/replay", readonly=True) as buf:
        ...     len(buf), buf.capacity
        (1, 1000)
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
