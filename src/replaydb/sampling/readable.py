"""The reading calls that every kind of buffer has, and `Subset`, which they both make and serve."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._engine.episodes import Episode, ids_of
from replaydb._engine.options import checked_partition
from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.reader import Reader
from replaydb._engine.source import Ids, Name, Source
from replaydb._kernels.lock import Lock
from replaydb._store.local.checkpoint import Checkpoint
from replaydb._store.remote.urls import PathLike
from replaydb._values import as_count, as_flag, as_ids, as_real
from replaydb.batch import Batch
from replaydb.errors import NotEnoughRows, SchemaError
from replaydb.sampling import pipeline, scanning
from replaydb.sampling.episode_table import rows_of_episodes, split_rows, table_of
from replaydb.sampling.field_stats import has_stats, stats_of
from replaydb.sampling.listing import IDS_ALONE, Listing, listing_of
from replaydb.sampling.members import Members
from replaydb.sampling.real_values import RealValues
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.subset_source import SubsetSource
from replaydb.sampling.views import building
from replaydb.sampling.views.combining import Shape
from replaydb.sampling.views.view import Agents, Names, Resize, Views
from replaydb.schema import Field

__all__ = ["Subset"]

Mix = Literal["equal"] | Mapping[Any, float] | None
Chosen: TypeAlias = "Episode | Subset | Iterable[Episode | Subset] | ArrayLike"


class Reads(NamedTuple):
    """The reading calls, for arguments that have been checked. `draw` heeds no rate limit."""

    draw: Callable[[Request], Batch]
    get: Callable[[Shape, ArrayLike], Batch]
    batches: Callable[[Shape, Ids, int], Iterator[Batch]]


class Readable:
    """A subclass says where its rows are."""

    _default_sampler: Sampler | None  # As `pipeline.sample` takes it.

    def _source(self) -> AbstractContextManager[Source]:
        """For one call."""
        raise NotImplementedError

    def _sample(self, request: Request) -> Batch:
        raise NotImplementedError

    def ids(self, partition: Name | None = None) -> NDArray[np.int64]:
        raise NotImplementedError

    # What a subset asks of its buffer.

    def _drawn_for_subset(self, size: int, draw: Callable[[], Batch]) -> Batch:
        """So that it counts as the buffer's own sample would, such as under a rate limit."""
        return draw()

    def _loader_for_subset(self, sample: Callable[..., Batch], *arguments: Any) -> Any:
        raise TypeError(f"a subset of a {type(self).__name__} has no loader: call its sample()")

    def _copy_for_subset(self, subset: "Subset", reads: Reads, *arguments: Any) -> Any:
        raise TypeError(
            f"a {type(self).__name__} has no device copy, and so its subsets have none: the rows are in "
            "another process. Use sample(...).torch(device)"
        )

    def _save_subset(self, ids: Callable[[], Ids], path: PathLike, *arguments: Any) -> Checkpoint:
        raise TypeError(
            f"a {type(self).__name__} cannot save a copy, and so its subsets cannot: the rows are in another "
            "process. Use rdb.export_to(subset, ...)"
        )

    # Reading.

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
        """Draws a `Batch` of exactly `batch_size` rows.

        Args:
            batch_size: How many rows to draw.
            replace: Whether a row may be drawn twice.
            partition: Draw from this partition only.
            mix: `"equal"`, or shares by partition such as `{"demo": 1, "online": 3}`. Each partition gets its
                exact share, any remainder is drawn without bias, and the batch is shuffled. `"equal"` passes
                over partitions with nothing to draw; naming such a partition is an error.
            view: A `View` to read around each row, such as `NStep` or `Window`; or a list of views.
            agent: Read one agent's part. An int is an index on the first axis of each array that is not
                `Field(shared=True)`. A string is a key of each dict field, and so is an int where the keys
                are ints. A list of agents keeps the axis or the dicts. Only rows that have the agent, or any
                of a list, are drawn.
            fields: Read only these, by top-level or flat name.
            beta: The exponent of `Batch.weights` for this call, in place of the sampler's.
            sampler: A `Sampler` for this call, in place of the buffer's own.
            resize: A height and width for pictures, by field or dict, such as `{"obs/wrist": (224, 224)}`.
                See docs/robots.md#scale-while-reading.

        Returns:
            Each field as `[batch_size, ...]`. A view of several steps adds an axis of steps after the first.

        Raises:
            NotEnoughRows: The buffer or partition is empty or unknown, or has too few valid starts.
            SchemaError: The view, agent or fields do not fit the buffer's fields.

        Examples:
            >>> buf = rdb.Buffer(1000, seed=0)
            >>> ids = buf.extend(obs=np.zeros((10, 4)), partition="demo")
            >>> ids = buf.extend(obs=np.ones((90, 4)), partition="online")
            >>> batch = buf.sample(32, mix="equal")
            >>> batch["obs"].shape, int((batch.partitions == "demo").sum())
            ((32, 4), 16)
        """
        return self._sample(
            Request(batch_size, replace, partition, mix, view, agent, fields, beta, sampler, resize)
        )

    def get(
        self,
        ids: ArrayLike,
        *,
        fields: Names = None,
        view: Views = None,
        agent: Agents = None,
        resize: Resize = None,
    ) -> Batch:
        """Reads the rows that you choose, or a view at them, as a `Batch`.

        `fields`, `view`, `agent` and `resize` are as in `Buffer.sample`. But the `stride` of a `Window` is
        ignored, and `Episodes` reads from each id to the end of its episode.

        Args:
            ids: Of any shape. Each field comes as `[*ids.shape, ...]`.

        Raises:
            KeyError: An id has been evicted, or is -1.
            ValueError: A row lacks a step that the view needs and may not pad.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(obs=[10, 11, 12, 13])
            >>> buf.get(ids[:2], view=rdb.Window(3))["obs"].tolist()
            [[10, 11, 12], [11, 12, 13]]
        """
        return self._get_shaped(Shape(view, fields, agent, resize), ids)

    def _get_shaped(self, shape: Shape, ids: ArrayLike) -> Batch:
        with self._source() as source:
            return pipeline.get(source, shape, as_ids(ids, source.id_ends))

    def steps(self, ids: ArrayLike, offsets: ArrayLike) -> NDArray[np.int64]:
        """Finds the neighbours of rows in their episodes.

        Args:
            ids: Of any shape.
            offsets: How many steps to go on from each row, or back if negative. A list of k applies to every
                row, and the shape `[*ids.shape, k]` gives each row its own.

        Returns:
            Ids, as `[*ids.shape, k]`. They are -1 where the buffer has no such step, and for an id of -1.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(obs=np.zeros(4), stream=["a", "b", "a", "b"])
            >>> buf.steps([0], [-1, 0, 1]).tolist()
            [[-1, 0, 2]]
        """
        with self._source() as source:
            return building.steps(source, ids, offsets)

    def step_numbers(self, ids: ArrayLike) -> NDArray[np.int64]:
        """For each of the `ids`, its row's number in its episode, from 0. An id of -1 gives -1.

        The count begins at the episode's true start, even once that has been evicted.
        """
        with self._source() as source:
            return building.places(source, ids)[0]

    def steps_left(self, ids: ArrayLike) -> NDArray[np.int64]:
        """For each of the `ids`, how many rows of its episode are held after it. An id of -1 gives -1."""
        with self._source() as source:
            return building.places(source, ids)[1]

    def count(
        self, view: Views = None, *, partition: Name | None = None, queued: bool = False, agent: Agents = None
    ) -> int:
        """How many rows could be drawn now: the number of valid starts.

        Args:
            view: Count the rows at which this `View` can start. Without one, every row counts.
            partition: Count in this partition only. An unknown one has 0.
            queued: Count only those that `Queue` has yet to give.
            agent: Count only the rows that have this agent, or any of a list.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(obs=np.zeros(10))
            >>> buf.count(), buf.count(rdb.Window(4))
            (10, 7)
        """
        shape, partition = Shape(view, None, agent), checked_partition(partition)
        with self._source() as source:
            return pipeline.count(source, shape, partition, as_flag(queued, "queued"))

    def epoch(
        self,
        batch_size: int,
        *,
        fields: Names = None,
        view: Views = None,
        partition: Name | None = None,
        agent: Agents = None,
        resize: Resize = None,
    ) -> Iterator[Batch]:
        """Iterates over every valid start once, shuffled, in batches of `batch_size`.

        The last batch may be short. Rows that stop being valid meanwhile, as by eviction, are left out.
        `fields`, `view`, `partition`, `agent` and `resize` are as in `Buffer.sample`.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(obs=np.zeros(10))
            >>> [len(batch.ids) for batch in buf.epoch(4)]
            [4, 4, 2]
        """
        size, shape = as_count(batch_size, "batch_size"), Shape(view, fields, agent, resize)
        with self._source() as source:
            ids = pipeline.shuffled_starts(source, shape, checked_partition(partition))
        return self._batches(shape, ids, size)

    def _batches(self, shape: Shape, ids: NDArray[np.int64], size: int) -> Iterator[Batch]:
        for start in range(0, len(ids), size):
            with self._source() as source:
                batch = pipeline.get_valid(source, shape, ids[start : start + size])
            if batch is not None:
                yield batch

    # Episodes as data.

    def episodes(self, partition: Name | None = None) -> list[Episode]:
        """Lists each `Episode` that has live rows, in the whole buffer or in one `partition`.

        They come by partition, and then in the order of their first rows.
        """
        with self._source() as source:
            return source.episodes(checked_partition(partition)).listed()

    def episode_table(self, partition: Name | None = None) -> dict[str, NDArray[Any]]:
        """A table of the episodes, in the whole buffer or in one `partition`.

        It is a dict of 1-D columns, as `pandas.DataFrame` takes it, in the order of `Buffer.episodes`:

        - `first_id` is the first live row, and `length` is how many live rows there are.
        - `partition`, `stream`, `terminated` and `complete` are as on `Episode`.
        - `return` is the undiscounted sum of the reward over the live rows and all agents, or NaN without a
          reward. The placeholders of finished agents do not count. With several agents, each also gets a
          column `return/<agent>`.
        - Each attr has a column. Numbers make an ordinary array, with NaN for a missing float. Anything else,
          arrays too, makes an array of objects, with None for a missing one. An attr that is named like a
          column above becomes `attrs/<name>`.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(reward=[1.0, 2.0, 5.0], terminated=[False, True, True])
            >>> table = buf.episode_table()
            >>> table["length"].tolist(), table["return"].tolist()
            ([2, 1], [3.0, 5.0])
        """
        with self._source() as source:
            return scanning.steadily(source, partial(table_of, source, checked_partition(partition)))

    def where(self, fn: Callable[[Batch], ArrayLike], fields: Names = None) -> NDArray[np.int64]:
        """The ids of the rows that pass a test, in the order of `Buffer.ids`.

        Args:
            fn: It is called with a `Batch` of a few megabytes at a time, and returns a bool for each row.
            fields: The fields that `fn` looks at. Naming them spares reading the others.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(reward=[0.0, 1.0, 0.0, 2.0])
            >>> buf.where(lambda batch: batch["reward"] > 0).tolist()
            [1, 3]
        """
        if not callable(fn):
            raise TypeError(f'where takes a function, such as lambda batch: batch["reward"] > 0, not {fn!r}')
        plan = Shape(None, fields, None).plan
        batches = self._scan(self.ids(), plan, self._fields_in(plan).values())
        found = [batch.ids[scanning.checked_answers(fn(batch), len(batch.ids))] for batch in batches]
        return np.concatenate([np.empty(0, np.int64), *found])

    def field_stats(self, fields: Names = None) -> dict[str, dict[str, NDArray[np.float64]]]:
        """Statistics for normalising the `fields`, by default all of them. They take bounded memory.

        There is a value for each element of a field, pooled over any axis whose length varies. An image has a
        value for each channel instead, on the scale of its dtype, such as 0 to 255. These count as images:

        - a uint8 field with three axes or more, or with two that are both at least 16 long;
        - any field with up to 4 channels and sides of at least 16.

        Object fields are left out. So are the zeros of a missing agent, and the placeholders of a finished
        one. The quantiles equal NumPy's for a field of up to 100 million values, and for every uint8 image.
        Beyond that, they come from a random share of that size.

        Returns:
            By flat name, a dict of float64 arrays `mean`, `std`, `min`, `max`, `q01` and `q99`.

        Raises:
            NotEnoughRows: There are no rows.
            SchemaError: A field that you named does not hold real numbers.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(action=[[0.0, 10.0], [2.0, 30.0]])
            >>> buf.field_stats()["action"]["mean"].tolist()
            [1.0, 20.0]
        """
        plan = Shape(None, fields, None).plan
        described, ids = self._fields_in(plan), self.ids()
        if unfit := [
            name for name in plan.fields or () if name in described and not has_stats(described[name])
        ]:
            raise SchemaError(f"field {unfit[0]!r} has no statistics: it does not hold real numbers")
        if not len(ids):
            raise NotEnoughRows("there are no rows to take statistics of")

        with self._source() as source:
            stored = source.prepare(plan).selection.plan

        def stats(name: str, field: Field) -> dict[str, NDArray[np.float64]]:
            real = RealValues(stored, name)
            return stats_of(name, field, len(ids), partial(self._scan, ids, real.read_plan, [field]), real)

        return {name: stats(name, field) for name, field in described.items() if has_stats(field)}

    def _fields_in(self, plan: ReadPlan) -> dict[str, Field]:
        with self._source() as source:
            if not source.has_fields():
                return {}
            selection = source.prepare(plan).selection
        return {selection.schema.names[k]: selection.schema.fields[k] for k in selection.indexes}

    def _scan(self, ids: Ids, plan: ReadPlan, fields: Iterable[Field]) -> Iterator[Batch]:
        """Other calls may go on between the batches. Rows that go meanwhile are left out."""
        step = scanning.block_rows(fields)
        for start in range(0, len(ids), step):
            with self._source() as source:
                batch = scanning.read_live(source, ids[start : start + step], plan)
            if len(batch.ids):
                yield batch

    def select(self, episodes_or_ids: Chosen, /, *, whole_episodes: bool = False) -> "Subset":
        """Makes a `Subset`, which is read like a buffer that has only these rows. Nothing is copied.

        Args:
            episodes_or_ids: Episodes, ids of any shape, or other subsets of this buffer.
            whole_episodes: Lets an id stand for its whole episode, as those in `episode_table()["first_id"]`
                can.

        Raises:
            KeyError: An id is not live.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(reward=[0.0, 0.0, 0.0, 1.0], done=[False, True, False, True])
            >>> rewarded = buf.where(lambda batch: batch["reward"] > 0)
            >>> buf.select(rewarded, whole_episodes=True).ids().tolist()
            [2, 3]
        """
        given, is_whole = without_subset(episodes_or_ids, self), as_flag(whole_episodes, "whole_episodes")
        with self._source() as source:
            ids = ids_of(given, source.id_ends)
            self._require(source, ids)
            return self._subset(source, rows_of_episodes(source.episodes(None), ids) if is_whole else ids)

    def split(self, fraction: float, *, seed: int | None = 0) -> tuple["Subset", "Subset"]:
        """Deals whole episodes at random into two subsets, such as for training and validation.

        Args:
            fraction: The second subset's share of the episodes, which is rounded. Unless it is 0 or 1,
                neither subset is empty.
            seed: The same episodes and seed give the same split. The buffer's random state is not used.

        Examples:
            >>> buf = rdb.Buffer(100)
            >>> ids = buf.extend(done=np.arange(50) % 5 == 4)
            >>> train, held_out = buf.split(0.2)
            >>> len(train.episodes()), len(held_out.episodes())
            (8, 2)
        """
        fraction, seed = as_real(fraction, "fraction", 1), None if seed is None else as_count(seed, "seed", 0)
        with self._source() as source:
            first, second = split_rows(source.episodes(None), fraction, seed)
            return self._subset(source, first), self._subset(source, second)

    def _require(self, source: Source, ids: Ids) -> None:
        source.read(ids, IDS_ALONE, None)

    def _subset(self, source: Source, ids: Ids) -> "Subset":
        """Of those of these rows that are live."""
        if isinstance(source, Reader):
            ids = np.sort(ids)
            return Subset(self, listing_of(source, ids[np.diff(ids, prepend=-1) > 0]))

        def listed() -> Listing:
            live = self.ids()  # Over several shards, ids do not tell age.
            return listing_of(source, live[np.isin(live, ids)])

        return Subset(self, scanning.steadily(source, listed))


