from typing import Any

from replaydb._kernels.lock import Lock
from replaydb._kernels.memory.arena import Arena
from replaydb._kernels.memory.layout import Layout
from replaydb._kernels.memory.log import Log
from replaydb._kernels.memory.side import SideColumn
from replaydb._kernels.rule import StartRule
from replaydb._kernels.table.partition import Partition

MAX_PARTITIONS: int
UNLIMITED: int

class Table:
    lock: Lock
    arena: Arena
    layout: Layout | None
    partitions: list[Partition]
    by_name: dict[int | str, Partition]
    size: int
    capacity: int
    version: int
    rewrites: int
    eviction: Any
    curates: bool
    is_curated: bool
    episodes: int
    cuts: int
    write_refusal: str | None
    prioritized: bool
    reading: int
    journals: list[Log]
    drawn_rule: StartRule | None
    window_priority: float | None
    def __init__(self, arena: Arena) -> None: ...
    def set_layout(self, layout: Layout | None) -> None: ...
    def change_layout(self, layout: Layout, new_groups: list[list[SideColumn]]) -> None: ...
    def set_limits(self, capacity: int, default_limit: int, limits: dict[int | str, int]) -> None: ...
    def set_sampler(self, alpha: float, eps: float) -> None: ...
    def restore(
        self,
        name: int | str,
        first: int,
        end: int,
        slots: int,
        heap_start: int,
        heap_end: int,
        priorities: bool,
        curation: object,
    ) -> Partition: ...
    def evict(self, count: int, partition: Partition | None = None) -> None: ...
    def clear(self, partitions: list[Partition]) -> None: ...
    def pass_over(self, partition: Partition, count: int) -> None: ...
    def close(self) -> None: ...
    def highest_priority(self) -> float: ...
    def check_writable(self) -> int: ...
    def check_priority(self, priority: float) -> int: ...
