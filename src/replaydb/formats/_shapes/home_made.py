"""The options that say which shape a home-made file has."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaydb.formats import _table
from replaydb.formats._columns import find_roles
from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.advice import proven_axes
from replaydb.formats._shapes.dataset import Arrays, Dataset, Part, Run
from replaydb.formats._shapes.layouts import Opener
from replaydb.formats._shapes.masks import mask_roles
from replaydb.formats._shapes.options import optional_count
from replaydb.formats._source import FormatError, Importer
from replaydb.formats._table_attrs import ATTR_PREFIXES, read_attrs
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.opening import open_tree
from replaydb.formats._trees.tree import Tree
from replaydb.schema import PRESENCE

SHAPE_OPTIONS = ("episodes", "episode_ends", "axes", "num_envs", "reset_row")
_AXES = (("episode", "step"), ("step", "env"), ("env", "step"))


def home_made(
    name: str,
    looks_for: str,
    detect: Callable[[Path], bool],
    opener: Opener = open_tree,
    by_default: Callable[[Path, Any], Dataset | None] = lambda *_: None,
) -> Importer:
    """A general importer. Without options a file is flat, unless `by_default(path, roles)` says otherwise."""

    def describe(
        path: Path,
        *,
        episodes: str | bool | None = None,
        episode_ends: str | Sequence[int] | None = None,
        axes: Sequence[str] | None = None,
        num_envs: int | None = None,
        reset_row: bool = False,
        rows: int | None = None,
        roles: Any = None,
    ) -> Dataset:
        num_envs = optional_count(num_envs, "num_envs")
        given = {
            "episodes": episodes or None,
            "episode_ends": episode_ends,
            "axes": axes,
            "num_envs": num_envs,
        }
        if len(chosen := [option for option, value in given.items() if value is not None]) > 1:
            raise ValueError(f"{chosen[0]} and {chosen[1]} describe different shapes of file. Pass only one.")
        if episodes:
            dataset = _by_episode(path, episodes, opener)
        elif episode_ends is not None:
            dataset = Dataset(layouts.in_file(path, lambda tree: _indexed(tree, episode_ends, rows), opener))
        elif axes is not None:
            dataset = _two_axes(path, axes, opener, rows)
        elif not (num_envs or reset_row) and (axes := proven_axes(opener(path).arrays())):
            note = f"Next observations follow on along the second axis, so it was read with axes={axes}"
            dataset = dataclasses.replace(_two_axes(path, axes, opener, rows), notes=lambda: [note])
        else:
            dataset = by_default(path, roles or {}) or flat_file(path, opener)
            parts = [
                layouts.with_run(part, lambda run: _in_turns(run, rows, num_envs)) for part in dataset.parts
            ]
            dataset = dataclasses.replace(dataset, parts=parts)
        return dataclasses.replace(dataset, reset_row=reset_row)

    return Importer(name, looks_for, detect, describe, general=True)


def _first_rows(arrays: Arrays, rows: int | None, extra: int = 1) -> Arrays:
    """Of the arrays that have a row for each step, or `extra` more."""
    lengths = [array.shape[0] for array in arrays.values() if array.shape]
    if rows is None or not lengths:
        return arrays
    usual = max(sorted(set(lengths)), key=lengths.count)
    count = usual - extra if usual - extra in lengths else usual
    kept = {count: rows, count + extra: rows + extra}
    return {
        name: own.rows(0, kept[own.length]) if own.length in kept else own for name, own in arrays.items()
    }


def _in_turns(run: Run, rows: int | None, num_envs: int | None) -> Run:
    return dataclasses.replace(run, arrays=_first_rows(run.arrays, rows, num_envs or 1), num_envs=num_envs)


def own_arrays(tree: Tree) -> dict[str, FileArray]:
    """With the file's attributes, for meta."""
    attrs = {
        _table.METADATA + key: FileArray((), np.dtype(object), lambda *_, value=value: value)
        for key, value in tree.attrs.items()
    }
    return tree.arrays() | attrs


def flat_file(
    path: Path, opener: Opener = open_tree, arrays: Callable[[Tree], Arrays] = own_arrays
) -> Dataset:
    """Episodes end to end, with what an export of replaydb's has added."""
    tree = opener(path)

    def found(name: str) -> FileArray | None:
        return node if isinstance(node := tree.get(name), FileArray) else None

    roles = dict(_table.exported_roles(path, found(_table.ROLES)))
    if agents := _table.presences(path, found(_table.AGENT_NAMES), found(_table.PRESENCE_COLUMN)):
        roles["agents"] = [*(roles.get("agents") or ()), *agents]
    roles = roles or (mask_roles(arrays(tree)) if "masks" in tree else {})
    return Dataset(layouts.in_file(path, lambda tree: _flat_run(path, arrays(tree)), opener), roles=roles)


