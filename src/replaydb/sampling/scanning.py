"""Reads many rows a block at a time, so that memory is bounded."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from replaydb._engine.plans.plan import ReadPlan
from replaydb._engine.source import Ids, Source
from replaydb._kernels.rule import ANY_ROW_EVENLY
from replaydb._values import as_option_array
from replaydb.batch import Batch
from replaydb.sampling.pipeline import attempt
from replaydb.schema import Field, is_object, is_ragged, value_bytes

T = TypeVar("T")

_BLOCK_BYTES, _MOST_ROWS = 4 << 20, 65536
_MOST_VARYING_ROWS = 256


def block_rows(fields: Iterable[Field]) -> int:
    most, size = _MOST_ROWS, 0
    for field in fields:
        most, size = (
            _MOST_VARYING_ROWS if is_object(field) or is_ragged(field) else most,
            size + value_bytes(field),
        )
    return max(min(_BLOCK_BYTES // max(size, 1), most), 1)


def steadily(source: Source, read: Callable[[], T]) -> T:
    """For a read of several calls, between which another process may evict rows."""
    try:
        return read()
    except KeyError:
        return attempt(source, lambda _: read())


def read_live(source: Source, ids: Ids, plan: ReadPlan) -> Batch:
    """Leaves out the rows that have gone."""
    try:
        return source.read(ids, plan, None)
    except KeyError:
        return steadily(source, lambda: source.read(ids[source.are_starts(ANY_ROW_EVENLY, ids)], plan, None))


def checked_answers(answers: Any, rows: int) -> NDArray[np.bool_]:
    """What `where`'s function returned."""
    array = as_option_array(answers, "the result of where's function")
    if array.dtype.kind not in "biuf" or array.shape[:1] != (rows,) or array.size != rows:
        given = (
            f"{array.dtype} values of shape {array.shape}"
            if array.ndim
            else f"a single {type(answers).__name__}"
        )
        raise ValueError(
            f"where's function must return one bool for each of the batch's {rows:,} rows, as "
            f'lambda batch: batch["reward"] > 0 does, not {given}'
        )
    is_true: NDArray[np.bool_] = (array > 0) | (array < 0)  # NaN is false, as it is in a flag.
    return is_true.reshape(rows)
