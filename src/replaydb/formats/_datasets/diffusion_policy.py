"""The zarr replay buffer of Diffusion Policy and UMI: flat arrays under `data`, and `meta/episode_ends`."""

from pathlib import Path

from replaydb.formats._columns import find_roles, top
from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Dataset, Run
from replaydb.formats._source import Importer, warn
from replaydb.formats._trees.opening import open_tree, tree_if
from replaydb.formats._trees.tree import Tree

_ENDS = "meta/episode_ends"


def _detect(path: Path) -> bool:
    tree = tree_if(path, "zarr")
    return tree is not None and _ENDS in tree and "data" in tree


def _load(tree: Tree) -> Run:
    steps = tree.group("data").arrays()
    others = {name: own for name, own in tree.group("meta").arrays().items() if f"meta/{name}" != _ENDS}
    others = {f"meta_{name}" if name in steps else name: own for name, own in others.items()}
    ends = tree.value(_ENDS)
    lengths = {own.length for own in steps.values()}
    return Run(steps | others, ends, count=lengths.pop() if len(lengths) == 1 else None, needed=tuple(steps))


def _describe(path: Path) -> Dataset:
    tree = open_tree(path)
    if any((videos := path.parent / "videos").glob("*/*.mp4")):
        warn(f"The cameras in {videos} are not imported. Only the arrays in {path.name} are.")
    names = list(tree.group("data").arrays())
    roles = find_roles(names)
    others = {name for role, name in roles.items() if role != "obs"}
    seen = [name for name in dict.fromkeys(map(top, names)) if name not in others and "action" not in name]
    return Dataset(
        layouts.in_file(path, _load),
        observations=["obs"] if "obs" in seen else seen,
        meta={"metadata": tree.attrs} if tree.attrs else {},
        ended_by=_ENDS,
    )


IMPORTER = Importer("diffusion-policy", "a zarr group with data/ and meta/episode_ends", _detect, _describe)
