"""Given the same transitions, the adapter and the stock buffers give the same batches."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import replaydb as rdb
from replaydb.integrations.sb3 import ReplayBuffer, convert
from tests.integrations.sb3_helpers import BOX, assert_same_samples, fill

DICT = spaces.Dict(position=BOX, mode=spaces.Discrete(4), image=spaces.Box(0, 255, (2, 4, 4), np.uint8))
SPACES = {
    "box": (BOX, spaces.Box(-1, 1, (2,))),
    "float64": (spaces.Box(-1, 1, (2, 2), np.float64), spaces.Box(-1, 1, (2, 3), np.float64)),
    "discrete": (spaces.Discrete(1000), spaces.Discrete(3)),
    "multi": (spaces.MultiDiscrete([50, 60]), spaces.MultiBinary(3)),
    "dict": (DICT, spaces.Discrete(3)),
}


def stock_buffer(obs_space, action_space=BOX, **options):
    kind = buffers.DictReplayBuffer if isinstance(obs_space, spaces.Dict) else buffers.ReplayBuffer
    kind = buffers.NStepReplayBuffer if "n_steps" in options else kind
    return kind(50, obs_space, action_space, "cpu", **options)


def filled_pair(obs_space, action_space=BOX, steps=70, **options):
    pair = (
        ReplayBuffer(50, obs_space, action_space, "cpu", **options),
        stock_buffer(obs_space, action_space, **options),
    )
    fill(pair, steps)
    return pair


def normalizer(obs_space, **options):
    env = gym.Env()
    env.observation_space, env.action_space = obs_space, BOX
    env = VecNormalize(DummyVecEnv([lambda: env]), clip_obs=1.5, clip_reward=1.0, **options)
    env.ret_rms.var = np.float64(9)
    for statistics in env.obs_rms.values() if isinstance(env.obs_rms, dict) else [env.obs_rms]:
        statistics.mean += 2
    return env


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize(("n_envs", "steps"), [(1, 70), (3, 7), (3, 40)])
def test_one_step_batches_agree(kind, n_envs, steps):
    ours, stock = filled_pair(*SPACES[kind], steps, n_envs=n_envs)
    assert_same_samples(ours, stock)
    assert (ours.size(), ours.full, ours.buffer_size) == (stock.size(), stock.full, stock.buffer_size)


@pytest.mark.parametrize("options", [{}, {"n_steps": 3}])
def test_time_limits_count_as_endings_when_asked(options):
    assert_same_samples(*filled_pair(BOX, handle_timeout_termination=False, **options))


@pytest.mark.parametrize("n_steps", [2, 5])
@pytest.mark.parametrize(("n_envs", "steps"), [(1, 3), (1, 70), (3, 40)])
def test_n_step_batches_agree(n_steps, n_envs, steps):
    assert_same_samples(*filled_pair(BOX, steps=steps, n_envs=n_envs, n_steps=n_steps, gamma=0.5))


@pytest.mark.parametrize("options", [{}, {"n_steps": 3, "gamma": 0.9}])
def test_vec_normalize_clips_each_reward_before_the_sum(options):
    assert_same_samples(*filled_pair(BOX, n_envs=2, **options), normalizer(BOX))


def test_vec_normalize_with_dict_observations():
    assert_same_samples(*filled_pair(DICT), normalizer(DICT, norm_obs_keys=["position"]))


def test_n_step_returns_stop_at_a_reset_that_the_buffer_was_not_told_of():
    space = spaces.Dict(x=spaces.Box(0, 200, (1,)))
    ours = ReplayBuffer(10, space, spaces.Discrete(2), n_steps=3, gamma=0.5, seed=0)
    for x, reward in [(0, 1), (1, 2), (100, 100), (101, 100)]:
        ours.add({"x": [[x]]}, {"x": [[x + 1]]}, [0], [reward], [False], [{}])
    batch = ours.sample(100)
    columns = (
        batch.observations["x"],
        batch.rewards,
        batch.discounts,
        batch.next_observations["x"],
        batch.dones,
    )
    assert torch.cat(columns, dim=1).unique(dim=0).tolist() == [
        [0, 2, 0.25, 2, 0],
        [1, 2, 0.5, 2, 0],
        [100, 150, 0.25, 102, 0],
        [101, 100, 0.5, 102, 0],
    ]


@pytest.mark.parametrize(
    ("frame", "depth", "join"),
    [
        ((1, 40, 40), 4, np.concatenate),
        ((1, 40, 40), 6, np.concatenate),
        ((3, 40, 40), 3, np.concatenate),
        ((40, 40, 1), 4, np.dstack),
        ((40, 40, 3), 3, np.dstack),
        ((40, 40, 3), 4, np.dstack),
        ((40, 40, 3), 4, np.stack),
    ],
)
def test_stacked_frames_are_stored_once(frame, depth, join):
    frames = np.random.default_rng(0).integers(256, size=(100 + depth, *frame), dtype=np.uint8)
    stacks = np.array([join(frames[i : i + depth]) for i in range(101)])
    ours = ReplayBuffer(100, spaces.Box(0, 255, stacks.shape[1:], np.uint8), spaces.Discrete(2))
    for i in range(100):
        ours.add(stacks[None, i], stacks[None, i + 1], [0], [0], [False], [{}])
    assert ours.buffer.stats()["data_bytes"] < 1.2 * frames.nbytes
    np.testing.assert_array_equal(ours.observations[:, 0], stacks[:-1])
    np.testing.assert_array_equal(ours.next_observations[:, 0], stacks[1:])


def test_images_are_compressed_unless_declared_otherwise():
    space = spaces.Dict(camera=spaces.Box(0, 255, (1, 64, 64), np.uint8))
    sizes = []
    for fields in (None, {"obs/camera": rdb.Field()}):
        ours = ReplayBuffer(100, space, spaces.Discrete(2), fields=fields)
        for step in range(50):
            images = np.zeros((2, 1, 1, 64, 64), np.uint8)
            images[0, ..., step, 0] = images[1, ..., step + 1, 0] = 255
            ours.add({"camera": images[0]}, {"camera": images[1]}, [0], [0], [False], [{}])
        sizes.append(ours.buffer.stats()["data_bytes"])
    assert sizes[0] * 5 < 50 * 64 * 64 <= sizes[1]


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_a_moving_texture_is_left_raw_unless_compression_is_declared(tmp_path, on_disk, declared):
    ground = np.random.default_rng(0).integers(-1, 2, (1, 1, 64, 200)).cumsum(axis=3).astype(np.uint8)
    fields = {"obs": rdb.Field(compress=True)} if declared else None
    space = spaces.Box(0, 255, (1, 64, 64), np.uint8)
    ours = ReplayBuffer(100, space, spaces.Discrete(2), fields=fields, path=tmp_path if on_disk else None)
    for step in range(20):
        ours.add(ground[..., step : step + 64], ground[..., step + 1 : step + 65], [0], [0], [False], [{}])
        if step == 9:
            ours = pickle.loads(pickle.dumps(ours))
    assert (ours.buffer.stats()["data_bytes"] >= 21 * 64 * 64) != declared


def test_the_stock_arrays_are_read_only_copies():
    ours, stock = filled_pair(BOX, steps=7, n_envs=2)
    assert ours.pos == stock.pos == 7
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_array_equal(getattr(ours, name), getattr(stock, name)[:7], strict=True)
        with pytest.raises(ValueError, match="read-only"):
            getattr(ours, name)[0] = 0
    ours.reset()
    assert (ours.size(), len(ours.rewards)) == (0, 0)


def test_sampling_follows_the_global_seed_like_the_stock_buffer():
    rewards = []
    for seed in (1, 2, 1):
        np.random.seed(seed)
        rewards.append(filled_pair(BOX)[0].sample(20).rewards.tolist())
    assert rewards[0] == rewards[2] != rewards[1]


def test_bad_input_is_refused_and_stores_nothing():
    for options in ({"n_steps": 0}, {"gamma": 1.5}, {"n_envs": 0}, {"path": "s3://bucket/replay"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            ReplayBuffer(10, BOX, BOX, **options)
    ours = ReplayBuffer(10, BOX, BOX)
    with pytest.raises(rdb.SchemaError, match=r"'obs' has shape \(1, 4\)"):
        ours.add(np.zeros((1, 4)), np.zeros((1, 4)), np.zeros((1, 3)), [0], [False], [{}])
    with pytest.raises(ValueError, match="infos needs one dict for each"):
        ours.add(np.zeros((1, 3)), np.zeros((1, 3)), np.zeros((1, 3)), [0], [False], [])
    with pytest.raises(rdb.NotEnoughRows):
        ours.sample(1)


@pytest.mark.parametrize(
    ("obs_space", "options"),
    [
        (BOX, {}),
        (DICT, {"n_envs": 3}),
        (BOX, {"n_envs": 2, "n_steps": 3, "gamma": 0.5}),
        (BOX, {"n_envs": 2, "optimize_memory_usage": True, "handle_timeout_termination": False}),
    ],
)
@pytest.mark.parametrize("steps", [9, 70])
def test_a_converted_buffer_samples_like_its_source(obs_space, options, steps, monkeypatch):
    monkeypatch.setattr("replaydb.integrations.sb3._convert._BYTES_AT_A_TIME", 100)
    stock = stock_buffer(obs_space, **options)
    fill([stock], steps)
    assert_same_samples(convert(stock), stock)


def test_converting_to_a_path_checkpoints_and_never_adds_to_other_rows(tmp_path):
    stock = stock_buffer(BOX)
    fill([stock], 70)
    ours = convert(stock, tmp_path / "store")
    with rdb.open(tmp_path / "store", readonly=True) as buf:
        np.testing.assert_array_equal(buf.get(buf.ids())["reward"], np.roll(stock.rewards[:, 0], -stock.pos))
    with pytest.raises(rdb.StoreError, match="already holds 50 rows"):
        convert(stock, tmp_path / "store")
    assert_same_samples(ours, stock)
    with pytest.raises(TypeError, match="stock"):
        convert(ours)
