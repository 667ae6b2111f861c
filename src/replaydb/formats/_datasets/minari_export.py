"""Writes Minari datasets, without JPEG encoding, an episode at a time."""

import inspect
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._engine.episodes import Episode
from replaydb._extras import require
from replaydb.errors import SchemaError
from replaydb.formats._columns import (
    FLAGS,
    flatten,
    leaves,
    nest,
    read_flat,
    renamed,
    row_number,
    stored_endings,
    top,
)
from replaydb.formats._datasets.minari import PARTITION_KEY
from replaydb.formats._datasets.minari_env import describe
from replaydb.formats._excerpt import (
    Excerpt,
    Exporter,
    check_text,
    dataset_name,
    file_names,
    fixed_shape,
    unfit,
)
from replaydb.formats._source import warn
from replaydb.schema import is_object, is_ragged

_VERSIONED = re.compile(r".+-v\d+")
# Minari works these out for the dataset that it writes.
_REWRITTEN = (
    "action_space",
    "data_format",
    "dataset_size",
    "jpeg_encoding",
    "observation_space",
    "total_episodes",
    "total_steps",
)


def _write(
    excerpt: Excerpt, target: Path, dest: Path, *, env: Any = None, dataset_id: str | None = None
) -> None:
    minari = require("minari", "minari")
    excerpt.need("minari", "obs", "action", "reward", "next_obs")
    excerpt.warn_of_missing_agents()
    names = _minari_names(excerpt)
    dataset_id = _dataset_id(dest, dataset_id)
    imported = excerpt.meta.get("minari", {})
    metadata = dict(imported.get("metadata", {}))
    spec, spaces = describe(env)
    for part in ("observation", "action"):
        spaces[part] = _space(excerpt, names, f"{part}s", spaces.get(part), metadata.get(f"{part}_space"))
    new = require("minari.dataset.minari_storage", "minari").MinariStorage.new
    losslessly = _lossless_options(new, excerpt, names)
    target.mkdir()
    storage = new(target / "data", spaces["observation"], spaces["action"], spec, "hdf5", **losslessly)
    for key in _REWRITTEN + (() if env is None else ("env_spec", "eval_env_spec")):
        metadata.pop(key, None)
    for key in {"author", "author_email"} & metadata.keys():
        metadata[key] = {metadata[key]} if isinstance(metadata[key], str) else set(metadata[key])
    storage.update_metadata(metadata | {"dataset_id": dataset_id, "minari_version": minari.__version__})
    known = {
        (entry["partition"], entry["row"], entry["steps"]): entry for entry in imported.get("episodes", ())
    }
    origins = [known.get((each.partition, row_number(each.ids[0]), len(each))) for each in excerpt.episodes]
    storage.update_episodes(_episode_buffers(excerpt, names, spaces, origins))
    left_out: dict[str, None] = {}
    with require("h5py", "hdf5").File(io.BytesIO(), "w") as trial:
        attrs = [_storable(episode.attrs, trial, left_out) for episode in excerpt.episodes]
    storage.update_episode_metadata(map(_notes, excerpt.episodes, origins, attrs))
    if left_out:
        warn(
            f"Left out the attrs {', '.join(map(repr, left_out))} of some episodes: Minari uses the name, or "
            "HDF5 cannot hold the value."
        )


def _lossless_options(new: Any, excerpt: Excerpt, names: Mapping[str, str]) -> dict[str, bool]:
    """Minari 0.5.3, the last for Python 3.10 and NumPy 1, takes any array of bytes for a picture."""
    if "jpeg_encoding" in inspect.signature(new).parameters:
        return {"jpeg_encoding": False}
    for name in names:
        if (field := excerpt.fields[name]).dtype == "uint8" and field.shape:
            raise unfit(name, "Minari before 0.5.4 would store it as JPEG, which changes its values")
    return {}


