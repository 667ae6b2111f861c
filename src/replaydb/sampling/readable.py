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
        """Draws exactly `batch_size` rows, or raises `NotEnoughRows`. A failure uses no random numbers.

        Args:
            replace: Whether a row may be drawn twice.
            partition: Draw from this partition only.
            mix: `"equal"`, or shares by partition. Each gets its exact share of the batch.
            view: What to build around each row, such as `NStep` or `Window`; or a list of views.
            agent: An index on each array's first axis, a key of each dict field, or a list of either. Only
                rows that have such an agent are drawn.
            fields: Read only these.
            beta: Overrides the sampler's, for annealing.
            sampler: Chooses the rows in place of the buffer's own, such as `Recent(1000)`.
            resize: A height and width for pictures, by field or dict, as in `{"obs/wrist": (224, 224)}`.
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
        """The rows with these ids, or a view at them. An evicted id is a `KeyError`."""
        return self._get_shaped(Shape(view, fields, agent, resize), ids)

    def _get_shaped(self, shape: Shape, ids: ArrayLike) -> Batch:
        with self._source() as source:
            return pipeline.get(source, shape, as_ids(ids, source.id_ends))

    def steps(self, ids: ArrayLike, offsets: ArrayLike) -> NDArray[np.int64]:
        """The ids that many steps along each row's episode, as `[*ids.shape, len(offsets)]`; -1 outside it.

        `offsets` may also be `[*ids.shape, k]`, which gives each row its own.
        """
        with self._source() as source:
            return building.steps(source, ids, offsets)

    def step_numbers(self, ids: ArrayLike) -> NDArray[np.int64]:
        """Each row's position in its episode, from 0, also if its first rows were evicted. -1 for padding."""
        with self._source() as source:
            return building.places(source, ids)[0]

    def steps_left(self, ids: ArrayLike) -> NDArray[np.int64]:
        """How many steps follow each row in its episode, so far. -1 for padding."""
        with self._source() as source:
            return building.places(source, ids)[1]

    def count(
        self, view: Views = None, *, partition: Name | None = None, queued: bool = False, agent: Agents = None
    ) -> int:
        """How many rows could be drawn now: the valid starts, or those that `Queue` has yet to give."""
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
        """Every valid start once, shuffled; the last batch may be short. Evicted rows are left out."""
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
        """The episodes that have live rows, by partition and then by first row."""
        with self._source() as source:
            return source.episodes(checked_partition(partition)).listed()

    def episode_table(self, partition: Name | None = None) -> dict[str, NDArray[Any]]:
        """Columns with an entry for each of `episodes()`, as `pandas.DataFrame` takes them.

        They are `first_id`, `partition`, `stream`, `length`, `return`, `terminated`, `complete` and the
        attrs. `return` is the undiscounted sum over the live rows and all agents, or NaN without a reward.
        Several agents also get `return/<agent>` each. An attr named like a column becomes `attrs/<name>`.
        """
        with self._source() as source:
            return scanning.steadily(source, partial(table_of, source, checked_partition(partition)))

    def where(self, fn: Callable[[Batch], ArrayLike], fields: Names = None) -> NDArray[np.int64]:
        """The ids of the rows for which `fn(batch)` is true, in the order of `ids()`.

        `fn` is given a few megabytes of rows at a time, and returns a bool for each. Naming the `fields` that
        it looks at spares reading the others.
        """
        if not callable(fn):
            raise TypeError(f'where takes a function, such as lambda batch: batch["reward"] > 0, not {fn!r}')
        plan = Shape(None, fields, None).plan
        batches = self._scan(self.ids(), plan, self._fields_in(plan).values())
        found = [batch.ids[scanning.checked_answers(fn(batch), len(batch.ids))] for batch in batches]
        return np.concatenate([np.empty(0, np.int64), *found])

    def field_stats(self, fields: Names = None) -> dict[str, dict[str, NDArray[np.float64]]]:
        """By flat name: `mean`, `std`, `min`, `max`, `q01` and `q99`, for each element or image channel.

        Memory is bounded. The quantiles are NumPy's for a field of up to 100 million values, and for 8-bit
        images; beyond that they come from a random share of that size. Object fields are left out, and so
        are the zeros of a missing agent and the placeholders of a finished one.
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
        """A `Subset` of episodes, of other subsets, or of ids. An id that is not live is a `KeyError`.

        With `whole_episodes`, an id stands for its episode, as those in `episode_table()["first_id"]` can.
        """
        given, is_whole = without_subset(episodes_or_ids, self), as_flag(whole_episodes, "whole_episodes")
        with self._source() as source:
            ids = ids_of(given, source.id_ends)
            self._require(source, ids)
            return self._subset(source, rows_of_episodes(source.episodes(None), ids) if is_whole else ids)

    def split(self, fraction: float, *, seed: int | None = 0) -> tuple["Subset", "Subset"]:
        """Two subsets of whole episodes. The second has that fraction of them, and at least one.

        The same episodes and `seed` give the same split. The buffer's random state is not used.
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
    """Some of a buffer's rows, made by `select` or `split`. Nothing is copied, and rows that go drop out.

    It draws with the buffer's default sampler and random state. A view starts at a row of the subset, and
    reads the steps around it whether or not those were chosen.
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
        return dict(self.buffer.fields)

    @property
    def roles(self) -> dict[str, Any]:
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
        """The live ids, oldest first within each partition."""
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
        """The rows with these ids, or a view at them. An id outside the subset is a `KeyError`."""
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
        """The rows' priorities, as they were given. The buffer's `update_priorities` changes them."""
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
        """A `Loader` of the subset's rows, as `Buffer.loader` describes."""
        return self._buffer._loader_for_subset(
            self.sample, batch_size, prefetch, device, start, sample_options
        )

    def to_device(self, device: Any, *, fields: Names = None, resize: Resize = None) -> Any:
        """A `DeviceCopy` of the subset's rows, as `Buffer.to_device` describes.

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
        """Copies the rows, with their episodes, attrs and priorities, to a store, as `Buffer.save` does."""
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
