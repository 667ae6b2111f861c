"""Hindsight experience replay."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels.index.links import pick_in_episode
from replaydb._kernels.read.gather import gather
from replaydb._kernels.table.table import Table
from replaydb._values import as_array, as_real, conform
from replaydb.errors import SchemaError
from replaydb.sampling.selection import Selection
from replaydb.sampling.view import Built, View
from replaydb.schema import value_bytes

__all__ = ["Hindsight"]

GoalFunction = Callable[[NDArray[Any], NDArray[Any]], Any]

_ACHIEVED, _DESIRED = "next_obs/achieved_goal", ("obs/desired_goal", "next_obs/desired_goal")


@dataclass(frozen=True)
class Hindsight(View):
    """Gives each row, with probability `ratio`, a goal that its episode did achieve.

    The goal is `next_obs["achieved_goal"]` at this step or a later one (`"future"`), the last (`"final"`), or
    any (`"episode"`). `reward_fn` and `terminated_fn` take batches of (achieved, desired) goals, and are
    called on the relabelled rows only.
    """

    reward_fn: GoalFunction
    strategy: Literal["future", "final", "episode"] = field(default="future", kw_only=True)
    ratio: float = field(default=0.8, kw_only=True)
    terminated_fn: GoalFunction | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.strategy, str) or self.strategy not in ("future", "final", "episode"):
            raise ValueError(f'strategy is "future", "final" or "episode", not {self.strategy!r}')
        if not callable(self.reward_fn) or not (self.terminated_fn is None or callable(self.terminated_fn)):
            raise TypeError("reward_fn and terminated_fn are functions of (achieved, desired)")
        object.__setattr__(self, "ratio", as_real(self.ratio, "ratio", 1))

    def _check(self, selection: Selection) -> None:
        fields = selection.schema.by_name()
        for name in (_ACHIEVED, *_DESIRED, "reward"):
            if name not in fields or not value_bytes(fields[name]):
                raise SchemaError(
                    f"Hindsight needs a field {name!r} of numbers; the buffer has {list(fields)}"
                )
            if name in _DESIRED and fields[name].shape != fields[_ACHIEVED].shape:
                raise SchemaError(f"Hindsight needs {name!r} to have the shape of {_ACHIEVED!r}")
        if self.terminated_fn and not {"terminated", "done"} & fields.keys():
            raise SchemaError("Hindsight's terminated_fn needs a field 'terminated' or 'done' to set")

    def _build(
        self, table: Table, selection: Selection, ids: NDArray[np.int64], generator: np.random.Generator
    ) -> Built:
        names = selection.schema.names
        values = gather(table, selection.columns, ids)
        selected = {names[index]: value for index, value in zip(selection.indexes, values, strict=True)}
        rows = np.flatnonzero(generator.random(len(ids)) < self.ratio)
        if len(rows) == 0:
            return Built(values, ids.shape)

        def read(name: str, at: NDArray[np.int64]) -> Any:
            return gather(table, [selection.layout.columns[names.index(name)]], at)[0]

        def relabel(name: str, result: Any) -> None:
            if name in selected:
                target, result = selected[name], as_array(result, name)
                if result.size == len(rows) * target[0].size:
                    result = result.reshape(len(rows), *target.shape[1:])
                elif result.shape == (len(rows),):  # One value for all of a row's agents.
                    result = np.broadcast_to(result, (*target.shape[:0:-1], len(rows))).T
                else:
                    raise SchemaError(
                        f"Hindsight needs a {name} for each of {len(rows)} rows, not {result.shape}"
                    )
                target[rows] = conform(result, name, target.shape[1:], target.dtype, many=True)

        fractions = np.ones(len(rows)) if self.strategy == "final" else generator.random(len(rows))
        goals = read(_ACHIEVED, pick_in_episode(table, ids[rows], fractions, self.strategy == "episode"))
        achieved = read(_ACHIEVED, ids[rows])
        for name in _DESIRED:
            relabel(name, goals)
        relabel("reward", self.reward_fn(achieved.copy(), goals.copy()))  # It may work in place.
        if self.terminated_fn:
            terminated = as_array(self.terminated_fn(achieved, goals), "terminated").astype(bool)
            relabel("terminated", terminated)
            if "done" in selected:
                relabel("done", terminated)
                if "truncated" in names:
                    done = selected["done"]
                    done[rows] = np.logical_or(done[rows].T, read("truncated", ids[rows]).T).T
        return Built(values, ids.shape)
