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
