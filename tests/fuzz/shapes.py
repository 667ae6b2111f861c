"""Spoils a robot dataset or a home-made file, in its bytes or in what it holds, and imports it."""

import json
import shutil

import h5py
import numpy as np

import replaydb as rdb
from tests.formats.robot_writers import LENGTHS, ROWS, WRITERS, column, write_hdf5, write_zarr
from tests.fuzz.mutations import mutate_tree, mutated

_NAMES = ["obs", "next_obs", "action", "actions", "reward", "done", "is_first", "discount", "masks", "a/b"]
_VALUES = [0, -1, 2**40, np.nan, b"", b"\xff\xd8\xff", b"{}", b'{"lang": 1}', [], [1, 2], [b"demo_0"]]
_SHAPES = [
    {},
    {"episodes": True},
    {"episodes": "*"},
    {"episodes": "data/*"},
    {"episode_ends": "ends"},
    {"axes": ("episode", "step")},
    {"axes": ("step", "env")},
    {"axes": ("env", "step")},
    {"num_envs": 2},
]
_OPTIONS = {
    "skip_bad": True,
    "standard_names": True,
    "add_next": True,
    "max_episode_steps": 2,
    "rows": 5,
    "partition": "demos",
    "compress": "jpeg",
}


def _changed(rng, values):
    if rng.random() < 0.2 or not values.ndim or not values.size or values.dtype.kind not in "biuf":
        return np.array(rng.choice(_VALUES))
    changes = [
        lambda: values[: rng.choice([0, 1, -1])],
        lambda: np.concatenate([values, values[: rng.choice([1, 2, len(LENGTHS)])]]),
        lambda: values[..., None][..., : rng.randrange(2)],
        lambda: values[..., 0],
        lambda: values[::-1],
        lambda: values.T,
        lambda: values.astype(rng.choice(["?", "u1", "i8", "f2", ">f8", "c8", "S3"])),
        lambda: np.full(values.shape, rng.choice(_VALUES[:4])),
        lambda: np.frombuffer(mutated(rng, values.tobytes(), resize=False), values.dtype).reshape(
            values.shape
        ),
    ]
    return rng.choice(changes)()


def _change_arrays(rng, arrays):
    name, how = rng.choice(sorted(arrays)), rng.random()
    values = arrays.pop(name)
    if how < 0.2:
        name = rng.choice([f"{name}/x", name.rpartition("/")[0] + "/" * ("/" in name) + rng.choice(_NAMES)])
        if not any(f"{own}/".startswith(f"{name}/") or name.startswith(f"{own}/") for own in arrays):
            arrays[name] = values
    elif how < 0.9:
        arrays[name] = _changed(rng, values)


def _change_hdf5(rng, path):
    with h5py.File(path) as file:
        file.visit((names := []).append)
        attrs = {name: dict(file[name].attrs) for name in ["/", *names] if isinstance(file[name], h5py.Group)}
        arrays = {name: np.asarray(file[name][()]) for name in names if name not in attrs}
    if rng.random() < 0.2:
        own = rng.choice(list(attrs.values()))
        own[rng.choice([*own, "ep_meta", "length", "stream"])] = np.array(rng.choice(_VALUES))
    else:
        _change_arrays(rng, arrays)
    write_hdf5(path, arrays, {name: own for name, own in attrs.items() if own})


def _spoil(rng, path):
    if path.suffix in (".h5", ".hdf5"):  # Its bytes are for the HDF5 library to parse.
        return _change_hdf5(rng, path)
    if path.suffix == ".npz" and rng.random() < 0.7:
        _change_arrays(rng, arrays := dict(np.load(path)))
        return np.savez(path, **arrays)
    if path.suffix == ".json" and rng.random() < 0.7:
        mutate_tree(rng, tree := json.loads(path.read_text()))
        return path.write_text(json.dumps(tree))
    return path.write_bytes(mutated(rng, path.read_bytes(), resize=True))


def _home_made(rng, folder):
    steps, ends = np.arange(ROWS), np.cumsum(LENGTHS)
    arrays = {"obs": column(steps), "action": column(steps), "reward": 1.0 * steps}
    arrays |= {"done": np.isin(steps + 1, ends)} | rng.choice([{}, {"next_obs": column(steps + 1)}])
    if rng.random() < 0.4:
        arrays = {name: own.reshape(6, 7, *own.shape[1:]) for name, own in arrays.items()}
    arrays["ends"] = ends
    for _ in range(rng.randrange(3)):
        _change_arrays(rng, arrays)
    kind = rng.choice(["npz", "npz", "h5", "zarr"])
    if kind == "npz":
        np.savez(folder / "a.npz", **arrays)
    else:
        (write_hdf5 if kind == "h5" else write_zarr)(folder / f"a.{kind}", arrays)


def fuzz_shapes(rng, seed_store, scratch):
    (source := scratch / "source").mkdir()
    options = {name: value for name, value in _OPTIONS.items() if rng.random() < 0.25}
    if rng.random() < 0.4:
        _home_made(rng, source)
        options |= rng.choice(_SHAPES) | {"reset_row": rng.random() < 0.2}
    else:
        rng.choice(list(WRITERS.values()))(source)
        _spoil(rng, rng.choice(sorted(path for path in source.rglob("*") if path.is_file())))
    if rng.random() < 0.1:
        kind = rng.choice(["zip", "tar", "gztar", "bztar", "xztar"])
        _spoil(rng, source := scratch / shutil.make_archive(scratch / "packed", kind, source))
    if rng.random() < 0.3:
        return str(rdb.formats.preview_import(source, **options))
    buf = rdb.import_from(source, quiet=True, **options)
    try:
        buf.get(buf.ids())
    except rdb.ReplayError as error:
        raise AssertionError("what was imported cannot be read") from error
