"""Who owns a store, and what a saved file means."""

import copy
import gc
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces

import replaydb as rdb
from replaydb.integrations.sb3 import HerReplayBuffer, ReplayBuffer
from tests.integrations.sb3_helpers import BOX, adapter, fill, filled
from tests.integrations.test_sb3_her import SPACE, Rewards

GOLDEN = {"1.0": Path(__file__).with_name("golden_sb3"), "1.1": Path(__file__).with_name("golden_sb3-1.1")}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def test_making_and_reading_an_adapter_creates_nothing(store):
    assert adapter(store).size() == 0
    assert not store.exists()


def test_reading_takes_nothing_from_the_writer(store):
    writer = filled(store)
    saved = pickle.dumps(writer)
    for reader in (adapter(store), pickle.loads(saved)):
        assert reader.size() == 10
        assert set(reader.sample(5).rewards.ravel().tolist()) <= set(writer.rewards.ravel().tolist())
    fill([writer], 1)
    assert writer.size() == 11


def test_the_last_to_write_takes_over_with_every_row(store):
    earlier = filled(store)
    later = filled(store / ".." / "store", steps=1)
    assert later.size() == 11
    for use in (lambda: fill([earlier], 1), lambda: earlier.sample(1), lambda: pickle.dumps(earlier)):
        with pytest.raises(rdb.StateError, match="taken over"):
            use()
    earlier.close()
    fill([later], 1)
    assert later.size() == 12


def test_a_failed_take_over_leaves_the_earlier_adapter_working(store):
    earlier = filled(store, steps=30)
    with pytest.raises(rdb.CapacityError):
        filled(store, size=5)
    fill([earlier], 1)
    assert earlier.size() == 31


def test_a_store_that_a_plain_buffer_writes_is_not_taken(store):
    with rdb.Buffer(50, store), pytest.raises(rdb.LockedError):
        filled(store)


def test_a_dropped_adapter_saves_its_rows_and_unlocks_the_store(store):
    filled(store)
    gc.collect()
    with rdb.open(store) as buf:
        assert len(buf) == 10


def test_a_closed_adapter_reopens_when_used(store):
    ours = filled(store)
    ours.close()
    rdb.open(store).close()
    fill([ours], 1)
    with ours.open() as buf:
        assert len(buf) == 11
    assert ours.size() == 11


def test_a_store_deleted_under_an_adapter_starts_afresh(store):
    earlier = filled(store)
    shutil.rmtree(store)
    later = filled(store, steps=3)
    del earlier
    later.close()
    assert later.size() == 3


def test_another_number_of_environments_can_resume_a_full_store(store):
    filled(store, steps=60).close()
    assert len(filled(store, steps=1, n_envs=3).buffer) == 48


def test_an_old_file_keeps_its_meaning(store):
    ours = filled(store)
    saved, rewards = pickle.dumps(ours), ours.rewards.tolist()
    for lap in range(1, 6):
        fill([ours], 50, seed=lap)
        ours.open().checkpoint()
    newer, newer_rewards = pickle.dumps(ours), ours.rewards.tolist()

    loaded = pickle.loads(saved)
    assert loaded.rewards.tolist() == rewards
    assert pickle.loads(pickle.dumps(loaded)).rewards.tolist() == rewards
    fill([loaded], 1)
    assert loaded.rewards.tolist()[:-1] == rewards
    loaded.close()
    assert pickle.loads(saved).rewards.tolist() == rewards
    assert pickle.loads(newer).rewards.tolist() == newer_rewards


def test_opening_an_old_file_makes_it_the_newest_state(store):
    ours = filled(store)
    saved = pickle.dumps(ours)
    fill([ours], 5)
    loaded = pickle.loads(saved)
    loaded.open()
    loaded.close()
    assert loaded.size() == adapter(store).size() == 10


