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
        infer_layout: Callable[[Mapping[str, Any], bool, tuple[Any, ...]], Layout | None],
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
    ) -> int:
        """Stores one row, and returns its id. The values are copied.

        The first row sets the fields, and later rows must have the same. `Field` says which values are
        accepted, and `Episode` where episodes end.

        Args:
            row: The fields as a dict, which may nest. A TensorDict or a Tianshou batch will do.
            stream: Which environment the row is from. Give each environment its own.
            partition: Which task or source of data it belongs to.
            priority: For a buffer that keeps priorities. By default, the highest now in the buffer.
            **fields: The fields as keywords, instead of `row` or beside it.

        Raises:
            SchemaError: A field is missing or unknown, or a value does not fit. Nothing is stored.
            CapacityError: The limits in `partition_capacity` leave the row no room.

        Examples:
            >>> buf = rdb.Buffer(1000)
            >>> buf.add(obs=np.zeros(4), action=1, reward=0.5, next_obs=np.ones(4), terminated=False)
            0
        """
    def extend(
        self,
        rows: Mapping[str, Any] | None = None,
        /,
        *,
        stream: Any = 0,
        partition: Any = 0,
        priority: ArrayLike | None = None,
        **fields: Any,
    ) -> NDArray[np.int64]:
        """Stores many rows, as `add` would in order, and returns their ids as int64 `[rows]`.

        Args:
            rows: The fields as a dict, each `[rows, ...]`. A ragged or object field is a list.
            stream: One name, or one for each row. A step of n environments is `stream=np.arange(n)`.
            partition: One name, or one for each row.
            priority: One number, or one for each row.
            **fields: The fields as keywords, instead of `rows` or beside it.

        Raises:
            SchemaError: As for `add`, or the fields differ in their number of rows. Nothing is stored.

        Examples:
            >>> buf = rdb.Buffer(1000)
            >>> buf.extend(obs=np.zeros((3, 4)), reward=np.ones(3), stream=np.arange(3)).tolist()
            [0, 1, 2]
        """

def extend_marked(
    writer: Writer,
    rows: Mapping[str, Any],
    *,
    stream: Any = 0,
    partition: Any = 0,
    priority: ArrayLike | None = None,
    marks: ArrayLike | None = None,
) -> NDArray[np.int64]: ...
def check_options(
    table: Table, rows: int, many: bool, stream: Any, partition: Any, priority: Any
) -> None: ...
def as_priorities(priorities: object) -> NDArray[np.float64]: ...
