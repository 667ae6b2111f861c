"""Where episodes end, and where they are cut."""

import warnings

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, episode_ids, every_row, steps


@pytest.mark.parametrize(
    ("flags", "finished", "terminated"),
    [
        ({"terminated": 0, "truncated": 0}, False, False),
        ({"terminated": 1, "truncated": 0}, True, True),
        ({"terminated": 0, "truncated": 1}, True, False),
        ({"terminated": 1, "truncated": 1}, True, True),
        ({"done": 1}, True, True),
        ({"done": 1, "truncated": 0}, True, True),
        ({"done": 1, "truncated": 1}, True, False),
        ({"done": 1, "terminated": 0}, True, False),
        ({"truncated": 1}, True, False),
    ],
)
@pytest.mark.parametrize("dtype", [bool, np.float32, np.float16, np.int64])
def test_what_the_flags_mean(flags, finished, terminated, dtype):
    buf = rdb.Buffer(10)
    buf.extend({name: np.array([0, flag, 0], dtype) for name, flag in flags.items()}, reward=[1, 1, 1])
    assert episode_ids(buf) == ([[0, 1], [2]] if finished else [[0, 1, 2]])
    assert (buf.episodes()[0].finished, buf.episodes()[0].terminated) == (finished, terminated)
    assert every_row(buf, view=rdb.NStep(1, 0.5))["discount"][1] == (0 if terminated else 0.5)


def test_streams_interleave_and_belong_to_their_partition():
    buf = rdb.Buffer(10)
    ids = buf.extend(x=np.arange(6), stream=[0, "b", 0, 0, "b", 0], partition=[0, 0, 1, 0, 0, 1])
    assert episode_ids(buf) == [ids[[0, 3]].tolist(), ids[[1, 4]].tolist(), ids[[2, 5]].tolist()]
    assert [len(episode) for episode in buf.episodes(partition=1)] == [2]


def test_end_episode_cuts_one_stream_without_terminating_it():
    buf = rdb.Buffer(10)
    buf.extend(x=[0, 0], stream=[0, 1])
    buf.end_episode(1)
    buf.end_episode(1)
    buf.end_episode("unused", "unused")
    buf.extend(x=[0, 0], stream=[0, 1])
    assert episode_ids(buf) == [[0, 2], [1], [3]]
    assert not any(episode.terminated or episode.finished for episode in buf.episodes())


@pytest.mark.parametrize("name", ["obs", "state"])
@pytest.mark.parametrize("width", [1, 5000])
def test_an_unannounced_reset_cuts_the_episode(name, width):
    values = np.zeros((5, width), np.float32)
    values[:, -1] = [0, 1, 50, 51, 52]
    following = values.copy()
    following[:, -1] += 1
    buf = rdb.Buffer(10)
    buf.extend({name: {"a": values, "b": np.ones(5)}, "next_" + name: {"a": following, "b": np.ones(5)}})
    assert episode_ids(buf) == [[0, 1], [2, 3, 4]]
    assert buf.stats()["cuts"] == 1


def test_a_nan_that_carries_over_is_no_cut():
    buf = rdb.Buffer(10)
    buf.extend(obs=[0.0, np.nan], next_obs=[np.nan, 2.0])
    assert episode_ids(buf) == [[0, 1]]


@pytest.mark.parametrize("dtypes", [("f4", "f8"), ("f8", "f4"), ("f2", "f8"), ("i8", "f4"), ("u1", "i8")])
@pytest.mark.parametrize("width", [2, 500])
def test_a_pair_written_in_two_dtypes_is_compared_by_value(dtypes, width, tmp_path):
    fraction = 0.1 * all(dtype.startswith("f") for dtype in dtypes)  # Which the narrower float rounds.
    obs = np.add.outer([0, 1, 2, 50, 51, 52, 90], np.full(width, fraction))
    written = {"obs": obs.astype(dtypes[0]), "next_obs": (obs + 1).astype(dtypes[1])}
    for part in (slice(0, 2), slice(2, 6), slice(6, 7)):
        with rdb.Buffer(10, tmp_path) as buf:
            buf.extend({name: values[part] for name, values in written.items()})
    with rdb.open(tmp_path) as buf:
        assert episode_ids(buf) == [[0, 1, 2], [3, 4, 5], [6]]
        assert_same(buf.get(buf.ids()), written)


