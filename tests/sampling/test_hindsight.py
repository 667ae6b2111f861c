"""Hindsight goal relabelling."""

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, every_row, refused, whole


def reached(achieved, desired):
    return (achieved == desired).all(axis=-1)


def reward(achieved, desired):
    return reached(achieved, desired) - 1.0


def walk(achieved, desired, flag="terminated", buf=None):
    """One episode through the achieved goals, which succeeds if it comes to the desired one."""
    buf = rdb.Buffer(100, seed=0) if buf is None else buf
    goals = np.array(achieved, np.float32)[:, None]
    obs = {"observation": goals * 10, "achieved_goal": goals, "desired_goal": np.full_like(goals, desired)}
    success = reached(goals[1:], desired)
    buf.extend(
        obs={name: values[:-1] for name, values in obs.items()},
        next_obs={name: values[1:] for name, values in obs.items()},
        reward=success.astype(np.float32) - 1,
        **{flag: success},
    )
    buf.end_episode()
    return buf


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("final", [{3}] * 3), ("future", [{1, 2, 3}, {2, 3}, {3}]), ("episode", [{1, 2, 3}] * 3)],
)
def test_goals_come_from_the_next_observations_of_the_same_episode(strategy, expected):
    buf = walk([3, 20, 21], 9, buf=walk([0, 1, 2, 3], 9))
    batch = buf.sample(500, view=rdb.Hindsight(reward, strategy=strategy, ratio=1))
    goals = batch["obs"]["desired_goal"]
    assert [set(goals[batch.ids == step, 0]) for step in range(3)] == expected
    assert_same(batch["next_obs"]["desired_goal"], goals)
    assert_same(batch["reward"], reward(batch["next_obs"]["achieved_goal"], goals).astype(np.float32))


@pytest.mark.parametrize("flag", ["terminated", "done"])
def test_success_follows_the_new_goal(flag):
    view = rdb.Hindsight(reward, strategy="episode", ratio=1, terminated_fn=reached)
    batch = walk([0, 1, 2, 3], 3, flag).sample(300, view=view)
    success = batch["obs"]["desired_goal"][:, 0] == batch.ids + 1
    assert (success & (batch.ids == 0)).any()
    assert (~success & (batch.ids == 2)).any()
    assert_same(batch[flag], success)
    assert_same(batch["reward"], success.astype(np.float32) - 1)


def test_stored_rows_are_unchanged_and_a_ratio_of_zero_gives_them():
    buf = walk([0, 1, 2, 3], 9)
    buf.sample(100, view=rdb.Hindsight(reward, terminated_fn=reached))
    expected = every_row(walk([0, 1, 2, 3], 9))
    assert_same(every_row(buf), expected)
    assert_same(every_row(buf, view=rdb.Hindsight(reward, ratio=0)), expected)


def test_rows_that_keep_their_goal_keep_their_reward():
    view = rdb.Hindsight(lambda achieved, desired: np.full(len(achieved), 7), ratio=0.5)
    batch = walk([0, 1, 2, 3], 9).sample(100, view=view)
    assert batch["reward"].tolist() == np.where(batch["obs"]["desired_goal"][:, 0] == 9, -1, 7).tolist()


def test_fields_may_leave_out_what_relabelling_needs():
    view = rdb.Hindsight(reward, strategy="final", ratio=1)
    batch = walk([0, 1, 2, 3], 9).sample(50, view=view, fields=["reward"])
    assert_same(batch, {"reward": (batch.ids == 2).astype(np.float32) - 1})


@pytest.mark.parametrize(
    ("row", "missing"),
    [
        ({"obs": 0.0, "next_obs": 0.0, "reward": 0}, "_goal"),
        ({"obs": {"achieved_goal": 0, "desired_goal": 0}, "reward": 0}, "next_obs"),
        ({"obs": {"achieved_goal": 0}, "next_obs": {"achieved_goal": 0}, "reward": 0}, "desired_goal"),
    ],
)
def test_a_view_without_its_fields_is_refused(row, missing):
    buf = rdb.Buffer(5)
    buf.add(row)
    with refused(buf, rdb.SchemaError, missing):
        buf.sample(1, view=rdb.Hindsight(reward))


def test_a_reward_function_that_is_not_batched_is_refused_and_draws_nothing():
    buf = walk([0, 1, 2, 3], 9)
    with refused(buf, ValueError, "reward for each"):
        buf.sample(8, view=rdb.Hindsight(lambda achieved, desired: -np.linalg.norm(achieved - desired)))
    assert_same(whole(buf.sample(16)), whole(walk([0, 1, 2, 3], 9).sample(16)))


@pytest.mark.parametrize(
    "options", [{"strategy": "past"}, {"ratio": 1.5}, {"ratio": -0.1}, {"ratio": np.nan}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        rdb.Hindsight(reward, **options)


def test_a_reward_function_may_work_in_place():
    def distance(achieved, desired):
        achieved -= desired
        return -np.abs(achieved).sum(axis=-1)

    view = rdb.Hindsight(distance, strategy="final", ratio=1, terminated_fn=reached)
    assert every_row(walk([0, 1, 2, 3], 9), view=view)["terminated"].tolist() == [False, False, True]
