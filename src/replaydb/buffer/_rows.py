"""A buffer's rows: changing and reading them. `_durable.py` adds the store."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from replaydb import schema
from replaydb._kernels import ROW_BITS
from replaydb._kernels.memory.layout import Layout
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.streams import plain_name
from replaydb._kernels.write import update as native_update
from replaydb._kernels.write.writer import Writer, as_priorities
from replaydb._store.contents import Contents
from replaydb._store.format.plan import Plan
from replaydb._values import as_count, as_flag, as_ids
from replaydb.batch import Batch
from replaydb.buffer import _options
from replaydb.buffer._updates import converted_updates
from replaydb.sampling.episodes import Episode, episodes_of, live_ids
from replaydb.sampling.hindsight import Hindsight
from replaydb.sampling.prioritized import Prioritized
from replaydb.sampling.reader import Reader
from replaydb.sampling.selection import checked_request
from replaydb.sampling.view import View
from replaydb.schema import Field

Name = int | str
Names = Iterable[str] | str | None


class Rows(Writer):
    def _hold(self, contents: Contents) -> None:
        Writer.__init__(self, contents.table)
        self._contents = contents
        self._lock = contents.table.lock
        self._reader = Reader(contents)
        self._quick_fields: Collection[str] = ()

    def _infer_layout(self, row: Mapping[str, Any], many: bool) -> Layout | None:
        """Called by the first `add` or `extend`."""
        inferred = schema.infer(row, _options.declarations(self._contents.options), many)
        return self._with_quick_fields(Plan(inferred).compile()) if inferred else None

    def _keep_quick(self, fields: Collection[str]) -> None:
        """From now on these fields are stored raw where `compress=True` would use Zstandard."""
        self._quick_fields = fields
        if self._table.layout is not None:
            self._with_quick_fields(self._table.layout)

    def _with_quick_fields(self, layout: Layout) -> Layout:
        for column, field in zip(layout.columns, layout.plan.schema.fields, strict=True):
            column.quick = column.name in self._quick_fields and field.compress is True
        return layout

    def _make_room(self) -> None:
        """Called before a write when rows take more private memory than they should."""

    @property
    def capacity(self) -> int | None:
        """The most rows held, over all partitions and streams. None keeps everything."""
        return self._contents.options.capacity

    @property
    def partition_capacity(self) -> int | dict[Name, int] | None:
        limits = self._contents.options.partition_capacity
        return dict(limits) if isinstance(limits, list) else limits

    @property
    def sampler(self) -> Prioritized | None:
        saved = self._contents.options.sampler
        return Prioritized(saved.alpha, saved.beta, saved.eps) if saved else None

    @property
    def fields(self) -> dict[str, Field]:
        """Every field by flat name (`"obs/camera"`), with its shape and dtype. Empty before the first row."""
        layout = self._table.layout
        return layout.plan.schema.by_name() if layout else {}

    @property
    def partitions(self) -> dict[Name, int]:
        """How many rows each partition holds, in order of first use. Empty ones are left out."""
        with self._lock:
            return {partition.name: len(partition) for partition in self._table.partitions if len(partition)}

    def _chosen(self, partition: Name | None) -> list[Partition]:
        if partition is None:
            return self._table.partitions
        found = self._table.by_name.get(plain_name(partition, "partition"))
        return [] if found is None else [found]

    def _id_ends(self) -> list[int]:
        with self._lock:
            return [partition.index << ROW_BITS | partition.end for partition in self._table.partitions]

    def end_episode(self, stream: Name = 0, partition: Name = 0, *, gap: bool = False) -> None:
        """Cuts the stream's episode without marking it terminated.

        `gap=True` also says that steps are missing, so that not even `Window(cross_episodes=True)` joins the
        stream's next row to its last.
        """
        stream, partition = plain_name(stream, "stream"), plain_name(partition, "partition")
        gap = as_flag(gap, "gap")
        with self._lock:
            self._table.check_writable()
            for found in self._chosen(partition):
                self._table.version += found.streams.end(stream, gap)

    def update(self, ids: ArrayLike, **fields: Any) -> int:
        """Rewrites mutable fields. Skips evicted ids and padding, and returns how many it changed.

        `ids` may have any shape, such as that of `batch.step_ids`; each value has that shape before its own,
        or is one value for all.
        """
        row_ids = as_ids(ids, self._id_ends)
        if self._table.arena.log_bytes > self._table.arena.alarm:
            self._make_room()
        with self._lock:
            self._table.check_writable()
            converted = converted_updates(self._table.layout, row_ids.shape, fields)
            return native_update.update_fields(self._table, row_ids, converted)

    def update_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> int:
        """Skips evicted ids, and returns how many it changed. For a repeated id the last value wins."""
        row_ids, values = as_ids(ids, self._id_ends), as_priorities(priorities)
        if values.shape != row_ids.shape:
            if values.ndim and values.squeeze().shape != row_ids.squeeze().shape:
                raise ValueError(f"there are ids of shape {row_ids.shape}, but priorities of {values.shape}")
            values = values if values.ndim else np.full(row_ids.shape, values)
        with self._lock:
            self._table.check_writable()
            return native_update.update_priorities(self._table, row_ids, values)

    def priorities(self, ids: ArrayLike) -> NDArray[np.float64]:
        """The rows' priorities, as they were given."""
        with self._lock:
            return native_update.read_priorities(self._table, as_ids(ids, self._id_ends))

    def clear(self) -> None:
        """Evicts every row. The fields stay, and ids go on from where they were."""
        with self._lock:
            self._table.check_writable()
            self._table.clear()

    def resize(
        self, capacity: float | None, *, partition_capacity: int | Mapping[Name, int] | None = None
    ) -> None:
        """Changes the capacity, and the partitions' if given, evicting as a full buffer would."""
        given = _options.checked_options(capacity, None, None, partition_capacity, None)
        with self._lock:
            self._table.check_writable()
            options = replace(self._contents.options, capacity=given.capacity)
            if partition_capacity is not None:
                options = replace(options, partition_capacity=given.partition_capacity)
            _options.check_reserved(options)
            self._contents.configure(options, sampler_changed=False)
            self._table.version += 1

    def reseed(self, seed: int | None) -> None:
        """Replaces the random state, as each of several readers of one checkpoint should."""
        with self._lock:
            self._contents.reseed(seed)

    def ids(self, partition: Name | None = None) -> NDArray[np.int64]:
        """The live ids, oldest first within each partition."""
        with self._lock:
            return np.concatenate([np.empty(0, np.int64), *map(live_ids, self._chosen(partition))])

    def get(self, ids: ArrayLike, *, fields: Names = None) -> Batch:
        """The rows with these ids. An evicted id is a `KeyError`."""
        row_ids = as_ids(ids, self._id_ends)
        with self._lock:
            return self._reader.get(row_ids, fields)

    def episodes(self, partition: Name | None = None) -> list[Episode]:
        """The episodes that have live rows, by partition and then by first row."""
        with self._lock:
            return [episode for found in self._chosen(partition) for episode in episodes_of(found)]

    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        partition: Name | None = None,
        mix: Literal["equal"] | Mapping[Any, float] | None = None,
        view: View | None = None,
        agent: Name | None = None,
        fields: Names = None,
        beta: float | None = None,
    ) -> Batch:
        """Draws exactly `batch_size` rows, or raises `NotEnoughRows`.

        Args:
            replace: Whether a row may be drawn twice.
            partition: Draw from this partition only.
            mix: `"equal"`, or shares by partition. Each gets its exact share of the batch.
            view: `NStep`, `Window` or `Hindsight`.
            agent: An index on each array's first axis, or a key of each dict field.
            fields: Read only these.
            beta: Overrides the sampler's, for annealing.
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = as_count(batch_size, "batch_size")
        if replace is not True:
            replace = as_flag(replace, "replace")
        with self._lock:
            if partition is mix is view is agent is fields is beta is None:  # type: ignore[comparison-overlap]
                return self._reader.plain(batch_size, replace)
            if not isinstance(view, Hindsight):
                return self._reader.sample(batch_size, replace, partition, mix, view, agent, fields, beta)
            state = self._contents.random_state
            try:
                return self._reader.sample(batch_size, replace, partition, mix, view, agent, fields, beta)
            except BaseException:  # The user's functions can fail after the draw.
                self._contents.random_state = state
                raise

    def epoch(self, batch_size: int, *, fields: Names = None) -> Iterator[Batch]:
        """Every row once, shuffled; the last batch may be short. Rows evicted meanwhile are left out."""
        size = as_count(batch_size, "batch_size")
        fields, _ = checked_request(fields, None)
        with self._lock:
            ids = self.ids()
            self._reader.get(ids[:0], fields)
            self._contents.drawer.generator.shuffle(ids)
        return self._batches(ids, size, fields)

    def _batches(self, ids: NDArray[np.int64], size: int, fields: Names) -> Iterator[Batch]:
        for start in range(0, len(ids), size):
            with self._lock:
                live = native_update.live_ids(self._table, ids[start : start + size])
                batch = self._reader.get(live, fields)
            if len(live):
                yield batch
