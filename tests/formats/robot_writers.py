"""Small files as the robot-learning libraries lay them out. Step k of a dataset has action k and frame k."""

import json

import cv2
import h5py
import numpy as np
import zarr

from tests.marks import has

LENGTHS = (3, 5, 2, 4, 3, 2, 6, 3, 2, 4, 5, 3)  # More than ten, since "10" sorts before "2".
ROWS = sum(LENGTHS)


def spans(lengths=LENGTHS):
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


def column(steps, width=2):
    return np.repeat(np.asarray(steps, np.float32)[:, None], width, axis=1)


def frames(steps):
    """Red tells the step. Blue is always bright, so swapped colours show."""
    colours = np.stack(np.broadcast_arrays(4 * np.asarray(steps), 100, 240), axis=1)
    return np.tile(colours.astype(np.uint8)[:, None, None], (1, 32, 48, 1))


def with_final(steps):
    return np.append(steps, steps[-1] + 1)


def write_hdf5(path, arrays, attrs=()):
    """`attrs` has a dict for each group's name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file[name] = values
        for group, own in dict(attrs).items():
            file.require_group(group).attrs.update(own)
    return path


def robomimic(folder):
    arrays, attrs = {}, {"data": {"total": ROWS, "env_args": '{"env_name": "Lift"}'}}
    for k, steps in enumerate(spans()):
        succeeds = steps >= steps[-2]
        own = {"actions": column(steps), "rewards": succeeds * 1.0, "dones": succeeds * 1}
        own |= {"states": column(-steps, 5), "obs/eef": column(steps, 3), "obs/image": frames(steps)}
        own |= {"next_obs/eef": column(steps + 1, 3), "next_obs/image": frames(steps + 1)}
        arrays |= {f"data/demo_{k}/{name}": values for name, values in own.items()}
        attrs[f"data/demo_{k}"] = {"num_samples": len(steps), "model_file": f"<mujoco {k}/>"}
    masks = {"train": range(10), "valid": (10, 11), "better": (1, 2, 10)}
    arrays |= {f"mask/{key}": np.array([f"demo_{k}" for k in own], "S") for key, own in masks.items()}
    return write_hdf5(folder / "image.hdf5", arrays, attrs)


def libero(folder):
    """A file for each task, and each task's simulator has a state of its own size."""
    for task, own in enumerate((spans()[:6], spans()[6:])):
        arrays, attrs = {}, {"data": {"problem_info": json.dumps({"language_instruction": f'"task {task}"'})}}
        for k, steps in enumerate(own):
            last = (steps == steps[-1]).astype(np.uint8)
            demo = {"actions": column(steps), "rewards": last, "dones": last, "obs/image": frames(steps)}
            demo["states"] = column(steps, 4 + task)
            arrays |= {f"data/demo_{k}/{name}": values for name, values in demo.items()}
            attrs[f"data/demo_{k}"] = {"num_samples": len(steps), "init_state": demo["states"][0]}
        write_hdf5(folder / "suite" / f"task_{task}_demo.hdf5", arrays, attrs)
    return folder / "suite"


def isaac_lab(folder):
    """The last episode was reset and never stepped."""
    arrays, attrs = {}, {}
    for k, steps in enumerate([*spans(), np.arange(0)]):
        own = {"initial_state/articulation/robot/root_pose": column([k], 7)}
        if len(steps):
            own |= {"actions": column(steps), "obs/image": frames(steps), "obs/actions": column(steps - 1)}
            own["states/articulation/robot/root_pose"] = column(steps, 7)
        arrays |= {f"data/demo_{k}/{name}": values for name, values in own.items()}
        attrs[f"data/demo_{k}"] = {"num_samples": len(steps), "success": k % 2 == 0, "seed": k}
    return write_hdf5(folder / "dataset.hdf5", arrays, attrs)


def maniskill(folder):
    """Even episodes succeed on their last two steps, and odd ones run out of time."""
    arrays, notes = {}, []
    for k, steps in enumerate(spans()):
        success, seen = (steps >= steps[-2]) & (k % 2 == 0), with_final(steps)
        own = {"actions": column(steps), "rewards": np.ones(len(steps), np.float32), "success": success}
        own |= {"terminated": success, "truncated": (steps == steps[-1]) & (k % 2 == 1)}
        own |= {"obs/image": frames(seen), "obs/depth": frames(seen)[..., :1].astype(np.int16)}
        own["env_states/actors/cube"] = column(seen, 13)
        arrays |= {f"traj_{k}/{name}": values for name, values in own.items()}
        notes.append({"episode_id": k, "episode_seed": 7 * k, "success": k % 2 == 0})
    about = {"env_info": {"env_id": "PickCube-v1"}, "episodes": notes}
    (folder / "trajectory.rgb.json").write_text(json.dumps(about))
    return write_hdf5(folder / "trajectory.rgb.h5", arrays)


