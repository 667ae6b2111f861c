from typing import Any

from replaydb._kernels.memory.layout import Layout
from replaydb._kernels.table.streams import Streams

class Boundaries:
    were_apart: bool
    def __init__(self, layout: Layout, plan: object) -> None: ...
    def remember(self, streams: Streams, names: list[int | str], stored: list[Any]) -> None: ...