def test_unsaved_rows_are_checkpointed_at_exit(store):
    script = (
        "import sys; from tests.integrations.sb3_helpers import filled; still_alive = filled(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, store], cwd=Path(__file__).parents[2], check=True)
    assert adapter(store).size() == 10


def test_a_file_is_a_pointer_whatever_the_number_of_rows(store):
    ours = filled(store, steps=1, size=1000)
    size = len(pickle.dumps(ours))
    fill([ours], 200)
    assert len(pickle.dumps(ours)) < size + 50


@pytest.mark.parametrize("on_disk", [True, False])
def test_a_loaded_buffer_goes_on_as_the_saved_one_would(store, on_disk):
    def go_on(ours):
        fill([ours], 30, seed=1)
        return ours.sample(100).rewards.tolist()

    ours = filled(store if on_disk else None, steps=40, n_envs=2, n_steps=3, gamma=0.5)
    ours.sample(5)
    saved = pickle.dumps(ours)
    expected = go_on(ours)
    assert go_on(pickle.loads(saved)) == expected
    assert go_on(pickle.loads(pickle.dumps(pickle.loads(saved)))) == expected


@pytest.mark.parametrize("on_disk", [True, False])
def test_an_empty_buffer_saves_and_loads(store, on_disk):
    loaded = pickle.loads(pickle.dumps(adapter(store if on_disk else None)))
    fill([loaded], 2)
    assert loaded.size() == 2


def test_a_file_without_a_path_needs_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    ours = filled(None)
    saved = pickle.dumps(ours)
    assert list(tmp_path.iterdir()) == []
    loaded = pickle.loads(saved)
    assert loaded.path is None
    assert loaded.observations.tolist() == ours.observations.tolist()
    del loaded
    gc.collect()
    assert list(tmp_path.iterdir()) == []


def test_a_file_names_no_private_module(store):
    strings = [
        value for _, value, _ in pickletools.genops(pickle.dumps(filled(store))) if isinstance(value, str)
    ]
    assert [name for name in strings if name.startswith("replaydb")] == ["replaydb.integrations.sb3"]


def test_a_file_never_loads_another_store_at_its_path(store):
    ours = filled(store)
    saved = pickle.dumps(ours)
    ours.close()
    shutil.rmtree(store)
    with pytest.raises(rdb.StoreError, match="no longer there"):
        pickle.loads(saved)
    pickle.dumps(filled(store, steps=3))
    with pytest.raises(rdb.StoreError, match="no longer there"):
        pickle.loads(saved)


def test_a_relative_path_follows_a_copied_run_and_survives_a_change_of_directory(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    saved = pickle.dumps(filled("replay"))
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    assert pickle.loads(saved).path == tmp_path / "copy" / "replay"
    monkeypatch.chdir(tmp_path)
    loaded = pickle.loads(saved)
    assert (loaded.path, loaded.size()) == (tmp_path / "run" / "replay", 10)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy])
@pytest.mark.parametrize("source", ["memory", "writer", "reader"])
def test_a_copy_is_independent_and_leaves_the_store_alone(store, duplicate, source):
    ours = filled(None if source == "memory" else store, n_envs=2, n_steps=3, gamma=0.5)
    if source == "reader":
        ours.close()
    rewards, checkpoints = ours.rewards.tolist(), ours.buffer.checkpoints
    clone = duplicate(ours)
    assert clone.path is None
    assert clone.sample(20).rewards.tolist() == ours.sample(20).rewards.tolist()
    fill([clone], 3, seed=1)
    clone.close()
    assert ours.buffer.checkpoints == checkpoints
    assert ours.rewards.tolist() == rewards
    ours.reset()
    fill([ours], 1)
    assert (ours.size(), clone.size(), clone.rewards.tolist()[:10]) == (1, 13, rewards)


def test_a_copy_of_an_empty_adapter_creates_no_store(store):
    clone = copy.deepcopy(adapter(store))
    fill([clone], 2)
    assert (clone.size(), store.exists()) == (2, False)


def test_a_dropped_copy_leaves_no_files(store, tmp_path, monkeypatch, caplog):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    clone = copy.deepcopy(filled(store))
    rows = clone.buffer
    del clone
    assert list((tmp_path / "tmp").iterdir())
    del rows
    assert not list((tmp_path / "tmp").iterdir())
    assert caplog.text == ""


def image(step):
    return (np.arange(1200).reshape(1, 20, 20, 3) + 7 * step).astype(np.uint8)


def goals(step):
    """Of two environments, the second 100 ahead."""
    at = np.full((2, 3), step, np.float32) + np.float32([[0], [100]])
    return {"observation": at + 0.5, "achieved_goal": at, "desired_goal": np.full_like(at, -1)}


def add_goals(buffer, step):
    """Episodes have three steps. The second environment's end by a time limit."""
    done = step % 3 == 2
    infos = [{"step": step}, {"TimeLimit.truncated": done}]
    buffer.add(goals(step), goals(step + 1), goals(step)["achieved_goal"], [-step] * 2, [done] * 2, infos)


