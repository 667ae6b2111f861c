"""The ordinary store behind a ring. It takes the new steps at a checkpoint, and fills it on resuming."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.episodes import running_streams, step_words
from replaydb._engine.transfer import adopt_fields, batch_rows
from replaydb._kernels import BEGINS, CONTINUES, GAP, STEP_BITS
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.write.writer import extend_marked
from replaydb._roles import holds_flags
from replaydb._store.format.parcel import parts_of
from replaydb._store.format.plan import Plan
from replaydb._store.origins import origins_of
from replaydb._values import as_count
from replaydb._warnings import warn
from replaydb.batch import flattened
from replaydb.buffer import Buffer, engine_of
from replaydb.errors import CapacityError, SchemaError, StateError, StoreError
from replaydb.integrations._device.layout import Column, Layout, check_dtype, layout_of, nested
from replaydb.integrations._device.ring import MOST_STEPS, NO_ROW, Counters, Ring, mass_slots
from replaydb.sampling.samplers.prioritized import Prioritized
from replaydb.sampling.samplers.uniform import Uniform

RECORD = "device_buffer"  # The tracked name under which checkpoints have what rows do not tell.
_MOST_ROWS = 2**29  # Sums of a few slots must fit in 32 bits.
_IN_32_BITS = {"int64": "int32", "uint64": "uint32"}  # As JAX holds them by default.

Values = NDArray[Any]
Fetch = Callable[[Any, int, int], Values]  # A device array's rows from one to another, in NumPy.


class Saved(NamedTuple):
    """A ring's small arrays, on the host."""

    counters: Counters
    numbers: Values
    coming: Values
    priorities: Values | None


