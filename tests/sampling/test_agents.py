"""Several agents in one row: on an array's first axis, or as the keys of dicts."""

import numpy as np
import pytest

import replaydb as rdb
from tests.buffer.support import assert_same, episode_ids, every_row, refused

NAMES = ["red", "green", "blue"]
THREE_STEPS = rdb.NStep(3, 0.5)


def team(flag="terminated", by_name=False):
    """Seven steps and two more. Agent 1 ends at step 4, the others at step 6."""
    buf = rdb.Buffer(20, fields={"state": rdb.Field(shared=True)}, seed=0)
    for step in range(9):
        obs, flags = 10 * step + np.arange(3), np.array([step == 6, 4 <= step <= 6, step == 6])
        row = {"obs": obs, "next_obs": obs + 10, "reward": np.float32([1, 2, 4]), flag: flags}
        if by_name:
            row = {name: dict(zip(NAMES, values, strict=True)) for name, values in row.items()}
        buf.add(row, state=np.full(3, step), step=step)
    return buf


def test_each_row_holds_one_step_in_fixed_agent_order():
    batch = team().sample(50)
    assert_same(batch["obs"], 10 * batch.ids[:, None] + np.arange(3))


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("by_name", [False, True])
def test_one_agents_batch_keeps_shared_and_scalar_fields_whole(index, by_name):
    batch = team(by_name=by_name).sample(20, agent=NAMES[index] if by_name else index)
    assert_same(batch["obs"], 10 * batch.ids + index)
    assert_same(batch["state"], np.repeat(batch.ids[:, None], 3, axis=1))
    assert_same(batch["step"], batch.ids)


def test_the_agent_axis_comes_after_a_windows_time_axis():
    batch = team().sample(20, agent=2, view=rdb.Window(3))
    assert_same(batch["obs"], 10 * batch.step_ids + 2)


def test_named_agents_may_differ_in_shape_and_nest():
    buf = rdb.Buffer(5, fields={"map": rdb.Field(shared=True)})
    buf.add(obs={"scout": {"eye": [1, 2]}, "base": [3, 4, 5]}, map={"scout": 6})
    assert_same(
        buf.sample(1, agent="scout"), {"obs": {"eye": np.array([[1, 2]])}, "map": {"scout": np.array([6])}}
    )


@pytest.mark.parametrize("by_name", [False, True])
def test_an_episode_ends_when_all_agents_have_ended(by_name):
    assert episode_ids(team(by_name=by_name)) == [list(range(7)), [7, 8]]


def test_agents_may_end_in_different_ways():
    buf = rdb.Buffer(5)
    buf.extend(terminated=[[True, False]] * 3, truncated=[[False, False], [False, True], [False, False]])
    assert episode_ids(buf) == [[0, 1], [2]]


@pytest.mark.parametrize(("flag", "discount"), [("terminated", 0), ("done", 0), ("truncated", 0.25)])
def test_only_the_agent_that_ended_has_its_return_stopped(flag, discount):
    rows = every_row(team(flag), view=THREE_STEPS)
    assert rows["discount"].shape == (9, 3)
    assert rows["reward"][3].tolist() == [1.75, 3, 7]
    assert rows["discount"][3].tolist() == [0.125, discount, 0.125]
    assert rows["next_obs"][3].tolist() == [60, 51, 62]
    assert rows[flag][3].tolist() == [False, True, False]


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
@pytest.mark.parametrize("index", range(3))
def test_one_agents_returns_are_its_column_of_the_teams(flag, index):
    whole_team = every_row(team(flag), view=THREE_STEPS)
    by_index = every_row(team(flag), view=THREE_STEPS, agent=index)
    by_name = every_row(team(flag, by_name=True), view=THREE_STEPS, agent=NAMES[index])
    for name in ("obs", "reward", "next_obs", "discount", flag):
        assert_same(by_index[name], whole_team[name][:, index], name)
        assert_same(by_name[name], whole_team[name][:, index], name)


def test_named_agents_have_their_own_returns_in_a_joint_batch():
    rows = every_row(team(by_name=True), view=THREE_STEPS)
    assert [rows["reward"][name][3] for name in NAMES] == [1.75, 3, 7]
    assert rows["discount"][3].tolist() == [0.125, 0, 0.125]


@pytest.mark.parametrize(("by_name", "agent"), [(False, 3), (False, "red"), (True, "pink")])
def test_an_unknown_agent_is_refused(by_name, agent):
    buf = team(by_name=by_name)
    with refused(buf, rdb.SchemaError, str(agent)):
        buf.sample(4, agent=agent)


def test_ragged_observations_of_agents_that_end_apart_are_sampled_by_agent():
    buf = rdb.Buffer(9, fields={"obs": rdb.Field(shape=(2, None))}, seed=0)
    for step in range(3):
        buf.add(obs=np.ones((2, step)), next_obs=np.ones((2, step + 1)), reward=[1, 1], done=[True, False])
    with refused(buf, rdb.SchemaError, "agent="):
        every_row(buf, view=THREE_STEPS)
    assert [len(every_row(buf, view=THREE_STEPS, agent=agent)["next_obs"][0]) for agent in (0, 1)] == [1, 3]
