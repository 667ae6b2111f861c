"""Wrote `pickles.zip`, with release 1.1.0. Never run it again: add a folder for the next.

It holds all that `pickles-1` does, and what that release could not pickle.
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
from tests.distributed.sharded.fake_ray import run_actors_here

HERE = Path(__file__).resolve().parent


def batches(buf):
    step = np.arange(4.0)
    points = [np.ones((n, 2)) for n in range(4)]
    rows = {"obs": {"x": step}, "reward": step, "terminated": step == 3, "points": points}
    ids = buf.extend(rows, partition="demo", priority=step + 1)
    views = rdb.NStep(2, 0.5), rdb.Window(4)
    return buf.get(ids), *(buf.sample(n, view=v, replace=False) for n, v in zip((4, 1), views, strict=True))


def as_in_the_first():
    options = {
        "fields": {"points": rdb.Field(shape=(None, 2))},
        "sampler": rdb.Prioritized(1, 1, 0),
        "seed": 0,
    }
    hindsight = rdb.Hindsight(np.subtract, strategy="final", ratio=1, terminated_fn=np.equal)
    yield "views", (rdb.NStep(2, 0.5), rdb.Window(3, pad=True, cross_episodes=True), hindsight)
    yield "prioritized", rdb.Prioritized(1, 0.25, 0)
    yield "fields", (rdb.Field(shape=(None, 2), dtype=np.int16, mutable=True), rdb.Field(stack_axis=0))
    yield "later_batches", batches(rdb.Buffer(10, **options))
    with pytest.MonkeyPatch.context() as patch:
        run_actors_here(patch)
        with distributed.ShardedBuffer(10, shards=2, **options) as buf:
            yield "later_sharded_batches", batches(buf)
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


def in_memory():
    """Steps 3 to 10 but for 6, in episodes of four, after a queue has given two."""
    fields = {
        "points": rdb.Field(shape=(None, 2)),
        "value": rdb.Field(mutable=True),
        "text": rdb.Field(dtype=object),
    }
    buf = rdb.Buffer(8, fields=fields, roles={"reward": "r"}, sampler=rdb.Prioritized(1, 1, 0), seed=0)
    for i in range(11):
        row = {
            "obs": {"x": i},
            "next_obs": {"x": i + 1},
            "r": i / 2,
            "points": np.full((i % 3, 2), i),
            "text": f"stép {i}",
            "value": 0,
        }
        buf.add(row, terminated=i % 4 == 3, stream="left", partition="demo", priority=i + 1)
    for number, episode in enumerate(buf.episodes()):
        buf.annotate(episode, number=number, task=f"täsk {number}")
    buf.update([5], value=[-1])
    buf.remove([6])
    buf.sample(2, sampler=rdb.Queue())
    return buf


def things():
    yield from as_in_the_first()
    yield "buffer", in_memory()
    yield (
        "empty_buffer",
        rdb.Buffer(2, fields={"x": rdb.Field(dtype=np.int16)}, sampler=rdb.Prioritized(1, 1, 0)),
    )
    yield "subset", in_memory().select([4, 7, 9])
    yield "annotated_episodes", in_memory().episodes()
    yield "offsets_batch", in_memory().get([4, 9], view=rdb.Offsets({"r": [-1, 0, 1]}))
    yield (
        "samplers",
        (
            *(rdb.Uniform(), rdb.ByEpisode(), rdb.Queue(), rdb.Ranked(2, 0.25)),
            *(rdb.Recent(2), rdb.Recent(half_life=1.5), rdb.Mixture({rdb.Recent(1): 1, rdb.Uniform(): 3})),
        ),
    )
    yield (
        "later_views",
        (
            rdb.Episodes(2),
            rdb.Offsets({"obs": [-1, 0], "reward": range(2)}, pad="zero"),
            rdb.Window(2, pad="edge", before=1, stride=2),
        ),
    )
    yield (
        "later_fields",
        (
            rdb.Field(default=np.float32(7)),
            rdb.Field(compress="jpeg", quality=90),
            rdb.Field(stack_axis=0, stack_size=2, compress=True),
            rdb.Field(shared=True),
        ),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(HERE / "pickles.zip", "w", 8) as archive:
        os.chdir(folder)
        shutil.copytree(HERE.parent / "v1", "store")
        # So that the store can move.
        copyreg.pickle(PosixPath, lambda path: (Path, (os.path.relpath(path),)))
        for name, thing in things():
            archive.writestr(name, pickle.dumps(thing, 4))
