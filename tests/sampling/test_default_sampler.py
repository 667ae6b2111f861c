"""A store remembers the sampler that it was made with."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import replaydb as rdb
from replaydb.cli import main


class Oldest(rdb.Sampler):
    def draw(self, rows, size, rng):
        return rng.integers(3, size=size), 1 / 3


def make(path, sampler):
    buf = rdb.Buffer(100, path, sampler=sampler, seed=1)
    buf.extend(x=np.arange(60), done=np.arange(60) % 7 == 0)
    buf.checkpoint()
    return buf


@pytest.mark.parametrize(
    "sampler",
    [
        rdb.Recent(5),
        rdb.Recent(half_life=2.5),
        rdb.Ranked(1.5, 0.2),
        rdb.Queue(),
        rdb.Mixture({rdb.ByEpisode(): 1, rdb.Mixture({rdb.Prioritized(1): 1, rdb.Uniform(): 0.5}): 2}),
    ],
    ids=repr,
)
def test_reopening_goes_on_with_the_same_sampler(tmp_path, sampler):
    with make(tmp_path / "store", sampler) as buf:
        buf.save(tmp_path / "copy")
        expected = buf.sample(20)
    for reopened in (rdb.open(tmp_path / "copy"), rdb.Buffer(100, tmp_path / "store")):
        with reopened:
            batch = reopened.sample(20)
            assert reopened.sampler == sampler
            assert batch.ids.tolist() == expected.ids.tolist()
            assert batch.probabilities.tolist() == expected.probabilities.tolist()
    info = CliRunner().invoke(main, ["info", str(tmp_path / "store"), "--json"])
    assert json.loads(info.output)["sampler"]["type"] == type(sampler).__name__


def test_a_given_sampler_replaces_the_stored_one_and_priorities_stay(tmp_path):
    make(tmp_path, rdb.Ranked()).close()
    for sampler in (rdb.Prioritized(0.3), rdb.Uniform()):
        rdb.Buffer(100, tmp_path, sampler=sampler).close()
        with rdb.open(tmp_path) as buf:
            assert buf.sampler == sampler
            assert buf.priorities([0]).tolist() == [1]


@pytest.mark.parametrize("sampler", [Oldest(), rdb.Mixture({Oldest(): 1, rdb.Recent(1): 1})])
def test_a_sampler_of_the_users_own_must_be_given_again(tmp_path, sampler):
    make(tmp_path, sampler).close()
    with rdb.open(tmp_path) as buf:
        with pytest.raises(ValueError, match="made with the sampler Oldest"):
            buf.sample(4)
        assert buf.sample(4, sampler=rdb.Recent(1)).ids.tolist() == [59] * 4
    with rdb.Buffer(100, tmp_path, sampler=sampler) as buf:
        assert set(buf.sample(40).ids.tolist()) <= {0, 1, 2, 59}


def test_without_repeats_a_mixture_never_refuses_by_bad_luck():
    for seed in range(60):
        buf = rdb.Buffer(None, seed=seed)
        buf.extend(x=np.arange(20), partition=[0, 1] * 10)
        halves = rdb.Mixture({rdb.Recent(1): 1, rdb.Uniform(): 1})
        assert {18, 19} < set(buf.sample(4, replace=False, mix="equal", sampler=halves)["x"].tolist())
        quarter = rdb.Mixture({rdb.ByEpisode(): 3, rdb.Recent(1): 1})
        assert 18 in buf.sample(4, replace=False, partition=0, sampler=quarter)["x"]
