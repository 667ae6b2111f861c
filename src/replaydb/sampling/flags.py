"""Reads `terminated`, `truncated` and `done` as one pair of booleans per agent."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._store.format.plan import DONE_ALONE, TERMINATED_FLAG, TRUNCATED_FLAG, Plan


def flag_columns(plan: Plan) -> list[int]:
    return sorted({cell.column for cell in plan.flags})


def terminated_rows(plan: Plan, values: dict[int, Any]) -> NDArray[np.bool_] | None:
    """`endings(...)[1]`, quickly, for flags that are not per agent. None where there is no such flag."""
    raised: dict[int, Any] = {
        cell.kind: values[cell.column].astype(bool, copy=False).ravel() for cell in plan.flags
    }
    if DONE_ALONE in raised and TRUNCATED_FLAG in raised:
        raised[DONE_ALONE] = raised[DONE_ALONE] > raised[TRUNCATED_FLAG]
    return raised.get(TERMINATED_FLAG, raised.get(DONE_ALONE))


def endings(
    plan: Plan, values: dict[int, Any], lead: tuple[int, ...]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """(ended, terminated), each `[*lead, agents]`, from the flag columns' values by column index."""
    raised: Any = np.zeros((DONE_ALONE + 1, *lead, max(len(plan.agents), 1)), bool)
    for cell in plan.flags:
        raised[cell.kind, ..., cell.agent] = values[cell.column].reshape(*lead, -1)[
            ..., cell.offset // cell.size
        ]
    return raised.any(axis=0), raised[TERMINATED_FLAG] | (raised[DONE_ALONE] > raised[TRUNCATED_FLAG])
