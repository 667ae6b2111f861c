"""Damages one file that another library wrote, and imports it."""

import functools
import gzip
import json
import pickle
import shutil
import struct
import tempfile
import zipfile
from pathlib import Path

import h5py
import msgspec
import numpy as np

import replaydb as rdb
from replaydb.formats._datasets.tfrecord import masked_checksum, records
from tests.formats.written.reading import WRITTEN
from tests.fuzz.mutations import mutate_tree, mutated

SOURCES = (
    *("rlds", "imitation", "imitation.pkl", "ogbench.npz", "dopamine", "dopamine_jax", "dopamine_jax_plain"),
    *("sb3.pkl", "tianshou.pkl", "cpprb.npz", "torchrl", "her.npz", "steps.pkl", "episodes.pkl"),
    *("d3rlpy1.h5", "d3rlpy2.h5", "d3rlpy2_tuple.h5", "tianshou.h5"),
)


@functools.cache
def _hand_made():
    folder = tempfile.TemporaryDirectory()
    steps = [
        {
            "observations": {"x": np.full(2, t)},
            "actions": [t],
            "rewards": 1.0,
            "masks": 1,
            "dones": t == 2,
            "infos": {},
        }
        for t in range(5)
    ]
    Path(folder.name, "steps.pkl").write_bytes(pickle.dumps(steps))
    Path(folder.name, "episodes.pkl").write_bytes(pickle.dumps([steps[:3], steps[3:]]))
    obs, info = np.array([[{"x": np.ones(2)}] * 3] * 2), np.array([[{"is_success": 1}] * 2] * 2)
    np.savez(Path(folder.name, "her.npz"), acs=np.ones((2, 2, 3)), obs=obs, info=info)
    return folder


def _change_a_record(rng, path):
    examples = [record.read() for record in records(path)]
    k = rng.randrange(len(examples))
    examples[k] = mutated(rng, examples[k], resize=rng.random() < 0.1)
    pieces = [piece for own in examples for piece in (struct.pack("<Q", len(own)), own)]
    path.write_bytes(b"".join(own + struct.pack("<I", masked_checksum(own)) for own in pieces))


def _change_a_member(rng, path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice(list(members))
    members[name] = mutated(rng, members[name], resize=rng.random() < 0.2)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def _change_a_dataset(rng, path):
    """The file stays valid HDF5, whose parser is not this project's."""
    with h5py.File(path, "r+") as file:
        file.visit((names := []).append)
        holder = file.attrs if file.attrs and rng.random() < 0.3 else file
        name = rng.choice(names if holder is file else list(holder))
        old = holder[name]
        old = np.asarray(0 if isinstance(old, h5py.Group) else old[()] if holder is file else old)
        choices = [None, -1, 3, 2**40, 0.5, "text", [], [1, 2], [[7]], old[None], old.ravel()[1:]]
        choices += [old + 1, old[..., None], old.astype("f4")] if old.dtype.kind in "iuf" else []
        del holder[name]
        if (value := rng.choice(choices)) is not None:
            holder[name] = value


def _change(rng, path):
    """Mostly so that checksums and syntax stay right."""
    data, is_raw = path.read_bytes(), rng.random() < 0.2
    if path.suffix == ".h5":
        _change_a_dataset(rng, path)
    elif path.suffix in (".json", ".msgpack") and not is_raw:
        codec = msgspec.json if path.suffix == ".json" else msgspec.msgpack
        tree = [json.loads(data) if path.suffix == ".json" else codec.decode(data)]
        mutate_tree(rng, tree)
        path.write_bytes(b"".join(map(codec.encode, tree)))
    elif "tfrecord" in path.name and not is_raw:
        _change_a_record(rng, path)
    elif path.suffix == ".npz" and not is_raw:
        _change_a_member(rng, path)
    elif path.suffix == ".gz" and not is_raw:
        path.write_bytes(gzip.compress(mutated(rng, gzip.decompress(data), resize=False)))
    else:
        path.write_bytes(mutated(rng, data, resize=rng.random() < 0.2))


def fuzz_datasets(rng, seed_store, scratch):
    name = rng.choice(SOURCES)
    original = WRITTEN / name if (WRITTEN / name).exists() else Path(_hand_made().name, name)
    source = Path((shutil.copytree if original.is_dir() else shutil.copyfile)(original, scratch / name))
    _change(rng, rng.choice(sorted(own for own in source.rglob("*") if own.is_file()) or [source]))
    skip_bad = rng.random() < 0.5
    buf = rdb.import_from(source, skip_bad=skip_bad, standard_names=rng.random() < 0.3, quiet=True)
    try:
        buf.get(buf.ids())
    except rdb.ReplayError as error:
        if name == "rlds" and not skip_bad:  # JPEG files are copied, and only skip_bad decodes them first.
            raise
        raise AssertionError("what was imported cannot be read") from error
