"""The hindsight buffer against the stock one, and in training."""

import collections
import copy
import pickle
import shutil

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from scipy.stats import chi2_contingency
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import replaydb as rdb
from replaydb.integrations.sb3 import HerReplayBuffer, convert
from tests.integrations.sb3_helpers import BOX, assert_same_samples, fill, tensors

SPACE = spaces.Dict({"observation": BOX, "achieved_goal": BOX, "desired_goal": BOX})


class Rewards:
    """The one call that a buffer makes on its environment."""

    def env_method(self, name, achieved, desired, infos, indices):
        assert (name, indices) == ("compute_reward", [0])
        bonus = [10 * info.get("TimeLimit.truncated", 0) for info in infos]
        return [np.abs(achieved - desired).sum(axis=1) + bonus]


def both(size=24, steps=20, **options):
    pair = [kind(size, SPACE, BOX, Rewards(), **options) for kind in (HerReplayBuffer, sb3.HerReplayBuffer)]
    fill(pair, steps)
    return pair


def rows_of(samples):
    named = tensors(samples)
    return torch.cat([named[name].flatten(1) for name in sorted(named)], dim=1).numpy().round(3)


def assert_same_distribution(ours, theirs, env=None):
    """Of the real part and of the relabelled part, each on its own."""
    np.random.seed(0)
    size = 20_000
    batches = [buffer.sample(size, env) for buffer in (ours, theirs)]
    kinds = [{name: (value.shape, value.dtype) for name, value in tensors(each).items()} for each in batches]
    assert type(batches[0]) is type(batches[1]) and kinds[0] == kinds[1]
    real = size - int(theirs.her_ratio * size)
    for part in (slice(real), slice(real, size)):
        counts = [collections.Counter(map(bytes, rows_of(each)[part])) for each in batches]
        assert counts[0].keys() == counts[1].keys()
        if len(counts[0]) > 1:
            assert chi2_contingency([[each[row] for row in counts[0]] for each in counts]).pvalue > 1e-4


@pytest.fixture(autouse=True)
def seeded():
    np.random.seed(0)


@pytest.mark.parametrize("strategy", ["future", "FINAL", sb3.her.GoalSelectionStrategy.EPISODE])
@pytest.mark.parametrize(("n_envs", "steps"), [(1, 15), (1, 70), (3, 7), (3, 40)])
def test_batches_have_the_stock_distribution(strategy, n_envs, steps):
    options = {"goal_selection_strategy": strategy, "n_envs": n_envs, "copy_info_dict": steps > 20}
    ours, theirs = both(42, steps, **options)
    assert_same_distribution(ours, theirs)
    oldest_first = np.roll(np.arange(theirs.size()), -theirs.pos)
    assert np.array_equal(ours.ep_length, theirs.ep_length[oldest_first])
    assert np.array_equal(ours.infos, theirs.infos[oldest_first])
    if not theirs.full:
        assert np.array_equal(ours.ep_start, theirs.ep_start[oldest_first])


@pytest.mark.parametrize(("goals", "size"), [(0, 8), (1, 7), (4, 1), (4, 32), (8, 10)])
def test_the_share_of_new_goals_is_exact(goals, size):
    ours, theirs = both(n_sampled_goal=goals)
    stored = ours.observations["desired_goal"][:, 0].tolist()
    is_new = [goal not in stored or goal in ours.next_observations["achieved_goal"][:, 0].tolist()
              for goal in ours.sample(size).observations["desired_goal"].tolist()]  # fmt: skip
    count = int(theirs.her_ratio * size)
    assert is_new == [False] * (size - count) + [True] * count


def add_step(buffer, step, done):
    obs, following = ({key: np.full((buffer.n_envs, 3), at) for key in SPACE} for at in (step, step + 1))
    buffer.add(obs, following, obs["observation"], np.zeros(len(done)), np.array(done), [{}] * len(done))


def test_only_an_ended_episode_is_sampled_however_rare_its_rows():
    ours = HerReplayBuffer(10_000, SPACE, BOX, Rewards(), n_envs=100)
    add_step(ours, 0, [False] * 100)
    with pytest.raises(RuntimeError, match="before the end of the first episode"):
        ours.sample(4)
    for step in range(1, 50):
        add_step(ours, step, [step == 1] + [False] * 99)
    assert set(ours.sample(64).actions[:, 0].tolist()) == {0, 1}


def test_returns_of_several_steps_use_the_new_goal():
    ours = HerReplayBuffer(10, SPACE, BOX, Rewards(), goal_selection_strategy="final", n_steps=2, gamma=0.5)
    for step in range(3):
        add_step(ours, step, [step == 2])
    batch = ours.sample(200)
    columns = (batch.actions, batch.next_observations["observation"], batch.rewards, batch.discounts)
    rows = torch.stack([column[40:, 0] for column in columns], dim=1).unique(dim=0)
    assert rows.tolist() == [[0, 2, 6 + 0.5 * 3, 0.25], [1, 3, 3, 0.25], [2, 3, 0, 0.5]]
    assert (batch.next_observations["desired_goal"][40:] == 3).all()


