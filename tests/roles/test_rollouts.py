"""Real rollouts, added as their libraries give them. The truth is counted step by step beside the buffer."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import replaydb as rdb
from tests.marks import needs_tianshou

N, GAMMA = 3, 0.9
VIEW = rdb.NStep(N, GAMMA)


def n_step(rewards, terminated, ended):
    """For one agent's consecutive steps: returns, discounts and the positions of the last steps."""
    found = []
    for start in range(len(rewards)):
        last = start
        while last - start < N - 1 and last < len(rewards) - 1 and not ended[last]:
            last += 1
        total = sum(GAMMA**k * float(rewards[start + k]) for k in range(last - start + 1))
        found.append((total, 0.0 if terminated[last] else GAMMA ** (last - start + 1), last))
    return map(np.array, zip(*found, strict=True))


def assert_episodes(episodes, ids, terminated, ended):
    expected = [own.tolist() for own in np.split(ids, np.flatnonzero(ended) + 1) if len(own)]
    assert [episode.ids.tolist() for episode in episodes] == expected
    assert [episode.terminated for episode in episodes if episode.finished] == terminated[ended].tolist()


def assert_both_endings(terminated, ended):
    assert terminated.any() and (ended & ~terminated).any()


def knights_archers_zombies():
    from pettingzoo.butterfly import knights_archers_zombies_v11

    return knights_archers_zombies_v11.parallel_env(spawn_delay=2, max_zombies=20, max_cycles=142)


@pytest.mark.parametrize("how", ["tensordict", "dict", "row by row"])
def test_a_torchrl_rollout(how):
    from torchrl.envs import Compose, GymEnv, InitTracker, StepCounter, TransformedEnv

    env = TransformedEnv(GymEnv("CartPole-v1"), Compose(StepCounter(max_steps=18), InitTracker()))
    env.set_seed(0)
    torch.manual_seed(0)
    data, buf = env.rollout(150, break_when_any_done=False), rdb.Buffer(1000)
    if how == "row by row":
        for step in data:
            buf.add(step)
    else:
        buf.extend(data if how == "tensordict" else data.to_dict())

    reward, terminated, ended = (data["next", key][:, 0].numpy() for key in ("reward", "terminated", "done"))
    assert_both_endings(terminated, ended)
    assert_episodes(buf.episodes(), buf.ids(), terminated, ended)
    batch, (returns, discounts, last) = buf.get(buf.ids(), view=VIEW), n_step(reward, terminated, ended)
    assert_allclose(batch["next/reward"][:, 0], returns, rtol=1e-6)
    assert_allclose(batch.discount, discounts, rtol=1e-6)
    assert_array_equal(batch["next/observation"], data["next", "observation"][last])
    assert_array_equal(batch["observation"], data["observation"])
    assert buf.stats()["cuts"] == 0


@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested using")
def test_torchrls_groups_of_agents():
    from torchrl.envs.libs.pettingzoo import PettingZooWrapper

    torch.manual_seed(0)
    env = PettingZooWrapper(knights_archers_zombies(), use_mask=True, done_on_any=False, seed=0)
    data, buf = env.rollout(300, break_when_any_done=False), rdb.Buffer(1000)
    buf.extend(data)

    over = data["next", "done"][:, 0].numpy()
    assert [len(e) for e in buf.episodes() if e.finished] == np.diff(
        np.flatnonzero(over), prepend=-1
    ).tolist()
    assert over.sum() == 2 and buf.stats()["cuts"] == 0
    assert not (data["archer", "mask"].all() and data["knight", "mask"].all())
    for group in ("archer", "knight"):
        batch, after = buf.get(buf.ids(), view=VIEW, agent=group), data["next", group]
        assert_array_equal(batch.alive, data[group, "mask"])
        for agent in range(2):
            alive = data[group, "mask"][:, agent].numpy()
            own = (after[key][:, agent, 0].numpy()[alive] for key in ("reward", "terminated", "done"))
            returns, discounts, last = n_step(*own)
            assert_allclose(batch["next/reward"][alive, agent, 0], returns, rtol=1e-6)
            assert_allclose(batch.discount[alive, agent], discounts, rtol=1e-6)
            assert_array_equal(
                batch["next/observation"][alive, agent], after["observation"][alive, agent][last]
            )


