"""Stores for other platforms to open, each with a record of what it gave here.

python -m tests.platforms.stores FOLDER
"""

import hashlib
import importlib.util
import json
import platform
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import replaydb as rdb
from tests import every_field
from tests.platforms.killing import kill_a_run
from tests.store import curating

HAS_CODECS = all(importlib.util.find_spec(name) for name in ("av", "simplejpeg"))


def leaves(value, name):
    """A checksum of each array in it, with its dtype and shape, and the text of anything else."""
    if isinstance(value, Mapping | list | tuple):
        yield name, f"{len(value)} items"
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{name}/{key}")
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from leaves(value.tolist(), name)
    elif isinstance(value, np.ndarray | np.generic):
        yield name, f"{value.dtype.str} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
    else:
        yield name, repr(value)


class Record:
    def __init__(self):
        self.exact = {}
        self.chances = {}  # They come from the C library's `pow`, whose last bit may differ.
        self.pixels = {}  # They come from the platform's build of a lossy decoder.

    def batch(self, name, batch):
        parts = {"fields": dict(batch), "attrs": dict(batch.attrs)}
        parts |= {part: getattr(batch, part) for part in ("ids", "mask", "discount", "steps")}
        self.exact.update(leaves(parts, name))
        for part in ("weights", "probabilities"):
            if getattr(batch, part) is not None:
                self.chances[f"{name}/{part}"] = getattr(batch, part).tolist()
        return batch

    def contents(self, name, buf):
        self.batch(name, buf.get(buf.ids()))
        episodes = [(e.partition, e.stream, e.ids, e.ended, e.terminated, e.attrs) for e in buf.episodes()]
        parts = {"episodes": episodes, "priorities": buf.priorities(buf.ids()), "meta": buf.meta}
        self.exact.update(leaves(parts, name))


def read_every_field(buf, record):
    record.contents("opened", buf)
    for i in range(every_field.ROWS, every_field.ROWS + 6):
        buf.add(every_field.row(i), **every_field.placement(i)[0])
        record.batch(f"sample {i}", buf.sample(4))
    record.contents("added to", buf)


def write_curated(path):
    with curating.open_buffer(path) as buf:
        curating.Run(buf).play_to(7)
        buf.checkpoint()


def read_curated(buf, record):
    record.contents("opened", buf)
    run = curating.Run(buf).play_to(12)
    record.contents("played on", buf)
    record.exact.update(leaves(run.progress, "progress"))


def write_steps(path):
    rows, rng = 3000, np.random.default_rng(0)
    step = np.arange(rows, dtype=np.int64)
    signed = (step % 256 - 128).astype(np.int8)
    with rdb.Buffer(2500, path, sampler=rdb.Prioritized(alpha=0.6, beta=0.4), seed=2) as buf:
        buf.extend(
            obs=rng.random((rows, 5), np.float32),
            action=signed,
            reward=rng.random(rows, np.float32) - np.float32(0.5),
            terminated=rng.random(rows) < 0.03,
            stream=step % 4,
            partition=step % 2,
            priority=10 * rng.random(rows),
        )
        buf.sample(10, sampler=rdb.Queue())
        buf.checkpoint()


SAMPLES = {
    "prioritized": {},
    "distinct": {"replace": False},
    "mix": {"mix": {0: 1, 1: 3}},
    "uniform": {"sampler": rdb.Uniform()},
    "recent": {"sampler": rdb.Recent(half_life=300)},
    "by episode": {"sampler": rdb.ByEpisode()},
    "ranked": {"sampler": rdb.Ranked()},
    "queue": {"sampler": rdb.Queue()},
    "mixture": {"sampler": rdb.Mixture({rdb.Recent(100): 1, rdb.Uniform(): 3})},
    "n-step": {"view": rdb.NStep(5, 0.99)},
    "window": {"view": rdb.Window(6, pad=True)},
    "offsets": {"view": rdb.Offsets({"obs": [-1, 0], "action": range(4)})},
    "episodes": {"view": rdb.Episodes()},
}


def read_steps(buf, record):
    record.contents("opened", buf)
    rng = np.random.default_rng(1)
    for turn in range(3):
        for name, options in SAMPLES.items():
            batch = record.batch(f"{name} {turn}", buf.sample(128, **options))
            buf.update_priorities(batch.ids, 10 * rng.random(128))


def write_cameras(path):
    y, x, channel = np.ogrid[:32, :32, :3]
    frames = np.array([3 * x + 2 * y + 20 * channel + 5 * t for t in range(6)], np.uint8)
    fields = {codec: rdb.Field(compress=codec) for codec in ("jpeg", "video")}
    with rdb.Buffer(10, path, fields=fields) as buf:
        buf.extend(jpeg=frames, video=frames)
        buf.checkpoint()


def read_cameras(buf, record):
    record.pixels = {name: frames.tolist() for name, frames in buf.get(buf.ids()).items()}


STORES = {
    "every-field": (every_field.write, read_every_field),
    "curated": (write_curated, read_curated),
    "steps": (write_steps, read_steps),
    "cameras": (write_cameras, read_cameras),
}


def record_of(store):
    """Goes on with a copy, so that the store stays as it was written."""
    record = Record()
    _, read = STORES[store.name]
    with tempfile.TemporaryDirectory() as name, rdb.open(shutil.copytree(store, Path(name, "copy"))) as buf:
        read(buf, record)
        buf.checkpoint()
    return vars(record)


def write_all(folder):
    folder.mkdir(parents=True)
    for name, (write, _) in STORES.items():
        if name != "cameras" or HAS_CODECS:
            write(folder / name)
            (folder / f"{name}.json").write_text(json.dumps(record_of(folder / name)))
    kill_a_run(folder / "killed", 0.005)


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
    print(f"wrote stores on {platform.machine()}, Python {platform.python_version()}, NumPy {np.__version__}")
