"""What a file holds, and the options that may read it, for refusals and warnings."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from replaydb.formats._columns import FLAGS, find_roles, leaves
from replaydb.formats._shapes.dataset import Arrays
from replaydb.formats._shapes.options import listed
from replaydb.formats._source import FormatError
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.opening import open_tree
from replaydb.formats._trees.tree import Tree, natural

_LINES = 40
_DEPTH = 6


def listing(path: Path) -> str:
    """What a file or folder in no known format holds."""
    if not path.is_dir():
        return refusal_for(path) or " It is empty." * (path.is_file() and not path.stat().st_size)
    names = sorted((own.name + "/" * own.is_dir() for own in path.iterdir()), key=natural)
    return f" It holds: {listed(names) or 'nothing'}."


def refusal_for(path: Path) -> str:
    """To append to an error. It is empty if the file cannot be opened."""
    try:
        lines = list(islice(_outline(open_tree(path), 1), _LINES + 1))
    except FormatError:
        return ""
    shown = "\n".join(lines[:_LINES] + ["  ..."] * (len(lines) > _LINES))
    found = options_for(path) or (
        " Options for home-made files: episodes=, episode_ends=, axes=, num_envs=, reset_row=, rows=, "
        "rename=, exclude= and roles=."
    )
    return f"\nIt holds:\n{shown or '  nothing'}\n{found.strip()}"


def options_for(path: Path) -> str:
    """To append to a message. It is empty if nothing suggests itself."""
    try:
        tree = open_tree(path)
        found = list(islice(_episode_patterns(tree, _DEPTH), 1)) or list(_for_flat_arrays(tree.arrays()))
    except FormatError:
        return ""
    return f" Try {'; or '.join(found)}." if found else ""


def proven_axes(arrays: Arrays) -> tuple[str, str] | None:
    """For arrays whose next observations follow on along the second axis, and not along the first."""
    roles = find_roles(arrays)
    seen, following = (leaves(arrays, roles.get(role)) for role in ("obs", "next_obs"))
    single = [name for role in ("reward", *FLAGS) for name in leaves(arrays, roles.get(role))]
    if not (seen and following and single):
        return None
    now, after = arrays[seen[0]], arrays[following[0]]
    if now.shape != after.shape or len(now.shape) < 2 or now.shape[1] < 3 or not now.nbytes:
        return None
    if any(
        own.shape[:2] != now.shape[:2] or own.dtype.kind not in "biuf"
        for own in (now, after, *(arrays[name] for name in single))
    ):
        return None
    first, second = (own.read(0, min(2, now.shape[0])) for own in (now, after))
    goes_on = (first[0, 1:] == second[0, :-1]).reshape(now.shape[1] - 1, -1).all(axis=1)
    moves = (first[0] != second[0]).any()
    if goes_on.mean() < 0.5 or not moves or (len(first) > 1 and (first[1] == second[0]).all()):
        return None
    flags = [arrays[name].whole() for name in leaves(single, *map(roles.get, FLAGS))]
    holds_several = not goes_on.all() or any(own[:, :-1].any() for own in flags)
    return "env" if holds_several else "episode", "step"


def _families(tree: Tree) -> dict[str, list[str]]:
    """Its members by name, with `*` for any number."""
    families: dict[str, list[str]] = {}
    for key in sorted(tree.names(), key=natural):
        families.setdefault(re.sub(r"[0-9]+", "*", key), []).append(key)
    return families


def _outline(tree: Tree, depth: int) -> Iterator[str]:
    indent = "  " * depth
    for keys in _families(tree).values():
        for key in keys[: 1 if len(keys) > 2 else 2]:
            node = tree.get(key)
            if isinstance(node, FileArray):
                yield f"{indent}{key}  {node.dtype}{list(node.shape)}"
            elif isinstance(node, Tree):
                yield f"{indent}{key}/"
                yield from _outline(node, depth + 1) if depth < _DEPTH else ()
        if len(keys) > 2:
            yield f"{indent}... {len(keys) - 1:,} more, up to {keys[-1]}"


def _episode_patterns(tree: Tree, depth: int) -> Iterator[str]:
    families = _families(tree)
    groups = [
        (name, keys, own) for name, keys in families.items() if isinstance(own := tree.get(keys[0]), Tree)
    ]
    for pattern, _, group in groups if depth else ():
        if "*" in pattern or {"action", "reward"} & find_roles(group.names()).keys():
            pattern = tree.prefix + (pattern if len(groups) == 1 or "*" in pattern else "*")
            yield f"episodes={pattern!r} (--episodes)"
        else:
            yield from _episode_patterns(group, depth - 1)


def _for_flat_arrays(arrays: dict[str, FileArray]) -> Iterator[str]:
    lengths = {array.length for array in arrays.values()}
    for name, array in arrays.items():
        if (
            len(array.shape) == 1
            and array.dtype.kind in "iu"
            and 0 < array.shape[0] < max(filter(None, lengths), default=0)
        ):
            values = array.whole().astype(np.int64)
            if (np.diff(values) >= 0).all() and values[-1] in lengths - {array.length}:
                yield f"episode_ends={name!r} (--episode-ends)"
    roles = find_roles(arrays)
    single = [
        arrays[n].shape for role in ("reward", "done", "terminated") for n in leaves(arrays, roles.get(role))
    ]
    seconds = [array.shape[1] for array in arrays.values() if len(array.shape) > 2]
    has_two = any(shape[1:2] > (1,) for shape in single) or (
        not single and len(seconds) > 1 and max(seconds) - min(seconds) <= 1
    )
    if has_two or any(
        array.dtype.kind == "O" for name, array in arrays.items() if name == roles.get("action")
    ):
        yield 'axes=("episode", "step") or axes=("step", "env"), as its first two axes are (--axes)'
