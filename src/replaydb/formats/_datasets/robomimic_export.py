"""Writes robomimic's HDF5: a group for each demonstration, and a mask for each partition."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replaydb._engine.episodes import Episode
from replaydb._extras import require
from replaydb._wide_ints import wide_array
from replaydb.errors import SchemaError
from replaydb.formats._columns import leaves, renamed
from replaydb.formats._datasets.exported_steps import Camera, as_json, cameras_of, own_fields, step_roles
from replaydb.formats._excerpt import Excerpt, Exporter, check_text, file_names, fixed_shape, unfit
from replaydb.formats._images import is_image
from replaydb.formats._source import warn
from replaydb.schema import is_object, is_ragged

_NAMES = {"action": "actions", "reward": "rewards", "done": "dones"}
_NO_ENVIRONMENT = {"env_name": "", "type": 2, "env_kwargs": {}}  # 2 is its number for Gym.
_INITIAL = "initial_state/"


def _write(excerpt: Excerpt, target: Path, dest: Path, *, env_args: Mapping[str, Any] | None = None) -> None:
    h5py = require("h5py", "hdf5")
    if env_args is not None and not (isinstance(env_args, Mapping) and as_json(dict(env_args))):
        raise TypeError(f"env_args is a dict of env_name, type and env_kwargs, not {env_args!r}")
    cameras = cameras_of(excerpt)
    names, masks, left_out = _names(excerpt, cameras), dict[str, list[str]](), dict[str, None]()
    imported = excerpt.meta.get("robomimic")
    about = {"env_args": json.dumps(_NO_ENVIRONMENT), **(imported if isinstance(imported, Mapping) else {})}
    about |= {} if env_args is None else {"env_args": as_json(dict(env_args))}
    has_splits = any(episode.partition != 0 for episode in excerpt.episodes)
    with h5py.File(target, "w") as file:
        data = file.create_group("data")
        _set_attrs(data, about | {"total": len(excerpt.ids)}, left_out)
        for number, episode in enumerate(excerpt.episodes):
            demo, attrs = data.create_group(name := f"demo_{number}"), dict(episode.attrs)
            for field, own in names.items():
                _write_field(demo, own, excerpt, field, episode, cameras.get(field))
            for mask in dict.fromkeys([str(episode.partition)] * has_splits + _masks_in(attrs)):
                masks.setdefault(mask, []).append(name)
            for key in [key for key, own in attrs.items() if key.startswith(_INITIAL) and np.ndim(own)]:
                demo[key] = wide_array(attrs.pop(key))[np.newaxis]
            left_out |= {"num_samples": None} if "num_samples" in attrs else {}
            _set_attrs(demo, attrs | {"num_samples": len(episode)}, left_out)
        for mask, demos in masks.items():
            if mask in ("", ".") or set(mask) & set("/\0"):
                raise SchemaError(
                    f"The partition {mask!r} cannot name a mask. Merge it into one of another name."
                )
            file[f"mask/{mask}"] = np.array(demos, "S")
    if left_out:
        warn(
            f"Left out the attrs {', '.join(map(repr, left_out))}: robomimic uses the name, or HDF5 "
            "cannot hold them."
        )


def _masks_in(attrs: dict[str, Any]) -> list[str]:
    """Takes out those that an import noted, since they overlap."""
    masks = attrs.get("masks")
    return (
        attrs.pop("masks") if isinstance(masks, list) and all(isinstance(own, str) for own in masks) else []
    )


def _names(excerpt: Excerpt, cameras: Mapping[str, Camera]) -> dict[str, str]:
    excerpt.need("robomimic", "action")
    roles, fields = step_roles(excerpt), own_fields(excerpt)
    if roles.get("obs") == "states" and "robomimic" in excerpt.meta:  # The simulator's.
        roles = {role: name for role, name in roles.items() if role not in ("obs", "next_obs")}
    heads = {roles[role]: own for role, own in _NAMES.items() if role in roles}
    names = {}
    for name in fields:
        if is_ragged(excerpt.fields[name]):
            raise unfit(name, "its shape varies, which 'npz' and 'd4rl' can store but robomimic cannot")
        role = next((role for role in ("obs", "next_obs") if leaves([name], roles.get(role))), None)
        if role:  # robomimic's tools look only one level down.
            key = name[len(roles[role]) + 1 :].replace("/", "_")
            names[name] = f"{role}/{key or ('image' if name in cameras else 'state')}"
        elif name in cameras:
            own = name.removeprefix("next_").replace("/", "_")
            names[name] = f"{'next_obs' if name.startswith('next_') else 'obs'}/{own}"
        else:
            names[name] = renamed(name, heads)
    return file_names(list(names.items()))


def _write_field(
    demo: Any, key: str, excerpt: Excerpt, name: str, episode: Episode, camera: Camera | None
) -> None:
    field, start = excerpt.fields[name], 0
    shape, dtype, layout = fixed_shape(field), field.dtype, {}
    blocks: Iterable[Any] = excerpt.by_episode(name, episode)
    if camera:  # robomimic wants channels last.
        shape, blocks = camera.size, (pixels[np.newaxis] for pixels in camera.pixels(episode.ids))
        excerpt.advance(len(episode))
    elif is_object(field):
        dtype = require("h5py", "hdf5").string_dtype()
        blocks = (np.array(check_text(name, block), object) for block in blocks)
    elif key.startswith(("obs/", "next_obs/")) or key == "actions":  # And an axis for each of these.
        shape = shape or (1,)
    elif key in ("rewards", "dones") and shape == (1,):
        shape = ()
    if is_image(shape, np.dtype(dtype)):
        layout = {"chunks": (1, *shape), "compression": "gzip", "compression_opts": 1}
    dataset = demo.create_dataset(key, (len(episode), *shape), dtype, **layout)
    for block in blocks:
        dataset[start : start + len(block)] = block.reshape(len(block), *shape)
        start += len(block)


def _set_attrs(group: Any, attrs: Mapping[str, Any], left_out: dict[str, None]) -> None:
    """A value that is no text, number or array becomes JSON, as robomimic's own do."""
    for name, value in attrs.items():
        if value is not None and not _set(group, name, value) and not _set(group, name, as_json(value)):
            left_out[name] = None


def _set(group: Any, name: str, value: Any) -> bool:
    if value is None or "\0" in name:
        return False
    try:
        group.attrs[name] = value
    except (KeyError, OSError, OverflowError, RuntimeError, TypeError, ValueError):
        return False
    return True


EXPORTER = Exporter("robomimic", lambda dest: False, _write)
