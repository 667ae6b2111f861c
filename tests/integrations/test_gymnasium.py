import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import replaydb as rdb
from replaydb.integrations.gymnasium import Record, RecordVector
from tests.integrations.gymnasium_support import (
    OWN_MODE,
    VERSION,
    AutoresetMode,
    mode_options,
    needs_modes,
    transformed,
    with_listed_info,
    with_rewards,
)


class Counter(gym.Env):
    """Counts up from `start`, then from `start + 100` and so on, in one array that it reuses."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, length, start=0, truncates=False):
        self.length, self.next_start, self.truncates = length, start, truncates

    def reset(self, *, seed=None, options=None):
        self.obs, self.steps = np.float32([self.next_start]), 0
        self.next_start += 100
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        self.steps += 1
        ended = self.steps == self.length
        return self.obs, 1, ended and not self.truncates, ended and self.truncates, {}


class Nested(gym.Env):
    """Random Dict and Tuple members. It keeps its own record of each step."""

    observation_space = spaces.Dict(
        arm=spaces.Tuple((spaces.Box(-1, 1, (3,), np.float64), spaces.Discrete(5))),
        keys=spaces.MultiBinary(4),
        name=spaces.Text(5),
    )
    action_space = spaces.Tuple((spaces.Discrete(3), spaces.Dict(push=spaces.Box(-1, 1, (2,)))))

    def __init__(self):
        self.log = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        obs, self.obs = self.obs, self.observation_space.sample()
        terminated, truncated = (self.np_random.random(2) < 0.2).tolist()
        self.log.append((obs, action, self.obs, terminated, truncated))
        return self.obs, 0.5, terminated, truncated, {}


def episodes(buf, stream):
    """Each episode of the stream, as its (obs, next_obs) pairs."""
    batches = [buf.get(episode.ids) for episode in buf.episodes() if episode.stream == stream]
    return [list(zip(b["obs"][:, 0].tolist(), b["next_obs"][:, 0].tolist(), strict=True)) for b in batches]


def run(envs, steps):
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        _, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
        if envs.metadata.get("autoreset_mode") is AutoresetMode.DISABLED and (terminated | truncated).any():
            envs.reset(options={"reset_mask": terminated | truncated})


def counters(mode=OWN_MODE, vector=SyncVectorEnv, **options):
    makers = [functools.partial(Counter, 2), functools.partial(Counter, 3, start=1000, truncates=True)]
    return vector(makers, **mode_options(mode), **options)


def nested_buffer():
    Nested.observation_space.seed(0)
    return rdb.Buffer(1000, fields={"obs/name": rdb.Field(dtype=object)})


def assert_holds_the_log(buf, stream, log):
    batch = buf.get(np.concatenate([episode.ids for episode in buf.episodes() if episode.stream == stream]))
    assert len(batch.ids) == len(log)
    for i, (obs, action, next_obs, terminated, truncated) in enumerate(log):
        for stored, original in ((batch["obs"], obs), (batch["next_obs"], next_obs)):
            np.testing.assert_array_equal(stored["arm"]["0"][i], original["arm"][0], strict=True)
            np.testing.assert_array_equal(stored["keys"][i], original["keys"], strict=True)
            assert (stored["arm"]["1"][i], stored["name"][i]) == (original["arm"][1], original["name"])
        assert batch["action"]["0"][i] == action[0]
        np.testing.assert_array_equal(batch["action"]["1"]["push"][i], action[1]["push"], strict=True)
        assert (batch["terminated"][i], batch["truncated"][i]) == (terminated, truncated)
    assert batch["reward"].dtype == np.float32
    assert buf.stats()["cuts"] == 0


def test_record_keeps_each_step_although_the_env_reuses_its_array():
    buf = rdb.Buffer(100)
    env = Record(Counter(2, truncates=True), buf, stream="left", partition="demo")
    for _ in range(2):
        env.reset()
        env.step([0])  # Must not make the field an integer.
        env.step([0.5])
    assert episodes(buf, "left") == [[(0, 1), (1, 2)], [(100, 101), (101, 102)]]
    batch = buf.get(buf.ids("demo"))
    assert batch["action"].tolist() == [[0], [0.5], [0], [0.5]]
    assert batch["truncated"].tolist() == [False, True, False, True]
    assert not batch["terminated"].any()


def test_record_stores_the_action_as_given_when_the_env_clips_it_in_place():
    class Clips(Counter):
        def step(self, action):
            return super().step(np.clip(action, -1, 1, out=action))

    buf = rdb.Buffer(10)
    env = Record(Clips(5), buf)
    env.reset()
    env.step(np.float32([3]))
    assert buf.get([0])["action"].tolist() == [[3]]


def test_a_reset_ends_the_episode_even_when_the_observation_stays_the_same():
    buf = rdb.Buffer(10)
    env = Record(transformed(Counter(9), np.zeros_like), buf)
    for steps in (2, 3):
        env.reset()
        for _ in range(steps):
            env.step([0])
    assert [len(episode) for episode in buf.episodes()] == [2, 3]


@pytest.mark.skipif(VERSION < (1, 0), reason="the wrapper came in Gymnasium 1.0")
def test_record_skips_the_step_that_an_autoreset_wrapper_turns_into_a_reset():
    buf = rdb.Buffer(10)
    env = Record(gym.wrappers.Autoreset(Counter(2)), buf)
    env.reset()
    for _ in range(4):
        env.step([0])
    assert episodes(buf, 0) == [[(0, 1), (1, 2)], [(100, 101)]]


def test_record_with_dict_tuple_and_text_spaces():
    buf = nested_buffer()
    env = Record(Nested(), buf)
    env.reset(seed=0)
    for _ in range(30):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
    assert_holds_the_log(buf, 0, env.unwrapped.log)


def test_an_observation_that_its_space_cannot_hold_is_not_rounded():
    env = Counter(5, start=0.5)
    env.observation_space = spaces.Box(0, 255, (1,), np.uint8)
    buf = rdb.Buffer(10)
    env = Record(env, buf)
    env.reset()
    env.step([0])
    assert episodes(buf, 0) == [[(0.5, 1.5)]]


def test_a_reward_declared_float64_keeps_its_precision():
    fields = {"reward": rdb.Field(dtype=np.float64)}
    single, vector = rdb.Buffer(10, fields=fields), rdb.Buffer(10, fields=fields)
    env = Record(gym.wrappers.TransformReward(Counter(5), lambda _: 0.1), single)
    env.reset()
    env.step([0])
    run(RecordVector(with_rewards(counters(), lambda r: r / 10), vector), 1)
    assert single.get([0])["reward"].tolist() == vector.get([0])["reward"].tolist() == [0.1]


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("copy", [True, False])
def test_next_step_autoreset_stores_no_step_from_a_final_observation_to_a_reset_one(vector, copy):
    buf = rdb.Buffer(100)
    envs = RecordVector(counters(AutoresetMode.NEXT_STEP, vector, copy=copy), buf)
    run(envs, 6)
    envs.close()
    assert len(buf) == 4 + 5
    assert episodes(buf, 0) == [[(0, 1), (1, 2)], [(100, 101), (101, 102)]]
    assert episodes(buf, 1) == [[(1000, 1001), (1001, 1002), (1002, 1003)], [(1100, 1101), (1101, 1102)]]


@pytest.mark.parametrize("list_info", [False, True])
def test_same_step_autoreset_stores_the_final_observation(list_info):
    buf = rdb.Buffer(100)
    makers = [lambda: Counter(9, truncates=True), lambda: Counter(50, start=1000)]
    envs = SyncVectorEnv(makers, copy=False, **mode_options(AutoresetMode.SAME_STEP))
    run(RecordVector(with_listed_info(envs) if list_info else envs, buf), 10)
    first, second = episodes(buf, 0)
    assert (first[-1], second) == ((8, 9), [(100, 101)])
    assert episodes(buf, 1) == [[(1000 + i, 1001 + i) for i in range(10)]]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_mode_stores_exactly_what_the_environments_did(mode):
    buf = nested_buffer()
    envs = SyncVectorEnv([Nested] * 3, copy=False, **mode_options(mode))
    run(RecordVector(envs, buf), 40)
    for stream, env in enumerate(envs.envs):
        assert_holds_the_log(buf, stream, env.log)


@pytest.mark.skipif(VERSION >= (1, 1), reason="for Gymnasium before 1.1")
def test_a_reset_mask_that_gymnasium_ignores_ends_every_episode():
    class Still(Counter):
        def reset(self, *, seed=None, options=None):
            return super().reset()[0] * 0, {}

        def step(self, action):
            return np.float32([0]), *super().step(action)[1:]

    buf = rdb.Buffer(100)
    envs = RecordVector(SyncVectorEnv([lambda: Still(9)] * 2), buf)
    run(envs, 2)
    envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step(envs.action_space.sample())
    assert episodes(buf, 0) == episodes(buf, 1) == [[(0, 0), (0, 0)], [(0, 0)]]


@needs_modes
@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
def test_a_masked_reset_ends_only_its_environments_and_replaces_a_pending_autoreset(vector):
    buf = rdb.Buffer(100)
    envs = RecordVector(counters(vector=vector), buf)
    run(envs, 2)
    envs.reset(options={"reset_mask": np.array([True, False])})
    envs.step(envs.action_space.sample())
    envs.close()
    assert episodes(buf, 0) == [[(0, 1), (1, 2)], [(100, 101)]]
    assert episodes(buf, 1) == [[(1000, 1001), (1001, 1002), (1002, 1003)]]


def test_a_step_in_which_every_environment_resets_stores_nothing():
    buf, options = rdb.Buffer(100), mode_options(AutoresetMode.NEXT_STEP)
    run(RecordVector(SyncVectorEnv([lambda: Counter(1)] * 2, **options), buf), 4)
    assert episodes(buf, 0) == episodes(buf, 1) == [[(0, 1)], [(100, 101)]]


def test_streams_and_partitions_can_be_named():
    buf = rdb.Buffer(100)
    run(RecordVector(counters(), buf, stream=["a", 7], partition=["short", "long"]), 6)
    assert buf.partitions == ({"short": 4, "long": 5} if VERSION >= (1, 0) else {"short": 6, "long": 6})
    assert {(e.partition, e.stream) for e in buf.episodes()} == {("short", "a"), ("long", 7)}


@needs_modes
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_native_atari_vector_environment(mode):
    from ale_py.vector_env import AtariVectorEnv

    options = {"num_threads": 1, "max_num_frames_per_episode": 40, "noop_max": 0, "use_fire_reset": False}
    buf = rdb.Buffer(100, fields={"obs": rdb.Field(stack_axis=0, compress=True)})
    envs = RecordVector(AtariVectorEnv("pong", 2, autoreset_mode=mode, **options), buf)
    run(envs, 25)
    envs.close()
    batch = buf.get(buf.ids())
    assert batch["truncated"].sum() == 4
    np.testing.assert_array_equal(batch["obs"][:, 1:], batch["next_obs"][:, :-1])
    assert buf.stats()["cuts"] == 0


@pytest.mark.filterwarnings("error:.*autoreset")
@pytest.mark.parametrize("how", ["sync", "async"])
def test_what_make_vec_gives_by_default(how):
    buf = rdb.Buffer(999)
    envs = RecordVector(gym.make_vec("CartPole-v1", 2, how), buf)
    run(envs, 100)
    envs.close()
    rows = buf.get(buf.ids())
    fallen = (np.abs(rows["next_obs"][:, 2]) > np.radians(12)) | (np.abs(rows["next_obs"][:, 0]) > 2.4)
    np.testing.assert_array_equal(fallen, rows["terminated"])
    assert fallen.sum() >= 4 and (rows["reward"] == 1).all() and buf.stats()["cuts"] == 0


def test_misuse_is_refused():
    buf = rdb.Buffer(10)
    with pytest.raises(TypeError, match="Use RecordVector"):
        Record(counters(), buf)
    with pytest.raises(TypeError, match="Use Record for"):
        RecordVector(Counter(2), buf)
    with pytest.raises(ValueError, match="3 names, but there are 2"):
        RecordVector(counters(), buf, partition=[1, 2, 3])
    with pytest.raises(ValueError, match="one stream"):
        RecordVector(counters(), buf, stream=[5, 5])
    with pytest.raises(gym.error.ResetNeeded):
        Record(Counter(2), buf).step([0])
    with pytest.raises(gym.error.ResetNeeded):
        RecordVector(counters(), buf).step(np.zeros((2, 1)))
    assert len(buf) == 0
