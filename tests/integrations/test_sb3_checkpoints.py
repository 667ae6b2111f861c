"""What is left of a run with a path when it is killed."""

import pickle
import signal
import subprocess
import sys

import pytest
from stable_baselines3 import DQN

import replaydb as rdb
from replaydb.integrations import _schedule
from tests.integrations.sb3_helpers import adapter, fill, filled

TRAIN_UNTIL_KILLED = """
import os, signal
from stable_baselines3 import DQN
from replaydb.integrations.sb3 import ReplayBuffer

models = []
for name, options in dict(default={}, every=dict(checkpoint_every=50)).items():
    options["path"] = name
    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=options)
    model.learn(20).save(f"{name}.zip")
    if name == "every":
        model.save_replay_buffer("every.pkl")
    models.append(model.learn(260, reset_num_timesteps=False))
os.kill(os.getpid(), signal.SIGKILL)
"""


def saved_rows(store):
    with rdb.open(store, readonly=True) as buf:
        return len(buf)


def test_a_killed_run_goes_on_from_its_last_checkpoint_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    assert subprocess.run([sys.executable, "-c", TRAIN_UNTIL_KILLED]).returncode == -signal.SIGKILL
    for name, expected in {"default": range(140, 281), "every": [250]}.items():
        caplog.clear()
        buffer = DQN.load(f"{name}.zip").replay_buffer
        assert buffer.size() in expected
        buffer.open()
        assert f"are lost. Going on from the {buffer.size()} " in caplog.text
        buffer.close()
        caplog.clear()
        buffer.open()
        assert caplog.text == ""
        buffer.close()

    model = DQN.load("every.zip")
    model.load_replay_buffer("every.pkl")  # It has outlived five later checkpoints.
    assert (model.replay_buffer.size(), model.replay_buffer.checkpoint_every) == (20, 50)


@pytest.mark.parametrize(
    ("n_envs", "expected"), [(1, [0, 0, 0, 4, 4, 4, 4, 8]), (3, [0, 6, 6, 12, 12, 18, 18, 24])]
)
def test_checkpoint_every_counts_transitions(tmp_path, n_envs, expected):
    ours, seen = adapter(tmp_path, n_envs=n_envs, checkpoint_every=4), []
    for _ in expected:
        fill([ours], 1)
        seen.append(saved_rows(tmp_path))
    assert seen == expected
    assert not any(kept.pinned for kept in ours.buffer.checkpoints)


def test_by_default_the_clock_calls_for_checkpoints_too(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(_schedule, "monotonic", lambda: now[0])
    ours = filled(tmp_path, steps=20)
    assert saved_rows(tmp_path) == 16
    now[0] = 11
    fill([ours], 2)
    ours.open().close(save=False)  # Waits for the one in the background.
    assert saved_rows(tmp_path) == 21


def test_a_small_buffer_is_not_checkpointed_on_every_lap(tmp_path, monkeypatch):
    monkeypatch.setattr(_schedule, "monotonic", lambda: 0.0)
    ours = filled(tmp_path, steps=80, size=8)
    assert [kept.rows for kept in ours.buffer.checkpoints] == [2, 4, 8]


def test_none_leaves_checkpoints_to_saving_and_closing(tmp_path):
    ours = filled(tmp_path, checkpoint_every=None)
    assert saved_rows(tmp_path) == 0
    ours.close()
    assert saved_rows(tmp_path) == 10


def test_a_reset_is_checkpointed(tmp_path):
    ours = filled(tmp_path)
    ours.reset()
    assert saved_rows(tmp_path) == 0


def test_a_loaded_file_is_checkpointed_as_it_goes_on(tmp_path):
    ours = filled(tmp_path, checkpoint_every=5)
    saved = pickle.dumps(ours)
    fill([ours], 30)
    loaded = pickle.loads(saved)
    fill([loaded], 7)
    assert saved_rows(tmp_path) == 15


def test_rows_never_run_ahead_of_the_user_s_meta(tmp_path, caplog):
    ours = filled(tmp_path, checkpoint_every=5)
    ours.open().checkpoint(meta={"step": 10})
    fill([ours], 10)
    assert (saved_rows(tmp_path), ours.buffer.meta) == (10, {"step": 10})
    assert caplog.text.count("not checkpointed automatically") == 1
    ours.open().checkpoint()
    fill([ours], 5)
    assert saved_rows(tmp_path) == 25


@pytest.mark.parametrize("every", [0, -1, 2.5, True, "often"])
def test_a_bad_interval_is_refused(tmp_path, every):
    with pytest.raises(ValueError, match="checkpoint_every is a number"):
        adapter(tmp_path, checkpoint_every=every)


def test_an_interval_needs_a_path():
    with pytest.raises(ValueError, match="needs a path"):
        adapter(None, checkpoint_every=10)