@pytest.mark.parametrize(
    "declared", [{"compress": True}, {"stack_axis": 1}, {"stack_axis": 0, "stack_size": 1}]
)
def test_a_pair_declared_in_two_ways_is_still_a_pair(declared):
    buf = rdb.Buffer(10, fields={"obs": rdb.Field(stack_axis=0), "next_obs": rdb.Field(**declared)})
    obs = np.add.outer([0, 1, 50], np.arange(600).reshape(2, 300))
    buf.extend(obs=obs, next_obs=obs + 1)
    assert episode_ids(buf) == [[0, 1], [2]]
    assert_same(buf.get(buf.ids()), {"obs": obs, "next_obs": obs + 1})


def test_a_mutable_pair_makes_no_cuts():
    buf = rdb.Buffer(10, fields={"hidden": rdb.Field(mutable=True)})
    buf.extend(hidden=[0, 5], next_hidden=[1, 6])
    assert episode_ids(buf) == [[0, 1]]


@pytest.mark.parametrize(
    ("row", "expected"),
    [({"obs": 2, "next_obs": 3}, [[0, 1, 2]]), ({"obs": 9, "next_obs": 10}, [[0, 1], [2]])],
)
def test_after_reopening_the_pair_tells_whether_the_episode_goes_on(row, expected, tmp_path):
    with rdb.Buffer(10, tmp_path) as buf:
        buf.extend(obs=[0, 1], next_obs=[1, 2])
    with rdb.open(tmp_path) as buf:
        buf.add(row)
        assert episode_ids(buf) == expected


def test_without_a_pair_reopening_cuts_every_open_episode(tmp_path):
    with rdb.Buffer(10, tmp_path) as buf:
        buf.extend(obs=[0, 1], stream=[0, 1])
    with rdb.open(tmp_path) as buf:
        buf.extend(obs=[2, 3], stream=[0, 1])
        assert episode_ids(buf) == [[0], [1], [2], [3]]


@pytest.mark.parametrize("view", [rdb.NStep(3, 0.5), rdb.Window(3, pad=True)])
def test_a_multi_step_view_warns_once_if_cuts_split_most_rows(view):
    mixed_up, fine = rdb.Buffer(1000), rdb.Buffer(1000)
    for step in range(200):
        two_envs = np.array([step, step + 1000])
        mixed_up.extend(obs=two_envs, next_obs=two_envs + 1, reward=[0, 0])
        fine.extend(obs=two_envs, next_obs=two_envs + 1, reward=[0, 0], stream=[0, 1])
    with pytest.warns(Warning, match=r"(?s)cut.*stream"):
        mixed_up.sample(4, view=view)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mixed_up.sample(4, view=view)
        fine.sample(4, view=view)


def test_only_the_live_part_of_an_episode_is_listed():
    buf = rdb.Buffer(5)
    buf.extend(steps(0, 4, terminated=True))
    buf.extend(steps(4, 7))
    assert episode_ids(buf) == [[2, 3], [4, 5, 6]]
    assert [episode.terminated for episode in buf.episodes()] == [True, False]


def test_many_unfinished_streams_do_not_block_eviction(any_chunks):
    buf = rdb.Buffer(64, sampler=rdb.Prioritized(), seed=0)
    for step in range(1000):
        obs = 10_000 * np.arange(32) + step
        newest = buf.extend(obs=obs, next_obs=obs + 1, reward=np.ones(32), stream=np.arange(32))[-1]
        batch = buf.sample(16, view=rdb.NStep(3, 0.5))
        assert newest - 64 < batch.ids.min()
        assert (batch["next_obs"] % 10_000 == step + 1).all()
    assert len(buf) == 64