def _flat_run(path: Path, arrays: Arrays) -> Run:
    own = _table.with_ragged_joined(path, arrays)
    partitions = _table.partition_names(path, own)
    agents = _table.presences(path, own.pop(_table.AGENT_NAMES, None), own.pop(_table.PRESENCE_COLUMN, None))
    own |= {f"{PRESENCE}/{agent}": FileArray.of(present) for agent, present in agents.items()}
    attrs = read_attrs(
        path, {name: own.pop(name).whole() for name in list(own) if name.startswith(ATTR_PREFIXES)}
    )
    own = {name: array for name, array in own.items() if name not in (_table.ROLES, _table.PARTITION_NAMES)}
    return Run(own, attrs=attrs, partition=0 if partitions is None else partitions)


def _by_episode(path: Path, pattern: str | bool, opener: Opener) -> Dataset:
    """`True` says that the file itself is the episode."""
    if pattern is not True and not isinstance(pattern, str):
        raise TypeError(f'episodes is a pattern such as "data/demo_*", and cannot be {pattern!r}')
    whole = Dataset(layouts.in_file(path, layouts.whole_group, opener), ended_by="the end of a file")
    if pattern is True:
        return whole
    tree = opener(path)
    names = [name for name in tree.matching(pattern) if isinstance(tree.get(name), Tree)]
    has_own_steps = {"action", "reward"} & find_roles(tree.names()).keys()
    if (has_own_steps or not names) and (path.match(pattern) or path.with_suffix("").match(pattern)):
        return whole
    if not names:
        raise FormatError(f"No group in {path} matches episodes={pattern!r}.")
    parent = names[0].rpartition("/")[0]
    attrs = tree.attrs | tree.group(parent).attrs
    parts = layouts.in_groups(path, names, opener=opener)
    return Dataset(parts, meta={"metadata": attrs} if attrs else {}, ended_by="the end of a group")


def _indexed(tree: Tree, episode_ends: str | Sequence[int], rows: int | None) -> Run:
    arrays = own_arrays(tree)
    ends = tree.value(episode_ends) if isinstance(episode_ends, str) else episode_ends
    ends = np.asarray(ends)
    if isinstance(episode_ends, str):
        arrays.pop(episode_ends.strip("/"), None)
    steps = [name for name, array in arrays.items() if array.shape and array.length != ends.size]
    # A group that holds all the steps, such as `data`, is no part of their names.
    if len(groups := {name.partition("/")[0] for name in steps}) == 1 and all("/" in name for name in steps):
        prefix = f"{groups.pop()}/"
        arrays = {name.removeprefix(prefix): array for name, array in arrays.items()}
    if rows is not None and ends.ndim == 1 and ends.dtype.kind in "iuf" and len(ends):
        count = min(rows, int(ends[-1]))
        kept = int(np.searchsorted(ends, count)) + 1
        sizes = {len(ends): kept, int(ends[-1]) + len(ends): count + kept}
        arrays = {
            name: own.rows(0, sizes.get(own.shape[0], count))
            if own.shape and (own.length in sizes or own.shape[0] >= ends[-1])
            else own
            for name, own in arrays.items()
        }
        ends = np.minimum(ends[:kept], count)
    return Run(arrays, ends)  # type: ignore[arg-type]


def _two_axes(path: Path, axes: Sequence[str], opener: Opener, rows: int | None) -> Dataset:
    order = tuple(axes) if isinstance(axes, list | tuple) else None
    if order not in _AXES:
        raise ValueError(f"axes is one of {', '.join(map(str, _AXES))}, and cannot be {axes!r}")

    def arrays() -> Arrays:
        return _first_rows(own_arrays(opener(path)), rows)

    parts: list[Part]
    if order == ("step", "env"):
        parts = [Part(str(path), lambda: layouts.by_step_and_env(arrays(), path))]
    elif order == ("env", "step"):
        parts = layouts.by_entry(arrays(), path, lambda tree: Run(tree.arrays()))
        parts = [layouts.with_run(part, functools.partial(_in_stream, k)) for k, part in enumerate(parts)]
    elif any(own.shape and own.dtype.kind == "O" and _holds_episodes(own) for own in arrays().values()):
        parts = layouts.by_entry(arrays(), path)
    else:
        parts = [Part(str(path), lambda: layouts.by_episode_and_step(arrays(), path))]
    return Dataset(parts, ended_by="the end of the step axis")


def _in_stream(stream: int, run: Run) -> Run:
    return dataclasses.replace(run, stream=stream)


def _holds_episodes(array: FileArray) -> bool:
    return any(isinstance(entry, list | np.ndarray) for entry in array.read(0, min(array.shape[0], 1)))
