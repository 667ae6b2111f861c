"""ALE's own vector environment, where a lost life may or may not be a reset."""

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AutoresetMode
from numpy.testing import assert_array_equal

import replaydb as rdb
from replaydb.integrations.gymnasium import RecordVector
from replaydb.integrations.torch import DeviceBuffer

STEPS = 125  # A game of Breakout without moving, and a little more.


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("episodic_life", [False, True])
@pytest.mark.parametrize("life_loss_info", [False, True])
def test_every_real_step_is_stored_with_its_own_frames(mode, episodic_life, life_loss_info):
    count = 2 if life_loss_info and not episodic_life else 1  # Each takes a while to load.
    lives = {"episodic_life": episodic_life, "life_loss_info": life_loss_info}
    envs = AtariVectorEnv(
        "breakout", count, num_threads=1, autoreset_mode=mode, img_height=21, img_width=16, **lives
    )
    host, device = rdb.Buffer(999), DeviceBuffer(999, num_envs=count)
    envs = RecordVector(envs, device)
    envs = RecordVector(gym.wrappers.vector.DictInfoToList(envs) if episodic_life else envs, host)
    envs.reset(seed=0)
    terminations = sum(envs.step(np.ones(count, int))[2].sum() for _ in range(STEPS))
    envs.close()

    resets = terminations if episodic_life else count
    rows = host.get(host.ids())
    assert rows["terminated"].sum() == terminations >= count * (5 if episodic_life or life_loss_info else 1)
    assert len(host) == count * STEPS - resets * (mode is AutoresetMode.NEXT_STEP)
    assert_array_equal(rows["obs"][:, 1:], rows["next_obs"][:, :-1])
    assert host.stats()["cuts"] == 0
    there = device.get(np.arange(count * STEPS))
    for name in host.fields:
        assert_array_equal(there[name][there.ids >= 0].numpy(), rows[name], strict=True)


def test_a_wrapper_that_hides_the_frame_counters_is_warned_of():
    class Hides(gym.vector.VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    envs = RecordVector(Hides(AtariVectorEnv("breakout", 1, num_threads=1)), rdb.Buffer(9))
    envs.reset()
    with pytest.warns(RuntimeWarning, match="life_loss_info"):
        envs.step(np.array([1]))