def _minari_names(excerpt: Excerpt) -> dict[str, str]:
    """Minari's flat name for each field. Flags, and a `next_x` that follows its `x`, need none."""
    roles, fields = excerpt.roles, excerpt.fields
    tops = {
        roles["obs"]: "observations",
        roles["action"]: "actions",
        roles["reward"]: "rewards",
    }
    flags = leaves(fields, *(roles.get(role) for role in FLAGS))
    implied = {name for name in flags if "/" not in name and fields[name].shape in ((), (1,))}
    implied |= {following for name in fields if (following := _next_of(excerpt, name))}
    pairs = []
    for name, field in fields.items():
        if is_ragged(field) or 0 in (field.shape or ()):
            raise unfit(
                name, "its shape varies or is empty, which 'npz' and 'd4rl' can store but Minari cannot"
            )
        if top(name) == roles["obs"] and not _next_of(excerpt, name):
            raise SchemaError(
                f"Minari needs each episode's last {name!r}, but {roles['next_obs']!r} lacks it."
            )
        if name not in implied:
            pairs.append((name, dataset_name(name, tops)))
    if roles["reward"] not in fields:
        raise SchemaError(
            f"Minari cannot store {roles['reward']!r}, which is a dict. Export to 'npz' or 'd4rl'."
        )
    return file_names(pairs)


def _next_of(excerpt: Excerpt, name: str) -> str | None:
    roles, fields = excerpt.roles, excerpt.fields
    following = renamed(name, {top(name): f"next_{top(name)}", roles["obs"]: roles["next_obs"]})
    return following if following in fields and fields[following].shape == fields[name].shape else None


