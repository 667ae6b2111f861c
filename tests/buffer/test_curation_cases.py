"""Corners of removal, eviction and attrs, each of which the model or a harness once found wrong."""

import numpy as np
import pytest

import replaydb as rdb
from tests.model import users


class Constant(rdb.View):
    def build(self, source, ids, rng):
        return {"one": np.ones(len(ids))}


@pytest.mark.parametrize(
    "view", [rdb.Hindsight(users.goal_reward), [rdb.Hindsight(users.goal_reward), rdb.Window(1)], Constant()]
)
def test_attrs_outlast_a_view_that_builds_the_batch_anew(view):
    buf, goals = rdb.Buffer(9), {"achieved_goal": np.ones((2, 1)), "desired_goal": np.ones((2, 1))}
    ids = buf.extend(obs=goals, next_obs=goals, reward=np.zeros(2), done=[True, True])
    buf.annotate(ids[0], task="lift")
    assert buf.get(ids, view=view).attrs["task"].tolist() == ["lift", None]


def test_a_name_whose_episodes_went_before_the_checkpoint_is_saved(tmp_path):
    with rdb.Buffer(9, tmp_path) as buf:
        ids = buf.extend(done=[True, True, False])
        buf.annotate(ids[1], grade=1.0)
        buf.checkpoint()
        buf.annotate(ids[0], task="lift")
        buf.remove(ids[0])
        assert list(buf.sample(1).attrs) == ["grade", "task"]
    with rdb.open(tmp_path) as buf:
        assert list(buf.sample(1).attrs) == ["grade", "task"]


def test_merge_keeps_an_episode_whose_observations_were_updated():
    source, target = rdb.Buffer(9), rdb.Buffer(9)
    target.add(obs=0, next_obs=1)
    ids = source.extend(obs=[0, 1, 2], next_obs=[1, 2, 3])
    source.annotate(ids[0], task="lift")
    source.make_mutable("obs")
    source.update(ids[1], obs=7)
    target.merge(source)
    assert [(len(episode), episode.attrs) for episode in target.episodes()] == [
        (1, {}),
        (3, {"task": "lift"}),
    ]
