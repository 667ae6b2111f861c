"""Finds the episodes in a flat dataset's blocks of steps, and their next observations."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb._kernels import BEGINS, GAP
from replaydb._roles import Declared
from replaydb.formats._columns import (
    FLAGS,
    STANDARD_NAMES,
    Flags,
    leaves,
    raised,
    raised_by_role,
    renamed,
    step_endings,
)
from replaydb.schema import PRESENCE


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
        rows = {name: selected(values, index) for name, values in self.rows.items()}
        return Steps(rows, len(index), self.gaps[index], self.begins[index])

    def __add__(self, later: "Steps") -> "Steps":
        rows = {name: _join(values, later.rows[name]) for name, values in self.rows.items()}
        return Steps(
            rows, self.count + later.count, _join(self.gaps, later.gaps), _join(self.begins, later.begins)
        )


def selected(values: Any, index: NDArray[np.intp]) -> Any:
    return [values[i] for i in index] if isinstance(values, list) else values[index]


def _join(earlier: Any, later: Any) -> Any:
    return earlier + later if isinstance(earlier, list) else np.concatenate([earlier, later])


def role_names(roles: Mapping[str, str], names: Iterable[str] = ()) -> dict[str, str]:
    """The renaming that gives each role replaydb's name, unless another of `names` has that."""
    taken = {name.partition("/")[0] for name in names} - {roles.get(role) for role in STANDARD_NAMES}
    return {roles[role]: role for role in STANDARD_NAMES if role in roles and role not in taken}


def renamed_roles(declared: Declared, names: Mapping[str, str]) -> dict[str, Any]:
    """Roles that were declared by the file's names, for the buffer's."""

    def each(given: Any) -> Any:
        if isinstance(given, dict):
            return {each(name): each(after) for name, after in given.items()}
        return list(map(each, given)) if isinstance(given, list) else given and renamed(given, names)

    return {role: given if role == "agents" else each(given) for role, given in declared.items()}


def mark_episodes(blocks: Iterable[Steps], roles: Mapping[str, str], limit: int | None) -> Iterator[Steps]:
    """Sets `begins` after each row that ends an episode, and truncates episodes at `limit` steps."""
    ended_before, apart_before, age, last = False, False, 0, dict[str, Any]()
    for steps in blocks:
        rows, n = steps.rows, steps.count
        if not n:
            yield steps
            continue
        if "truncated" in roles and not leaves(rows, roles["truncated"]):
            rows |= _blank_truncations(rows, roles, n)
        ended = np.logical_or(*step_endings(rows, roles, n))
        begins = steps.begins | np.append(ended_before, ended[:-1])
        begins |= _announced_starts(rows, roles, n, last)
        # After one agent's end, the buffer compares the others' observations one by one.
        apart = _some_have_stopped(rows, roles, n) & ~ended
        jumps = jumps_in(rows, roles, n, last) & ~np.append(apart_before, apart[:-1])
        apart_before = bool(apart[-1])
        if limit is not None:
            positions = np.arange(n, dtype=np.int64)
            starts = np.maximum.accumulate(np.where(begins | jumps | steps.gaps, positions, -age))
            ages = positions - starts + 1
            timeouts = ages % limit == 0
            _truncate(rows, roles, timeouts)
            begins[1:] |= timeouts[:-1]
            ended |= timeouts
            age = int(ages[-1])
        ended_before = bool(ended[-1])
        yield Steps(rows, n, steps.gaps | (jumps & ~begins), begins)


def _some_have_stopped(rows: Mapping[str, Any], roles: Mapping[str, str], n: int) -> Flags:
    if leaves(rows, PRESENCE):
        return np.ones(n, np.bool_)
    return np.asarray(
        np.hstack([np.zeros((n, 1), np.bool_), *raised_by_role(rows, roles, n).values()]).any(axis=1)
    )


