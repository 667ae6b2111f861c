"""What cpprb's `save_transitions` writes: a `.npz` whose `data` is a pickled dict, in the ring's order."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb.formats._columns import find_roles, step_endings
from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Dataset, Run
from replaydb.formats._shapes.options import optional_count
from replaydb.formats._shapes.views import check_slots, oldest_first
from replaydb.formats._source import FormatError, Importer, warn
from replaydb.formats._steps import jumps_in
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.opening import tree_if
from replaydb.formats._trees.tree import Tree

Columns = dict[str, NDArray[Any]]


def _detect(path: Path) -> bool:
    tree = tree_if(path, "npz")
    return tree is not None and {"safe", "version", "data", "Nstep", "cache", "next_of"} <= set(tree.names())


def _describe(path: Path, *, num_envs: int | None = None) -> Dataset:
    num_envs = optional_count(num_envs, "num_envs")

    def load(tree: Tree) -> Run:
        if not np.array_equal(version := tree.value("version"), 1):
            raise FormatError(f"{path} is in version {version} of cpprb's format, and only 1 is known.")
        if np.array_equal(tree.value("Nstep"), True):
            warn(f"{path} was saved with Nstep: its rewards, flags and next values each span several steps.")
        arrays = tree.group("data").arrays()
        count = max((own.length or 0 for own in arrays.values()), default=0)
        if not count:
            raise FormatError(f"The buffer in {path} is empty.")
        check_slots(arrays, (count,), path)
        columns = {name: np.asarray(own.read(0, count)) for name, own in arrays.items()}
        if not np.array_equal(tree.value("safe"), True):
            columns = _unpacked(columns, tree)
        head = 0 if (num_envs or 1) > 1 else _oldest(columns, count)
        ordered = {name: oldest_first(FileArray.of(own), count, head) for name, own in columns.items()}
        return Run(ordered, num_envs=num_envs)

    return Dataset(layouts.in_file(path, load), may_take_turns=num_envs is None)


def _unpacked(columns: Columns, tree: Tree) -> Columns:
    """With `safe=False` a next value is the following row's, except where the cache has the true values."""
    try:
        followed = np.atleast_1d(tree.value("next_of") or []).tolist()
        columns = columns | {f"next_{name}": np.roll(columns[name], -1, 0) for name in followed}
        columns = {name: np.array(own) for name, own in columns.items()}
        for row, values in tree.value("cache").items():
            for name, value in values.items():
                columns[name][row] = value
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise FormatError(f"{tree} is damaged: its cache does not fit its data ({error!r}).") from None
    return columns


def _oldest(columns: Columns, count: int) -> int:
    """The cursor is not saved. It is where an episode breaks off, if the last slot leads on to the first."""
    roles = find_roles(columns)
    rows = {name: own for name, own in columns.items() if own.dtype.kind in "biuf" and own.size}
    if not all(roles.get(role) in rows for role in ("obs", "next_obs")):
        return 0
    jumps = jumps_in(rows, roles, count, {roles["obs"]: rows[roles["next_obs"]][-1:]})
    if jumps[0] or not jumps.any():
        return 0
    seen = rows[roles["obs"]].reshape(count, -1)
    if (seen == seen[0]).all(axis=1).sum() > 1:  # Where observations recur, it proves nothing.
        return 0
    unflagged = np.flatnonzero(jumps & ~np.roll(np.logical_or(*step_endings(rows, roles, count)), 1))
    if len(unflagged) > 1:
        return 0
    return int(unflagged[0] if len(unflagged) else np.flatnonzero(jumps)[-1])


IMPORTER = Importer("cpprb", "a .npz file from cpprb's save_transitions", _detect, _describe)