class Store:
    """Without a path it holds no row, and only answers for the calls that need one."""

    def __init__(
        self, capacity: Any, path: Any, num_envs: Any, sampler: Any, packs: bool, **options: Any
    ) -> None:
        self._packs = packs
        self.num_envs, capacity = as_count(num_envs, "num_envs"), as_count(capacity, "capacity")
        if not 2 * self.num_envs <= capacity <= _MOST_ROWS:
            raise ValueError(
                f"capacity counts rows, and must be between two steps ({2 * self.num_envs:,} rows with "
                f"num_envs={self.num_envs:,}) and {_MOST_ROWS:,}, not {capacity:,}"
            )
        _check_sampler(sampler)
        self.capacity: int = capacity - capacity % self.num_envs
        self.record: dict[str, Any] = {}
        self._first_rows: Buffer | None = None  # Has the fields, until the store has them.
        self._warned_of: set[str] = set()
        options |= {"sampler": sampler, "save_on_close": False}
        try:
            self.buffer = Buffer(self.capacity, path, **options)
        except CapacityError:  # `_check_rows` refuses it too, and tells if `num_envs` is the cause.
            self.buffer = Buffer(None, path, **options)
        self._engine = engine_of(self.buffer)
        try:
            _check_sampler(self.buffer.sampler)
            self.buffer.track(**{RECORD: self.record})
            self._check_rows()
            self._had_gaps = self._has_gaps()
        except BaseException:
            self.buffer.close()
            raise
        self.sampler = self.buffer.sampler if type(self.buffer.sampler) is Prioritized else None

    @property
    def steps(self) -> int:
        """How many the store has been given, or told of."""
        return self._engine.contents.rows_added() // self.num_envs

    @property
    def rows_checkpointed(self) -> int:
        """Ever. The rows of a checkpoint that failed count in `steps`, but not here."""
        backing = self._engine.checkpoints.backing
        return backing.saved.added if backing else 0

    @property
    def _partition(self) -> Partition | None:
        return next(iter(self._engine.table.partitions), None)

    @property
    def plan(self) -> Plan | None:
        layout = self._engine.table.layout
        if layout is None and self._first_rows is not None:
            layout = engine_of(self._first_rows).table.layout
        return layout.plan if layout else None

    def _check_rows(self) -> None:
        partition, envs, path = self._partition, self.num_envs, self.buffer.path
        if partition is None:
            return
        if (saved := self.record.get("num_envs", len(partition.streams))) != envs:
            raise StoreError(
                f"{path} holds the steps of {saved:,} environments, not {envs:,}. Pass num_envs={saved}, or "
                "another path"
            )
        ids, names = self.buffer.ids(), partition.streams.names
        in_turn = len(self._engine.table.partitions) == 1 and partition.added % envs == 0
        if in_turn:
            streams = np.array([name if isinstance(name, int) else -1 for name in names], np.int64)
            in_turn = np.array_equal(streams[self._live_words(partition) >> STEP_BITS], ids % envs)
        if not in_turn or (self.buffer.evict, self.buffer.evict_by) != ("oldest", "row"):
            raise StoreError(
                f"a DeviceBuffer needs one partition that evicts its oldest rows, and to which streams 0 to "
                f"{envs - 1} have added in turn. {path} is not so: use rdb.open(path).to_device(device)"
            )
        if len(ids) and (rows := partition.added - int(ids[0]) // envs * envs) > self.capacity:
            raise CapacityError(
                f"the store's steps need a capacity of {rows:,} rows, so {self.capacity:,} would drop some. "
                f"To drop them, open it with rdb.open(path) and call buf.resize({self.capacity})"
            )

    def _live_words(self, partition: Partition) -> Values:
        words = step_words(partition)
        return words[~origins_of(partition, words).is_hole]

    def layout(self, columns: Sequence[Column] | None, has_gaps: bool) -> Layout:
        """For the first rows' columns, which must fit the store's if it has any; or else for the store's."""
        for column in columns or ():
            check_dtype(column)
        if columns is not None and not self.buffer.fields:
            self._first_rows = Buffer(1, roles=self._engine.contents.options.roles)
            blank = nested(columns, [np.zeros(c.shape, c.stored_dtype) for c in columns])
            self._first_rows.add(blank)
        assert self.plan is not None
        dtypes = {c.name: c.dtype for c in columns} if columns else self.record.get("dtypes", {})
        has_gaps = has_gaps or self.record.get("has_gaps", False) or self._had_gaps
        layout = layout_of(
            self.plan, dtypes, self.capacity, self.num_envs, self.sampler, has_gaps, self._packs
        )
        if columns is not None:
            self._check_fits(layout, columns)
        return layout

    def _check_fits(self, layout: Layout, columns: Sequence[Column]) -> None:
        held = self.buffer.fields
        for column in layout.ordered({column.keys: column for column in columns}) if held else ():
            field = held[column.name]
            dtype = self.record.get("dtypes", {}).get(column.name, field.dtype.name)
            if column.shape != field.shape or column.dtype not in (dtype, _IN_32_BITS.get(dtype)):
                raise SchemaError(
                    f"field {column.name!r} is {column.dtype}{list(column.shape)} here, but "
                    f"{dtype}{list(field.shape or ())} in the store at {self.buffer.path}"
                )

    def _has_gaps(self) -> bool:
        partition = self._partition
        if partition is None or not len(partition):
            return False
        rows = partition.added - self._oldest_step() * self.num_envs
        return len(partition) < rows or bool((self._live_words(partition)[self.num_envs :] & GAP).any())

    def _oldest_step(self) -> int:
        return int(self.buffer.ids()[0]) // self.num_envs if len(self.buffer) else self.steps

    # Resuming.

    def saved(self, layout: Layout) -> Saved:
        envs, ids, partition = self.num_envs, self.buffer.ids(), self._partition
        numbers, coming = np.full(self.capacity, NO_ROW, np.int32), np.zeros(envs, np.int32)
        priorities = np.zeros(mass_slots(layout), np.float32) if self.sampler else None
        if partition is not None and len(ids):
            origins = origins_of(partition, step_words(partition))
            steps = np.minimum(origins.steps[~origins.is_hole], MOST_STEPS)
            follows_gap = self._live_words(partition) & GAP != 0
            numbers[ids % self.capacity] = _cut_at_gaps(steps, ids, follows_gap, envs)
            running = np.array(running_streams(self._engine.table, partition)[0], np.int64)
            last = numbers[((self.steps - 1) * envs + running) % self.capacity]
            coming[running] = np.minimum(last + 1, MOST_STEPS)
            if priorities is not None:
                priorities[ids % self.capacity] = self._priorities(ids)
        size = (self.steps - self._oldest_step()) * envs
        return Saved(
            Counters(self.steps * envs % self.capacity, size, self.steps, 0), numbers, coming, priorities
        )

    def _priorities(self, ids: Values) -> Values:
        return np.minimum(self.buffer.priorities(ids), np.finfo(np.float32).max).astype(np.float32)

    def saved_rows(self, layout: Layout) -> Iterator[tuple[int, list[Values]]]:
        """Runs of slots: the first of each, and a value for each field. What is no row is zeros."""
        ids = self.buffer.ids()
        for start, stop in self._runs(self._oldest_step(), self.steps):
            held = ids[ids.searchsorted(start) : ids.searchsorted(stop)]
            fields = dict(flattened(dict(self.buffer.get(held))))
            values = [_narrowed(column, fields[column.name]) for column in layout.columns]
            if len(held) < stop - start:
                values, given = [np.zeros((stop - start, *v.shape[1:]), v.dtype) for v in values], values
                for whole, own in zip(values, given, strict=True):
                    whole[held - start] = own
            yield start % self.capacity, values

    def _runs(self, step: int, end: int) -> Iterator[tuple[int, int]]:
        """Ranges of ids, each of whole steps, of a few megabytes, and with slots that do not wrap around."""
        assert self.plan is not None
        most, lap = max(batch_rows(self.plan.schema) // self.num_envs, 1), self.capacity // self.num_envs
        while step < end:
            stop = min(step + most, end, step - step % lap + lap)
            yield step * self.num_envs, stop * self.num_envs
            step = stop

    # Checkpoints.

    def has_users_meta(self) -> bool:
        """Whether the newest checkpoint, once written, has meta or tracked objects."""
        parts = parts_of(self._engine.checkpoints.meta_once_written())
        return parts.meta is not None or bool(parts.tracked.keys() - {RECORD})

    def has_changed(self) -> bool:
        return self._engine.checkpoints.rows_changed() and self._partition is not None

    def _counters(self, ring: Ring, fetch: Fetch) -> Counters:
        """With all the steps, though the ring's count may have wrapped around."""
        counters = fetch(ring.counters, 0, len(Counters._fields))
        now, wrap = Counters(*counters.tolist()), 1 << 8 * counters.itemsize
        return now._replace(steps=self.steps + (now.steps - self.steps + wrap // 2) % wrap - wrap // 2)

    def take_in(self, ring: Ring | None, fetch: Fetch) -> None:
        """Brings the store level with the ring. If that fails, the next call goes on from where it got to."""
        self._engine.checkpoints.check_writable()
        if ring is None:
            return
        layout, envs, now = ring.layout, self.num_envs, self._counters(ring, fetch)
        oldest = now.steps - now.size // envs
        if oldest > self.steps:
            self._pass_over(layout, oldest)
        for start, stop in self._runs(self.steps, now.steps):
            self._add(ring, fetch, start, stop)
        if layout.has_gaps:  # Skipped rows take room in the ring, but not in the store.
            ids, numbers = self.buffer.ids(), fetch(ring.numbers, 0, self.capacity)
            self.buffer.remove(ids[(ids < oldest * envs) | (numbers[ids % self.capacity] == NO_ROW)])
        self._end_episodes(fetch(ring.coming, 0, envs) == 0)
        if ring.priorities is not None and len(ids := self.buffer.ids()):
            priorities = fetch(ring.priorities, 0, self.capacity)[ids % self.capacity]
            changed = priorities != self._priorities(ids)
            if changed.any():
                self.buffer.update_priorities(ids[changed], priorities[changed])
        if now.refused:
            self._warn_once(
                "priorities",
                f"{now.refused:,} priorities were NaN or infinite, and their rows kept the ones they had",
            )
        dtypes = {c.name: c.dtype for c in layout.columns if c.dtype != c.stored_dtype.name}
        self.record.update(num_envs=envs, dtypes=dtypes, has_gaps=layout.has_gaps)

    def check_goes_on(self, ring: Ring, fetch: Fetch) -> None:
        """JAX states are values, so a program can hold one that the store's rows never led to."""
        now = self._counters(ring, fetch)
        goes_on = now.steps >= self.steps
        if goes_on and now.steps - now.size // self.num_envs < self.steps and len(self.buffer):
            first = (self.steps - 1) * self.num_envs
            slot = first % self.capacity
            is_row = fetch(ring.numbers, slot, slot + self.num_envs) != NO_ROW
            ids = first + np.flatnonzero(is_row)
            values = [own[is_row] for own in _fetched(ring, fetch, slot, slot + self.num_envs)]
            goes_on = self._holds(ids, ring.layout, values)
        if not goes_on:
            raise StateError(
                f"this state, after {now.steps:,} steps, does not go on from the {self.steps:,} that were "
                "saved. To go back, open the store with checkpoint=number; for another run, use another path"
            )

    def _holds(self, ids: Values, layout: Layout, values: Sequence[Values]) -> bool:
        """Whether the last step has these rows, as the device would round them."""
        if not np.isin(ids, self.buffer.ids()[-self.num_envs :]).all():
            return False
        held = dict(flattened(dict(self.buffer.get(ids))))
        return all(
            np.array_equal(own, held[column.name].astype(column.dtype).astype(own.dtype), equal_nan=True)
            for column, own in zip(layout.columns, values, strict=True)
        )

    def _pass_over(self, layout: Layout, step: int) -> None:
        """The steps before this one were overwritten before any checkpoint, and still count towards ids."""
        if self._partition is None:
            shape = (self.num_envs,)
            blank = [np.zeros(shape + column.shape, column.stored_dtype) for column in layout.columns]
            self._extend(nested(layout.columns, blank), self.num_envs, None, None)
        assert self._partition is not None
        with self._engine.lock:
            self._engine.table.pass_over(self._partition, (step - self.steps) * self.num_envs)

    def _add(self, ring: Ring, fetch: Fetch, start: int, stop: int) -> None:
        layout, slots = ring.layout, (start % self.capacity, start % self.capacity + stop - start)
        values, numbers = _fetched(ring, fetch, *slots), fetch(ring.numbers, *slots)
        marks = np.where(numbers <= 0, BEGINS, 0)
        if not len(self.buffer):  # Its episodes may have begun before these rows.
            first = numbers[: self.num_envs].astype(np.int64)
            marks[: self.num_envs] = np.where(first > 0, first << STEP_BITS | CONTINUES, BEGINS)
        self._check_guessed_flags(layout, values)
        priorities = None if ring.priorities is None else fetch(ring.priorities, *slots)
        self._extend(nested(layout.columns, values), stop - start, priorities, marks)

    def _extend(self, rows: Mapping[str, Any], count: int, priorities: Any, marks: Any) -> None:
        if self._first_rows is not None:
            adopt_fields(engine_of(self._first_rows), self._engine)
        name = 0 if self._partition is None else self._partition.name
        streams = np.arange(count, dtype=np.int64) % self.num_envs
        extend_marked(self.buffer, rows, stream=streams, partition=name, priority=priorities, marks=marks)

    def _end_episodes(self, has_ended: Values) -> None:
        if (partition := self._partition) is not None:
            for stream in running_streams(self._engine.table, partition)[0]:
                if has_ended[int(stream)]:
                    self.buffer.end_episode(stream, partition.name)

    def _check_guessed_flags(self, layout: Layout, values: Sequence[Values]) -> None:
        """A `Buffer` looks at its first rows before it takes a field for a flag. The ring could not."""
        for index in self.plan.roles.guessed_flags() if self.plan else ():
            if not holds_flags(values[index]):
                name = layout.columns[index].name
                self._warn_once(
                    name,
                    f"field {name!r} is taken for a flag by its name, but holds more than 0 and 1. If it is "
                    "none, rename it, or turn its role off with roles=",
                )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            warn(message)


def _cut_at_gaps(numbers: Values, ids: Values, follows_gap: Values, envs: int) -> Values:
    """Step numbers that begin again after a missing row, since they alone keep a view from crossing it."""
    at = ids // envs - ids[0] // envs, ids % envs
    is_row, is_cut = np.zeros((2, at[0][-1] + 1, envs), bool)
    is_row[at], is_cut[at] = True, follows_gap
    is_cut[0], is_cut[1:] = False, is_cut[1:] | ~is_row[:-1]
    last_cut = np.maximum.accumulate(
        np.where(is_cut, np.arange(len(is_cut), dtype=np.int64)[:, None], -MOST_STEPS)
    )
    return np.asarray(np.minimum(numbers, at[0] - last_cut[at]))


def _narrowed(column: Column, values: Values) -> Values:
    if column.dtype != _IN_32_BITS.get(values.dtype.name):
        return values
    narrow = values.astype(column.dtype)
    if (narrow != values).any():
        raise SchemaError(
            f"field {column.name!r} is {column.dtype} here, which cannot hold the store's "
            f"{values[narrow != values][0]}. Set jax_enable_x64, and make the example's {values.dtype}"
        )
    return narrow


def _fetched(ring: Ring, fetch: Fetch, start: int, stop: int) -> list[Values]:
    fields = range(len(ring.layout.columns))
    found = ring.layout.parted(fields, lambda number: fetch(ring.blocks[number], start, stop))
    return [found[index] for index in fields]


def _check_sampler(sampler: Any) -> None:
    if sampler is not None and type(sampler) not in (Uniform, Prioritized):
        raise ValueError(
            f"a DeviceBuffer draws with rdb.Uniform() or rdb.Prioritized(), not {sampler!r}. For other "
            "samplers, use rdb.Buffer and its to_device"
        )
