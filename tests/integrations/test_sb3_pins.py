"""A saved file keeps its checkpoint until it is overwritten, and no longer."""

import os
import pickle
import shutil

import pytest
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

import replaydb as rdb
from tests.integrations.sb3_helpers import fill, filled


@pytest.fixture
def ours(tmp_path):
    return filled(tmp_path / "store", size=20, checkpoint_every=None)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "replay.pkl"


def pins(ours):
    return sum(kept.pinned for kept in ours.buffer.checkpoints)


def by_name(file, ours):
    save_to_pkl(str(file.with_suffix("")), ours)


def by_hand(file, ours):
    with file.open("wb") as opened:
        pickle.dump({"buffer": ours}, opened)


def by_renaming(file, ours):
    save_to_pkl(file.with_name("new.pkl"), ours)
    file.with_name("new.pkl").replace(file)


def save_laps(file, ours, save=save_to_pkl, laps=5):
    """Enough to replace every row, and to age out any checkpoint that is not pinned."""
    for lap in range(laps):
        fill([ours], 20, seed=lap + 1)
        save(file, ours)


@pytest.mark.parametrize(("save", "most"), [(save_to_pkl, 1), (by_name, 1), (by_hand, 1), (by_renaming, 2)])
def test_overwriting_a_file_releases_its_checkpoint(ours, file, save, most):
    save_laps(file, ours, save)
    size = ours.buffer.stats()["disk_bytes"]
    save_laps(file, ours, save, laps=10)
    assert pins(ours) == most
    assert ours.buffer.stats()["disk_bytes"] < 1.5 * size
    loaded = load_from_pkl(file)
    assert (loaded["buffer"] if save is by_hand else loaded).rewards.tolist() == ours.rewards.tolist()


def test_a_resumed_run_releases_what_the_last_one_saved(ours, file):
    for _ in range(3):
        save_laps(file, ours, laps=1)
        ours.close()
        ours = load_from_pkl(file)
        save_to_pkl(file, ours)
    assert pins(ours) == 1


def renamed(file):
    return file.rename(file.with_name("replay.old"))


def copied(file):
    return shutil.copy(file, file.with_name("best.pkl"))


def moved_away(file):
    (file.parent / "archive").mkdir()
    return file.rename(file.parent / "archive" / file.name)


def saved_again_elsewhere(file):
    (file.parent / "other").mkdir()
    save_to_pkl(file.parent / "other" / file.name, load_from_pkl(file))
    return file.parent / "other" / file.name


def pickled_again_in_memory(file):
    (file.parent / "other").mkdir()
    (file.parent / "other" / file.name).write_bytes(pickle.dumps(load_from_pkl(file)))
    return file.parent / "other" / file.name


@pytest.mark.parametrize(
    "keep", [renamed, copied, moved_away, saved_again_elsewhere, pickled_again_in_memory]
)
def test_a_file_that_was_put_aside_keeps_its_rows(ours, file, keep):
    save_to_pkl(file, ours)
    rewards, aside = ours.rewards.tolist(), keep(file)
    save_laps(file, ours)
    assert pins(ours) == 2
    assert load_from_pkl(aside).rewards.tolist() == rewards


def test_a_file_that_was_moved_to_another_disk_keeps_its_rows(ours, file, tmp_path):
    """Such a move frees the inode, which ext4 gives to the next file of that name."""
    save_to_pkl(file, ours)
    rewards = ours.rewards.tolist()
    (tmp_path / "disk").mkdir()
    moved = shutil.copy2(file, tmp_path / "disk")
    fill([ours], 20, seed=9)
    file.unlink()
    save_laps(file, ours)
    assert load_from_pkl(moved).rewards.tolist() == rewards


def test_without_extended_attributes_files_are_still_told_apart(ours, file, monkeypatch):
    for name in ("getxattr", "setxattr"):
        monkeypatch.delattr(os, name, raising=False)
    save_to_pkl(file, ours)
    aside = moved_away(file)
    save_laps(file, ours)
    assert (pins(ours), load_from_pkl(aside).size()) == (2, 10)


def test_a_copy_is_recognised_whatever_else_was_pickled_with_the_buffer(ours, file):
    def with_weights(file, ours):
        with file.open("wb") as opened:
            pickle.dump([bytes(5_000), ours, bytes(6_000)], opened)

    with_weights(file, ours)
    rewards, best = ours.rewards.tolist(), copied(file)
    save_laps(file, ours, with_weights)
    assert pins(ours) == 2
    assert load_from_pkl(best)[1].rewards.tolist() == rewards


def test_a_loaded_buffer_keeps_its_rows_while_it_lives_though_its_file_is_overwritten(ours, file):
    save_to_pkl(file, ours)
    rewards, loaded = ours.rewards.tolist(), load_from_pkl(file)
    save_laps(file, ours)
    assert loaded.rewards.tolist() == rewards
    del loaded
    save_laps(file, ours, laps=1)
    assert pins(ours) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_one_file_may_name_two_checkpoints(ours, file, order):
    save_to_pkl(file, ours)
    both = [load_from_pkl(file), ours][::order]
    fill([ours], 20, seed=9)
    rewards = [each.rewards.tolist() for each in both]
    save_to_pkl(file, both)
    del both
    save_laps(file.with_name("later.pkl"), ours)
    assert [each.rewards.tolist() for each in load_from_pkl(file)] == rewards


def test_other_pins_are_left_alone(ours, file):
    ours.open().checkpoint(pin=True)
    with file.open("wb"):  # Open, but not where the pickle goes.
        saved = pickle.dumps(ours)
    save_to_pkl(file, pickle.loads(saved))
    save_laps(file, ours)
    assert pins(ours) == 3
    assert pickle.loads(saved).size() == 10


def test_a_copy_in_another_folder_says_why_its_rows_are_gone(ours, file, tmp_path):
    save_to_pkl(file, ours)
    (tmp_path / "other").mkdir()
    elsewhere = shutil.copy(file, tmp_path / "other")
    save_laps(file, ours)
    with pytest.raises(rdb.StoreError, match="is overwritten"):
        load_from_pkl(elsewhere)


def test_pins_that_cannot_be_released_are_not_left_to_pile_up_in_silence(ours):
    for _ in range(9):
        pickle.dumps(ours)
    with pytest.warns(UserWarning, match="unpin"):
        pickle.dumps(ours)
