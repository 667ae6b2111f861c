"""Wrote `pickles.zip`, from a checkout of release 1.0.0. Never run it again: add a folder for the next.

Of `buf.checkpoints`, that release could pickle only one that the buffer had just written.
"""

import copyreg
import os
import pickle
import shutil
import tempfile
import zipfile
from pathlib import Path, PosixPath

import numpy as np
import pytest

import replaydb as rdb
from replaydb import distributed, errors, maintenance
from replaydb.integrations.torch import ReplayDataset
from tests.distributed.sharded.support import run_actors_here

HERE = Path(__file__).resolve().parent


def batches(buf):
    step = np.arange(4.0)
    points = [np.ones((n, 2)) for n in range(4)]
    rows = {"obs": {"x": step}, "reward": step, "terminated": step == 3, "points": points}
    ids = buf.extend(rows, partition="demo", priority=step + 1)
    views = rdb.NStep(2, 0.5), rdb.Window(4)
    return buf.get(ids), *(buf.sample(n, view=v, replace=False) for n, v in zip((4, 1), views, strict=True))


def things():
    options = {
        "fields": {"points": rdb.Field(shape=(None, 2))},
        "sampler": rdb.Prioritized(1, 1, 0),
        "seed": 0,
    }
    hindsight = rdb.Hindsight(np.subtract, strategy="final", ratio=1, terminated_fn=np.equal)
    yield "views", (rdb.NStep(2, 0.5), rdb.Window(3, pad=True, cross_episodes=True), hindsight)
    yield "prioritized", rdb.Prioritized(1, 0.25, 0)
    yield "fields", (rdb.Field(shape=(None, 2), dtype=np.int16, mutable=True), rdb.Field(stack_axis=0))
    yield "batches", batches(rdb.Buffer(10, **options))
    with pytest.MonkeyPatch.context() as patch:
        run_actors_here(patch)
        with distributed.ShardedBuffer(10, shards=2, **options) as buf:
            yield "sharded_batches", batches(buf)
    yield "rate_limit", distributed.RateLimit(min_rows=3, samples_per_insert=2, tolerance=5, timeout=0.01)
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type)]
    yield (
        "errors",
        [kind("why") for kind in (*kinds, distributed.DisconnectedError, distributed.RateLimitTimeout)],
    )
    with rdb.Buffer(10, "other") as buf:
        buf.extend(x=range(3), terminated=[False, False, True], stream="left", partition="demo")
        yield "checkpoint", buf.checkpoint({"step": 3}, pin=True)
        yield "listed_checkpoint", buf.checkpoints[-1]
        yield "episode", buf.episodes()[0]
    with rdb.open("store", checkpoint=2, readonly=True) as buf:
        yield "readonly_buffer", buf
    yield "verification", maintenance.verify("store")
    yield "dataset", ReplayDataset("store", 4, batches=2, view=rdb.Window(2), fields=["i"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(HERE / "pickles.zip", "w", 8) as archive:
        os.chdir(folder)
        shutil.copytree(HERE.parent / "v1", "store")
        copyreg.pickle(
            PosixPath, lambda path: (Path, (os.path.relpath(path),))
        )  # So that the store can move.
        for name, thing in things():
            archive.writestr(name, pickle.dumps(thing))
