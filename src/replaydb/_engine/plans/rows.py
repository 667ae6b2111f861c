"""The rows that a plan is carried out on: a table's, or a few that have been fetched from one."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.index.links import count_steps, follow
from replaydb._kernels.memory.layout import Column
from replaydb._kernels.read.gather import gather_named
from replaydb._kernels.read.walk import begins, walk
from replaydb._kernels.table.table import Table

Ids = NDArray[np.int64]
Flags = NDArray[np.bool_]
Columns = dict[int, Column]
Values = dict[int, Any]  # By column index: arrays of the ids' shape, or flat lists.


class RowAccess(Protocol):
    """The calls are the kernels' of the same names."""

    has_stand_ins: bool

    @property
    def table(self) -> Table | None: ...
    def gather(self, columns: Columns, ids: Ids, pad: bool = False, /) -> Values: ...
    def follow(self, ids: Ids, length: int, cross: bool, mark: bool, /) -> tuple[Ids, Ids, Ids, Any]: ...
    def count_steps(self, ids: Ids, most: int, /) -> Ids: ...
    def walk(self, ids: Ids, offsets: Ids, cross: bool, edge: bool, /) -> tuple[Ids, Flags]: ...
    def begins(self, ids: Ids, /) -> Flags: ...


class TableRows:
    def __init__(self, table: Table, gather: Callable[..., Values] = gather_named) -> None:
        self.table, self.has_stand_ins = table, gather is not gather_named
        self.gather, self.follow = partial(gather, table), partial(follow, table)
        self.count_steps, self.walk = partial(count_steps, table), partial(walk, table)
        self.begins = partial(begins, table)


class FetchedRows:
    """Runs of consecutive steps, end to end. An id is a position in them, and the last of all is padding."""

    table = None
    has_stand_ins = False

    def __init__(self, values: Values, first: Flags, lowest: Ids, highest: Ids) -> None:
        """`lowest` and `highest` are the furthest that each position's episode reaches."""
        self._values, self._first, self._lowest, self._highest = values, first, lowest, highest

    def gather(self, columns: Columns, ids: Ids, pad: bool = False, /) -> Values:
        def taken(values: Any) -> Any:
            return [values[at] for at in ids.flat] if isinstance(values, list) else values[ids]

        return {index: taken(self._values[index]) for index in columns}

    def follow(self, ids: Ids, length: int, cross: bool, mark: bool, /) -> tuple[Ids, Ids, Ids, Any]:
        steps = self.walk(ids, np.arange(length, dtype=np.int64), cross, False)[0]
        lengths = self.count_steps(ids, length)
        return steps, ids + lengths - 1, lengths, self.begins(steps)

    def count_steps(self, ids: Ids, most: int, /) -> Ids:
        return np.minimum(self._highest[ids] - ids + 1, most)

    def walk(self, ids: Ids, offsets: Ids, cross: bool, edge: bool, /) -> tuple[Ids, Flags]:
        wanted = ids[:, None] + offsets
        nearest = np.clip(wanted, self._lowest[ids, None], self._highest[ids, None])
        return nearest if edge else np.where(nearest == wanted, wanted, -1), nearest == wanted

    def begins(self, ids: Ids, /) -> Flags:
        return self._first[ids]
