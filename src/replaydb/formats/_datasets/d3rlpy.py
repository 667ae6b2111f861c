"""The HDF5 files of d3rlpy: flat before version 2, and with arrays for each episode since."""

import functools
import itertools
from pathlib import Path

import numpy as np

from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Dataset, Part, Run
from replaydb.formats._shapes.views import count_in, raised_at
from replaydb.formats._source import FormatError, Importer, warn
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.opening import open_tree, tree_if
from replaydb.formats._trees.tree import Tree

_FLAT = ("observations", "actions", "rewards", "terminals", "discrete_action")
_BY_EPISODE = ("columns", "num_episodes", "version")


def _detect(path: Path) -> bool:
    tree = tree_if(path, "hdf5")
    return tree is not None and any(all(name in tree for name in names) for names in (_FLAT, _BY_EPISODE))


def _describe(path: Path, *, move_rewards: bool = True) -> Dataset:
    tree = open_tree(path)
    if "num_episodes" in tree:
        count = count_in(
            {"num_episodes": tree.value("num_episodes")}, "num_episodes", path, len(tree.names())
        )
        return Dataset(
            [Part(f"episode {k} of {path}", functools.partial(_episode, path, k)) for k in range(count)]
        )
    is_early = move_rewards and "version" not in tree
    if is_early:
        warn(
            f"{path} has no version, so it is from before d3rlpy 1.1, where a reward lies with the "
            "observation that it led to. Each was moved to the row before. To keep the rows as they are, "
            "pass move_rewards=False."
        )
    return Dataset(
        layouts.in_file(path, _flat),
        meta={"d3rlpy": {"discrete_action": np.array_equal(tree.value("discrete_action"), True)}},
        reset_row="action_follows" if is_early else False,
    )


def _flat(tree: Tree) -> Run:
    arrays = {name: own for name, own in tree.arrays().items() if own.shape}
    return Run({**arrays, "episode_terminals": arrays.get("episode_terminals") or tree.array("terminals")})


def _episode(path: Path, k: int) -> Run:
    """An observation that is a tuple has an array for each member."""
    tree, arrays = open_tree(path), dict[str, FileArray]()
    columns = tree.value("columns")
    if not isinstance(columns, list) or not {"actions", "terminated"} <= set(map(str, columns)):
        raise FormatError(f"The columns of {path} lack 'actions' or 'terminated'.")
    for key in map(str, columns):
        members = itertools.takewhile(tree.__contains__, (f"{key}_{k}_{j}" for j in itertools.count()))
        names = {f"{key}/{j}": own for j, own in enumerate(members)} or {key: f"{key}_{k}"}
        arrays |= {name: tree.array(own) for name, own in names.items()}
    flag, count = tree.array(f"terminated_{k}"), tree.array(f"actions_{k}").length or 0
    if flag.shape or flag.dtype.kind not in "biuf":
        raise FormatError(f"'terminated_{k}' in {path} is not one flag.")
    for name, is_raised in (("terminated", flag.whole()), ("truncated", not flag.whole())):
        arrays[name] = raised_at([count - 1] if is_raised else [], count)
    return layouts.episode(arrays)


IMPORTER = Importer(
    "d3rlpy", "an HDF5 file with num_episodes and columns, or with discrete_action", _detect, _describe
)
