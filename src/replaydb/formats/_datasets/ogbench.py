"""OGBench's `.npz` files, where `terminals` marks each episode's last state and is no termination."""

from pathlib import Path

import numpy as np

from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Dataset, Run
from replaydb.formats._shapes.views import check_slots, numbers_in, raised_at, without_rows
from replaydb.formats._source import FormatError, Importer
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.opening import tree_if
from replaydb.formats._trees.tree import Tree

_ALWAYS = {"observations", "actions", "terminals"}
_SIMULATOR = {"qpos", "qvel", "button_states"}


def _detect(path: Path) -> bool:
    """Home-made files have the three names too, but seldom episodes of one length without rewards."""
    tree = tree_if(path, "npz")
    if tree is None or not _ALWAYS <= set(tree.names()) <= _ALWAYS | _SIMULATOR:
        return False
    flags = tree.get("terminals")
    if not isinstance(flags, FileArray) or len(flags.shape) != 1 or flags.dtype.kind not in "biuf":
        return False
    ends = np.flatnonzero(flags.whole()) + 1
    if not len(ends) or ends[-1] != flags.length:
        return False
    return "qpos" in tree or (len(ends) > 1 and ends[0] > 1 and len(set(np.diff(ends, prepend=0))) == 1)


def _describe(path: Path) -> Dataset:
    def load(tree: Tree) -> Run:
        """As OGBench's own loader does, this drops the action that lies with a last state."""
        arrays = tree.arrays()
        flags = numbers_in(tree.array("terminals"), "terminals", path)
        check_slots(arrays, flags.shape, path)
        last = np.flatnonzero(flags)
        if (np.diff(last, prepend=-1) < 2).any():
            raise FormatError(f"An episode in {path} has one state and no step. Try format='npz'.")
        ends = last - np.arange(len(last), dtype=np.int64)
        del arrays["terminals"]
        arrays["actions"] = without_rows(tree.array("actions"), last)
        arrays["timeouts"] = raised_at(ends - 1, int(ends[-1]))
        return Run(arrays, ends.tolist(), partition="val" if path.stem.endswith("-val") else "train")

    return Dataset(layouts.in_file(path, load))


IMPORTER = Importer(
    "ogbench", "a .npz file with observations, actions and terminals, and no rewards", _detect, _describe
)
