"""Reads Minari datasets, in any of Minari's storage formats, an episode at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._extras import require
from replaydb._kernels import BEGINS, GAP
from replaydb._progress import Bar
from replaydb.formats._columns import leaves, nest, top
from replaydb.formats._source import SKIP_BAD, Block, FormatError, Importer, Source, warn, warn_skipped
from replaydb.formats._steps import selected
from replaydb.formats._trees.array import plain
from replaydb.schema import Field

PARTITION_KEY = "replaydb_partition"

# What Minari itself notes of an episode. Anything else becomes an attr.
_MINARIS_NOTES = {
    "id",
    "total_steps",
    "seed",
    "options",
    *(f"rewards_{each}" for each in ("sum", "mean", "std", "min", "max")),
}
_FLAGS = ("terminations", "truncations")
_PARTS = ("observations", "actions", "rewards", *_FLAGS, "infos")

# Whether an array has an entry for the final observation too, the shape of an entry, and the dtype.
_Layout = tuple[bool, tuple[int, ...], np.dtype[Any]]


def is_minari_file(path: Path) -> bool:
    return path.name in ("main_data.hdf5", "metadata.json") and _is_data_folder(path.parent)


def _is_data_folder(path: Path) -> bool:
    return (path / "metadata.json").is_file() and (
        (path / "main_data.hdf5").is_file() or (path / "0").is_dir()
    )


def _data_folder(path: Path) -> Path | None:
    if path.is_file():
        return path.parent if is_minari_file(path) else None
    return next(filter(_is_data_folder, (path / "data", path)), None)


@contextmanager
def _open(path: Path, *, skip_bad: bool = False) -> Iterator[Source]:
    folder = _data_folder(path) or path
    storage_type = require("minari.dataset.minari_storage", "minari").MinariStorage
    with _reading(folder):
        metadata = storage_type.read_raw_metadata(folder)
        if "observation_space" not in metadata or "action_space" not in metadata:
            # Minari would find them by making the environment, which runs whatever code the dataset names.
            raise FormatError(
                f"{folder / 'metadata.json'} lacks observation_space or action_space. Add them, "
                "as minari.serialization.serialize_space gives them."
            )
        storage = storage_type.read(folder)
        notes = list(storage.get_episode_metadata(range(storage.total_episodes)))
    layouts, rows, good = _survey(folder, storage, notes, skip_bad)
    texts = [name for name, (_, _, dtype) in layouts.items() if dtype.kind == "O"]
    texts += ["next_" + name for name in texts if layouts[name][0]]
    kept: list[dict[str, Any]] = []  # filled as the episodes are read
    yield Source(
        _blocks(folder, storage, {number: notes[number] for number in good}, layouts, kept),
        rows=rows,
        fields={name: Field(dtype=object) for name in texts},
        meta={"minari": {"metadata": metadata, "episodes": kept}},
        ended_by="the end of the dataset's episode",
    )


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (AssertionError, AttributeError, IndexError, KeyError, OSError, TypeError, ValueError) as error:
        raise FormatError(f"Minari cannot read {folder}: {type(error).__name__}: {error}") from error


def _episodes(folder: Path, storage: Any, numbers: Sequence[int]) -> Iterator[dict[str, Any]]:
    """Each episode's arrays by flat name. Text and other objects are lists."""
    with _reading(folder):
        if storage.FORMAT == "hdf5":
            episodes = storage.get_episodes(numbers)
        else:  # asked for several, Minari's Arrow reader takes a long episode's second half for the next one
            episodes = (next(iter(storage.get_episodes([number]))) for number in numbers)
        for episode in episodes:
            yield dict(_leaves({part: episode[part] for part in _PARTS if episode[part] is not None}, ""))


