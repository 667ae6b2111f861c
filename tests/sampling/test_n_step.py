"""N-step returns."""

import tracemalloc

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, column, every_row, refused, steps

THREE_STEPS = rdb.NStep(3, 0.5)


def test_a_time_limit_keeps_its_final_observation_and_its_discount():
    buf = rdb.Buffer(10)
    buf.extend(steps(0, 3, truncated=True))
    buf.extend(steps(100, 103))
    rows = every_row(buf, view=THREE_STEPS)
    assert (rows["next_obs"][2], rows["terminated"][2], rows["discount"][2]) == (3, False, 0.5)


@pytest.mark.parametrize(("flag", "discount"), [("truncated", 0.25), ("terminated", 0)])
def test_a_return_stops_at_the_end_of_its_episode(flag, discount):
    buf = rdb.Buffer(10)
    buf.extend(steps(1, 3, **{flag: True}))
    buf.extend(steps(3, 6) | {"reward": np.full(3, 100)})
    rows = every_row(buf, view=THREE_STEPS)
    assert [rows[name][0] for name in ("obs", "reward", "discount", "next_obs", flag)] == [
        1,
        2,
        discount,
        3,
        True,
    ]


def test_returns_stay_within_their_stream():
    buf, streams = rdb.Buffer(150), np.random.default_rng(0).choice(["A", "B"], 200, p=[0.7, 0.3])
    for stream in streams:
        buf.add(reward={"A": 1, "B": 100}[stream], stream=stream)
    rows = every_row(buf, view=THREE_STEPS)
    full = rows["discount"] == 0.125
    assert full.sum() == 150 - 4
    assert rows["reward"][full].tolist() == np.where(streams[50:] == "A", 1.75, 175)[full].tolist()


def test_a_return_stops_at_the_newest_row_and_grows_with_the_next(any_chunks):
    buf = rdb.Buffer(8)
    buf.extend(steps(0, 11))
    rows = every_row(buf, view=THREE_STEPS)
    assert rows["reward"][-3:].tolist() == [15, 14, 10]
    assert rows["discount"][-3:].tolist() == [0.125, 0.25, 0.5]
    buf.extend(steps(11, 12))
    assert every_row(buf, view=THREE_STEPS)["reward"][-3] == 16.75
    assert column(buf, "reward") == list(range(4, 12))


def test_one_step_is_the_plain_row():
    buf = rdb.Buffer(10)
    buf.extend(steps(0, 4, terminated=True))
    rows = every_row(buf, view=rdb.NStep(1, 0.5))
    assert rows.pop("discount").tolist() == [0.5, 0.5, 0.5, 0]
    assert_same(rows, every_row(buf))


def test_every_next_field_comes_from_the_last_step_and_the_rest_from_the_first():
    buf, t = rdb.Buffer(10), np.arange(5)
    buf.extend(obs={"a": t}, next_obs={"a": t + 1}, next_mask=t, action=t, reward=np.ones(5))
    rows = every_row(buf, view=THREE_STEPS)
    assert [rows["obs"]["a"][1], rows["action"][1], rows["next_obs"]["a"][1], rows["next_mask"][1]] == [
        1,
        1,
        4,
        3,
    ]


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float16, np.float32, np.float64, bool])
def test_a_return_is_a_float_whatever_the_reward_is(dtype):
    buf = rdb.Buffer(10)
    buf.extend(reward=np.ones(3, dtype))
    rows = every_row(buf, view=THREE_STEPS)
    assert rows["reward"].tolist() == [1.75, 1.5, 1]
    assert rows["discount"].dtype == rows["reward"].dtype == (dtype if dtype is np.float64 else np.float32)


def test_vector_rewards_share_one_discount():
    buf = rdb.Buffer(10)
    buf.extend(reward=[[1.0, 10.0]] * 3, done=[False, True, False])
    rows = every_row(buf, view=THREE_STEPS)
    assert rows["reward"].tolist() == [[1.5, 15], [1, 10], [1, 10]]
    assert rows["discount"].tolist() == [0, 0, 0.5]


def test_a_reward_beyond_the_episode_cannot_poison_the_return():
    buf = rdb.Buffer(10)
    buf.extend(reward=[1.0, np.nan, np.inf], done=[True, False, False])
    assert every_row(buf, view=THREE_STEPS)["reward"][0] == 1


def test_a_view_without_its_field_is_refused():
    buf = rdb.Buffer(10)
    buf.add(score=1.0)
    with refused(buf, rdb.SchemaError, r"(?s)NStep.*reward"):
        buf.sample(1, view=THREE_STEPS)


@pytest.mark.parametrize(
    ("n", "gamma", "name"),
    [(0, 0.5, "n"), (1.5, 0.5, "n"), (3, -0.1, "gamma"), (3, 1.1, "gamma"), (3, np.nan, "gamma")],
)
def test_bad_settings_are_refused(n, gamma, name):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        rdb.NStep(n, gamma)


@pytest.mark.parametrize("agents", [(), (1,), (2,)])
def test_a_huge_n_takes_memory_for_the_episodes_only(agents):
    lengths = np.array([30_000, *[3, 50, 200] * 150])
    left = np.concatenate([np.arange(length, 0, -1) for length in lengths])

    def each(values):
        return np.broadcast_to(values, (*agents, len(left))).T

    buf = rdb.Buffer(None, fields={"note": rdb.Field(dtype=object)}, seed=0)
    buf.extend(reward=each(1), truncated=each(left == 1), left=left, note=left.tolist())
    tracemalloc.start()
    batch = buf.sample(256, view=rdb.NStep(10**9, 0.999))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    steps = left[batch.ids]
    assert peak < 8 << 20
    assert batch["note"] == batch["left"].tolist() == steps.tolist()
    for found, expected in ((batch["reward"], (1 - 0.999**steps) / 0.001), (batch.discount, 0.999**steps)):
        np.testing.assert_allclose(found.reshape(256, -1).T[-1], expected, rtol=1e-5)