@pytest.mark.parametrize("how", ["batch", "row by row"])
@needs_tianshou
def test_a_tianshou_collection(how):
    from tianshou.algorithm.algorithm_base import Policy
    from tianshou.data import Batch, Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv

    rng = np.random.default_rng(0)

    class Random(Policy):
        def forward(self, batch, state=None):
            return Batch(act=rng.integers(2, size=len(batch.obs)))

    envs = DummyVectorEnv([lambda: gym.make("CartPole-v1", max_episode_steps=18)] * 2)
    envs.seed(0)
    theirs, buf = VectorReplayBuffer(400, 2), rdb.Buffer(1000)
    Collector(Random(envs.action_space[0]), envs, theirs).collect(n_step=200, reset_before_collect=True)
    data, slots = theirs.sample(0)
    streams = slots // 200
    if how == "batch":
        ids = buf.extend(data, stream=streams)
    else:
        ids = np.array([buf.add(theirs[slot], stream=slot // 200) for slot in slots])

    assert_both_endings(data.terminated, data.done)
    for stream in range(2):
        own, own_ids = data[streams == stream], ids[streams == stream]
        assert_episodes([e for e in buf.episodes() if e.stream == stream], own_ids, own.terminated, own.done)
        batch, (returns, discounts, last) = (
            buf.get(own_ids, view=VIEW),
            n_step(own.rew, own.terminated, own.done),
        )
        assert_allclose(batch["rew"], returns)
        assert_allclose(batch.discount, discounts)
        assert_array_equal(batch["obs_next"], own.obs_next[last])


def test_knights_archers_zombies():
    env, buf = knights_archers_zombies(), rdb.Buffer(1000, seed=0)
    lives, lengths, totals = {agent: [] for agent in env.possible_agents}, [], []
    for seed in range(3):
        rng, (obs, _) = np.random.default_rng(seed), env.reset(seed=seed)
        lengths, totals = [*lengths, 0], [*totals, 0]
        while env.agents:
            action = {agent: rng.integers(env.action_space(agent).n) for agent in env.agents}
            next_obs, reward, terminated, truncated, info = env.step(action)
            row = buf.add(
                obs=obs, action=action, reward=reward, next_obs=next_obs, terminated=terminated,
                truncated=truncated, info=info,
            )  # fmt: skip
            for a in action:
                lives[a].append((row, next_obs[a], reward[a], terminated[a], terminated[a] or truncated[a]))
            obs = next_obs
            lengths[-1] += 1
            totals[-1] += sum(reward.values())

    assert [len(episode) for episode in buf.episodes()] == lengths
    assert buf.episode_table()["return"].tolist() == totals and sum(totals) > 0
    assert min(map(len, lives.values())) < len(buf) and buf.stats()["cuts"] == 0
    alive = buf.get(buf.ids()).alive
    for position, agent in enumerate(buf.roles["agents"]):
        ids, next_obs, *outcomes = map(np.array, zip(*lives[agent], strict=True))
        batch, (returns, discounts, last) = buf.get(ids, view=VIEW, agent=agent), n_step(*outcomes)
        assert_allclose(batch["reward"], returns, rtol=1e-6)
        assert_allclose(batch.discount, discounts, rtol=1e-6)
        assert_array_equal(batch["next_obs"], next_obs[last])
        assert_array_equal(np.flatnonzero(alive[:, position]), ids)
        assert_array_equal(np.sort(buf.sample(len(ids), replace=False, agent=agent).ids), ids)