def write():
    """Wrote 1.1's golden, in the working directory. Never run it again: add a folder for the next release."""
    model = sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=1, device="cpu")
    shapes = spaces.Box(0, 255, (20, 20, 3), np.uint8), spaces.Discrete(11)
    for name, path in (("with_path", "store"), ("without_path", None)):
        model.replay_buffer = ours = ReplayBuffer(8, *shapes, "cpu", path=path, n_steps=2, gamma=0.5)
        for step in range(10):
            ours.add(image(step), image(step + 1), [step], [step], [step == 5], [{}])
        model.save_replay_buffer(f"{name}.pkl")
        ours.close()

        options = {"n_sampled_goal": 3, "goal_selection_strategy": "final", "copy_info_dict": True}
        ours = HerReplayBuffer(14, SPACE, BOX, Rewards(), "cpu", 2, path=path and "her_store", **options)
        for step in range(8):
            add_goals(ours, step)
        model.replay_buffer = ours
        model.save_replay_buffer(f"her_{name}.pkl")
        ours.close()


@pytest.mark.parametrize("release", GOLDEN)
@pytest.mark.parametrize("name", ["with_path.pkl", "without_path.pkl"])
def test_a_release_s_files_load_and_go_on(name, release, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(GOLDEN[release], tmp_path / "run"))
    loaded = pickle.loads(Path(name).read_bytes())
    assert (loaded.n_steps, loaded.gamma, loaded.checkpoint_every) == (2, 0.5, "auto")
    np.testing.assert_array_equal(loaded.observations, [image(step) for step in range(2, 10)])
    loaded.add(image(10), image(11), [10], [10], [False], [{}])
    np.testing.assert_array_equal(loaded.observations, [image(step) for step in range(3, 11)])
    np.testing.assert_array_equal(loaded.next_observations, [image(step) for step in range(4, 12)])
    batch = loaded.sample(200)
    returns = dict(zip(batch.actions.ravel().tolist(), batch.rewards.ravel().tolist(), strict=True))
    assert returns == {3: 5, 4: 6.5, 5: 5, 6: 9.5, 7: 11, 8: 12.5, 9: 14, 10: 10}

    resumed = type(loaded)(8, loaded.observation_space, loaded.action_space, path="store")
    resumed.add(image(0), image(1), [0], [0], [False], [{}])
    assert resumed.size() == 8
    resumed.close()
    assert pickle.loads(Path(name).read_bytes()).rewards.ravel().tolist() == list(range(2, 10))


@pytest.mark.parametrize("name", ["her_with_path.pkl", "her_without_path.pkl"])
def test_a_release_s_hindsight_files_load_and_go_on(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(GOLDEN["1.1"], tmp_path / "run"))
    loaded, held = pickle.loads(Path(name).read_bytes()), range(1, 8)
    loaded.set_env(Rewards())
    for key in SPACE:
        np.testing.assert_array_equal(loaded.observations[key], [goals(step)[key] for step in held])
        np.testing.assert_array_equal(loaded.next_observations[key], [goals(step + 1)[key] for step in held])
    np.testing.assert_array_equal(loaded.actions, loaded.observations["achieved_goal"])
    assert loaded.rewards.tolist() == [[-step] * 2 for step in held]
    assert loaded.infos.tolist() == [
        [{"step": step}, {"TimeLimit.truncated": step % 3 == 2}] for step in held
    ]
    assert loaded.ep_length.T.tolist() == [[0, 0, 3, 3, 3, 0, 0]] * 2

    add_goals(loaded, 8)  # It ends the episodes that were running.
    batch = loaded.sample(2000)
    columns = batch.actions, batch.observations["desired_goal"], batch.rewards, batch.dones
    rows = list(zip(*(column[:, 0].tolist() for column in columns), strict=True))
    steps = [(ahead + step, 2 - step % 3, ahead) for ahead in (0, 100) for step in range(3, 9)]
    assert set(rows[:500]) == {(at, -1, ahead - at, not left and not ahead) for at, left, ahead in steps}
    assert set(rows[500:]) == {
        (at, at + left + 1, 3 * left + 10 * bool(ahead and not left), not left and not ahead)
        for at, left, ahead in steps
    }
    loaded.close()
