"""The demonstrations that OpenAI Baselines' HER takes: `acs`, `obs` and `info`, with a row an episode."""

import functools
from pathlib import Path

from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Dataset, Part, Run
from replaydb.formats._shapes.views import check_slots
from replaydb.formats._source import FormatError, Importer
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.opening import open_tree, tree_if
from replaydb.formats._trees.pickled import tree_of


def _detect(path: Path) -> bool:
    """In flat files with these names, `acs` has two axes."""
    tree = tree_if(path, "npz")
    if tree is None or not isinstance(actions := tree.get("acs"), FileArray) or "obs" not in tree:
        return False
    return len(actions.shape) > 2 or (bool(actions.shape) and actions.dtype.kind == "O")


def _describe(path: Path) -> Dataset:
    count = open_tree(path).array("acs").shape[0]

    def load(k: int, where: str) -> Run:
        arrays = open_tree(path).arrays()
        check_slots({name: own for name, own in arrays.items() if name in ("obs", "info")}, (count,), path)
        entries = {name: own.read(k, k + 1)[0] for name, own in arrays.items() if own.length == count}
        if "obs" not in entries:
            raise FormatError(f"'obs' in {path} has no row for each episode.")
        entries["actions"] = entries.pop("acs")
        infos = entries.get("info")
        last = infos[-1] if isinstance(infos, list) and infos and isinstance(infos[-1], dict) else {}
        attrs = {"is_success": last["is_success"]} if "is_success" in last else {}
        return layouts.episode(tree_of(entries, where).arrays(), attrs)

    names = (f"episode {k} of {path}" for k in range(count))
    return Dataset([Part(name, functools.partial(load, k, name)) for k, name in enumerate(names)])


IMPORTER = Importer("her", "a .npz file whose acs and obs have a row for each episode", _detect, _describe)
