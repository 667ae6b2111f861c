"""Reads `terminated`, `truncated` and `done` as one pair of booleans per agent."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.read.returns import terminations
from replaydb._store.format.plan import Plan

_TERMINATES = np.array(terminations(), bool)


def flag_columns(plan: Plan) -> list[int]:
    return sorted({cell.column for cell in plan.flags})


def endings(
    plan: Plan, values: dict[int, Any], lead: tuple[int, ...]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """(ended, terminated), each `[*lead, agents]`, from the flag columns' values by column index."""
    raised = np.zeros((*lead, max(len(plan.agents), 1)), np.uint8)
    for cell in plan.flags:
        flags = values[cell.column].reshape(*lead, plan.columns[cell.column].size // cell.size)
        raised[..., cell.agent] |= (flags[..., cell.offset // cell.size] != 0).view(np.uint8) << cell.kind
    return raised != 0, _TERMINATES.take(raised)
