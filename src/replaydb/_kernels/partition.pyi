from replaydb._kernels.log import Log
from replaydb._kernels.sharing import Heap
from replaydb._kernels.side import SideColumn
from replaydb._kernels.streams import Streams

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
    mutable: SideColumn | None
    priorities: SideColumn | None
    def __len__(self) -> int: ...
