"""What only Gymnasium 0.29 has. `make versions-check` runs this."""

import gymnasium as gym
import numpy as np
import pytest

import replaydb as rdb
from replaydb.integrations.gymnasium import Record, RecordVector
from tests.integrations.gymnasium_support import VERSION

pytestmark = pytest.mark.skipif(VERSION >= (1, 0), reason="for Gymnasium 0.29")

STEPS = 60


class Logged(gym.Wrapper):
    """Keeps its own record of each step."""

    def __init__(self, env):
        super().__init__(env)
        self.log = []

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, action):
        result = self.env.step(action)
        self.log.append((self.obs, action, result[0], result[2], result[3]))
        self.obs = result[0]
        return result


def logged(name="CartPole-v1"):
    return Logged(gym.make(name, max_episode_steps=15))


def assert_holds(buf, stream, log):
    rows = buf.get(np.concatenate([episode.ids for episode in buf.episodes() if episode.stream == stream]))
    assert len(log) == STEPS and rows["terminated"].sum() + rows["truncated"].sum() >= 4
    names = ("obs", "action", "next_obs", "terminated", "truncated")
    for name, column in zip(names, zip(*log, strict=True), strict=True):
        np.testing.assert_array_equal(rows[name], column)
    assert buf.stats()["cuts"] == 0


def play(envs):
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(STEPS):
        envs.step(envs.action_space.sample())


def sync(makers):
    return gym.vector.SyncVectorEnv(makers)


STACKS = {
    "sync": lambda makers, buf: RecordVector(sync(makers), buf),
    "async": lambda makers, buf: RecordVector(gym.vector.AsyncVectorEnv(makers), buf),
    "experimental": lambda makers, buf: RecordVector(gym.experimental.vector.SyncVectorEnv(makers), buf),
    "plain inside": lambda makers, buf: RecordVector(gym.wrappers.RecordEpisodeStatistics(sync(makers)), buf),
    "plain outside": lambda makers, buf: gym.wrappers.NormalizeObservation(RecordVector(sync(makers), buf)),
    "vector inside": lambda makers, buf: RecordVector(gym.vector.VectorEnvWrapper(sync(makers)), buf),
    "vector outside": lambda makers, buf: gym.vector.VectorEnvWrapper(RecordVector(sync(makers), buf)),
    "experimental outside": lambda makers, buf: gym.experimental.vector.VectorWrapper(
        RecordVector(gym.experimental.vector.SyncVectorEnv(makers), buf)
    ),
}


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])  # The second's final ones are integers.
@pytest.mark.parametrize("stack", STACKS)
def test_every_stack_of_wrappers_stores_what_the_environments_did(stack, name):
    buf = rdb.Buffer(999)
    envs = STACKS[stack]([lambda: logged(name)] * 2, buf)
    play(envs)
    for stream, log in enumerate(envs.unwrapped.get_attr("log")):
        assert_holds(buf, stream, log)
    envs.close()
    assert envs.unwrapped.closed


def test_the_recorder_has_what_a_cleanrl_script_reads():
    envs = RecordVector(sync([logged] * 2), rdb.Buffer(9))
    assert (envs.num_envs, envs.single_action_space.n, envs.single_observation_space.shape) == (2, 2, (4,))
    assert (len(envs.envs), envs.get_attr("log"), envs.closed) == (2, ([], []), False)


def test_a_single_environment_that_resets_within_the_step():
    buf, env = rdb.Buffer(999), logged()
    play(Record(gym.wrappers.AutoResetWrapper(env), buf))
    assert_holds(buf, 0, env.log)


def test_a_wrapper_that_would_miss_the_final_observation_is_refused():
    buf, normalized = rdb.Buffer(9), gym.wrappers.NormalizeObservation(sync([logged]))
    with pytest.raises(ValueError, match="NormalizeObservation changes the observations but not"):
        RecordVector(normalized, buf)
    RecordVector(normalized, buf, final_obs="repeat")
    with pytest.raises(ValueError, match="FlattenObservation changes the observations but not"):
        Record(gym.wrappers.FlattenObservation(gym.wrappers.AutoResetWrapper(logged())), buf)


def test_environments_that_reset_twice_are_refused():
    with pytest.raises(ValueError, match="without AutoResetWrapper"):
        play(RecordVector(sync([lambda: gym.wrappers.AutoResetWrapper(logged())]), rdb.Buffer(999)))


def test_an_environment_that_keeps_no_final_observation_is_refused():
    with pytest.raises(ValueError, match='no "final_observation"'):
        play(RecordVector(gym.make_vec("CartPole-v1", 2, "custom"), rdb.Buffer(999)))
