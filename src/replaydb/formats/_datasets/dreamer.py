"""The `.npz` files of DrQ-v2, ExORL and Dreamer, whose episodes begin with a row for the reset."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from replaydb.formats._columns import find_roles, top
from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Dataset, Part, Run
from replaydb.formats._source import SKIP_BAD, FormatError, Importer, warn_skipped
from replaydb.formats._trees.array import FileArray, joined
from replaydb.formats._trees.opening import open_tree, tree_if
from replaydb.formats._trees.tree import Tree, natural
from replaydb.schema import Field

# <time>-<uuid>-<successor>-<rows>
_CHUNK = re.compile(r"[0-9]{8}T[0-9]{6}F?[0-9]*-([0-9A-Za-z]+)-([0-9A-Za-z]+)-([0-9]+)\.npz")
_NUMBERED = re.compile(r"(?:[0-9]{8}T[0-9]{6}|episode)[-_].*[-_]([0-9]+)\.npz")
_NOT_OBSERVED = ("discount", "logprob", "stepid", "id", "reset", "dyn", "enc", "dec", "deter", "stoch", "log")


def _is_episode(path: Path, *needed: str) -> bool:
    """Its name counts its steps; or row 0 is blank, and no later row begins an episode."""
    tree = tree_if(path, "npz")
    if (
        tree is None
        or _CHUNK.fullmatch(path.name)
        or not all(map(tree.__contains__, ("action", "reward", *needed)))
    ):
        return False
    if "next_obs" in find_roles(tree.names()) or any(name.startswith("replaydb") for name in tree.names()):
        return False
    marks = {name: tree.get(name) for name in ("action", "reward", "discount", "is_first")}
    arrays = {name: own for name, own in marks.items() if isinstance(own, FileArray)}
    if not all(own.length and own.dtype.kind in "biuf" for own in arrays.values()) or len(arrays) < 3:
        return False
    if not arrays.keys() >= {"action", "reward"}:
        return False
    if named := _NUMBERED.fullmatch(path.name):
        counts_the_reset = "is_first" in arrays and path.name[0].isdigit()  # As dreamerv3-torch does.
        if arrays["reward"].shape[0] - int(named[1]) in (1, 0 if counts_the_reset else 1):
            return True
    if arrays["action"].read(0, 1).any() or arrays["reward"].read(0, 1).any():
        return False
    flags = find_roles(tree.names()).keys() & {"terminated", "truncated", "done"}
    if "is_first" in arrays:
        first = arrays["is_first"].whole()
        return bool(first[0].all() and not first[1:].any())
    return bool(not flags and arrays["discount"].whole()[:-1].all())


def _observations(tree: Tree) -> list[str]:
    names = tree.names()
    others = {name for role, name in find_roles(names).items() if role != "obs"}
    return [name for name in names if name not in (*others, *_NOT_OBSERVED) and not name.startswith("log_")]


def _describe_drq(path: Path) -> Dataset:
    shape = open_tree(path).array("observation").shape
    is_stack = len(shape) == 4 and 3 < shape[1] < min(shape[2:]) and shape[1] % 3 == 0
    return Dataset(
        layouts.in_file(path, layouts.whole_group),
        roles={"discount": "discount"},
        fields={"observation": Field(stack_axis=0, stack_size=shape[1] // 3)} if is_stack else {},
        reset_row=True,
        ended_by="the end of a file",
    )


def _is_dreamer_episode(path: Path) -> bool:
    return _is_episode(path, "is_first") or (_is_episode(path, "image", "discount") and not _is_drq(path))


def _is_drq(path: Path) -> bool:
    tree = tree_if(path, "npz")
    is_plain = tree is not None and isinstance(tree.get("observation"), FileArray) and "is_first" not in tree
    return is_plain and _is_episode(path, "discount")


def _chunks(path: Path) -> dict[Path, re.Match[str]]:
    files = sorted(path.glob("*.npz"), key=natural) if path.is_dir() else [path]
    return {file: found for file in files if (found := _CHUNK.fullmatch(file.name))}


def _describe_dreamer(path: Path, *, skip_bad: bool = False) -> Dataset:
    if chunked := _describe_chunks([path], skip_bad=skip_bad):
        return chunked
    tree = open_tree(path)
    # Some wrappers zero `discount` at a time limit too, so `is_terminal` is believed where there is one.
    return Dataset(
        layouts.in_file(path, layouts.whole_group),
        roles={"discount": None if "is_terminal" in tree else "discount"},
        observations=_observations(tree),
        reset_row=True,
        ended_by="the end of a file",
    )


def _describe_chunks(paths: list[Path], *, skip_bad: bool = False) -> Dataset | None:
    """For one folder of chunks, or for chunks that were named one by one."""
    if not all(map(_chunks, paths)) or (len(paths) > 1 and any(map(Path.is_dir, paths))):
        return None
    chunks = {file: name for path in paths for file, name in _chunks(path).items()}
    chains = list(_chains({file: name for file, name in chunks.items() if _is_whole(file, name, skip_bad)}))
    if not chains:
        raise FormatError(f"None of the chunks in {next(iter(chunks)).parent} can be read.")
    return Dataset(
        [
            Part(f"the chunks from {own[0]} on", functools.partial(_chain, own, k))
            for k, own in enumerate(chains)
        ],
        observations=_observations(open_tree(chains[0][0])),
        reset_row="action_follows",
        ended_by="is_first",
    )


def _is_whole(file: Path, name: re.Match[str], skip_bad: bool) -> bool:
    try:
        for key, array in open_tree(file).arrays().items():
            if (array.length or 0) < int(name[3]):
                raise FormatError(f"{key!r} in {file} has fewer rows than the file's name says.")
            if skip_bad:
                array.whole()
    except FormatError as error:
        if not skip_bad:
            raise FormatError(f"{error} {SKIP_BAD}") from error
        warn_skipped(file, error)
        return False
    return True


def _chains(chunks: dict[Path, re.Match[str]]) -> Iterator[list[Path]]:
    """Each environment's chunks, by their successors. Of one that was saved twice, the longer counts."""
    longest = sorted(chunks, key=lambda file: (int(chunks[file][3]), chunks[file][2].strip("0") != ""))
    by_id = {chunks[file][1]: file for file in longest}
    followers = {chunks[file][2] for file in by_id.values()}
    for head in sorted(by_id, key=lambda own: (own in followers, natural(by_id[own].name))):
        chain = []
        while file := by_id.pop(head, None):
            chain.append(file)
            head = chunks[file][2]
        if chain:
            yield chain


