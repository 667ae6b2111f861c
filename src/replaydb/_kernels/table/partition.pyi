from replaydb._kernels.memory.log import Log
from replaydb._kernels.memory.side import SideColumn
from replaydb._kernels.table.heap import Heap
from replaydb._kernels.table.streams import Streams

class Partition:
    name: int | str
    index: int
    first: int
    end: int
    slots: int
    limit: int
    exempt: bool
    rows: Log
    steps: Log
    heap: Heap
    streams: Streams
    groups: list[SideColumn | None]
    priorities: SideColumn | None
    origins: SideColumn | None
    holes: int
    hole_bytes: int
    added: int
    def __len__(self) -> int: ...
    def new_group(self, width: int) -> SideColumn: ...