def _leaves(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    items = (
        tree.items() if isinstance(tree, Mapping) else ((f"_index_{i}", item) for i, item in enumerate(tree))
    )
    for key, value in items:
        if isinstance(value, Mapping | tuple):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield prefix + key, plain(value)


def _layout(values: Any, steps: int) -> _Layout | None:
    is_array = isinstance(values, np.ndarray) and values.ndim > 0
    if not (is_array or isinstance(values, list)) or len(values) not in (steps, steps + 1):
        return None
    return (
        len(values) > steps,
        values.shape[1:] if is_array else (),
        values.dtype if is_array else np.dtype(object),
    )


def _merged(a: _Layout | None, b: _Layout | None) -> _Layout | None:
    """Episodes may differ in dtype: one whose rewards were all Python ints holds int64."""
    if a is None or b is None or a[:2] != b[:2] or (a[2].kind == "O") != (b[2].kind == "O"):
        return None
    return a[0], a[1], np.promote_types(a[2], b[2])


def _with_final_observation(episode: dict[str, Any]) -> dict[str, Any]:
    """Some published episodes lack theirs. As with `add_next`, a last step goes unless it is terminal."""
    steps, seen = len(episode["rewards"]), leaves(episode, "observations")
    if not steps or not seen or any(len(episode[name]) != steps for name in seen):
        return episode
    if np.all(episode["terminations"][-1:]):
        return episode | {name: selected(episode[name], np.r_[:steps, steps - 1]) for name in seen}
    has_rows = [name for name, own in episode.items() if name not in seen and np.iterable(own)]
    shorter = episode | {name: episode[name][:-1] for name in has_rows}
    shorter["truncations"] = np.array(shorter["truncations"])
    shorter["truncations"][-1:] = episode["truncations"][-1:]
    return shorter


def _survey(
    folder: Path, storage: Any, notes: list[dict[str, Any]], skip_bad: bool
) -> tuple[dict[str, _Layout], int, list[int]]:
    """The arrays that every episode has in one shape; the number of steps; the good episodes."""
    layouts: dict[str, _Layout | None] = {}
    rows, good, shortened = 0, list[int](), 0
    episodes = _episodes(folder, storage, range(len(notes)))
    for number in Bar(range(len(notes)), "Checking", leave=False, disable=None):
        try:
            read = next(episodes)
            with _reading(folder):
                episode = _with_final_observation(read)
                steps = len(episode["rewards"])
            if len(read["rewards"]) != notes[number].get("total_steps", len(read["rewards"])):
                raise FormatError(
                    f"Minari reads {len(read['rewards']):,} of the {notes[number]['total_steps']:,} steps of "
                    f"episode {number} in {folder}."
                )
            layouts |= _with_episode(layouts if rows else None, episode, f"episode {number} in {folder}")
        except FormatError as error:
            if not skip_bad or (number == len(notes) - 1 and not good):
                raise FormatError(f"{error} {SKIP_BAD}" if not skip_bad else str(error)) from error
            warn_skipped(f"Episode {number} in {folder}", error)
            episodes = _episodes(folder, storage, range(number + 1, len(notes)))
            continue
        rows, shortened = rows + steps, shortened + (episode is not read)
        good.append(number)
    if shortened:
        warn(
            f"{shortened:,} of the episodes in {folder} lack their final observation. Unless it is terminal, "
            "the last step of each was left out."
        )
    if irregular := [name for name, layout in layouts.items() if layout is None]:
        warn(f"{', '.join(irregular)} in {folder} went to the store's meta: they do not fit every step.")
    return {name: layout for name, layout in layouts.items() if layout}, rows, good


def _with_episode(
    earlier: Mapping[str, _Layout | None] | None, episode: Mapping[str, Any], where: str
) -> dict[str, _Layout | None]:
    steps, layouts = len(episode["rewards"]), {}
    for name in {**(earlier or {}), **episode} if steps else ():
        layout = _layout(episode.get(name), steps)
        layout = layouts[name] = layout if earlier is None else _merged(earlier.get(name), layout)
        if top(name) != "infos" and (layout is None or layout[0] != (top(name) == "observations")):
            raise FormatError(
                f"{name!r} of {where} does not fit the episode's {steps:,} steps, or differs in shape from "
                "the episodes before it."
            )
    return layouts


def _blocks(
    folder: Path,
    storage: Any,
    notes: Mapping[int, dict[str, Any]],
    layouts: Mapping[str, _Layout],
    kept: list[dict[str, Any]],
) -> Iterator[Block]:
    first_rows: dict[int | str, int] = {}
    ended = True
    episodes = map(_with_final_observation, _episodes(folder, storage, list(notes)))
    for note, episode in zip(notes.values(), episodes, strict=True):
        steps = len(episode["rewards"])
        if not steps:
            warn(f"Episode {note.get('id')} in {folder} has no step, and was left out.")
            continue
        rows = {}
        for name, (has_final, shape, dtype) in layouts.items():
            values = episode.pop(name)
            if dtype.kind != "O":
                values = values.astype(np.bool_ if name in _FLAGS else dtype, copy=False)
                values = values[:, 0] if shape == (1,) and name in ("rewards", *_FLAGS) else values
            rows[name] = values[:steps]
            if has_final:
                rows["next_" + name] = values[1:]
        with _reading(folder):
            partition = json.loads(note.pop(PARTITION_KEY, "0"))
        first_row = first_rows.get(partition, 0)
        first_rows[partition] = first_row + steps
        kept.append(
            {
                "partition": partition,
                "row": first_row,
                "steps": steps,
                "notes": _plain_tree(note),
                "rest": episode,
            }
        )
        marks = np.zeros(steps, np.uint8)
        marks[0] = BEGINS if ended else GAP
        ended = any(rows[name][-1].all() for name in _FLAGS)
        attrs = {key: value for key, value in kept[-1]["notes"].items() if key not in _MINARIS_NOTES}
        yield Block(
            nest(rows), steps, partition, 0, marks, [(slice(None), attrs)] if attrs else [], ends_episode=True
        )


def _plain_tree(value: Any) -> Any:
    return (
        {key: _plain_tree(item) for key, item in value.items()} if isinstance(value, dict) else plain(value)
    )


IMPORTER = Importer(
    "minari",
    "a Minari dataset's folder, with data/metadata.json",
    lambda path: bool(_data_folder(path)),
    _open,
)
