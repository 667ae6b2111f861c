"""The reading calls that every kind of buffer has."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._engine.options import checked_partition
from replaydb._engine.source import Name, Source
from replaydb._values import as_count, as_flag, as_ids
from replaydb.batch import Batch
from replaydb.sampling import pipeline
from replaydb.sampling.request import Request
from replaydb.sampling.samplers.sampler import Sampler
from replaydb.sampling.views import building
from replaydb.sampling.views.combining import Shape
from replaydb.sampling.views.view import Names, Views

Mix = Literal["equal"] | Mapping[Any, float] | None


class Readable:
    """A subclass says where its rows are."""

    def _source(self) -> AbstractContextManager[Source]:
        """For one call."""
        raise NotImplementedError

    def _sample(self, request: Request) -> Batch:
        raise NotImplementedError

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        partition: Name | None = None,
        mix: Mix = None,
        view: Views = None,
        agent: Name | None = None,
        fields: Names = None,
        beta: float | None = None,
        sampler: Sampler | None = None,
    ) -> Batch:
        """Draws exactly `batch_size` rows, or raises `NotEnoughRows`. A failure uses no random numbers.

        Args:
            replace: Whether a row may be drawn twice.
            partition: Draw from this partition only.
            mix: `"equal"`, or shares by partition. Each gets its exact share of the batch.
            view: What to build around each row, such as `NStep` or `Window`; or a list of views.
            agent: An index on each array's first axis, or a key of each dict field.
            fields: Read only these.
            beta: Overrides the sampler's, for annealing.
            sampler: Chooses the rows in place of the buffer's own, such as `Recent(1000)`.
        """
        return self._sample(Request(batch_size, replace, partition, mix, view, agent, fields, beta, sampler))

    def get(
        self, ids: ArrayLike, *, fields: Names = None, view: Views = None, agent: Name | None = None
    ) -> Batch:
        """The rows with these ids, or a view at them. An evicted id is a `KeyError`."""
        shape = Shape(view, fields, agent)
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

    def count(self, view: Views = None, *, partition: Name | None = None, queued: bool = False) -> int:
        """How many rows could be drawn now: the valid starts, or those that `Queue` has yet to give."""
        shape, partition = Shape(view, None, None), checked_partition(partition)
        with self._source() as source:
            return pipeline.count(source, shape, partition, as_flag(queued, "queued"))

    def epoch(
        self,
        batch_size: int,
        *,
        fields: Names = None,
        view: Views = None,
        partition: Name | None = None,
        agent: Name | None = None,
    ) -> Iterator[Batch]:
        """Every valid start once, shuffled; the last batch may be short. Evicted rows are left out."""
        size, shape = as_count(batch_size, "batch_size"), Shape(view, fields, agent)
        with self._source() as source:
            ids = pipeline.shuffled_starts(source, shape, checked_partition(partition))
        return self._batches(shape, ids, size)

    def _batches(self, shape: Shape, ids: NDArray[np.int64], size: int) -> Iterator[Batch]:
        for start in range(0, len(ids), size):
            with self._source() as source:
                batch = pipeline.get_valid(source, shape, ids[start : start + size])
            if batch is not None:
                yield batch
