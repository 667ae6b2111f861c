from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from replaydb._kernels.memory.layout import Layout
from replaydb._kernels.table.table import Table

_T = TypeVar("_T")

class Limit(Generic[_T]):
    limiter: _T | None

class Writer:
    def __init__(
        self,
        table: Table,
        infer_layout: Callable[[Mapping[str, Any], bool], Layout | None],
        make_room: Callable[[], None],
        limit: Limit[Any],
    ) -> None: ...
    def __len__(self) -> int: ...
    def add(
        self,
        row: Mapping[str, Any] | None = None,
        /,
        *,
        stream: int | str = 0,
        partition: int | str = 0,
        priority: float | None = None,
        **fields: Any,
    ) -> int: ...
    def extend(
        self,
        rows: Mapping[str, Any] | None = None,
        /,
        *,
        stream: Any = 0,
        partition: Any = 0,
        priority: ArrayLike | None = None,
        **fields: Any,
    ) -> NDArray[np.int64]: ...

def extend_marked(
    writer: Writer,
    rows: Mapping[str, Any],
    *,
    stream: Any = 0,
    partition: Any = 0,
    priority: ArrayLike | None = None,
    marks: ArrayLike | None = None,
) -> NDArray[np.int64]: ...
def as_priorities(priorities: object) -> NDArray[np.float64]: ...