@pytest.mark.parametrize("timeouts", [True, False])
@pytest.mark.parametrize("on_disk", [True, False])
def test_truncating_after_loading_is_as_in_the_stock_buffer(timeouts, on_disk, tmp_path):
    options = {"n_envs": 3, "handle_timeout_termination": timeouts, "copy_info_dict": True}
    ours = HerReplayBuffer(60, SPACE, BOX, Rewards(), path=tmp_path if on_disk else None, **options)
    theirs = sb3.HerReplayBuffer(60, SPACE, BOX, Rewards(), **options)
    fill([ours, theirs], 7)
    for _ in range(2):
        ours, theirs = pickle.loads(pickle.dumps((ours, theirs)))
        with pytest.raises(rdb.StateError, match="set_env"):
            ours.sample(8)
        for buffer in (ours, theirs):
            buffer.set_env(Rewards())
            with pytest.warns(UserWarning, match="will be truncated"):
                buffer.truncate_last_trajectory()
        assert_same_distribution(ours, theirs)
        assert np.array_equal(ours.dones, theirs.dones[: theirs.pos])
        assert np.array_equal(ours.timeouts, theirs.timeouts[: theirs.pos])
        fill([ours, theirs], 4, seed=1)
    assert_same_distribution(ours, theirs)
    ours.close()


@pytest.mark.parametrize("copy_info_dict", [True, False])
def test_a_converted_buffer_goes_on_relabelling(copy_info_dict, tmp_path):
    options = {"n_sampled_goal": 2, "goal_selection_strategy": "episode", "copy_info_dict": copy_info_dict}
    _, theirs = both(steps=9, n_envs=2, **options)
    ours = convert(theirs, tmp_path)
    assert type(ours) is HerReplayBuffer and ours.env is theirs.env
    assert_same_distribution(ours, theirs)
    ours.close()


def test_a_copy_has_the_rows_and_no_environment():
    ours, theirs = both()
    clone = copy.deepcopy(ours)
    assert clone.env is None and ours.env is not None
    clone.set_env(Rewards())
    assert_same_samples(clone, theirs)


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="achieved_goal"):
        HerReplayBuffer(10, BOX, BOX, Rewards())
    with pytest.raises(ValueError, match="not 'random'"):
        HerReplayBuffer(10, SPACE, BOX, Rewards(), goal_selection_strategy="random")
    with pytest.raises(ValueError, match="n_sampled_goal"):
        HerReplayBuffer(10, SPACE, BOX, Rewards(), n_sampled_goal=-1)
    with pytest.raises(TypeError, match="never call"):
        type("Own", (HerReplayBuffer,), {"_sample_goals": lambda self, steps, envs: None})
    ours, obs = both(copy_info_dict=True)[0], SPACE.sample()
    with pytest.raises(rdb.SchemaError, match="info"):
        ours.add(obs, obs, BOX.sample(), 0.0, False, [{"simulator": object()}])
    assert ours.size() == 20


def model_for(algorithm, env, kind=HerReplayBuffer, buffer=None, **options):
    defaults = {"buffer_size": 1000, "learning_starts": 40, "batch_size": 16, "train_freq": 8}
    options = defaults | {"policy_kwargs": {"net_arch": [32]}, "replay_buffer_kwargs": buffer} | options
    return algorithm("MultiInputPolicy", env, replay_buffer_class=kind, seed=0, device="cpu", **options)


@pytest.mark.parametrize("space", [{}, {"discrete_obs_space": True}, {"image_obs_space": True}])
def test_real_steps_are_sampled_as_by_the_stock_buffer(space):
    env = make_vec_env(lambda: BitFlippingEnv(3, **space), n_envs=2, seed=0)
    env = VecNormalize(env, norm_obs=False)
    models = []
    for kind in (HerReplayBuffer, sb3.HerReplayBuffer):
        env.training = not models
        models.append(model_for(sb3.DQN, env, kind, {"copy_info_dict": True}, buffer_size=20).learn(16))
    ours, theirs = (model.replay_buffer for model in models)
    assert_same_samples(ours, theirs, env)


def test_normalized_observations_match_the_stock_buffers():
    ours, theirs = both()
    env = make_vec_env(lambda: BitFlippingEnv(3))
    env.observation_space = SPACE
    env = VecNormalize(env)
    for statistics in (*env.obs_rms.values(), env.ret_rms):
        statistics.update(np.random.normal(1, 3, (50, *statistics.mean.shape)))
    assert_same_distribution(ours, theirs, env)


@pytest.mark.filterwarnings("ignore:The last trajectory")
def test_a_run_resumes_after_a_kill_and_from_a_saved_file(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    env = make_vec_env(lambda: BitFlippingEnv(5, continuous=True), n_envs=2)
    options = {"path": "replay", "checkpoint_every": 12, "copy_info_dict": True}
    model = model_for(sb3.SAC, env, buffer=options).learn(48)
    model.save("model")
    model.save_replay_buffer("replay.pkl")
    model.learn(32, reset_num_timesteps=False)
    shutil.copytree(".", tmp_path / "killed")  # What a kill would leave.
    model.replay_buffer.close()

    monkeypatch.chdir(tmp_path / "killed")
    model = sb3.SAC.load("model", env)
    assert 34 < model.replay_buffer.size() < 40
    held = model.replay_buffer.size()
    assert model.learn(16, reset_num_timesteps=False).replay_buffer.size() == held + 8
    assert model.replay_buffer.ep_length.max() <= 5
    model.load_replay_buffer("replay.pkl")
    assert model.replay_buffer.env is model.env and model.replay_buffer.ep_length.min() > 0
    assert model.learn(16).replay_buffer.size() == 32
    model.replay_buffer.close()


def test_dqn_solves_bit_flipping():
    env = make_vec_env(lambda: BitFlippingEnv(8), n_envs=4, seed=0)
    options = {"learning_rate": 3e-3, "batch_size": 128, "target_update_interval": 200, "gamma": 0.9}
    model = model_for(sb3.DQN, env, buffer_size=5000, train_freq=2, **options).learn(5000)
    _, lengths = evaluate_policy(model, env, 40, return_episode_rewards=True)
    assert np.mean(np.array(lengths) < 8) > 0.85
