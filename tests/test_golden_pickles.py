"""What a user of each release could pickle still loads, in a process that has not imported replaydb."""

import pickle
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import replaydb as rdb
from replaydb import distributed

GOLDEN = Path(__file__).parent / "golden"
FIRST, SECOND = (GOLDEN / f"pickles-{number}" / "pickles.zip" for number in (1, 2))
LOAD_AND_CHECK = """
import pickle, runpy, sys, zipfile
archive, checks, *names = sys.argv[1:]
assert "replaydb" not in sys.modules
things = {name: pickle.loads(zipfile.ZipFile(archive).read(name)) for name in names}
checks = runpy.run_path(checks)
for name, thing in things.items():
    checks["check_" + name](thing)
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


def check_batches(batches, has_steps=False):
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
        assert batch.masks is None
        if has_steps and batch is n_step:
            assert batch.steps.tolist() == np.minimum(2, 4 - step).tolist()
        else:
            assert batch.steps is None
        assert repr(batch).startswith("<Batch of")


check_sharded_batches = check_batches
check_later_batches = check_later_sharded_batches = partial(check_batches, has_steps=True)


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


def check_rows(source, steps):
    """Of the buffer that `pickles-2` has in memory."""
    ids = source.ids()
    batch = source.get(ids)
    assert (batch["obs/x"].tolist(), batch["r"].tolist()) == (steps, [i / 2 for i in steps])
    assert [points.tolist() for points in batch["points"]] == [[[i, i]] * (i % 3) for i in steps]
    assert batch["next_obs/x"].tolist() == [i + 1 for i in steps]
    assert list(batch["text"]) == [f"stép {i}" for i in steps]
    assert batch["value"].tolist() == [-1 if i == 5 else 0 for i in steps]
    assert batch["terminated"].tolist() == [i % 4 == 3 for i in steps]
    assert list(batch.attrs["task"]) == [f"täsk {i // 4}" for i in steps]
    assert (ids.tolist(), set(batch.partitions)) == (steps, {"demo"})
    assert source.priorities(ids).tolist() == [i + 1 for i in steps]


def check_buffer(buf):
    check_rows(buf, [3, 4, 5, 7, 8, 9, 10])
    check_annotated_episodes(buf.episodes())
    assert (buf.capacity, buf.path, buf.roles["reward"]) == (8, None, "r")
    assert buf.sampler == rdb.Prioritized(1, 1, 0)
    assert buf.sample(6).ids.tolist() == [8, 8, 5, 7, 3, 4]  # What the original drew next.
    assert buf.sample(2, sampler=rdb.Queue()).ids.tolist() == [5, 7]
    for i in (11, 12):
        row = {
            "obs": {"x": i},
            "next_obs": {"x": i + 1},
            "r": i / 2,
            "points": np.full((i % 3, 2), i),
            "text": f"stép {i}",
            "value": 0,
        }
        assert buf.add(row, terminated=i == 11, stream="left", partition="demo", priority=i + 1) == i
    buf.annotate(buf.episodes()[-1], task="täsk 3")
    check_rows(pickle.loads(pickle.dumps(buf)), [4, 5, 7, 8, 9, 10, 11, 12])


def check_empty_buffer(buf):
    assert len(buf) == 0
    buf.extend(x=[0, 1, 2], priority=[5, 0, 3])
    np.testing.assert_array_equal(buf.sample(9)["x"], np.full(9, 2, np.int16), strict=True)


def check_subset(subset):
    assert isinstance(subset, rdb.Subset)
    check_rows(subset, [4, 7, 9])
    check_rows(subset.buffer, [3, 4, 5, 7, 8, 9, 10])
    subset.buffer.remove([7])
    assert set(subset.sample(99).ids) == {4, 9}


def check_annotated_episodes(episodes):
    assert [each.ids.tolist() for each in episodes] == [[3], [4, 5, 7], [8, 9, 10]]
    for number, each in enumerate(episodes):
        assert isinstance(each, rdb.Episode)
        assert each.attrs == {"number": number, "task": f"täsk {number}"}
        assert (each.partition, each.stream, each.complete) == ("demo", "left", False)
        assert each.finished == each.terminated == each.ended == (number < 2)


def check_offsets_batch(batch):
    assert (batch.ids.tolist(), batch["r"].tolist()) == ([4, 9], [[2, 2, 2.5], [4, 4.5, 5]])
    assert batch.masks["r"].tolist() == [[False, True, True], [True, True, True]]
    assert batch.attrs["number"].tolist() == [1, 2]


def check_as_fresh(option, loaded, fresh):
    assert loaded == fresh == pickle.loads(pickle.dumps(loaded))
    assert (repr(loaded), hash(loaded)) == (repr(fresh), hash(fresh))
    for pair in zip(loaded, fresh, strict=True):
        batches = []
        for each in pair:
            buf, at = rdb.Buffer(10, sampler=rdb.Prioritized(), seed=0), np.arange(8.0)
            buf.extend(obs=at, reward=at, terminated=at % 5 == 2, priority=at + 1)
            batches.append(dict(buf.sample(8, **{option: each})))
        np.testing.assert_equal(*batches)


def check_samplers(samplers):
    plain = rdb.Uniform(), rdb.ByEpisode(), rdb.Queue(), rdb.Ranked(2, 0.25)
    mixture = rdb.Mixture({rdb.Recent(1): 1, rdb.Uniform(): 3})
    check_as_fresh("sampler", samplers, (*plain, rdb.Recent(2), rdb.Recent(half_life=1.5), mixture))


def check_later_views(views):
    offsets = rdb.Offsets({"obs": [-1, 0], "reward": range(2)}, pad="zero")
    check_as_fresh("view", views, (rdb.Episodes(2), offsets, rdb.Window(2, pad="edge", before=1, stride=2)))


def check_later_fields(fields):
    assert fields == (
        rdb.Field(default=np.float32(7)),
        rdb.Field(compress="jpeg", quality=90),
        rdb.Field(stack_axis=0, stack_size=2, compress=True),
        rdb.Field(shared=True),
    )
    buf = rdb.Buffer(10, fields={"bonus": fields[0]})
    assert buf.get([buf.add(x=1)])["bonus"].tolist() == [7]


def can_load(archive, name):
    if name == "dataset" and not find_spec("torch"):
        return False
    is_old = np.lib.NumpyVersion(np.__version__) < "1.26.1"
    return not (is_old and b"numpy._core" in zipfile.ZipFile(archive).read(name))


def load_and_check(archive, names, folder):
    if not (names := [name for name in names if can_load(archive, name)]):
        pytest.skip("it needs torch, or a NumPy that can unpickle NumPy 2's arrays")
    shutil.copytree(GOLDEN / "v1", folder / "store")
    command = [sys.executable, "-c", LOAD_AND_CHECK, archive, __file__, *names]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", zipfile.ZipFile(FIRST).namelist())
def test_it_loads_and_works(name, tmp_path):
    load_and_check(FIRST, [name], tmp_path)


def test_all_of_the_second_release_s_load_and_work(tmp_path):
    load_and_check(SECOND, zipfile.ZipFile(SECOND).namelist(), tmp_path)
