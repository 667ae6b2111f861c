"""ManiSkill's trajectories: an HDF5 group for each, and a JSON file beside it that describes them."""

import json
import re
from pathlib import Path
from typing import Any

from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Dataset, Run
from replaydb.formats._source import FormatError, Importer, warn
from replaydb.formats._trees.opening import check_downloaded, open_tree, tree_if
from replaydb.formats._trees.tree import Tree

_TRAJECTORY = re.compile(r"traj_[0-9]+")


def _trajectories(tree: Tree) -> list[str]:
    return list(filter(_TRAJECTORY.fullmatch, tree.matching("traj_*")))


def _detect(path: Path) -> bool:
    tree = tree_if(path, "hdf5")
    return tree is not None and any(f"{name}/actions" in tree for name in _trajectories(tree))


def _describe(path: Path) -> Dataset:
    names = _trajectories(open_tree(path))
    about, notes = _read_json(path.with_suffix(".json"))
    if absent := sorted(notes.keys() - set(names)):
        warn(f"{path} lacks {len(absent):,} of the episodes that its JSON file lists, such as {absent[0]}.")

    def load(group: Tree) -> Run:
        arrays, own = group.arrays(), dict(notes.get(group.prefix.rstrip("/"), {}))
        own.pop("elapsed_steps", None)
        return layouts.episode(arrays, group.attrs | own)

    return Dataset(
        layouts.in_groups(path, names, load),
        meta={"maniskill": about} if about else {},
        ended_by="the end of a trajectory",
    )


def _read_json(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """What it says of the whole file, and of each trajectory."""
    check_downloaded(path)
    if not path.is_file():
        warn(
            f"There is no {path.name} beside the trajectories, so they have no seeds and no success as attrs."
        )
        return {}, {}
    try:
        about = json.loads(path.read_bytes())
        return about, {f"traj_{note['episode_id']}": dict(note) for note in about.pop("episodes")}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"{path} is damaged or only partly downloaded ({type(error).__name__}: {error})."
        ) from error


IMPORTER = Importer("maniskill", "an HDF5 file with groups named traj_<k>", _detect, _describe)