class Subset(Readable):
    """A fixed list of a buffer's rows, made by `Buffer.select` or `Buffer.split`.

    It is read like a buffer, and `len(subset)` is its number of rows. No row is copied. Rows that are evicted
    or removed drop out, and new ones never join. `Buffer.remove`, `Buffer.annotate`, `Buffer.merge`,
    `export_to` and `ReplayDataset` take a subset. It can be pickled if its buffer can.

    - It draws with the buffer's default sampler and random state, and counts under the buffer's rate limit.
      Probabilities and weights are those within the subset. Change priorities through the buffer.
    - A view starts at a row of the subset, and reads the steps around it whether or not those were chosen. So
      `Window(cross_episodes=True)` can read into the other half of a split.
    - `episodes()` gives what the subset holds of each episode.
    - `Queue` is refused, since its position belongs to the buffer's streams. `epoch` gives every row once.
    - A draw costs about what the buffer's does. But after one of the subset's rows is evicted, the next call
      visits all of them once. The loss of any row has that effect in a partition that has attrs, removed
      rows, or another eviction than oldest-first. Through a connection or shards, any change has.
    - A subset of a `Connection` or a `ShardedBuffer` has no `to_device` or `save`, and one of a
      `ShardedBuffer` has no `loader`. `export_to` takes them, but does not stop others from changing the rows
      meanwhile.
    """

    def __init__(self, buffer: Readable, chosen: Listing) -> None:
        """Buffers make subsets; the arguments are not public."""
        if not isinstance(chosen, Listing):
            raise TypeError("a Subset is made by buf.select(episodes or ids), or by buf.split(fraction)")
        self._buffer, self._members, self._lock = buffer, Members(chosen), Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Subset, (self._buffer, self._members.chosen)

    def __repr__(self) -> str:
        if self.buffer.closed:
            return f"<Subset of {self._buffer!r}>"
        size = len(self)
        return f"<Subset: {size:,} row{'s' * (size != 1)} of {self._buffer!r}>"

    def __len__(self) -> int:
        with self._source() as source:
            return len(source.listing().ids)

    @property
    def buffer(self) -> Any:
        """The `Buffer`, `Connection` or `ShardedBuffer` that holds the rows."""
        return self._buffer

    @property
    def fields(self) -> dict[str, Field]:
        """As `Buffer.fields`."""
        return dict(self.buffer.fields)

    @property
    def roles(self) -> dict[str, Any]:
        """As `Buffer.roles`."""
        return dict(self.buffer.roles)

    @property
    def partitions(self) -> dict[Name, int]:
        """How many of its rows each partition holds. Those with none are left out."""
        with self._source() as source:
            listing = source.listing()
        return {name: size for name in listing.names if (size := len(listing.of(name)))}

    def _source(self) -> SubsetSource:
        return SubsetSource(self._buffer._source(), self._members, self._lock)

    def _sample(self, request: Request) -> Batch:
        return self._buffer._drawn_for_subset(request.size, partial(self._draw, request))

    def _draw(self, request: Request) -> Batch:
        with self._source() as source:
            return source.sample(request, self._buffer._default_sampler)

    def ids(self, partition: Name | None = None) -> NDArray[np.int64]:
        """As `Buffer.ids`, for the subset's rows."""
        with self._source() as source:
            return source.listing().of(checked_partition(partition)).copy()

    def get(
        self,
        ids: ArrayLike,
        *,
        fields: Names = None,
        view: Views = None,
        agent: Agents = None,
        resize: Resize = None,
    ) -> Batch:
        """As `Buffer.get`. An id outside the subset is a `KeyError`."""
        return self._get_shaped(Shape(view, fields, agent, resize), ids)

    def _get_shaped(self, shape: Shape, ids: ArrayLike) -> Batch:
        with self._source() as source:
            row_ids = source.own(as_ids(ids, source.id_ends))
            return source.evenly_likely(pipeline.get(source, shape, row_ids))

    def _batches(self, shape: Shape, ids: NDArray[np.int64], size: int) -> Iterator[Batch]:
        for batch in super()._batches(shape, ids, size):
            with self._source() as source:
                source.evenly_likely(batch)
            yield batch

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """As `Buffer.priorities`. The buffer's `update_priorities` changes them."""
        with self._source() as source:
            return source.priorities(source.own(as_ids(ids, source.id_ends)))

    def _require(self, source: Any, ids: Ids) -> None:
        super()._require(source, source.own(ids))

    def _subset(self, source: Source, ids: Ids) -> "Subset":
        chosen = self._members.chosen
        return Subset(self._buffer, chosen.kept(chosen.having(ids)))

    def loader(
        self, batch_size: int, *, prefetch: int = 2, device: Any = None, start: int = 0, **sample_options: Any
    ) -> Any:
        """As `Buffer.loader`, for the subset's rows."""
        return self._buffer._loader_for_subset(
            self.sample, batch_size, prefetch, device, start, sample_options
        )

    def to_device(self, device: Any, *, fields: Names = None, resize: Resize = None) -> Any:
        """As `Buffer.to_device`, for the subset's rows.

        A step outside the subset is uploaded when a view first reads it.
        """
        return self._buffer._copy_for_subset(self, reads_of(self, self._draw), device, fields, resize)

    def save(
        self,
        path: PathLike,
        *,
        rows: int | None = None,
        meta: Any = None,
        overwrite: bool = False,
        pin: bool = False,
    ) -> Checkpoint:
        """As `Buffer.save`: copies the subset's rows, with their episodes, attrs and priorities."""
        return self._buffer._save_subset(self.ids, path, rows, meta, overwrite, pin)


def source_of(readable: Readable) -> AbstractContextManager[Source]:
    """For replaydb's other packages."""
    return readable._source()


def reads_of(readable: Readable, draw: Callable[[Request], Batch]) -> Reads:
    """For replaydb's other packages."""
    return Reads(draw, readable._get_shaped, readable._batches)


def without_subset(rows: Chosen, called: Readable) -> Any:
    """What `ids_of` takes: a subset becomes its ids. Call it before taking any lock."""
    if isinstance(rows, list | tuple) and Subset in set(map(type, rows)):
        return [without_subset(each, called) for each in rows]
    if not isinstance(rows, Subset):
        return rows
    if rows.buffer is not (called.buffer if isinstance(called, Subset) else called):
        raise ValueError(
            "the subset was selected from another buffer, whose ids may stand for other rows. If they are "
            "the same rows, pass subset.ids()"
        )
    return rows.ids()
