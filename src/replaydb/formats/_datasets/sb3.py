"""What Stable-Baselines3's `save_replay_buffer` writes: a pickled ring of `[slots, n_envs, ...]`."""

import dataclasses
from pathlib import Path

import numpy as np

from replaydb.formats._pickles.inert import plain_data
from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Dataset, Part, Run
from replaydb.formats._shapes.views import check_slots, count_in, oldest_first
from replaydb.formats._source import FormatError, Importer, warn
from replaydb.formats._trees.pickled import attributes_if, objects_of, pickled, tree_of

_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


def _detect(path: Path) -> bool:
    """By its attributes, so that subclasses count."""
    return attributes_if(path).keys() >= {"pos", "full", "n_envs", "observations", "actions", "dones"}


def _describe(path: Path) -> Dataset:
    own = pickled(path).attributes
    slots, envs = count_in(own, "buffer_size", path), count_in(own, "n_envs", path)
    if not slots * envs:
        raise FormatError(f"{path} is damaged: its buffer has no room.")
    if own.get("next_observations") is None:
        warn(
            f"{path} was saved with optimize_memory_usage, which keeps no episode's final observation. The "
            "next observation of each last step is the first one of the following episode."
        )
    return Dataset([Part(str(path), lambda: _ring(path, slots, envs))], capacity=slots * envs)


def _ring(path: Path, slots: int, envs: int) -> Run:
    own = pickled(path).attributes
    arrays = tree_of(
        {name: plain_data(own[name]) for name in _ARRAYS if own.get(name) is not None}, path
    ).arrays()
    check_slots(arrays, (slots, envs), path)
    cursor, is_full = count_in(own, "pos", path, slots - 1), own["full"]
    if not isinstance(is_full, int | np.bool_) or is_full not in (0, 1):
        raise FormatError(f"{path} is damaged: its 'full' is not a flag.")
    size = slots if is_full else cursor
    if not size:
        raise FormatError(f"The buffer in {path} is empty.")
    rings = {name: oldest_first(array, size, cursor) for name, array in arrays.items()}
    if own.get("next_observations") is None:
        # The slot at the cursor holds the newest next observation, in place of the oldest step's own.
        rings = {name: ring.rows(int(is_full)) for name, ring in rings.items()}
        if "observations" in arrays:
            rings["observations"] = oldest_first(arrays["observations"], min(size + 1, slots), cursor + 1)
    run = layouts.by_step_and_env(rings, path)
    if own.get("copy_info_dict") is not True:
        return run
    infos = plain_data(own.get("infos"))
    if (
        not isinstance(infos, list)
        or [len(row) if type(row) is list else 0 for row in infos] != [envs] * slots
    ):
        raise FormatError(f"'infos' in {path} has no dict for each step.")
    flat = objects_of([info for row in infos for info in row])
    return dataclasses.replace(
        run, arrays={**run.arrays, "infos": oldest_first(flat, size * envs, cursor * envs)}
    )


IMPORTER = Importer("sb3", "a pickled replay buffer of Stable-Baselines3", _detect, _describe)
