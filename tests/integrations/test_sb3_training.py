"""Real algorithms train on the adapter, save, load and go on."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv, FakeImageEnv, SimpleMultiObsEnv
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from replaydb.integrations.sb3 import ReplayBuffer, convert

ENVS = {DQN: "CartPole-v1", SAC: "Pendulum-v1", TD3: "Pendulum-v1"}


def model_for(algorithm, env, policy="MlpPolicy", buffer=None, **options):
    defaults = {
        "buffer_size": 1000,
        "learning_starts": 20,
        "batch_size": 8,
        "train_freq": 4,
        "policy_kwargs": {"net_arch": [8]},
        "replay_buffer_class": ReplayBuffer,
        "replay_buffer_kwargs": buffer,
    }
    return algorithm(policy, env, seed=0, device="cpu", **defaults | options)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach().clone()


def assert_learns(model, steps, **options):
    before = weights(model)
    model.learn(steps, **options)
    assert torch.isfinite(weights(model)).all()
    assert not torch.equal(weights(model), before)


@pytest.mark.parametrize("algorithm", ENVS)
@pytest.mark.parametrize("on_disk", [True, False])
def test_train_save_load_and_go_on(algorithm, on_disk, tmp_path):
    options = {"path": tmp_path / "store"} if on_disk else {"n_steps": 3, "gamma": 0.99}
    model = model_for(algorithm, make_vec_env(ENVS[algorithm], 2), buffer=options)
    assert_learns(model, 80)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    saved = model.replay_buffer.observations
    model.learn(40)

    loaded = algorithm.load(tmp_path / "model", make_vec_env(ENVS[algorithm], 2), device="cpu")
    loaded.load_replay_buffer(tmp_path / "replay")
    assert loaded.replay_buffer.size() == 40
    assert_learns(loaded, 40, reset_num_timesteps=False)
    assert loaded.replay_buffer.size() == 60
    np.testing.assert_array_equal(loaded.replay_buffer.observations[:40], saved)


def test_loading_a_model_neither_wipes_nor_locks_out_its_buffer(tmp_path):
    model = model_for(DQN, "CartPole-v1", buffer={"path": str(tmp_path / "store")}).learn(40)
    model.save(tmp_path / "model")
    DQN.load(tmp_path / "model").predict(np.zeros(4, np.float32))
    assert_learns(model, 40)
    assert model.replay_buffer.size() == 80

    resumed = DQN.load(tmp_path / "model", gym.make("CartPole-v1")).learn(40)
    assert resumed.replay_buffer.size() == 120


def test_each_file_of_the_checkpoint_callback_keeps_its_rows(tmp_path):
    model = model_for(DQN, "CartPole-v1", buffer={"path": tmp_path / "store"}, buffer_size=30)
    model.learn(120, CheckpointCallback(20, tmp_path, "dqn", save_replay_buffer=True))
    for steps in range(20, 121, 20):
        model.load_replay_buffer(tmp_path / f"dqn_replay_buffer_{steps}_steps.pkl")
        # The callback runs before its step is added.
        assert model.replay_buffer.buffer.ids().tolist() == list(range(steps - 1))[-30:]


def test_dict_observations_with_vec_normalize_and_n_steps():
    env = VecNormalize(
        make_vec_env(SimpleMultiObsEnv, 2, env_kwargs={"channel_last": False}), norm_obs_keys=["vec"]
    )
    model = model_for(DQN, env, "MultiInputPolicy", buffer={"n_steps": 3})
    assert_learns(model, 40)
    assert model.replay_buffer.buffer.stats()["cuts"] == 0


def test_vec_frame_stack_shares_frames():
    env = VecFrameStack(make_vec_env(lambda: FakeImageEnv(screen_height=40, screen_width=40), 2), 4)
    model = model_for(DQN, env, "CnnPolicy", learning_starts=180)
    assert_learns(model, 200)
    stats = model.replay_buffer.buffer.stats()
    assert stats["cuts"] == 0
    assert stats["data_bytes"] < 1.5 * 200 * 40 * 40  # The stock buffer takes 8 frames a step.


def test_optimize_memory_usage_is_accepted_across_calls_of_learn():
    model = model_for(DQN, "CartPole-v1", optimize_memory_usage=True).learn(40)
    with pytest.warns(UserWarning, match="last trajectory"):
        assert_learns(model, 40)


def test_a_model_goes_on_with_its_converted_buffer(tmp_path):
    model = model_for(SAC, "Pendulum-v1", replay_buffer_class=None).learn(40)
    model.replay_buffer = convert(model.replay_buffer, tmp_path / "store")
    assert_learns(model, 40, reset_num_timesteps=False)
    assert [len(episode) for episode in model.replay_buffer.buffer.episodes()] == [80]


def test_converting_a_hindsight_buffer_lets_its_model_go_on():
    model = model_for(DQN, BitFlippingEnv(4), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(
        20
    )
    model.replay_buffer = convert(model.replay_buffer)
    assert_learns(model, 20, reset_num_timesteps=False)
    assert isinstance(model.replay_buffer, HerReplayBuffer) and model.replay_buffer.size() == 40


def longest_discount(model):
    return model.replay_buffer.sample(200).discounts.min().item()


@pytest.mark.filterwarnings("error:The replay buffer", "ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("options", [{"n_steps": 3}, {"buffer": {"n_steps": 3}}])
def test_returns_follow_the_model(options, tmp_path):
    model = model_for(SAC, "Pendulum-v1", gamma=0.5, **options)
    assert (model.replay_buffer.n_steps, model.replay_buffer.gamma) == (3, 0.5)
    assert longest_discount(model.learn(24)) == 0.5**3
    model.gamma = 0.25
    assert longest_discount(model) == 0.25**3

    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "replay")
    assert load_from_pkl(tmp_path / "replay").gamma == 0.25
    loaded = SAC.load(tmp_path / "model", gamma=0.75)
    loaded.load_replay_buffer(tmp_path / "replay")
    assert longest_discount(loaded) == 0.75**3


def test_a_buffer_that_was_assigned_follows_the_model_that_trains_on_it():
    first = model_for(DQN, "CartPole-v1", gamma=0.5, buffer={"n_steps": 2}).learn(24)
    second = model_for(DQN, "CartPole-v1", gamma=0.25)
    second.replay_buffer = first.replay_buffer
    assert longest_discount(second.learn(24)) == 0.25**2


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize(
    ("options", "message", "discount"),
    [
        ({"buffer": {"n_steps": 2, "gamma": 0.25}}, "gamma=0.25, but the model has 0.5", 0.25**2),
        ({"buffer": {"n_steps": 2}, "n_steps": 3}, "n_steps=2, but the model has 3", 0.5**2),
    ],
)
def test_an_option_that_contradicts_the_model_wins_with_one_warning(options, message, discount):
    with pytest.warns(UserWarning, match=message) as seen:
        model = model_for(DQN, "CartPole-v1", gamma=0.5, **options).learn(40)
    assert sum(message in str(warning.message) for warning in seen) == 1
    assert longest_discount(model) == discount


def test_loading_rows_that_have_no_path_into_a_run_that_has_one_is_not_silent(tmp_path):
    model_for(DQN, "CartPole-v1").learn(8).save_replay_buffer(tmp_path / "replay")
    model = model_for(DQN, "CartPole-v1", buffer={"path": tmp_path / "store"})
    model.replay_buffer.open().merge(load_from_pkl(tmp_path / "replay").buffer)
    assert model.replay_buffer.size() == 8
    with pytest.warns(UserWarning, match="saved without a path"):
        model.load_replay_buffer(tmp_path / "replay")
