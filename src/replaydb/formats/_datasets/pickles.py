"""Home-made pickles: a dict of arrays, or a list with an item for each step or for each episode."""

import functools
from collections import Counter
from pathlib import Path
from typing import Any

from replaydb.formats._datasets import imitation
from replaydb.formats._shapes import layouts
from replaydb.formats._shapes.dataset import Dataset
from replaydb.formats._shapes.home_made import home_made
from replaydb.formats._shapes.masks import mask_roles
from replaydb.formats._source import FormatError, Importer
from replaydb.formats._trees.opening import open_tree
from replaydb.formats._trees.pickled import is_pickle, pickled


def _records(path: Path) -> list[Any]:
    data = pickled(path).data
    return data if isinstance(data, list) else []


def _holds_episodes(path: Path) -> bool:
    return (
        is_pickle(path) and not imitation.IMPORTER.detect(path) and layouts.are_episodes(_records(path), path)
    )


def _holds_steps(path: Path) -> bool:
    """Folders of data often have other pickles too, such as settings."""
    if not is_pickle(path) or not isinstance(data := pickled(path).data, dict | list):
        return False
    try:
        lengths = Counter(own.length for own in open_tree(path).arrays().values())
    except FormatError:
        return False
    least = 1 if isinstance(data, list) else 2
    return any((length or 0) >= least and times > 1 for length, times in lengths.items())


def _describe_episodes(path: Path, *, reset_row: bool = False) -> Dataset:
    parts = layouts.in_records(functools.partial(_records, path), path)
    roles: dict[str, str] = {}
    for part in parts:
        try:
            if not (roles := mask_roles(part.load().arrays)):
                break
        except FormatError:  # It is named when it is read.
            continue
    return Dataset(parts, roles=roles, reset_row=reset_row, ended_by="the end of a list item")


EPISODES = Importer(
    "pickled-episodes",
    "a pickled list with a dict or a list for each episode",
    _holds_episodes,
    _describe_episodes,
)
STEPS = home_made("pickle", "a pickled list with a dict for each step, or a dict of arrays", _holds_steps)