def _announced_starts(
    rows: Mapping[str, Any], roles: Mapping[str, str], n: int, last: dict[str, Any]
) -> Flags:
    """Where `first` is raised, or the episode's id changes. `last` carries over blocks."""
    starts = np.zeros(n, np.bool_)
    firsts = [rows[name] for name in leaves(rows, roles.get("first")) if isinstance(rows[name], np.ndarray)]
    if firsts:
        starts |= np.hstack([raised(own, n) for own in firsts]).all(axis=1)
    for name in leaves(rows, roles.get("episode")):
        if isinstance(rows[name], list) or rows[name].size == n:
            ids = (
                np.fromiter(map(repr, rows[name]), object, n)
                if isinstance(rows[name], list)
                else rows[name].reshape(n)
            )
            starts |= _differ(ids, np.concatenate([last.get(name, ids[:1]), ids[:-1]]))
            last[name] = ids[-1:]
    return starts


def _differ(now: NDArray[Any], expected: NDArray[Any]) -> Flags:
    differs = (now != expected) & ((now == now) | (expected == expected))
    return np.asarray(differs.any(axis=tuple(range(1, now.ndim))))


def _blank_truncations(rows: Mapping[str, Any], roles: Mapping[str, str], n: int) -> dict[str, Flags]:
    """Shaped like the flags that the dataset does have, which may be one for each agent."""
    model = next((roles[role] for role in FLAGS if role != "truncated" and role in roles), "")
    names = {model: roles["truncated"]}
    blank = {renamed(name, names): np.zeros_like(rows[name]) for name in leaves(rows, model)}
    return blank or {roles["truncated"]: np.zeros(n, np.bool_)}


def _truncate(rows: dict[str, Any], roles: Mapping[str, str], where: Flags) -> None:
    for name in leaves(rows, roles["truncated"]):
        rows[name] = np.array(rows[name])  # The file's own array may be read-only.
        rows[name][where] = True


def jumps_in(rows: Mapping[str, Any], roles: Mapping[str, str], n: int, last_next: dict[str, Any]) -> Flags:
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
            jumps |= _differ(now, np.concatenate([last_next.get(name, now[:1]), after[:-1]]))
            last_next[name] = after[-1:]
    return jumps


def add_next_observations(
    blocks: Iterable[Steps], roles: Mapping[str, str], observed: Iterable[str], dropped: Counter[str]
) -> Iterator[Steps]:
    """Gives each row the following row's observation.

    No file holds the one after an episode's last row. A terminal row needs none, and repeats its own.
    Any other last row is dropped, and the row before it becomes the truncated one.
    """
    held: Steps | None = None
    gap_before = False
    blocks = iter(blocks)
    while True:
        block = next(blocks, None)
        steps = held + block if held and block else held or block
        if steps is None:
            break
        n = steps.count
        # A row's fate depends on the two after it, so the last two wait for the next block.
        settled = n if block is None else max(n - 2, 0)
        held = steps.select(np.arange(settled, n, dtype=np.int64))
        terminal, truncated = step_endings(steps.rows, roles, n)
        last = np.append((steps.begins | steps.gaps)[1:], True)
        drop = last & ~terminal
        _truncate(steps.rows, roles, np.append(drop[1:] & truncated[1:], False) & ~last)
        after_drop = np.append(gap_before, drop[:-1])
        keep = np.flatnonzero(~drop[:settled])
        kept = Steps(steps.rows, n, steps.gaps | after_drop, steps.begins).select(keep)
        for name in observed:
            kept.rows["next_" + name] = selected(steps.rows[name], np.where(last[keep], keep, keep + 1))
        yield kept
        dropped["last rows"] += settled - len(keep)
        if block is None:
            break
        gap_before = bool(after_drop[settled])


def without_reset_rows(
    blocks: Iterable[Steps], led_to: Collection[str], with_next: Collection[str]
) -> Iterator[Steps]:
    """Makes a step of each two rows of an episode. Only `led_to` comes from the later one."""
    held: Steps | None = None
    for block in blocks:
        steps = held + block if held else block
        held = steps.select(np.array([steps.count - 1], np.int64))
        later = np.flatnonzero(~(steps.begins | steps.gaps)[1:]) + 1
        made = steps.select(later - 1)
        made.rows.update({name: selected(steps.rows[name], later) for name in led_to})
        made.rows.update({f"next_{name}": selected(steps.rows[name], later) for name in with_next})
        yield made
