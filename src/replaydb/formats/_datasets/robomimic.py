"""The HDF5 of robomimic, LIBERO, MimicGen, RoboCasa and Isaac Lab: a group for each demonstration."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Dataset, Run
from replaydb.formats._source import FormatError, Importer, warn
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.opening import open_tree, tree_if
from replaydb.formats._trees.tree import Tree

_DEMO = re.compile(r"data/demo_?[0-9]+")
_SPLITS = ("train", "valid", "val", "validation", "test")
_INITIAL = "initial_state/"
_UNSPLIT = "other"
_LIBERO_NOTE = (
    "LIBERO's converter saves each observation after its row's action. The rows are kept as they are"
)


def _demos(tree: Tree) -> list[str]:
    return [name for name in tree.matching("data/demo*") if _DEMO.fullmatch(name)]


def _detect(path: Path) -> bool:
    tree = tree_if(path, "hdf5")
    if tree is None or not isinstance(tree.get("data"), Tree):
        return False
    return any(f"{name}/actions" in tree or f"{name}/obs" in tree for name in _demos(tree))


def _describe(path: Path, *, mask: str | None = None) -> Dataset:
    """`mask` reads only the demonstrations that it lists, as robomimic's `filter_key` does."""
    tree = open_tree(path)
    names, about = _demos(tree), tree.group("data").attrs
    masks = _masks(tree)
    if absent := sorted(set().union(*masks.values()) - set(names)):
        warn(f"The masks of {path} list {len(absent):,} demonstrations that it lacks, such as {absent[0]!r}.")
    if mask is not None:
        if mask not in masks:
            raise FormatError(f"{path} has no mask {mask!r}. Its masks are: {', '.join(masks) or 'none'}.")
        names = [name for name in names if name in masks[mask]]
    splits = _splits(masks, mask)
    task = _in_json(about.get("problem_info"), "language_instruction")

    def load(group: Tree) -> Run:
        name, arrays, attrs = group.prefix.rstrip("/"), group.arrays(), group.attrs
        steps = attrs.pop("num_samples", None)
        if steps == 0 and "actions" not in arrays:  # Isaac Lab saves an episode that was only reset.
            return layouts.episode({"actions": FileArray.of(np.zeros(0))}, count=0)
        if "actions" in arrays and isinstance(steps, int) and steps != arrays["actions"].length:
            warn(f"{group} has {arrays['actions'].length:,} actions, but its num_samples is {steps:,}.")
        for key in [key for key, array in arrays.items() if key.startswith(_INITIAL) and array.length == 1]:
            attrs[key] = arrays.pop(key).whole()[0]
        if text := _in_json(attrs.get("ep_meta"), "lang") or task:
            attrs.setdefault("task", text)
        if masks.keys() - splits.keys():
            attrs.setdefault("masks", [key for key, members in masks.items() if name in members])
        split = next((key for key, members in splits.items() if name in members), _UNSPLIT if splits else 0)
        return layouts.episode(arrays, attrs, partition=split)

    return Dataset(
        layouts.in_groups(path, names, load),
        observations=["obs"],  # `states` is the simulator's.
        meta={"robomimic": tree.attrs | about} if about else {},
        ended_by="the end of a demonstration",
        notes=lambda: [_LIBERO_NOTE] if "macros_image_convention" in about else [],
    )


def _masks(tree: Tree) -> dict[str, set[str]]:
    group = tree.get("mask")
    listed = group.arrays() if isinstance(group, Tree) else {}
    return {
        key: {f"data/{name}" for name in own.whole()} for key, own in listed.items() if len(own.shape) == 1
    }


def _splits(masks: Mapping[str, set[str]], chosen: str | None) -> dict[str, set[str]]:
    """Masks that do not overlap: a chosen mask's own splits, or the usual ones, or else all of them."""
    candidates = (
        {name: masks[f"{chosen}_{name}"] for name in _SPLITS if f"{chosen}_{name}" in masks},
        {name: masks[name] for name in _SPLITS if name in masks},
        dict(masks),
    )
    apart = (own for own in candidates if sum(map(len, own.values())) == len(set().union(*own.values())))
    return next(filter(None, apart), {})


def _in_json(text: Any, key: str) -> str | None:
    try:
        value = json.loads(text)[key]
    except (TypeError, ValueError, KeyError, RecursionError):
        return None
    if isinstance(value, list) and all(isinstance(piece, str) for piece in value):
        value = "".join(value)  # As LIBERO's own loader does.
    return value.strip('"') if isinstance(value, str) else None


IMPORTER = Importer("robomimic", "an HDF5 file with groups named data/demo_<k>", _detect, _describe)
