from collections.abc import Callable

from replaydb._kernels.table.table import Table
from replaydb.distributed._processes.area import Area

class Inbox:
    ring: Area
    streams: list[str]
    partitions: list[int | str]
    failure: Exception | None
    pending: bool
    busy: bool
    def __init__(self, table: Table, ring: Area) -> None: ...
    def take(self, make_room: Callable[[], None]) -> bool: ...