def _chain(files: list[Path], stream: int) -> Run:
    """A chunk is opened only while it is read. Early versions saved its unused rows too."""

    def lazily(file: Path, name: str, model: FileArray) -> FileArray:
        def read(start: int, stop: int) -> NDArray[Any]:
            array = open_tree(file).array(name)
            if array.shape[1:] != model.shape[1:]:
                raise FormatError(f"{name!r} in {file} differs in shape from the chunks before it.")
            return np.asarray(array.read(start, stop))

        return FileArray((int(file.stem.rpartition("-")[2]), *model.shape[1:]), model.dtype, read)

    models = {
        name: own for name, own in open_tree(files[0]).arrays().items() if top(name) not in ("stepid", "id")
    }
    return Run(
        {name: joined([lazily(file, name, own) for file in files]) for name, own in models.items()},
        stream=stream,
    )


DRQ = Importer(
    "drq", ".npz files with observation, action, reward and discount, and a reset row", _is_drq, _describe_drq
)
DREAMER = Importer(
    "dreamer",
    ".npz episodes with is_first and a reset row, or chunks named <time>-<uuid>-<successor>-<rows>.npz",
    lambda path: bool(_chunks(path)) or _is_dreamer_episode(path),
    _describe_dreamer,
    together=_describe_chunks,
)
