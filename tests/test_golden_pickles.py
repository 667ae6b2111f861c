"""What a user of the first release could pickle still loads, in a process that has not imported replaydb."""

import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb import distributed

GOLDEN = Path(__file__).parent / "golden"
ARCHIVE = GOLDEN / "pickles-1" / "pickles.zip"
LOAD_AND_CHECK = """
import pickle, runpy, sys, zipfile
archive, name, checks = sys.argv[1:]
assert "replaydb" not in sys.modules
thing = pickle.loads(zipfile.ZipFile(archive).read(name))
runpy.run_path(checks)["check_" + name](thing)
"""


def check_views(views):
    hindsight = rdb.Hindsight(np.subtract, strategy="final", ratio=1, terminated_fn=np.equal)
    fresh = rdb.NStep(2, 0.5), rdb.Window(3, pad=True, cross_episodes=True), hindsight
    assert views == fresh == pickle.loads(pickle.dumps(views))
    assert (repr(views), hash(views)) == (repr(fresh), hash(fresh))
    buf, at = rdb.Buffer(10), np.arange(5.0)
    obs, following = ({"achieved_goal": at + k, "desired_goal": -at} for k in (0, 1))
    buf.extend(obs=obs, next_obs=following, reward=at, terminated=at == 2)
    for pair in [*zip(views, fresh, strict=True), (views[::2], fresh[::2])]:
        batches = []
        for view in pair:
            buf.reseed(0)
            batches.append(dict(buf.sample(20, view=view)))
        np.testing.assert_equal(*batches)


def check_prioritized(sampler):
    assert sampler == rdb.Prioritized(1, 0.25, 0)
    buf = rdb.Buffer(10, sampler=sampler)
    buf.extend(x=[0, 1], priority=[0, 3])
    assert buf.sample(9)["x"].tolist() == buf.sample(9, sampler=sampler)["x"].tolist() == [1] * 9


def check_fields(fields):
    assert fields == (rdb.Field(shape=(None, 2), dtype=np.int16, mutable=True), rdb.Field(stack_axis=0))
    buf = rdb.Buffer(10, fields=dict(zip(("points", "frames"), fields, strict=True)))
    row_id = buf.add(points=[[1, 2]], frames=np.ones((2, 3)))
    buf.update([row_id], points=[[[3, 4], [5, 6]]])
    np.testing.assert_array_equal(buf.get(row_id)["points"], np.int16([[3, 4], [5, 6]]), strict=True)


def check_batches(batches):
    got, n_step, window = batches
    assert got["obs/x"].tolist() == [0, 1, 2, 3]
    assert got.padded()["points"].shape == (4, 3, 2)
    assert (got.probabilities.tolist(), got.weights.tolist()) == ([0.25] * 4, [1] * 4)
    step = n_step["obs/x"].astype(int)
    assert n_step.ids.tolist() == got.ids[step].tolist()
    assert n_step.discount.tolist() == np.take([0.25, 0.25, 0, 0], step).tolist()
    np.testing.assert_allclose(n_step.probabilities, (step + 1) / 10)
    np.testing.assert_allclose(n_step.weights, 1 / (step + 1), rtol=1e-6)
    assert window.step_ids.tolist() == [got.ids.tolist()]
    assert (window.mask.tolist(), window.first.tolist()) == ([[True] * 4], [[True, False, False, False]])
    for batch in batches:
        assert isinstance(batch, rdb.Batch)
        assert set(pickle.loads(pickle.dumps(batch)).padded().partitions) == {"demo"}
        assert (batch.steps, batch.masks) == (None, None)
        assert repr(batch).startswith("<Batch of")


check_sharded_batches = check_batches


def check_rate_limit(limit):
    assert limit == distributed.RateLimit(min_rows=3, samples_per_insert=2, tolerance=5, timeout=0.01)
    with rdb.Buffer(10) as buf:
        buf.share(rate_limit=limit)
        buf.add(x=1)
        with pytest.raises(distributed.RateLimitTimeout):
            buf.sample(1)


def check_errors(errors):
    assert len(errors) == 11
    for error in errors:
        name = type(error).__name__
        assert type(error) is (getattr(rdb, name, None) or getattr(distributed, name))
        assert str(error) == "why"


def check_checkpoint(written):
    assert isinstance(written, rdb.Checkpoint)
    assert (written.number, written.rows, written.pinned, written.meta) == (1, 3, True, {"step": 3})


check_listed_checkpoint = check_checkpoint


def check_episode(episode):
    assert isinstance(episode, rdb.Episode)
    assert (episode.ids.tolist(), len(episode)) == ([0, 1, 2], 3)
    assert (episode.partition, episode.stream) == ("demo", "left")
    assert episode.finished
    assert episode.terminated


def check_readonly_buffer(buf):
    assert (buf.readonly, len(buf), buf.meta["step"]) == (True, 57, 71)
    assert set(buf.sample(9).ids) <= set(buf.ids())


def check_verification(verification):
    assert verification.ok
    assert verification == sys.modules["replaydb.maintenance"].verify("store")


def check_dataset(dataset):
    assert [tuple(batch["i"].shape) for batch in dataset] == [(4, 2)] * 2


@pytest.mark.parametrize("name", zipfile.ZipFile(ARCHIVE).namelist())
def test_it_loads_and_works(name, tmp_path):
    if name == "dataset":
        pytest.importorskip("torch")
    if np.lib.NumpyVersion(np.__version__) < "1.26.1" and b"numpy._core" in zipfile.ZipFile(ARCHIVE).read(
        name
    ):
        pytest.skip("this NumPy cannot unpickle NumPy 2's arrays")
    shutil.copytree(GOLDEN / "v1", tmp_path / "store")
    command = [sys.executable, "-c", LOAD_AND_CHECK, ARCHIVE, name, __file__]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