def write_zarr(path, arrays, **options):
    store = zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else str(path)
    root = zarr.open_group(store, mode="w", **(options if has("zarr", "3") else {}))  # 2 has one format.
    for name, values in arrays.items():
        parent, _, key = name.rpartition("/")
        group = root.require_group(parent) if parent else root
        create = getattr(group, "create_array", None) or group.create_dataset
        chunks = (16,) * bool(values.ndim) + tuple(max(length, 1) for length in values.shape[1:])
        create(key, shape=values.shape, dtype=values.dtype, chunks=chunks)[...] = values
    if path.suffix == ".zip":
        store.close()
    return path


def diffusion_policy(folder, name="replay.zarr", dtype=np.uint8, **options):
    steps = np.arange(ROWS)
    arrays = {"data/action": column(steps), "data/state": column(steps, 5)}
    arrays |= {"data/image": frames(steps).astype(dtype), "meta/episode_ends": np.cumsum(LENGTHS)}
    return write_zarr(folder / name, arrays | {"meta/operator": np.arange(len(LENGTHS))}, **options)


def aloha(folder, encoding=None):
    for k, steps in enumerate(spans()):
        arrays = {"action": column(steps), "observations/qpos": column(steps, 14)}
        arrays["observations/image"] = frames(steps)
        if encoding:
            files = [cv2.imencode(encoding, frame)[1].ravel() for frame in frames(steps)]
            room = max(map(len, files)) + k
            arrays["observations/image"] = np.stack([np.pad(own, (0, room - len(own))) for own in files])
            arrays["compress_len"] = np.array([list(map(len, files))], np.float32)
        attrs = {"/": {"sim": False, "compress": bool(encoding)}}
        write_hdf5(folder / "episodes" / f"episode_{k}.hdf5", arrays, attrs)
    return folder / "episodes"


def after_reset(values, first=0):
    return np.concatenate([np.full_like(values[:1], first), values])


def drq(folder):
    """Even episodes terminate."""
    (folder := folder / "buffer").mkdir()
    for k, steps in enumerate(spans()):
        planes = frames(with_final(steps)).transpose(0, 3, 1, 2)
        lagging = [planes[np.maximum(np.arange(len(planes)) - lag, 0)] for lag in (2, 1, 0)]
        np.savez_compressed(
            folder / f"20240101T120000_{k}_{len(steps)}.npz",
            observation=np.concatenate(lagging, axis=1),
            action=after_reset(column(steps)),
            reward=after_reset(column(steps + 0.5, 1)),
            discount=after_reset(column((steps < steps[-1]) | (k % 2 == 1), 1), 1),
        )
    return folder


def _dreamer_rows(k, steps):
    position = np.arange(len(steps) + 1)
    is_last = position == len(steps)
    flags = {"is_first": position == 0, "is_last": is_last, "is_terminal": is_last & (k % 2 == 0)}
    return flags | {"image": frames(with_final(steps)), "reward": after_reset(steps + 0.5)}


def dreamer_episodes(folder):
    """As dreamerv3-torch saves them, with a discount of 0 at a time limit too."""
    (folder := folder / "train_eps").mkdir()
    for k, steps in enumerate(spans()):
        rows = _dreamer_rows(k, steps) | {"action": after_reset(column(steps))}
        rows |= {"logprob": after_reset(-1.0 * steps), "discount": 1.0 - rows.pop("is_last")}
        np.savez_compressed(folder / f"20240101T1200{k:02}-{k:032x}-{len(steps) + 1}.npz", **rows)
    return folder


def dreamer_chunks(folder):
    """Two environments, with half of the episodes each. A chunk's name does not tell its place."""
    (folder := folder / "replay").mkdir()
    episodes = [_dreamer_rows(k, steps) | {"action": column([*steps, 0])} for k, steps in enumerate(spans())]
    for env, own in enumerate((episodes[:6], episodes[6:])):
        rows = {name: np.concatenate([episode[name] for episode in own]) for name in own[0]}
        rows["stepid"] = np.zeros((len(rows["reward"]), 20), np.uint8)
        starts = range(0, len(rows["reward"]), 8)
        ids = [f"{env}{letter}".ljust(22, "x") for letter in "dbca"[: len(starts)]] + ["0" * 22]
        for start, uuid, successor in zip(starts, ids, ids[1:], strict=False):
            chunk = {name: values[start : start + 8] for name, values in rows.items()}
            name = f"20240101T120000F00000{env}-{uuid}-{successor}-{len(chunk['reward'])}.npz"
            np.savez_compressed(folder / name, **chunk)
    return folder


WRITERS = {
    "robomimic": robomimic,
    "libero": libero,
    "isaac-lab": isaac_lab,
    "maniskill": maniskill,
    "diffusion-policy": diffusion_policy,
    "zipped-zarr": lambda folder: diffusion_policy(folder, "replay.zarr.zip"),
    "aloha": aloha,
    "aloha-jpeg": lambda folder: aloha(folder, ".jpg"),
    "aloha-png": lambda folder: aloha(folder, ".png"),
    "drq": drq,
    "dreamer-episodes": dreamer_episodes,
    "dreamer-chunks": dreamer_chunks,
}
