"""The five shapes of file, each as the parts of a `Dataset`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from replaydb.formats._columns import find_roles, leaves
from replaydb.formats._shapes.dataset import Arrays, Attrs, Part, Run
from replaydb.formats._source import FormatError
from replaydb.formats._trees.array import FileArray
from replaydb.formats._trees.objects import node_of
from replaydb.formats._trees.opening import open_tree
from replaydb.formats._trees.pickled import tree_of
from replaydb.formats._trees.tree import Tree

Opener = Callable[[Path], Tree]


def episode(arrays: Arrays, attrs: Attrs | None = None, **more: Any) -> Run:
    return Run(arrays, "whole", [attrs or {}], **more)


def whole_group(group: Tree) -> Run:
    return episode(group.arrays(), group.attrs)


def in_file(path: Path, load: Callable[[Tree], Run], opener: Opener = open_tree) -> list[Part]:
    """A file that is one run: an episode (`whole_group`), flat arrays, or two leading axes."""
    return [Part(str(path), lambda: load(opener(path)))]


def in_groups(
    path: Path, names: Sequence[str], load: Callable[[Tree], Run] = whole_group, opener: Opener = open_tree
) -> list[Part]:
    """A group for each episode."""

    def part(name: str) -> Part:
        return Part(f"{name!r} in {path}", lambda: load(opener(path).group(name)))

    return list(map(part, names))


def leading_shape(arrays: Arrays, where: object) -> tuple[int, int]:
    """The first two axes of the rewards or actions, or else the usual ones."""
    roles = find_roles(arrays)
    wide = [name for name, array in arrays.items() if len(array.shape) > 1]
    telling = [
        name for role in ("reward", "action", "done", "terminated") for name in leaves(wide, roles.get(role))
    ]
    shapes = [(arrays[name].shape[0], arrays[name].shape[1]) for name in telling[:1] or wide]
    if not shapes:
        raise FormatError(f"{where} holds no array with two leading axes.")
    return max(sorted(set(shapes)), key=shapes.count)


def by_step_and_env(arrays: Arrays, where: object, **more: Any) -> Run:
    """Arrays of `[step, env, ...]`. Each environment is a stream."""
    steps, envs = leading_shape(arrays, where)
    fitting = ((steps, envs), (steps + 1, envs))
    merged = {}
    for name, array in arrays.items():
        if array.shape == (steps,):  # One value for all environments.
            array = array.mapped(
                lambda rows: np.repeat(np.asarray(rows)[:, None], envs, 1), shape=(steps, envs)
            )
        merged[name] = array.merged() if array.shape[:2] in fitting else array
    return Run(merged, num_envs=envs, count=steps * envs, **more)


def by_episode_and_step(arrays: Arrays, where: object, **more: Any) -> Run:
    """Arrays of `[episode, step, ...]`. One with an entry for each episode is an attr."""
    episodes, steps = leading_shape(arrays, where)
    fitting = ((episodes, steps), (episodes, steps + 1))
    merged = {name: array.merged() if array.shape[:2] in fitting else array for name, array in arrays.items()}
    return Run(merged, np.arange(1, episodes + 1, dtype=np.int64) * steps, count=episodes * steps, **more)  # type: ignore[arg-type]


def by_entry(arrays: Arrays, where: object, load: Callable[[Tree], Run] = whole_group) -> list[Part]:
    """Arrays with an entry for each episode, which may be of any length, or a list of dicts."""
    lengths = [array.shape[0] for array in arrays.values() if array.shape]
    count = max(set(lengths), key=lengths.count, default=0)
    own = {name: array for name, array in arrays.items() if array.length == count}

    def entry(k: int) -> Run:
        return load(_tree({name: array.read(k, k + 1)[0] for name, array in own.items()}, where))

    return [Part(f"episode {k} of {where}", functools.partial(entry, k)) for k in range(count)]


def in_records(records: Callable[[], Sequence[Any]], where: object) -> list[Part]:
    """A list that has, for each episode, a dict of arrays or a list of steps."""

    def entry(k: int, name: str) -> Run:
        record = records()[k]
        if isinstance(record, list) and not record:
            return episode({"actions": FileArray.of(np.zeros(0))}, count=0)
        return whole_group(tree_of(record, name))

    names = (f"episode {k} of {where}" for k in range(len(records())))
    return [Part(name, functools.partial(entry, k, name)) for k, name in enumerate(names)]


def _tree(value: Any, where: object) -> Tree:
    if not isinstance(node := node_of(value, where), Tree):
        raise FormatError(f"{where} is neither a dict of arrays nor a list of dicts with the same keys.")
    return node


def are_episodes(records: Sequence[Any], where: object) -> bool:
    """A step has one reward and one flag, and its arrays have no axis in common."""
    for record in records[:100]:
        if isinstance(record, list) and record and all(isinstance(step, dict | tuple) for step in record):
            return True
        arrays = tree_of(record, where).arrays() if isinstance(record, dict) else {}
        roles = find_roles(arrays)
        single = [own for role in ("reward", "done", "terminated") for own in leaves(arrays, roles.get(role))]
        actions, seen = leaves(arrays, roles.get("action")), leaves(arrays, roles.get("obs"))
        if single:
            steps = arrays[single[0]].length or 0
            if steps > 1 and all(arrays[name].length in (steps, steps + 1) for name in (*actions, *seen)):
                return True
        elif actions and seen:
            steps = arrays[actions[0]].length or 0
            if steps > 1 and all(_has_rows(arrays[name], steps) for name in seen):
                return True
    return False


def _has_rows(array: FileArray, steps: int) -> bool:
    return len(array.shape) > 1 and array.length in (steps, steps + 1)


def with_run(part: Part, change: Callable[[Run], Run]) -> Part:
    return dataclasses.replace(part, load=lambda: change(part.load()))
