"""The wrappers add to buffers that have other names than their own."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from numpy.testing import assert_array_equal

import replaydb as rdb
from replaydb.integrations.gymnasium import Record, RecordVector
from tests.integrations.gymnasium_support import AutoresetMode, mode_options

pytestmark = pytest.mark.filterwarnings("ignore::replaydb.formats.SourceWarning")


class Counting(gym.Env):
    """Episodes last three steps. The first terminates, the second is truncated, and so on in turn."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2)
    episode = -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return np.float32([10 * self.episode]), {}

    def step(self, action):
        self.time += 1
        ends, is_odd = self.time == 3, self.episode % 2 == 1
        seen = np.float32([10 * self.episode + self.time])
        return seen, 1.0, ends and not is_odd, ends and is_odd, {"time": self.time}


SEEN, ONES, LAST = np.float32([[50], [51], [52]]), np.ones(2, np.float32), np.array([False, True])
PLURAL = {"observations": SEEN[:-1], "next_observations": SEEN[1:], "actions": [0, 0], "rewards": ONES}
FILES = {
    "d4rl": (PLURAL | {"terminals": LAST, "timeouts": LAST & False}, None),
    "done alone": (PLURAL | {"dones": LAST}, None),
    "done and a mask": (PLURAL | {"dones": LAST, "masks": ONES}, {"continues": "masks"}),
    "first and last": (PLURAL | {"is_first": ~LAST, "is_last": LAST, "is_terminal": LAST}, None),
    "episode ids": (PLURAL | {"episode_index": [4, 4], "terminal": LAST}, None),
    "columns": ({"obs": SEEN[:-1], "obs_next": SEEN[1:], "act": [[0], [0]], "rew": ONES, "done": LAST}, None),
}


def imported(tmp_path, arrays, roles=None, **options):
    np.savez(tmp_path / "a.npz", **arrays)
    return rdb.import_from(tmp_path / "a.npz", roles=roles, **options)


def play(buf, mode):
    """Two episodes."""
    if mode is None:
        env = Record(Counting(), buf, partition="online")
        for _ in range(2):
            env.reset()
            for _ in range(3):
                env.step(1)
        return
    env = RecordVector(SyncVectorEnv([Counting], **mode_options(mode)), buf, partition="online")
    env.reset()
    for _ in range(6 + (mode is AutoresetMode.NEXT_STEP)):
        env.step(np.ones(1, int))


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("standard_names", [False, True])
@pytest.mark.parametrize("file", FILES)
def test_recorded_steps_bootstrap_rightly_under_any_names(file, standard_names, mode, tmp_path):
    buf = imported(tmp_path, *FILES[file], standard_names=standard_names)
    play(buf, mode)
    assert [len(episode) for episode in buf.episodes("online")] == [3, 3]
    ((now, after),) = buf.roles["next"].items()
    batch = buf.sample(6, replace=False, partition="online", view=rdb.NStep(2, 0.5))
    order = np.argsort(batch.ids)
    assert_array_equal(batch[now][order, 0], [0, 1, 2, 10, 11, 12])
    assert_array_equal(batch[after][order, 0], [2, 3, 3, 12, 13, 13])
    assert_array_equal(batch.discount[order], [0.25, 0, 0, 0.25, 0.25, 0.5])


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
def test_other_fields_come_from_info_or_are_zeros_with_a_warning(mode, tmp_path):
    buf = imported(tmp_path, PLURAL | {"dones": LAST, "infos/time": [1, 2], "qpos": ONES})
    with pytest.warns(RuntimeWarning, match="gives no qpos") as said:
        play(buf, mode)
    rows = buf.get(buf.ids("online"))
    assert (len(said), rows["infos"]["time"].tolist(), rows["qpos"].any()) == (1, [1, 2, 3] * 2, False)


def test_roles_that_an_empty_buffer_declares_name_its_fields():
    buf = rdb.Buffer(10, roles={"reward": "r", "next": {"s": "s2"}})
    play(buf, None)
    assert set(buf.fields) == {"s", "s2", "action", "r", "terminated", "truncated"}
