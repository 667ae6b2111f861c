from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from replaydb._kernels.table.table import Table
from replaydb.distributed._processes.area import Area

class Outbox:
    _lanes: dict[int | str, dict[int | str, int]]
    _needs_flush: bool
    def __init__(self, table: Table, ring: Area, counts: Area | None) -> None: ...
    def _note(self, note: bytes) -> None: ...

class Adder:
    def __init__(self, outbox: Outbox) -> None: ...
    def add(
        self,
        row: Mapping[str, Any] | None = None,
        /,
        *,
        stream: int | str = 0,
        partition: int | str = 0,
        priority: float | None = None,
        **fields: Any,
    ) -> None:
        """As `Buffer.add`, but it returns None: the owner gives the row its id when it takes it in."""
    def extend(
        self,
        rows: Mapping[str, Any] | None = None,
        /,
        *,
        stream: Any = 0,
        partition: Any = 0,
        priority: ArrayLike | None = None,
        **fields: Any,
    ) -> None:
        """As `Buffer.extend`, but it returns None: the owner gives the rows their ids."""
