import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test

import replaydb as rdb
from replaydb.distributed import ShardedBuffer
from replaydb.integrations.pettingzoo import RecordParallel
from replaydb.integrations.torch import DeviceBuffer
from tests.distributed.sharded import fake_ray

try:
    from mpe2 import simple_adversary_v3
except ModuleNotFoundError:  # It needs Gymnasium 1. Older PettingZoos have the games themselves.
    from pettingzoo.mpe import simple_adversary_v3

NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Scripted(ParallelEnv):
    """`script` has the agents after each step. Those that leave terminate, and stay in the dicts."""

    def __init__(self, *script, space=None):
        self.script, self.possible_agents = script, sorted(set().union(*script))
        self.space = space or gym.spaces.Box(0, 9, (1,))

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def observe(self, agents):
        return dict.fromkeys(agents, "x" * self.time if self.space.shape is None else [self.time])

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.script[0])
        return self.observe(self.agents), {}

    def step(self, actions):
        self.time += 1
        self.agents = list(self.script[self.time])
        seen = sorted(set().union(*self.script[: self.time + 1]))
        terminated = {agent: agent not in self.agents for agent in seen}
        return self.observe(seen), dict.fromkeys(seen, 1), terminated, dict.fromkeys(seen, False), {}


def play(env, episodes=1, most=999):
    """Returns each agent's steps."""
    log, rng = {agent: [] for agent in env.possible_agents}, np.random.default_rng(0)
    for seed in range(episodes):
        obs, _ = env.reset(seed=seed)
        for _ in range(most):
            actions = {agent: rng.integers(env.action_space(agent).n) for agent in env.agents}
            if not actions:
                break
            following, reward, terminated, truncated, _ = env.step(actions)
            for agent in actions:
                log[agent].append(
                    [own[agent] for own in (obs, actions, reward, following, terminated, truncated)]
                )
            obs = following
    return log


def assert_holds(buf, log):
    rows = buf.get(buf.ids())
    for place, agent in enumerate(buf.roles["agents"]):
        for name, expected in zip(NAMES, zip(*log[agent], strict=True), strict=True):
            found = rows[name][agent][rows.alive[:, place]]
            assert_array_equal(found, np.array(expected, np.float32 if name == "reward" else None))


def test_agents_that_die_in_knights_archers_zombies(tmp_path):
    host, device = rdb.Buffer(999), DeviceBuffer(999, tmp_path, num_envs=1)
    game = pytest.importorskip("pettingzoo.butterfly.knights_archers_zombies_v11")
    env = game.parallel_env(spawn_delay=2, max_zombies=20)
    log = play(RecordParallel(RecordParallel(env, host), device), episodes=2)
    device.close()
    assert len({len(steps) for steps in log.values()}) > 1
    assert {agent: host.count(agent=agent) for agent in log} == {agent: len(log[agent]) for agent in log}
    for buf in (host, rdb.open(tmp_path)):
        assert len(buf.episodes()) == 2
        assert_holds(buf, log)


@pytest.mark.parametrize("kind", ["buffer", "connection", "sharded", "device"])
def test_unlike_agents_with_a_state_and_a_reset_in_mid_episode(kind, tmp_path, monkeypatch):
    fake_ray.run_actors_here(monkeypatch)
    with rdb.Buffer(99) as host, {
        "buffer": lambda: host,
        "connection": lambda: host.share().connect(),
        "sharded": lambda: ShardedBuffer(99, shards=2),
        "device": lambda: DeviceBuffer(99, tmp_path, num_envs=1),
    }[kind]() as buf:  # fmt: skip
        env = RecordParallel(simple_adversary_v3.parallel_env(), buf, state=True)
        log = play(env, episodes=2, most=4)
        if kind == "device":
            buf.checkpoint()
            buf = rdb.open(tmp_path, readonly=True)
        assert_holds(buf, log)
        assert [len(episode) for episode in buf.episodes()] == [4, 4]
        rows = buf.get(buf.ids(), agent="agent_0")
        assert_array_equal(rows["next_state"][-1], env.state())
        assert_array_equal(rows["next_state"][:3], rows["state"][1:4])


def test_the_wrapper_is_a_parallel_environment():
    buf = rdb.Buffer(99)
    parallel_api_test(RecordParallel(simple_adversary_v3.parallel_env(max_cycles=3), buf), num_cycles=5)
    assert [len(episode) for episode in buf.episodes()] == [3, 3]


@pytest.mark.parametrize(("a", "b", "c"), ["abc", (0, 1, 2)])
def test_agents_leave_join_and_come_back(a, b, c):
    buf = rdb.Buffer(99)
    log = play(RecordParallel(Scripted([a, b], [b], [b, c], [a, c], []), buf), episodes=2)
    assert_holds(buf, log)
    assert [len(episode) for episode in buf.episodes()] == [4, 4]
    returns = buf.get([0], view=rdb.NStep(4, gamma=0.5))["reward"]
    assert (returns[a], returns[b]) == (1, 1.75)


def test_a_device_buffer_takes_a_respawn_but_no_newcomer(tmp_path):
    with DeviceBuffer(99, tmp_path, num_envs=1) as buf:
        log = play(RecordParallel(Scripted("ab", "b", "b", "ab", "ab", ""), buf), episodes=2)
    assert_holds(rdb.open(tmp_path), log)
    with pytest.raises(ValueError, match="no other to join"):
        play(RecordParallel(Scripted("a", "ab", ""), DeviceBuffer(9, num_envs=1)))


def test_an_agent_that_is_just_gone_is_truncated_with_a_warning():
    class Drops(Scripted):
        def step(self, actions):
            return [{a: own[a] for a in self.agents if a in own} for own in super().step(actions)]

    buf = rdb.Buffer(9)
    env = RecordParallel(Drops("ab", "b"), buf)
    env.reset()
    with pytest.warns(RuntimeWarning, match="got no observation"):
        env.step({"a": 0, "b": 0})
    assert buf.get([0])["truncated"] == {"a": True, "b": False}


def test_text_observations_need_no_declaration():
    buf = rdb.Buffer(9)
    play(RecordParallel(Scripted("ab", "ab", "", space=gym.spaces.Text(9)), buf))
    assert buf.get([0, 1], agent="b")["next_obs"] == ["x", "xx"]


@pytest.mark.parametrize("is_by_agent", [True, False])
def test_it_writes_under_a_buffers_own_names(is_by_agent):
    buf, each = rdb.Buffer(9), lambda value: dict.fromkeys("ab", value)
    obs, done = each(np.float32([0])), each(True) if is_by_agent else True
    buf.add(observations=obs, actions=each(0), rewards=each(0.0), next_observations=obs, dones=done)
    play(RecordParallel(Scripted("ab", "b", ""), buf))
    rows = buf.get([1, 2], agent="b")
    assert rows["next_observations"].tolist() == [[1], [2]] and rows["dones"].tolist() == [False, True]
    assert buf.count(agent="a") == 2


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="parallel_env"):
        RecordParallel(simple_adversary_v3.env(), rdb.Buffer(9))
    with pytest.raises(ValueError, match="num_envs=1"):
        RecordParallel(Scripted("a"), DeviceBuffer(9, num_envs=2))
    with pytest.raises(gym.error.ResetNeeded):
        RecordParallel(Scripted("a"), rdb.Buffer(9)).step({})
