"""Finds the episodes in a flat dataset's blocks of steps, and their next observations."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels import BEGINS, GAP
from replaydb.formats._columns import FLAGS, Flags, leaves, renamed, step_endings
from replaydb.formats._source import warn

_START_FLAGS = ("episode_starts", "is_first")


@dataclass(frozen=True)
class Steps:
    """Consecutive rows by flat name. A row in `gaps` does not follow the one before; one in `begins` does."""

    rows: dict[str, Any]
    count: int
    gaps: Flags
    begins: Flags

    def marks(self) -> NDArray[np.uint8]:
        return np.where(self.gaps, GAP, np.where(self.begins, BEGINS, 0)).astype(np.uint8)

    def select(self, index: NDArray[np.intp]) -> "Steps":
        rows = {name: _select(values, index) for name, values in self.rows.items()}
        return Steps(rows, len(index), self.gaps[index], self.begins[index])

    def __add__(self, later: "Steps") -> "Steps":
        rows = {name: _join(values, later.rows[name]) for name, values in self.rows.items()}
        return Steps(
            rows, self.count + later.count, _join(self.gaps, later.gaps), _join(self.begins, later.begins)
        )


def _select(values: Any, index: NDArray[np.intp]) -> Any:
    return [values[i] for i in index] if isinstance(values, list) else values[index]


def _join(earlier: Any, later: Any) -> Any:
    return earlier + later if isinstance(earlier, list) else np.concatenate([earlier, later])


def role_names(roles: Mapping[str, str]) -> dict[str, str]:
    """The renaming that gives each role replaydb's name."""
    return {name: role for role, name in roles.items()}


def mark_episodes(blocks: Iterable[Steps], roles: Mapping[str, str], limit: int | None) -> Iterator[Steps]:
    """Sets `begins` after each row that ends an episode, and truncates episodes at `limit` steps."""
    ended_before, age, last_next = False, 0, dict[str, Any]()
    for steps in blocks:
        rows, n = steps.rows, steps.count
        if "truncated" in roles and not leaves(rows, roles["truncated"]):
            rows |= _blank_truncations(rows, roles, n)
        ended = np.logical_or(*step_endings(rows, roles, n))
        begins = np.append(ended_before, ended[:-1])
        for name in _START_FLAGS:
            if isinstance(rows.get(name), np.ndarray) and rows[name].size == n:
                begins |= rows[name].reshape(n) != 0
        jumps = _jumps(rows, roles, n, last_next)
        if limit is not None:
            positions = np.arange(n)
            starts = np.maximum.accumulate(np.where(begins | jumps | steps.gaps, positions, -age))
            ages = positions - starts + 1
            timeouts = ages % limit == 0
            _truncate(rows, roles, timeouts)
            begins[1:] |= timeouts[:-1]
            ended |= timeouts
            age = int(ages[-1])
        ended_before = bool(ended[-1])
        yield Steps(rows, n, steps.gaps | (jumps & ~begins), begins)


def _blank_truncations(rows: Mapping[str, Any], roles: Mapping[str, str], n: int) -> dict[str, Flags]:
    """Shaped like the flags that the dataset does have, which may be one for each agent."""
    model = next((roles[role] for role in FLAGS if role != "truncated" and role in roles), "")
    names = {model: roles["truncated"]}
    blank = {renamed(name, names): np.zeros_like(rows[name]) for name in leaves(rows, model)}
    return blank or {roles["truncated"]: np.zeros(n, np.bool_)}


def _truncate(rows: Mapping[str, Any], roles: Mapping[str, str], where: Flags) -> None:
    for name in leaves(rows, roles["truncated"]):
        rows[name][where] = True


def _jumps(rows: Mapping[str, Any], roles: Mapping[str, str], n: int, last_next: dict[str, Any]) -> Flags:
    """Where an observation is not the one that the step before led to. `last_next` carries over blocks."""
    jumps = np.zeros(n, np.bool_)
    if "obs" not in roles or "next_obs" not in roles:
        return jumps
    for name in leaves(rows, roles["obs"]):
        now, after = rows[name], rows.get(renamed(name, {roles["obs"]: roles["next_obs"]}))
        if isinstance(now, np.ndarray) and isinstance(after, np.ndarray) and now.shape == after.shape:
            if now.dtype.kind == after.dtype.kind == "f":
                coarser = min(now.dtype, after.dtype, key=lambda dtype: dtype.itemsize)
                now, after = now.astype(coarser, copy=False), after.astype(coarser, copy=False)
            expected = np.concatenate([last_next.get(name, now[:1]), after[:-1]])
            differs = (now != expected) & ((now == now) | (expected == expected))
            jumps |= differs.any(axis=tuple(range(1, now.ndim)))
            last_next[name] = after[-1:]
    return jumps


def add_next_observations(blocks: Iterable[Steps], roles: Mapping[str, str]) -> Iterator[Steps]:
    """Gives each row the following row's observation.

    No file holds the one after an episode's last row. A terminal row needs none, and repeats its own.
    Any other last row is dropped, and the row before it becomes the truncated one.
    """
    held: Steps | None = None
    dropped, gap_before = 0, False
    blocks = iter(blocks)
    while True:
        block = next(blocks, None)
        steps = held + block if held and block else held or block
        if steps is None:
            break
        n = steps.count
        # A row's fate depends on the two after it, so the last two wait for the next block.
        settled = n if block is None else max(n - 2, 0)
        held = steps.select(np.arange(settled, n))
        terminal, truncated = step_endings(steps.rows, roles, n)
        last = np.append((steps.begins | steps.gaps)[1:], True)
        drop = last & ~terminal
        _truncate(steps.rows, roles, np.append(drop[1:] & truncated[1:], False) & ~last)
        after_drop = np.append(gap_before, drop[:-1])
        keep = np.flatnonzero(~drop[:settled])
        kept = Steps(steps.rows, n, steps.gaps | after_drop, steps.begins).select(keep)
        for name in leaves(steps.rows, roles["obs"]):
            kept.rows["next_" + name] = _select(steps.rows[name], np.where(last[keep], keep, keep + 1))
        yield kept
        dropped += settled - len(keep)
        if block is None:
            break
        gap_before = bool(after_drop[settled])
    if dropped:
        warn(
            f"{dropped:,} rows were left out: each ends an episode unterminated, and has no next observation."
        )