def _dataset_id(dest: Path, chosen: str | None) -> str:
    """Minari lists a dataset only if its id is its path below Minari's root."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    if chosen is None and dest.parent.is_relative_to(root):
        chosen = dest.relative_to(root).as_posix()
    if chosen is None:
        chosen = re.sub(r"[^-\w]", "_", dest.name)
        chosen += "" if _VERSIONED.fullmatch(chosen) else "-v0"
    pattern = require("minari.dataset.minari_dataset", "minari").DATASET_ID_RE
    if not (_VERSIONED.fullmatch(chosen) and pattern.fullmatch(chosen)):
        raise ValueError(f"{chosen!r} is not a Minari dataset id, which looks like 'pendulum/expert-v0'.")
    return chosen


def _space(excerpt: Excerpt, names: Mapping[str, str], part: str, given: Any, remembered: str | None) -> Any:
    """The environment's space, else the imported dataset's if it fits, else one that holds the values."""
    sources = {name: source for source, name in names.items() if top(name) == part}
    sample = nest(
        {name: read_flat(excerpt.buf, excerpt.ids[:1], [source])[source] for name, source in sources.items()}
    )
    if given is not None:
        if not _fits(given, sample[part]):
            raise SchemaError(
                f"The {part} ({', '.join(sources.values())}) do not fit the environment's {given}."
            )
        return given
    if remembered is not None:
        space = require("minari.serialization", "minari").deserialize_space(remembered)
        if _fits(space, sample[part]):
            return space
    return _inferred(excerpt, nest(sources)[part], part)


def _inferred(excerpt: Excerpt, source: Any, part: str) -> Any:
    spaces = require("gymnasium.spaces", "minari")
    if isinstance(source, dict):
        return spaces.Dict({key: _inferred(excerpt, inner, part) for key, inner in source.items()})
    field = excerpt.fields[source]
    dtype = np.dtype(field.dtype)
    seen = (
        block
        for name in filter(None, (source, _next_of(excerpt, source)))
        for block in excerpt.blocks(name, counted=False)
    )
    if is_object(field):
        texts = {text for block in seen for text in check_text(source, block)}
        return spaces.Text(
            max(1, *map(len, texts)), min_length=0, charset="".join(sorted(set("".join(texts)))) or " "
        )
    if dtype.kind == "c":
        raise SchemaError(f"The field {source!r} is complex, which no Gymnasium space is. Export to 'npz'.")
    if dtype.kind in "iu" and not field.shape and part == "actions":
        ranges = [(int(block.min()), int(block.max())) for block in seen]
        start = min(0, *(low for low, _ in ranges))
        return spaces.Discrete(max(high for _, high in ranges) - start + 1, start=start)
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return spaces.Box(low, high, fixed_shape(field), dtype)


def _fits(space: Any, values: Any) -> bool:
    try:
        _arranged(space, values)
    except (IndexError, KeyError):
        return False
    return True


def _arranged(space: Any, values: Any) -> Any:
    """`values` with tuples where the space has them. A `KeyError` or `IndexError` if it does not fit."""
    spaces = require("gymnasium.spaces", "minari")
    if isinstance(space, spaces.Tuple):
        if isinstance(values, np.ndarray) and values.ndim > 1:
            members = list(values.swapaxes(0, 1))
        elif isinstance(values, dict):
            members = [values[str(i) if str(i) in values else f"_index_{i}"] for i in range(len(values))]
        else:
            members = []
        if len(members) == len(space):
            return tuple(map(_arranged, space, members))
    elif isinstance(space, spaces.Dict):
        if isinstance(values, dict) and len(values) == len(space):
            return {key: _arranged(inner, values[key]) for key, inner in space.items()}
    elif isinstance(space, spaces.Text):
        if isinstance(values, list):
            return values
    elif isinstance(values, np.ndarray):
        if values.shape[1:] == space.shape:
            return values
        if values.shape[1:] == (1,) and space.shape == ():
            return values[:, 0]
    raise KeyError(space)


def _episode_buffers(
    excerpt: Excerpt, names: Mapping[str, str], spaces: Mapping[str, Any], origins: list[Any]
) -> Iterator[Any]:
    buffer_type = require("minari.data_collector", "minari").EpisodeBuffer
    for episode, flagged, origin in zip(excerpt.episodes, excerpt.flagged, origins, strict=True):
        rows = read_flat(excerpt.buf, episode.ids, list(excerpt.fields))
        flat = {name: _with_final(excerpt, rows, source) for source, name in names.items()}
        parts = nest(flat | (origin["rest"] if origin else {}))
        terminations, truncations = stored_endings(excerpt.buf, episode.ids)
        # An episode that was cut, or is still running, is truncated, as by Minari's own collector.
        truncations[-1] |= not flagged and origin is None
        rewards = parts["rewards"]
        yield buffer_type(
            observations=_arranged(spaces["observation"], parts["observations"]),
            actions=_arranged(spaces["action"], parts["actions"]),
            rewards=rewards[:, 0] if np.shape(rewards)[1:] == (1,) else rewards,
            terminations=terminations,
            truncations=truncations,
            infos=parts.get("infos", {}),
        )
        excerpt.advance(len(episode) * len(excerpt.fields))


def _with_final(excerpt: Excerpt, rows: Mapping[str, Any], name: str) -> Any:
    """A field over an episode, with the value after the last step if it has a `next_` twin."""
    values, following = rows[name], _next_of(excerpt, name)
    if following is None:
        return check_text(name, values) if isinstance(values, list) else values
    after = rows[following]
    joined: Any
    if isinstance(values, list):
        joined, agrees = check_text(name, values + after[-1:]), values[1:] == after[:-1]
    else:
        joined, agrees = (
            np.concatenate([values, after[-1:]]),
            np.array_equal(values[1:], after[:-1], equal_nan=True),
        )
    if not agrees:
        raise SchemaError(
            f"Within an episode, {following!r} differs from the following {name!r}, and Minari stores "
            "only one of them. Export to 'npz' or 'd4rl'."
        )
    return joined


def _storable(attrs: Mapping[str, Any], trial: Any, left_out: dict[str, None]) -> dict[str, Any]:
    """By flat name. Trying each on a `trial` file is the only sure way to know what HDF5 takes."""
    flat, kept = flatten(attrs), {}
    for name, value in flat.items():
        is_taken = top(name) in ("id", "total_steps", PARTITION_KEY) or any(
            other.startswith(f"{name}/") for other in flat
        )
        is_bad_seed = top(name) == "seed" and not (name == "seed" and isinstance(value, int | np.integer))
        if value is not None and not is_taken and not is_bad_seed and _holds(trial, name, value):
            kept[name] = value
        elif value is not None:
            left_out[name] = None
    return kept


def _holds(trial: Any, name: str, value: Any) -> bool:
    try:
        trial.attrs[name] = value
        del trial.attrs[name]
    except (KeyError, OSError, OverflowError, RuntimeError, TypeError, ValueError):
        return False
    return "\0" not in name


def _notes(episode: Episode, origin: Mapping[str, Any] | None, attrs: Mapping[str, Any]) -> dict[str, Any]:
    """An episode's attributes: its attrs and partition, and the seed and others that it was imported with."""
    notes = {}
    for key, value in flatten(origin["notes"] if origin else {}).items():
        if value is None:
            warn(f"The episode attribute {key!r} is None, which HDF5 cannot hold; it was left out.")
        elif key != "id":
            notes[key] = value
    replaced = set(map(top, attrs))
    notes = {key: value for key, value in notes.items() if top(key) not in replaced} | dict(attrs)
    if episode.partition != 0:
        notes[PARTITION_KEY] = json.dumps(episode.partition)
    return notes


EXPORTER = Exporter("minari", lambda dest: bool(_VERSIONED.fullmatch(dest.name)), _write, is_folder=True)
