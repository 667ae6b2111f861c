"""A buffer's whole state in memory, and snapshots of it."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from replaydb._kernels.memory.arena import Arena
from replaydb._kernels.memory.log import Log
from replaydb._kernels.read.draw import Drawer
from replaydb._kernels.table.partition import Partition
from replaydb._kernels.table.table import UNLIMITED, Table
from replaydb._kernels.write.eviction import Eviction, forget_victims
from replaydb._store import tuning
from replaydb._store.format.fields import layout_record
from replaydb._store.format.logs import HEAP, JOURNALS, ROWS, STEP_BYTES, STEPS, log_number
from replaydb._store.format.manifest import CurationRecord, Options, PartitionRecord, RandomState, State
from replaydb._store.journal import ORIGIN_BYTES, Journals, side_width


@dataclass
class Snapshot:
    """Shares its bytes with the live logs, which never change them."""

    state: State
    logs: dict[int, Log]
    version: int
    data_bytes: int
    copied_to: Sequence[Path] = ()  # The files that hold its logs, once a `save` has written them.


def _partition_record(p: Partition) -> PartitionRecord:
    curation = None if p.origins is None else CurationRecord(p.added, p.holes, p.hole_bytes)
    return PartitionRecord(p.name, p.first, p.end, p.slots, p.heap.log.start, p.heap.log.end, curation)


class Contents:
    """Callers hold `table.lock`."""

    def __init__(
        self, options: Options, store_id: str | None = None, scratch: Path | str | None = None
    ) -> None:
        """`scratch` is a directory for what outgrows memory; "" for a store that is only read."""
        self.store_id = store_id or uuid.uuid4().hex
        self.table = Table(
            Arena(tuning.MAX_BLOCK_BYTES, tuning.SPILL_BYTES * 3 // 2, tuning.SIDE_BYTES, scratch)
        )
        self.journals = Journals(self.table)
        self.options = options
        self.lottery: int | None = None  # A reservoir's own, so that sampling does not change what it keeps.
        self.reseed(None)

    def reseed(self, seed: object) -> None:
        if isinstance(seed, np.random.Generator):
            seed = seed.integers(1 << 63, size=2)
        try:
            self.drawer = Drawer(np.random.Generator(np.random.PCG64(seed)))  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise ValueError(f"seed must be None or a non-negative integer, not {seed!r}") from error

    def configure(self, options: Options, *, sampler_changed: bool = True) -> None:
        limits = options.partition_capacity
        if options.sampler and sampler_changed:
            self.table.set_sampler(options.sampler.alpha, options.sampler.eps)
        self._set_eviction(options)
        each = limits if isinstance(limits, int) else UNLIMITED
        by_name = dict(limits) if isinstance(limits, list) else {}
        before, self.options = self.options, options  # First: Ctrl-C can come as soon as the rows have gone.
        try:
            self.table.set_limits(options.capacity or UNLIMITED, each, by_name)
        except ValueError:  # It has refused them.
            self.options = before
            raise

    def _set_eviction(self, options: Options) -> None:
        table, order, by_episode = self.table, options.evict or "oldest", options.evict_by == "episode"
        if order == "reservoir" and self.lottery is None:
            self.lottery = int(self.drawer.generator.bit_generator.jumped(7).random_raw())  # type: ignore[attr-defined]
        table.curates = order != "oldest" or by_episode
        if table.curates:
            table.eviction = Eviction(table, order, by_episode, (self.lottery or 0) % (1 << 64))
        elif table.eviction is not None:
            forget_victims(table)
            table.eviction = None

    def logs(self) -> dict[int, Log]:
        logs = dict(self.journals.logs)
        for partition in self.table.partitions:
            logs[log_number(partition.index, ROWS)] = partition.rows
            logs[log_number(partition.index, STEPS)] = partition.steps
            logs[log_number(partition.index, HEAP)] = partition.heap.log
        return logs

    def rows_added(self) -> int:
        """Since the first, evicted ones included."""
        return sum(partition.added for partition in self.table.partitions)

    def data_bytes(self) -> int:
        """The live rows as they are stored, with their priorities, mutable values and origins."""
        table = self.table
        logs = (log for p in table.partitions for log in (p.rows, p.steps, p.heap.log))
        size = sum(log.end - log.start for log in logs) + side_width(table) * table.size
        for p in table.partitions if table.is_curated else ():
            heap = p.heap.log.end - p.heap.log.start
            in_holes = p.hole_bytes or heap * p.holes // max(p.end - p.first, 1)
            size += ORIGIN_BYTES * len(p) * bool(p.origins) - min(in_holes, heap)
            size -= p.holes * (table.layout.width + STEP_BYTES) if table.layout else 0
        return size

    def frozen_logs(self) -> dict[int, Log]:
        return {number: log.freeze() for number, log in self.logs().items() if log.start < log.end}

    def snapshot(self) -> Snapshot:
        with self.journals.in_use():
            return self._snapshot()

    def _snapshot(self) -> Snapshot:
        table, data_bytes = self.table, self.data_bytes()
        self.journals.record(data_bytes)
        if table.layout and table.layout.recorder:
            table.layout.recorder.restart()
        spans = {kind: (log.start, log.end) for kind, log in self.journals.logs.items()}
        state = State(
            store=self.store_id,
            options=self.options,
            layout=layout_record(table.layout.plan) if table.layout else None,
            partitions=list(map(_partition_record, table.partitions)),
            journals=[spans[kind] for kind in JOURNALS],
            logs={kind: span for kind, span in spans.items() if kind not in JOURNALS},
            random=self.random_state,
            episodes=table.episodes,
            cuts=table.cuts,
            lottery=self.lottery,
        )
        if table.prioritized:
            state.drawn_rule = table.drawn_rule and table.drawn_rule[:5]
            state.drawn_present = table.drawn_rule.present if table.drawn_rule else ()
            state.window_priority = table.window_priority
        return Snapshot(state, self.frozen_logs(), table.version, data_bytes)

    @property
    def random_state(self) -> RandomState:
        state = self.drawer.generator.bit_generator.state
        inner = state["state"]
        return RandomState(
            f"{inner['state']:032x}", f"{inner['inc']:032x}", state["has_uint32"], state["uinteger"]
        )

    @random_state.setter
    def random_state(self, saved: RandomState) -> None:
        self.drawer.generator.bit_generator.state = {
            "bit_generator": "PCG64",
            "state": {"state": int(saved.state, 16), "inc": int(saved.increment, 16) | 1},
            "has_uint32": saved.has_uint32,
            "uinteger": saved.uinteger,
        }

    def close(self) -> None:
        self.table.close()
        self.journals = Journals(self.table)
