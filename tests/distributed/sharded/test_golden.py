"""The mirror of a sharded store in format 2 opens whole. `write` made it: never do so again."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb

GOLDEN = Path(__file__).with_name("golden-format-2")
HELD = [i for i in range(8, 20) if i != 11]


def write(sharded, path, mirror):
    with sharded(12, path, shards=2, mirror=mirror, sampler=rdb.Prioritized(), seed=0, keep=1) as buf:
        buf.track(progress={"step": 20})
        for i in range(20):
            buf.add(obs=i, next_obs=i + 2, reward=float(i), stream=i % 2, priority=i + 1.0)
        buf.remove(buf.where(lambda batch: batch["obs"] == 11))
        buf.annotate(buf.where(lambda batch: batch["obs"] == 8)[0], task="lift")
        buf.checkpoint({"note": "golden"})
        buf.wait_for_mirror()


@pytest.mark.parametrize("as_mirror", [False, True])
def test_it_opens_as_a_store_and_as_a_mirror(sharded, tmp_path, as_mirror):
    copy, progress = shutil.copytree(GOLDEN, tmp_path / "copy"), {"step": 0}
    where = {"path": tmp_path / "fresh", "mirror": copy} if as_mirror else {"path": copy}
    with sharded(12, shards=2, **where) as buf:
        assert buf.track(progress=progress) and (progress, buf.meta) == ({"step": 20}, {"note": "golden"})
        buf.add(obs=20, next_obs=22, reward=20.0, stream=0, priority=21.0)
        batch = buf.get(buf.ids(), view=rdb.NStep(2, 0.5))
        order = np.argsort(batch["obs"])
        assert batch["obs"][order].tolist() == [*HELD, 20]
        assert batch["reward"][order].tolist() == [
            i + (i + 2 in [*HELD, 20]) * (i + 2) / 2 for i in [*HELD, 20]
        ]
        assert (buf.priorities(batch.ids) == batch["obs"] + 1).all()
        assert ((batch.attrs["task"] == "lift") == (batch["obs"] % 2 == 0)).all()
